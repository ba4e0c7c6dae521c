"""A start that does not wait for every image, decoding on the device, and the cache's limit."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import trainer
from support.formats import open_images
from support.groups import in_group
from support.images import write_folders
from support.runs import answer, config_for, cut_at, difference, in_this_process, summary
from trainer import UserError, load_config
from trainer.data import Request, unreadable
from trainer.storage.cache import release_all
from trainer.vision import encoded
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images

BROKEN = ["set/train/ant/003.png", "set/train/cow/050.png", "set/val/bee/004.png"]
LAZY = ["data.screen=lazy", "data.max_unreadable=0.05", "backend.exact=true", "checkpoint.every_steps=4"]


@pytest.fixture
def broken(pictures):
    shutil.copytree(pictures, "set")
    for path in BROKEN:
        os.truncate(path, 60)
    return config_for("set")


def test_without_unreadable_images_it_is_the_screened_run(pictures):
    for mode in ("true", "lazy"):
        trainer.fit(config_for(pictures), f"data.screen={mode}", f"run.dir={mode}", f"data.cache_dir={mode}-cache")
    assert summary("true")["weights_sha256"] == summary("lazy")["weights_sha256"]


@pytest.mark.parametrize("augment", ["cifar", "imagenet"])
def test_unreadable_images_give_one_run_on_any_layout_and_are_reported(broken, augment, messages):
    settings = broken, LAZY, f"augment.preset={augment}", "checkpoint.keep=9"
    first = trainer.fit(*settings, "run.dir=one").summary
    assert (first["train_samples"], first["val_samples"], first["unreadable_samples"]) == (96, 22, 3)
    assert [one["name"] for one in json.loads(Path("one/unreadable.json").read_text())] == BROKEN
    assert all(path in messages.text for path in BROKEN)
    cut_at(8, Path("one"), "cut")
    others = "backend.strategy=zero2", "data.pack=false", "data.resident_mb=0", "data.workers=1"
    second = in_group(2, lambda: trainer.fit(*settings, *others, "run.dir=cut").summary)
    assert all(second[key] == first[key] for key in ("weights_sha256", "val_loss", "unreadable_samples"))
    Path(BROKEN[2]).unlink()
    assert answer("eval", "one")["val_loss"] == pytest.approx(first["val_loss"])


def test_a_stand_in_brings_its_own_label(broken):
    config = load_config(broken, LAZY, "augment.pad=0", "augment.flip=false")
    loader = prepare_images(config, open_images(config), torch.device("cpu"), 1, InputDefaults()).train
    [batch] = loader.batches([Request(0, np.arange(96))])
    assert len(batch.replaced) == 2
    for row in batch.replaced:
        [other] = [n for n in range(96) if n != row and torch.equal(batch.inputs[n], batch.inputs[row])]
        assert batch.targets[row] == batch.targets[other]


def test_past_the_limit_the_run_stops_and_can_go_on(broken):
    with pytest.raises(UserError, match=r"2 train images cannot be read, and data.max_unreadable allows 1"):
        trainer.fit(broken, LAZY, "data.max_unreadable=0.01", "run.dir=run")
    trainer.fit(broken, LAZY, "run.dir=run"), trainer.fit(broken, LAZY, "run.dir=whole")
    assert difference("run", "whole") == 0


def test_auto_is_lazy_for_a_large_set_and_a_run_keeps_its_mode(pictures, monkeypatch):
    assert trainer.fit(config_for(pictures), "train.steps=2", "run.dir=old").config.data.screen is True
    monkeypatch.setattr(unreadable, "_MOST_SCREENED", 50)
    assert trainer.fit(config_for(pictures), "train.steps=3", "run.dir=old").config.data.screen is True
    read, original = set(), encoded.EncodedSource.image
    monkeypatch.setattr(
        encoded.EncodedSource, "image", lambda self, index: read.add(self.name(index)) or original(self, index)
    )
    new = trainer.fit(config_for(pictures), "train.steps=1", "data.mean=0.5", "data.std=0.2", "data.cache_dir=cache")
    assert new.config.data.screen == "lazy" and len([name for name in read if "/train/" in name]) < 24


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        pytest.param(
            "cuda",
            marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")],
        ),
    ],
)
def test_decoding_on_the_device_gives_the_hosts_crops_to_within_rounding(device, tmp_path):
    for number, path in enumerate(write_folders(tmp_path / "set", train=9).rglob("*.png")):
        Image.open(path).resize((90, 60), Image.BICUBIC).save(path, "JPEG" if number else "PNG", subsampling=0)
    found = []
    for where in ("host", "device"):
        settings = (
            "data.image_size=24",
            "augment.preset=imagenet",
            "data.holdout=0",
            "data.mean=0",
            "data.std=1",
            "data.scale=255",
        )
        config = load_config("data.source=set", settings, f"data.decode={where}", "data.workers=1")
        loader = prepare_images(config, open_images(config), torch.device(device), 1, InputDefaults()).train
        found += [batch.inputs for batch in loader.batches([Request(0, np.arange(9))])]
    assert 0 < (found[0] - found[1]).abs().max() <= (1 if device == "cpu" else 4)


def test_the_cache_evicts_what_was_least_recently_used_and_is_not_in_use(pictures):
    def train(name, *more):
        trainer.fit(
            config_for(shutil.copytree(pictures, name)),
            "train.steps=1",
            "data.cache_dir=cache",
            *more,
            f"run.dir=run-{name}",
        )
        return {entry["name"] for entry in answer("cache", "data.cache_dir=cache", "--json")["entries"]}

    release_all()
    Path("cache/packs/mine").mkdir(parents=True), Path("cache/downloads/mnist").mkdir(parents=True)
    first = train("a")
    second = train("b") - first
    one_set = sum(path.stat().st_size for name in first for path in Path("cache", name).iterdir())
    kept = train("c", f"data.cache_mb={2.2 * one_set / 2**20}")
    assert second < kept and first - kept
    assert sum(path.stat().st_size for name in kept for path in Path("cache", name).iterdir()) <= 2.2 * one_set
    open_images(load_config("data.source=b", "data.cache_dir=cache"), packing="wanted")
    left = answer("cache", "data.cache_dir=cache", "--clear", "--json")["entries"]
    assert {entry["name"] for entry in left} == second and all(entry["in_use"] for entry in left)
    release_all()
    assert in_this_process("cache", "data.cache_dir=cache", "--clear")[1].splitlines()[-1].startswith("0.0 of")
    assert sorted(map(str, Path("cache").glob("*/*"))) == ["cache/downloads/mnist", "cache/packs/mine"]
