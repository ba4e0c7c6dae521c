"""Broken images are left out in the same way everywhere, and the work before training is done once a node."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import trainer
from support.formats import opened
from support.groups import in_group
from support.images import write_folders
from support.runs import config_for, cut_at, difference, summary, untimed_rows
from trainer import UserError
from trainer.data import files
from trainer.vision import encoded

BROKEN = {"train/bee/004.png": "truncated", "val/ant/003.png": "it is empty"}
SHORT = ["train.steps=6", "checkpoint.every_steps=3"]
STREAMED = ["data.resident_mb=0", "data.workers=1"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """Holds `broken`, `clean` with those files deleted, `worse` with three more, and a run on `clean`."""
    root = tmp_path_factory.mktemp("unreadable")
    write_folders(root / "broken", train=97, val=10)
    for name, reason in BROKEN.items():
        path = root / "broken" / name
        path.write_bytes(path.read_bytes()[: 200 if reason == "truncated" else 0])
    for copy in ("clean", "worse"):
        shutil.copytree(root / "broken", root / copy)
    for name in BROKEN:
        (root / "clean" / name).unlink()
    for path in sorted((root / "worse/train/cow").iterdir())[:3]:
        path.write_text("<html>")
    trainer.fit(config_for(str(root / "clean")), SHORT, f"run.dir={root / 'reference'}")
    return root


@pytest.mark.parametrize("layout", [[], STREAMED])
def test_the_run_is_the_one_without_those_files_and_lists_them(root, layout, messages):
    run = trainer.fit(config_for(str(root / "broken")), SHORT, layout)
    assert difference(root / "reference", run.dir) == 0 and untimed_rows(run.dir) == untimed_rows(root / "reference")
    assert [run.summary[f"{kind}_samples"] for kind in ("train", "val", "unreadable")] == [96, 9, 2]
    listed = json.loads(Path(run.dir, "unreadable.json").read_text())
    for (name, reason), image in zip(BROKEN.items(), listed, strict=True):
        assert image["name"].endswith(name) and reason in image["reason"] and name in messages.text


def test_deleting_the_broken_files_does_not_hinder_a_resume(root):
    folder = cut_at(3, trainer.fit(config_for(str(root / "broken")), SHORT).dir, "cut")
    trainer.fit(config_for(str(root / "clean")), SHORT, f"run.dir={folder}")
    assert difference(root / "reference", folder) == 0 and not Path(folder, "unreadable.json").exists()


def test_past_the_stated_share_the_run_stops_before_it_writes(root):
    with pytest.raises(UserError, match=r"(?s)More than 1 of the 97 images.*004.png: .*truncated.*max_unreadable"):
        trainer.fit(config_for(str(root / "worse")), "run.dir=run")
    with pytest.raises(UserError, match="More than 0 of"):
        opened(root / "broken", max_unreadable=0)
    assert not Path("run").exists() and len(opened(root / "worse", max_unreadable=0.04)["train"]) == 93


@pytest.mark.parametrize("layout", [[], STREAMED])
def test_without_the_screen_the_first_broken_image_stops_the_run(root, layout):
    with pytest.raises(UserError, match=r"^Cannot read \S+/train/bee/004.png: .*truncated"):
        trainer.fit(config_for(str(root / "broken")), "data.screen=false", "data.mean=0", "data.std=1", layout)


def test_a_later_start_reads_only_what_is_new_changed_or_broken(root, monkeypatch):
    shutil.copytree(root / "broken", "set")
    opened("set", cache_dir="cache")
    read, examine = [], encoded.EncodedSource.examine
    monkeypatch.setattr(encoded.EncodedSource, "examine", lambda own, at: read.append(own.name(at)) or examine(own, at))
    shutil.copy("set/train/ant/000.png", "set/train/ant/new.png")
    shutil.copy("set/train/ant/000.png", "set/train/bee/004.png")
    Path("set/train/cow/002.png").write_text("was sound")
    assert len(opened("set", cache_dir="cache")["train"]) == 97
    assert read == [f"set/{name}.png" for name in ("train/ant/new", "train/bee/004", "train/cow/002", "val/ant/003")]
    for path in Path("cache").rglob("*.npy"):
        path.write_bytes(path.read_bytes()[:140])
    assert len(opened("set", cache_dir="cache")["train"]) == 97


def test_a_cache_that_cannot_be_written_is_reported_and_costs_only_time(root, messages):
    Path("file").touch()
    assert len(opened(root / "broken", cache_dir="file/cache")["train"]) == 96
    assert "Cannot write the cache" in messages.text


def test_a_signal_ends_the_preparation(root, monkeypatch):
    stamp_of = files.stamp_of
    monkeypatch.setattr(files, "stamp_of", lambda path: os.kill(os.getpid(), signal.SIGUSR1) or stamp_of(path))
    with pytest.raises(trainer.Stopped):
        trainer.fit(config_for(str(root / "clean")), "run.dir=run")
    assert not Path("run").exists()


@pytest.mark.slow
def test_on_two_processes(root, tmp_path):
    def attempt(source, name, *overrides):
        try:
            trainer.fit(config_for(source), SHORT, *overrides, f"run.dir={tmp_path / name}")
        except UserError as error:
            (tmp_path / f"{name}-error-{os.environ['RANK']}").write_text(str(error))

    def work():
        from trainer.vision import encoded

        listing, rank = encoded.Files.__init__, os.environ["RANK"]

        def noting(*arguments):
            with (tmp_path / "listings").open("a") as file:
                file.write(rank)
            time.sleep(pause)
            listing(*arguments)

        attempt(str(root / "broken"), "zero3", "backend/zero3", STREAMED)
        attempt(str(root / "worse"), "worse")
        encoded.Files.__init__, pause = noting, 3.5
        attempt(str(root / "broken"), "slow", "backend.timeout_seconds=6")
        # Working folders of their own make the processes two nodes.
        os.chdir(root / ("broken" if rank == "0" else "clean"))
        pause = 0
        attempt(".", "nodes")
        encoded.Files.__init__ = listing
        os.chdir(root / ("broken" if rank == "0" else "worse"))
        attempt(".", "one-node-fails")
        attempt(".", "nodes-differ", "data.max_unreadable=0.5")

    def errors(name):
        [message] = {(tmp_path / f"{name}-error-{rank}").read_text() for rank in range(2)}
        return message

    in_group(2, work, fresh=True)
    for name in ("zero3", "slow", "nodes"):
        assert difference(root / "reference", name) < 1e-5 and summary(name)["val_samples"] == 9
    listings = Path("listings").read_text()
    assert (listings[:2], sorted(listings[2:])) == ("00", list("0011"))  # a training and a validation split each
    assert errors("worse").startswith("More than 1 of the 97")
    assert "(process 1): More than 1 of the 97" in errors("one-node-fails")
    assert errors("nodes-differ").startswith("Process 1 finds other data")
