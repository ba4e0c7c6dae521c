"""What is done for speed, held to what the plain way gives."""

import io
import itertools
import platform
import resource
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as reference

import trainer
from support.formats import open_images
from support.groups import in_group
from support.images import write_folders
from support.nets import Net
from support.runs import BIN, command, config_for, difference, fit_all
from trainer.backend.allocator import keeping_freed_tensors
from trainer.data import Request
from trainer.data.threads import Threads
from trainer.engine import batch_size
from trainer.vision.decoding import decode
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images
from trainer.vision.transforms.geometry import random_box

MEAN, STD = [0.4, 0.5, 0.6], [0.5, 1.0, 0.25]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_folders(tmp_path_factory.mktemp("photos"), lambda i: (40 + 23 * i, 300 - 15 * i), train=16, val=3)


def test_the_fast_jpeg_decoder_gives_the_pixels_of_pillow():
    rng = np.random.default_rng(0)
    for sampling, progressive, mode in itertools.product((0, 1, 2), (False, True), ("RGB", "L")):
        for size in rng.integers(1, 70, (4, 2)):
            picture = Image.fromarray(rng.integers(0, 256, (*size, 3), dtype=np.uint8)).convert(mode)
            picture.save(file := io.BytesIO(), "JPEG", subsampling=sampling, progressive=progressive)
            assert np.array_equal(decode._by_simplejpeg(Image.open(file)), np.atleast_3d(Image.open(file)))


def test_real_photos_decode_as_in_pillow(real_data):
    for path in sorted((real_data / "flowers/val").rglob("*.jpg")):
        assert np.array_equal(decode.decode(str(path)), np.asarray(Image.open(path)))


# torchvision resizes tensors by torch and pictures by Pillow. Those two clip a bicubic overshoot differently.
@pytest.mark.parametrize(
    ("interpolation", "kind", "grey_levels"),
    [("bilinear", reference.to_image, 0), ("bicubic", reference.to_image, 0), ("bilinear", Image.Image.copy, 1)],
)
@pytest.mark.parametrize("size", [24, 96], ids=["by the batch", "one by one in threads"])
def test_training_batches_are_those_of_torchvision(photos, size, interpolation, kind, grey_levels):
    settings = {"source": str(photos), "image_size": size, "mean": MEAN, "std": STD, "interpolation": interpolation}
    config = trainer.load_config({"data": settings | {"workers": 0}})
    splits = open_images(config, packing="wanted")
    loader = prepare_images(config, splits, torch.device("cpu"), 3, InputDefaults()).train
    [batch], flips = loader.batches([Request(5, np.arange(16))]), []
    for index, draws in enumerate(loader.reader.geometry.draws(0, 5, np.arange(16))):
        image = Image.open(splits.train.name(index))
        box = random_box(image.height, image.width, (0.08, 1), draws)
        crop = reference.resized_crop(kind(image), *box, [size, size], InterpolationMode(interpolation))
        expected = reference.normalize(reference.to_image(crop) / 255, MEAN, STD)
        gaps = [
            (batch.inputs[index] - each).abs().amax((1, 2)) * torch.tensor(STD) for each in (expected, expected.flip(2))
        ]
        flips.append(bool(gaps[1].max() < gaps[0].max()))
        assert 255 * gaps[flips[-1]].max() < grey_levels + 0.01
    assert 3 < sum(flips) < 13


def test_image_threads_leave_the_model_its_own_threads():
    before, values, seen = torch.get_num_threads(), torch.arange(1 << 20), []
    torch.set_num_threads(2)
    try:
        with closing(Threads(2)) as threads:
            for _ in range(3):
                assert values.sum() == len(values) * (len(values) - 1) // 2
                threads.map(seen.append, 5)
        assert torch.get_num_threads() == 2 and sorted(seen) == sorted([*range(5)] * 3)
    finally:
        torch.set_num_threads(before)


def test_one_by_one_gives_the_very_values_of_the_batch(photos, monkeypatch):
    config = trainer.load_config(f"data.source={photos}", "data.image_size=[60,70]", "data.channel_order=bgr")

    def inputs():
        loader = prepare_images(config, open_images(config), torch.device("cpu"), 2, InputDefaults()).train
        return next(loader.batches([Request(0, np.arange(16))])).inputs

    fast = inputs()
    monkeypatch.setattr("trainer.vision.transforms.augment.LEAST_VALUES_FOR_THREADS", 1 << 30)
    assert torch.equal(fast, inputs())


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_tensors_are_used_again_without_page_faults():
    def page_faults():
        for _ in range(12):  # until the heap has settled
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            torch.ones(40 << 20, dtype=torch.uint8)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    with keeping_freed_tensors():
        assert page_faults() < 10


def test_channels_last_is_kept_from_a_layer_that_it_would_corrupt_memory_in(pictures, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 3, 1, stride=2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[1].register_forward_pre_hook(lambda _, inputs: formats.add(inputs[0].is_contiguous()))
    formats, settings = set(), [config_for(pictures), "train.steps=1"]
    trainer.fit(settings, model=model)
    assert formats == {True}
    with pytest.raises(trainer.UserError, match="corrupts memory when it trains 1 in channels_last"):
        trainer.fit(settings, "backend.channels_last=true", model=model)


def test_ddp_sends_gradients_once_a_step(pictures, tmp_path):
    def work():
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        sent, build = [], nn.parallel.DistributedDataParallel.__init__

        def counting(self, module, *arguments, **options):
            build(self, module, *arguments, **options)
            if isinstance(module, Net):
                self.register_comm_hook(None, lambda state, bucket: sent.append(1) or allreduce_hook(state, bucket))

        nn.parallel.DistributedDataParallel.__init__ = counting
        trainer.fit(config_for(pictures), "train.steps=3", "train.micro_batch_size=2", f"run.dir={tmp_path / 'run'}")
        return len(sent)

    assert in_group(2, work, fresh=True) == 3


def test_an_automatic_micro_batch_fits_memory_and_is_kept_on_resume(pictures, monkeypatch, messages):
    base = [config_for(pictures), "model.name=mlp", "train.micro_batch_size=auto", "train.steps=4"]
    with monkeypatch.context() as patch:
        patch.setattr(batch_size, "usable_memory", lambda: batch_size.LIBRARIES + 1_750_000)
        small = trainer.fit(base, "run.dir=small")
    assert small.config.train.micro_batch_size == 4 and "A micro-batch of 16 would not fit" in messages.text
    assert difference(small.dir, trainer.fit(base, "train.micro_batch_size=4").dir) == 0
    assert trainer.fit(base, "run.dir=small", "train.steps=5").config.train.micro_batch_size == 4
    assert trainer.fit(base, "run.dir=large").config.train.micro_batch_size == 16


@pytest.mark.slow
def test_a_compiled_run_is_the_same_run_and_compiles_once(pictures, tmp_path):
    base = [config_for(pictures), "train.steps=7"]
    layouts = ("ddp", "zero2")
    cases = {name: [f"backend/{name}", "backend.compile=true"] for name in layouts}

    def work():
        from torch._dynamo import config
        from torch._dynamo.utils import counters

        config.error_on_recompile = True
        return fit_all(1, tmp_path, base, cases), counters["stats"]["unique_graphs"]

    folders, graphs = in_group(2, work, fresh=True)
    eager = trainer.fit(base).dir
    assert graphs >= len(layouts)
    for name, folder in folders.items():
        assert difference(eager, folder) < 1e-5, name


@pytest.mark.slow
def test_a_missing_compiler_is_named():
    missing = {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(Path("inductor").absolute())}
    done = command(
        "train", "digits", "backend.compile=true", "backend.device=cpu", program=[BIN / "trainer"], env=missing
    )
    assert done.returncode == 2 and "C++ compiler" in done.stderr and "Traceback" not in done.stderr
