"""Resizing, cropping and normalising, against torchvision's."""

import numpy as np
import pytest
import torch
from torchvision import datasets, transforms

from support.formats import open_images
from support.images import save, write_folders
from trainer import UserError, load_config
from trainer.data.sampler import Request
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images
from trainer.vision.transforms.geometry import Geometry, random_box


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("photos"), lambda i: (30 + 7 * i, 90 - 5 * i), train=12, val=6)


def prepare(source, *overrides):
    config = load_config(f"data.source={source}", *overrides)
    return prepare_images(config, open_images(config), torch.device("cpu"), 2, InputDefaults(24))


def take(loader, indices, epoch=0):
    [batch] = loader.batches([Request(epoch, np.array(indices))])
    return batch


@pytest.mark.parametrize(
    ("preset", "steps"),
    [("none", [transforms.Resize((28, 28))]), ("imagenet", [transforms.Resize(32), transforms.CenterCrop(28)])],
)
def test_validation_images_are_within_one_grey_level_of_torchvision(photos, preset, steps):
    mean, std = [0.4, 0.5, 0.6], [0.5, 1.0, 0.25]
    data = prepare(photos, f"augment.preset={preset}", "data.image_size=28", f"data.mean={mean}", f"data.std={std}")
    pipeline = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(mean, std)])
    images, labels = torch.utils.data.default_collate(list(datasets.ImageFolder(photos / "val", pipeline)))
    batch = take(data.val, range(6))
    assert torch.equal(batch.targets, labels)
    assert ((batch.inputs - images) * torch.tensor(std).view(3, 1, 1) * 255).abs().max() < 1.01


def test_auto_keeps_a_small_uniform_set_as_it_is_and_resident(pictures):
    data = prepare(pictures)
    assert (data.resolved["data.image_size"], data.resolved["augment"]["preset"]) == (12, "none")
    assert data.train.resident.dtype == torch.uint8
    inputs = take(data.train, range(96)).inputs
    assert inputs.mean((0, 2, 3)).abs().max() < 1e-3 and (inputs.std((0, 2, 3)) - 1).abs().max() < 1e-3


def test_auto_gives_photos_the_model_size_and_random_crops(photos):
    resolved = prepare(photos).resolved
    assert (resolved["data.image_size"], resolved["augment"]["preset"]) == (24, "imagenet")


def test_one_colour_image_among_grey_ones_makes_three_channels(tmp_path):
    for index in range(600):
        save(tmp_path / f"set/{index % 2}/{index:03}.png", np.full((2, 2), index % 256, np.uint8))
    assert prepare("set", "data.holdout=0").resolved["data.channels"] == 1
    save(tmp_path / "set/1/599.png", np.zeros((2, 2, 3), np.uint8))
    assert prepare("set", "data.holdout=0").resolved["data.channels"] == 3


@pytest.mark.parametrize("shape", [(300, 400), (500, 20)])
def test_random_boxes_are_spread_like_those_of_torchvision(shape):
    geometry = Geometry((8, 8), 3, crop_scale=(0.08, 1.0))
    own = np.array([random_box(*shape, (0.08, 1.0), draws) for draws in geometry.draws(0, 0, np.arange(3000))])
    torch.manual_seed(0)
    get_params = transforms.RandomResizedCrop.get_params
    theirs = np.array([get_params(torch.empty(shape), (0.08, 1.0), (3 / 4, 4 / 3)) for _ in range(3000)])
    assert (own[:, :2] >= 0).all() and (own[:, :2] + own[:, 2:] <= shape).all()
    assert np.allclose(own.mean(0), theirs.mean(0), rtol=0.06, atol=0.5)
    assert np.allclose(own.std(0), theirs.std(0), rtol=0.1, atol=0.5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.mean=[0.1,0.2]", "2 values for 3 channels"),
        ("data.std=58", "Divide"),
        ("data.channels=2", "cannot be made"),
    ],
)
def test_settings_that_do_not_fit_the_images(pictures, override, message):
    with pytest.raises(UserError, match=message):
        prepare(pictures, override)
