"""The same pixels give the same run, whatever they are stored as."""

import hashlib
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainer
from support.formats import WRITERS, make_splits, opened, write_all
from support.runs import Run, Runs, config_for, difference, succeed, summary
from support.web import hub, serving
from trainer import RunError
from trainer.vision.formats import downloads

SPLITS = make_splits()
SHORT = ["train.steps=4", "data.image_size=32"]
STREAMED = "data.resident_mb=0"


@pytest.fixture(scope="module")
def locations(tmp_path_factory):
    return write_all(tmp_path_factory.mktemp("formats"), SPLITS)


@pytest.fixture(scope="module")
def reference(locations, tmp_path_factory):
    return trainer.fit(config_for(str(locations["folders"])), SHORT, f"run.dir={tmp_path_factory.mktemp('run')}").dir


@pytest.fixture(scope="module")
def on_two(locations, tmp_path_factory):
    cases = {
        name: Run(2, [f"data.source={path}", SHORT, STREAMED, "data.workers=2"]) for name, path in locations.items()
    }
    return Runs(tmp_path_factory.mktemp("two"), config_for(""), cases)


@pytest.mark.parametrize("name", WRITERS)
def test_the_pixels_and_labels_are_those_that_were_written(locations, name):
    sources = opened(locations[name])
    assert list(sources) == ["train", "val"]
    for source, (images, labels) in zip(sources.values(), SPLITS.values(), strict=True):
        by_class = np.argsort(labels, kind="stable")
        assert [source.classes[label] for label in source.labels] == [str(label) for label in labels[by_class]]
        assert np.array_equal([source.image(index) for index in range(len(source))], images[by_class])


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_each_source_trains_to_the_same_weights_on_any_layout(locations, reference, on_two, name):
    for number, layout in enumerate([[], [STREAMED, "data.workers=0"], [STREAMED, "data.workers=2"]]):
        run = trainer.fit(config_for(str(locations[name])), SHORT, layout, f"run.dir=run{number}")
        assert difference(reference, run.dir) == 0
        assert run.summary["val_loss"] == summary(reference)["val_loss"]
    assert difference(reference, on_two / name) < 1e-5
    assert summary(on_two / name)["val_samples"] == 13


@pytest.mark.slow
def test_a_set_on_the_hub(locations, reference):
    script = f"""
import datasets, trainer
datasets.config.USE_PARQUET_EXPORT = False  # that service is on another host
trainer.fit({config_for("team/digits")!r}, {SHORT!r}, "run.dir=run")
try:
    trainer.fit("data.source=absent/digits")
except trainer.UserError as error:
    print(error)
"""
    with serving(hub("team/digits", locations["parquet"])) as (address, _):
        env = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(Path("hf").resolve()), "HF_TOKEN": ""}
        done = succeed("-c", script, program=[sys.executable], env=env)
    assert difference(reference, "run") == 0
    assert "absent/digits does not exist here, and Hugging Face cannot give it" in done.stdout


@pytest.fixture
def small_cifar(locations, monkeypatch):
    content = locations["cifar"].read_bytes()
    sums = {"cifar-10-python.tar.gz": hashlib.md5(content).hexdigest()}
    monkeypatch.setitem(downloads.NAMED_SETS, "cifar10", replace(downloads.NAMED_SETS["cifar10"], md5_by_file=sums))
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda _: None))
    return content


def test_a_named_set_is_downloaded_once_and_a_broken_transfer_is_tried_again(small_cifar, reference):
    answers = iter([None, small_cifar[:-5], small_cifar])
    with serving(lambda *_: next(answers)) as (address, asked):
        settings = [config_for("cifar10"), SHORT, f"data.mirror={address}", "data.cache_dir=cache"]
        for folder in ("first", "second"):
            assert difference(reference, trainer.fit(settings, f"run.dir={folder}").dir) == 0
    assert asked == ["/cifar10/cifar-10-python.tar.gz"] * 3


def test_a_mirror_may_be_a_folder_and_its_copy_is_as_readable_as_the_cache(small_cifar):
    Path("mirror/cifar10").mkdir(parents=True)
    (original := Path("mirror/cifar10/cifar-10-python.tar.gz")).write_bytes(small_cifar)
    assert len(opened("cifar10", mirror=Path("mirror").absolute().as_uri(), cache_dir="cache")["train"]) == 48
    assert Path("cache/downloads/cifar10", original.name).stat().st_mode == original.stat().st_mode


def test_a_download_with_other_content_is_refused_and_not_kept(small_cifar):
    with serving(lambda *_: b"<html>") as (address, _), pytest.raises(RunError, match=r"checksum.*Put the file into"):
        opened("cifar10", mirror=address, cache_dir="cache")
    assert not list(Path("cache/downloads/cifar10").glob("*cifar*"))


def test_the_addresses_and_sums_are_those_that_torchvision_has():
    from torchvision import datasets

    for name, theirs in (("mnist", datasets.MNIST), ("fashion-mnist", datasets.FashionMNIST)):
        assert downloads.NAMED_SETS[name].md5_by_file == dict(theirs.resources)
        assert downloads.NAMED_SETS[name].address + "/" in theirs.mirrors
    for name, theirs in (("cifar10", datasets.CIFAR10), ("cifar100", datasets.CIFAR100)):
        [(file, md5)] = downloads.NAMED_SETS[name].md5_by_file.items()
        assert (f"{downloads.NAMED_SETS[name].address}/{file}", md5) == (theirs.url, theirs.tgz_md5)
    assert list(downloads.NAMED_SETS["fashion-mnist"].classes) == datasets.FashionMNIST.classes


def test_float_data_with_many_channels_reaches_the_model_with_its_precision():
    rng = np.random.default_rng(0)
    # A pressure near 100,000 and a trace gas near 1e-9: eight bits, or a careless formula, would flatten both.
    centres, spreads = np.array([1e5, 1e-9, -3, 0, 7]), np.array([2, 1e-11, 1, 300, 1e-3])
    images = (centres + spreads * rng.normal(size=(40, 6, 9, 5))).astype(np.float32)
    np.savez("set.npz", images=images, labels=np.arange(40) // 20)
    seen = []
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(270, 2))
    model.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]) if not module.training else None)
    settings = ["data.source=set.npz", "data.val=set.npz", "data.axes=nhwc", "train.batch_size=40", "train.steps=1"]
    data = trainer.fit(settings, model=model).config.data
    exact = images.astype(np.float64)
    assert np.allclose(data.std, exact.std((0, 1, 2)), rtol=1e-4, atol=0)
    expected = (exact - np.float32(data.mean)) / data.std
    assert np.allclose(seen[-1].permute(0, 2, 3, 1), expected, rtol=1e-6, atol=0) and abs(expected.mean()) < 0.01
