"""Each augmentation against torchvision's, or against its definition."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import InterpolationMode, v2

from support.formats import open_images
from support.images import write_folders
from trainer import UserError, load_config
from trainer.config.images import AugmentConfig
from trainer.data import Request
from trainer.utils.seeding import Stream, derive, uniforms
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images
from trainer.vision.transforms import colour, masks
from trainer.vision.transforms.augment import flipped, resolve_augment, shifted
from trainer.vision.transforms.policy import Policy

RNG = np.random.default_rng(0)
EVERYTHING = {"policy": "trivialaugment", "color_jitter": 0.4, "lighting": 0.1, "cutout": 3, "erase": 0.5}


def draws(samples, count):
    return uniforms(7, np.arange(samples), count)


def noise(*shape):
    return torch.from_numpy(RNG.integers(0, 256, shape, dtype=np.uint8))


def train_loader(source, *overrides):
    config = load_config(f"data.source={source}", *overrides)
    return prepare_images(config, open_images(config), torch.device("cpu"), 2, InputDefaults(24)).train


def take(loader, indices, epoch=0, **place):
    [batch] = loader.batches([Request(epoch, np.array(indices), **place)])
    return batch


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("photos"), lambda i: (30 + 7 * i, 90 - 5 * i), train=12, val=6)


@pytest.mark.parametrize("augment", [{"preset": "cifar"}, {"preset": "imagenet"}, {"preset": "cifar"} | EVERYTHING])
def test_a_sample_depends_on_seed_epoch_and_index_alone(photos, augment):
    def sample(indices, *overrides, epoch=0):
        return take(train_loader(photos, {"augment": augment}, *overrides), indices, epoch).inputs[indices.index(5)]

    first = sample([5])
    assert torch.allclose(first, sample([1, 9, 5, 2]), rtol=0, atol=1e-6)
    assert torch.equal(sample([3, 5]), sample([3, 5], "data.resident_mb=0", "data.workers=1"))
    assert not torch.equal(first, sample([5], epoch=1))
    assert not torch.equal(first, sample([5], "seed=1"))


def test_padding_and_flipping_give_each_crop_and_side_about_equally():
    image = torch.arange(1, 61, dtype=torch.uint8).view(5, 4, 3)
    padded = v2.functional.pad(image.permute(2, 0, 1), 1).permute(1, 2, 0)
    crops = [padded[top : top + 5, left : left + 4] for top in range(3) for left in range(3)]
    options, chance = torch.stack(crops + [crop.flip(1) for crop in crops]), draws(3600, 3)
    results = flipped(shifted(image.expand(3600, -1, -1, -1), 1, chance[:, :2]), chance[:, 2:])
    counts = (results[:, None] == options).flatten(2).all(2).sum(0)
    assert counts.sum() == 3600 and counts.min() > 150 and counts.max() < 250


@pytest.mark.parametrize("channels", [1, 3])
def test_colour_jitter_is_torchvisions_three_steps_in_a_random_order(channels):
    images, chance, strengths = noise(60, 5, 6, channels).float(), draws(60, 6), np.array([0.4, 0.2, 1.5])
    steps = (v2.functional.adjust_brightness, v2.functional.adjust_contrast, v2.functional.adjust_saturation)
    results = colour.jittered(images.clone(), strengths, chance)
    for image, result, own in zip(images, results, chance, strict=True):
        expected = image.permute(2, 0, 1) / 255
        for step in own[3:].argsort():
            expected = steps[step](
                expected, np.interp(own[step], (0, 1), (max(0, 1 - strengths[step]), 1 + strengths[step]))
            )
        assert torch.allclose(result / 255, expected.permute(1, 2, 0), atol=1e-5)
    assert len({tuple(own[3:].argsort()) for own in chance}) == 6


def test_hue_takes_a_random_place_among_torchvisions_four_steps():
    images, chance, hues = noise(80, 5, 6, 3).float(), draws(80, 6), draws(80, 8)[:, 6:]
    images[:, 0, :4] = torch.tensor([[0, 0, 0], [255, 255, 0], [9, 200, 200], [70, 70, 70]])
    results, places = colour.jittered(images.clone(), (0.3,) * 3, chance, 0.5, hues), set()
    for image, result, own, (shift, place) in zip(images, results, chance, hues, strict=True):
        adjust = (v2.functional.adjust_brightness, v2.functional.adjust_contrast, v2.functional.adjust_saturation)
        steps = [(adjust[step], 0.7 + 0.6 * own[step]) for step in own[3:].argsort()]
        steps.insert(int(4 * place), (v2.functional.adjust_hue, shift - 0.5))
        places.add(int(4 * place))
        expected = image.permute(2, 0, 1) / 255
        for step, amount in steps:
            expected = step(expected, amount)
        assert torch.allclose(result / 255, expected.permute(1, 2, 0), atol=1e-5)
    assert places == {0, 1, 2, 3}


def test_hue_alone_keeps_each_pixels_largest_and_smallest_value(photos):
    plain = ["augment.preset=none", "data.mean=0", "data.std=1"]
    before, after = (take(train_loader(photos, plain, more), range(6)).inputs for more in ([], "augment.hue=0.2"))
    torch.testing.assert_close([after.amax(1), after.amin(1)], [before.amax(1), before.amin(1)])
    assert (after - before).abs().max() > 0.05
    with pytest.raises(UserError, match=r"augment\.hue is for 8-bit images of 3 channels"):
        train_loader(photos, "augment.hue=0.1", "data.channels=1")


@pytest.mark.parametrize("pad", [2, 7])
def test_reflected_padding_is_numpys(pad):
    images, chance = noise(30, 5, 4, 3), draws(30, 2)
    padded = np.pad(images.numpy(), ((0, 0), (pad, pad), (pad, pad), (0, 0)), "reflect")
    corners = (chance * (2 * pad + 1)).astype(int)
    expected = [image[top : top + 5, left : left + 4] for image, (top, left) in zip(padded, corners, strict=True)]
    assert np.array_equal(shifted(images, pad, chance, reflect=True), expected)


def test_alternating_flips_mirror_each_image_in_every_other_epoch(photos):
    plain = take(train_loader(photos, "augment.preset=none"), range(12)).inputs
    loader = train_loader(photos, "augment.preset=none", "augment.flip=alternate")
    first, second, third = (take(loader, range(12), epoch).inputs for epoch in range(3))
    assert torch.equal(second, first.flip(3)) and torch.equal(third, first)
    kept = (first == plain).flatten(1).all(1)
    assert 0 < kept.sum() < 12 and torch.equal(first[~kept], plain[~kept].flip(3))


def test_the_light_preset_mirrors_photos_and_never_small_images():
    small, large = (
        resolve_augment(AugmentConfig(preset="light"), is_small, InputDefaults(), 1) for is_small in (True, False)
    )
    assert (small.flip, small.crop_scale, large.flip, large.pad) == (False, None, "alternate", 0)


def test_lighting_shifts_whole_images_along_imagenets_principal_colours():
    shifts = colour.lit(torch.zeros(20000, 1, 2, 3), 0.1, draws(20000, 6)).numpy() / 255
    vectors = np.array([[-0.5675, 0.7192, 0.4009], [-0.5808, -0.0045, -0.8140], [-0.5836, -0.6948, 0.4203]])
    alphas = np.linalg.solve(vectors, shifts[:, 0, 0].T).T / [0.2175, 0.0188, 0.0045]
    assert np.array_equal(shifts[:, 0, 0], shifts[:, 0, 1])
    assert np.allclose(alphas.mean(0), 0, atol=0.003) and np.allclose(np.cov(alphas.T), 0.01 * np.eye(3), atol=4e-4)
    assert np.allclose((np.abs(alphas) < 0.1).mean(0), 0.683, atol=0.01)


def boxes(holes):
    """Top, left, height and width of each image's rectangle of zeros."""
    rows, columns = holes.any(2), holes.any(1)
    assert torch.equal(holes, rows[:, :, None] & columns[:, None])
    return torch.stack([rows.int().argmax(1), columns.int().argmax(1), rows.sum(1), columns.sum(1)], 1).numpy()


def test_cutout_blanks_a_square_around_any_pixel_after_normalisation(pictures):
    found = boxes(masks.cut_out(torch.ones(2000, 8, 10, 1), 4, draws(2000, 2))[..., 0] == 0)
    spans = [{(max(at - 2, 0), min(at + 2, side) - max(at - 2, 0)) for at in range(side)} for side in (8, 10)]
    assert set(map(tuple, found)) == {(top, left, high, wide) for top, high in spans[0] for left, wide in spans[1]}
    assert (take(train_loader(pictures, "augment.cutout=24"), [0]).inputs == 0).all()


def test_erased_rectangles_are_spread_like_those_of_torchvision():
    own = boxes(masks.erased(torch.ones(4000, 20, 30, 1), 0.6, draws(4000, masks.ERASE_DRAWS))[..., 0] == 0)
    torch.manual_seed(0)
    erase = v2.RandomErasing(0.6)
    theirs = boxes(torch.cat([erase(torch.ones(1, 20, 30)) for _ in range(4000)]) == 0)
    assert np.allclose(own.mean(0), theirs.mean(0), rtol=0.06) and np.allclose(own.std(0), theirs.std(0), rtol=0.06)


@pytest.mark.parametrize(("mixup", "cutmix"), [(0.4, 0), (0, 1.0), (0.4, 1.0)])
def test_mixed_targets_are_the_shares_of_the_pixels_and_spread_like_torchvisions(mixup, cutmix):
    labels, shares, theirs = torch.arange(3), [], []
    pure = torch.eye(3)[:, None, None].expand(3, 16, 20, 3)  # each class is one channel
    kinds = [v2.MixUp(alpha=mixup, num_classes=3)] if mixup else []
    transform = v2.RandomChoice(kinds + ([v2.CutMix(alpha=cutmix, num_classes=3)] if cutmix else []))
    torch.manual_seed(0)
    for key in range(1000):
        images, targets = masks.mixed(pure.clone(), labels, 3, mixup, cutmix, key)
        assert torch.allclose(images.mean((1, 2)), targets, atol=1e-5)
        shares.append(targets[0, 0].item())
        theirs.append(transform(pure.permute(0, 3, 1, 2), labels)[1][0, 0].item())
    assert np.allclose([np.mean(shares), np.std(shares)], [np.mean(theirs), np.std(theirs)], atol=0.04)


def test_mixing_follows_the_step_and_the_micro_batch(pictures):
    loader = train_loader(pictures, "augment.mixup=1")
    shares = [
        take(loader, [0, 95], step=step, micro_batch=micro_batch).targets[0, 0].item()
        for step, micro_batch in ((0, 0), (0, 1), (1, 0))
    ]
    assert len(set(shares)) == 3 and take(loader, [1, 94]).targets[0, 0] == shares[0]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", ["randaugment", "trivialaugment"])
def test_a_policy_is_torchvisions_with_the_samples_own_seed(name, channels):
    smooth, images = InterpolationMode.BILINEAR, noise(30, 9, 9, channels)
    strength = {"policy_ops": 3, "policy_magnitude": 20} if name == "randaugment" else {}
    theirs = v2.RandAugment(3, 20, interpolation=smooth) if strength else v2.TrivialAugmentWide(interpolation=smooth)
    before = torch.get_rng_state()
    results = Policy(AugmentConfig(policy=name, **strength), seed=4)(images, 2, np.arange(30))
    assert torch.equal(before, torch.get_rng_state()) and (results != images).flatten(1).any(1).sum() > 15
    for index, image in enumerate(images):
        torch.manual_seed(derive(4, Stream.POLICY, 2, index))
        assert np.array_equal(results[index].squeeze(2), theirs(Image.fromarray(image.squeeze(2).numpy())))


@pytest.mark.parametrize("mean", [0, 128])
def test_bgr_on_the_scale_of_255(pictures, mean):
    loader = train_loader(pictures, "data.channel_order=bgr", "data.scale=255", f"data.mean={mean}", "data.std=1")
    stored = np.array(Image.open(f"{pictures}/train/ant/000.png"), np.float32)
    assert np.array_equal(take(loader, [0]).inputs[0].permute(1, 2, 0), stored[..., ::-1] - mean)
    automatic = take(train_loader(pictures, "data.channel_order=bgr", "data.scale=255"), [0]).inputs
    assert torch.allclose(automatic.flip(1), take(train_loader(pictures), [0]).inputs, atol=1e-5)


def one_image(pixels, *overrides, epochs=60):
    """As the model gets it in each epoch, and in validation, in grey levels."""
    np.savez("set.npz", x_train=[pixels] * 2, y_train=[0, 1], x_val=[pixels], y_val=[0])
    config = load_config("data.source=set.npz", "data.mean=0", "data.std=1", "data.scale=255", *overrides)
    data = prepare_images(config, open_images(config), torch.device("cpu"), 2, InputDefaults(24))
    return [take(data.train, [0], epoch).inputs[0, 0].numpy() for epoch in range(epochs)], take(data.val, [0]).inputs[
        0, 0
    ].numpy()


@pytest.mark.parametrize("fit", ["crop", "pad", "stretch"])
@pytest.mark.parametrize(("stored", "size"), [((120, 120), "[32,96]"), ((60, 180), "[32,96]"), ((60, 180), "[96,32]")])
def test_training_and_validation_stretch_an_image_alike(fit, stored, size):
    def stretch(image):
        """The ramps rise alike along both axes, so their slopes tell."""
        middle = image[np.ix_(*(range(side // 2 - 3, side // 2 + 3) for side in image.shape))]
        return np.diff(middle, axis=0).mean() / np.diff(middle, axis=1).mean()

    ramps = np.add(*np.indices(stored)).astype(np.float32)
    settings = f"data.image_size={size}", "augment.preset=imagenet", "augment.flip=false", f"augment.fit={fit}"
    trained, validated = one_image(ramps, *settings, "data.scale=1", "augment.crop_scale=[0.1,0.3]")
    assert np.median(list(map(stretch, trained))) == pytest.approx(stretch(validated), rel=0.12)
    assert fit == "stretch" or stretch(validated) == pytest.approx(1, rel=0.05)


def test_padding_to_fit_is_pillows():
    pixels = noise(20, 40).numpy()
    validated = one_image(pixels, "data.image_size=16", "augment.fit=pad", epochs=0)[1]
    assert np.abs(validated - np.asarray(ImageOps.pad(Image.fromarray(pixels), (16, 16), Image.BILINEAR))).max() <= 1


@pytest.mark.parametrize(
    ("settings", "expected"), [(["augment.vflip=true"], [0, 4]), (["augment.rot90=true"], range(4))]
)
def test_vertical_flips_and_quarter_turns_come_about_equally(settings, expected):
    pixels = noise(6, 6).numpy()
    views = [np.rot90(own, turns) for own in (pixels, pixels[::-1]) for turns in range(4)]
    trained, validated = one_image(pixels, *settings, epochs=200)
    counts = np.bincount(
        [next(n for n, view in enumerate(views) if np.allclose(view, one)) for one in trained], minlength=8
    )
    assert np.flatnonzero(counts).tolist() == list(expected) and counts[list(expected)].min() > 140 / len(expected)
    assert np.allclose(validated, pixels)


@pytest.mark.parametrize("labels", [torch.eye(4)[:, :3], torch.tensor([[1.5], [-2], [40], [7]])])
def test_rows_of_targets_are_mixed_as_their_images_are(labels):
    levels = torch.eye(4).view(4, 1, 1, 4).repeat(1, 8, 8, 1)
    for key in range(8):
        images, targets = masks.mixed(levels.clone(), labels, 3, 1.0, 1.0, key)
        assert torch.allclose(targets, images.mean((1, 2)) @ labels, atol=1e-5)


def test_ones_own_transform_follows_the_seed_and_is_for_training_alone(messages):
    Path("mine.py").write_text(
        "import numpy\nfrom torchvision.transforms import v2\n"
        "def invert(): return v2.RandomInvert()\n"
        "def normalise(): return lambda image: image / 255\n"
        "def unseeded(): return lambda image: image + int(numpy.random.default_rng().integers(99))\n"
    )
    pixels = noise(6, 6).numpy()
    trained, validated = one_image(pixels, "augment.transform=mine:invert", epochs=12)
    assert {(np.allclose(one, pixels), np.allclose(one, 255 - pixels)) for one in trained} == {
        (True, False),
        (False, True),
    }
    again = one_image(pixels, "augment.transform=mine:invert", "data.workers=1", "data.resident_mb=0", epochs=12)[0]
    assert np.array_equal(trained, again) and np.allclose(validated, pixels) and "random numbers" not in messages.text
    with pytest.raises(UserError, match="the trainer resizes and normalises afterwards"):
        one_image(pixels, "augment.transform=mine:normalise")
    one_image(pixels, "augment.transform=mine:unseeded", epochs=0)
    assert "a random generator of its own" in messages.text
