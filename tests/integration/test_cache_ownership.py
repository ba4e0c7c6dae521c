"""The cache removes only what it wrote, and is never read as data."""

import shutil
import zipfile
from pathlib import Path

import pytest

import trainer
from support.formats import opened
from support.images import write_folders
from support.runs import answer, contents
from support.shards import write_shards

RUN = ["model.name=mlp", "train.steps=2", "train.batch_size=8", "log.report=false"]
HASH = "0123456789abcdef"
THEIRS = [
    *(f"{kind}/{HASH}/notes.txt" for kind in ("packs", "s3", "screened", "unpacked", "indexes", "arrow", "shards")),
    *(f"shards/{name}" for name in (f"{HASH}.tar", "0001.tar", ".lock", ".in_use")),
    *("arrow/.lock", "arrow/parquet/mine.arrow", "arrow.evicted1/.lock", "downloads/mnist/mine.gz"),
]


def put(root, names):
    for name in names:
        (path := Path(root, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"theirs" * 10_000)


def fill(cache):
    """Runs that write into every kind of entry that needs no store."""
    folders = write_folders(Path("folders"), train=24, val=6)
    with zipfile.ZipFile("set.zip", "w") as archive:
        for path in folders.rglob("*.png"):
            archive.write(path)
    tars, parquet = write_shards("tars", [12] * 4), write_shards("parquet", [12] * 2, "parquet")
    for number, source in enumerate(["set.zip", parquet, f"{tars} data.stream=true"]):
        trainer.fit(RUN, f"data.source={source}".split(), f"data.cache_dir={cache}", f"run.dir=run{number}")


def test_clearing_and_eviction_leave_other_peoples_files_in_folders_named_like_ours():
    put("cache", THEIRS)
    before = contents("cache")
    fill("cache")
    kinds = {entry["name"].partition("/")[0] for entry in answer("cache", "data.cache_dir=cache", "--json")["entries"]}
    assert kinds == {"packs", "screened", "unpacked", "indexes", "arrow", "shards"}
    trainer.fit(RUN, "data.source=folders", "data.cache_dir=cache", "data.cache_mb=0.001", "run.dir=evicts")
    assert before.items() <= contents("cache").items()
    answer("cache", "data.cache_dir=cache", "--clear", "--json")
    assert contents("cache") == before


def test_a_file_that_someone_puts_into_an_entry_stays():
    fill("cache")
    put("cache", [f"{entry.relative_to('cache')}/my-notes.txt" for entry in Path("cache").glob("*/*")])
    theirs = {path: content for path, content in contents("cache").items() if path.name == "my-notes.txt"}
    answer("cache", "data.cache_dir=cache", "--clear", "--json")
    assert contents("cache") == theirs and len(theirs) >= 6


def test_a_users_own_shards_survive_streaming_through_a_small_cache_around_them():
    write_shards("data/shards", [12] * 6, name="0")
    before = contents("data")
    settings = [*RUN, "data.source=data", "data.stream=true", "data.cache_dir=data", "data.cache_mb=0.1"]
    summaries = [trainer.fit(settings, f"run.dir={name}").summary for name in "ab"]
    assert [one["train_samples"] + one["val_samples"] for one in summaries] == [72, 72]
    answer("cache", "data.cache_dir=data", "--clear", "--json")
    assert contents("data") == before


@pytest.mark.parametrize("cache", ["photos", "photos/cache", "photos/ant/cache"])
def test_a_cache_within_the_source_is_not_read_as_data(cache, messages):
    shutil.move(write_folders(Path("made"), train=30) / "train", "photos")
    fill(cache)
    messages.clear()
    splits = opened("photos", f"data.cache_dir={cache}", "data.holdout=0")
    assert len(splits["train"]) == 30 and splits["train"].classes == ["ant", "bee", "cow"]
    assert "hold no images" not in messages.text
