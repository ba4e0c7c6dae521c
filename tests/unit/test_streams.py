"""Shards that are read as they are needed: each sample once, in one order, within the cache's limit."""

import json
import os
import tarfile
import threading
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest

from support.formats import write_tar
from support.shards import batches, image_of, streamed, write_shards
from support.web import serving
from trainer import RunError, UserError
from trainer.data import Request
from trainer.data.formats.tar_members import samples_in
from trainer.data.sampler import ShardSampler
from trainer.storage.shard_cache import ShardCache

SHARD = 30_720  # bytes of a tar of 12 samples
EPOCH = "train.epochs=1"


def numbers(*arguments, **options):
    return [number for own, _ in batches(*arguments, **options) for number in own]


@pytest.fixture
def server():
    """The URL of set/, and a function that counts each file's fetches since its last call."""
    with serving(lambda path, _: Path(f"set{path}").read_bytes() if Path(f"set{path}").is_file() else None) as (
        url,
        asked,
    ):

        def fetches():
            counts = Counter(asked.fetched)
            asked.fetched.clear()
            return counts

        yield url, fetches


def test_any_order_has_each_sample_once_and_a_shard_in_one_stretch_of_steps():
    rng = np.random.default_rng(0)
    for _ in range(100):
        counts, batch, lanes = (
            rng.integers(1, 30, rng.integers(30, 60)),
            int(rng.integers(1, 20)),
            int(rng.integers(1, 5)),
        )
        order = (sampler := ShardSampler(0, counts, batch, lanes)).epoch_order(0)
        assert sorted(order) == list(range(counts.sum())) and order.tolist() != sampler.epoch_order(1).tolist()
        shards = np.repeat(np.arange(len(counts)), counts)[order[: len(order) // batch * batch]]
        for shard in np.unique(shards):
            assert np.diff(np.flatnonzero(shards == shard) // batch).max(initial=0) <= 1


@pytest.mark.parametrize(
    ("kind", "counts"),
    [
        ("tar", [12] * 11 + [4]),
        ("tar", [5, 19, 0, 12, 9, 30, 1, 20]),
        ("tar.gz", [12] * 8),
        ("parquet", [20, 7, 13, 24]),
    ],
)
def test_each_sample_comes_once_an_epoch_with_its_label(kind, counts):
    found = list(batches(write_shards("set", counts, kind), "train.epochs=2"))
    assert all([number % 3 for number in own] == labels for own, labels in found)
    first, second = (
        [number for own, _ in half for number in own] for half in (found[: len(found) // 2], found[len(found) // 2 :])
    )
    assert sorted(first) == sorted(second) == list(range(sum(counts))) and first != second


def test_the_order_follows_from_the_seed_and_the_step_alone():
    write_shards("set", [12] * 40)
    order = numbers("set", EPOCH)
    for settings in (["data.cache_mb=0.07", "data.cache_dir=small"], ["data.workers=2"], ["train.micro_batch_size=2"]):
        assert numbers("set", EPOCH, *settings) == order
    assert numbers("set", EPOCH, start=17) == order[17 * 8 :] and numbers("set", EPOCH, "seed=1") != order
    assert numbers("set", EPOCH, rank=1, processes=2) == np.reshape(order, (-1, 2, 4))[:, 1].ravel().tolist()


def test_a_set_ten_times_the_cache_stays_within_it_and_is_fetched_once(server, monkeypatch):
    url, fetches = server
    write_shards("set", [12] * 80)
    source, limit, sizes, reserve = f"{url}/train-{{000..079}}.tar", 8 * SHARD, [], os.ftruncate

    def watched(descriptor, size):
        reserve(descriptor, size)
        sizes.append(
            sum(
                entry.stat().st_size
                for entry in os.scandir(Path(f"/proc/self/fd/{descriptor}").resolve().parent)
                if entry.name[0] != "."
            )
        )

    monkeypatch.setattr(os, "ftruncate", watched)
    settings = EPOCH, f"data.cache_mb={limit / 2**20}"
    assert sorted(numbers(source, *settings)) == list(range(960))
    counts = fetches()  # three more are probed at the start
    assert len(counts) == 80 and counts.total() <= 83 and limit / 2 < max(sizes) <= limit
    for rank in (0, 1):
        numbers(source, *settings, f"data.cache_dir=node{rank}", rank=rank, processes=2)
    assert fetches().total() <= 80 + 2 * 3 + 1
    numbers(source, *settings, "data.cache_dir=resumed", start=108)
    assert fetches().total() <= 8 + 4 + 3


def test_a_cache_that_is_too_small_costs_time_or_is_refused(messages):
    write_shards("set", [12] * 8)
    assert numbers("set", EPOCH, "data.cache_mb=0.03", "data.cache_dir=one") == numbers("set", EPOCH)
    assert "Raise data.cache_mb to" in messages.text
    with pytest.raises(RunError, match=r"Raise data\.cache_mb"):
        numbers("set", "data.cache_mb=0.01", "data.cache_dir=none")


def test_a_killed_download_is_fetched_again():
    cache = ShardCache(Path("shards"), 100)
    with pytest.raises(KeyboardInterrupt):
        cache.opened("a", 4, lambda *_: (_ for _ in ()).throw(KeyboardInterrupt), True, threading.Event())
    descriptor = cache.opened("a", 4, lambda file, _: file.write(b"half"), True, threading.Event())
    [path] = Path("shards").glob("*.tar")
    path.rename(path.with_suffix(".draft"))
    os.close(descriptor)
    assert os.pread(cache.opened("a", 4, lambda file, _: file.write(b"full"), True, threading.Event()), 9, 0) == b"full"


def test_shards_that_are_sorted_by_class_are_mixed_more_and_give_all_their_classes(messages):
    found = list(batches(write_shards("set", [12] * 20, label=lambda number: number // 20), EPOCH))
    assert all([number // 20 for number in own] == labels for own, labels in found)
    assert np.mean([len(set(labels)) for _, labels in found]) > 5 and "sorted by class" not in messages.text
    found = list(batches("set", EPOCH, "data.mix_shards=2"))
    assert max(len(set(labels)) for _, labels in found) <= 4 and "sorted by class" in messages.text
    messages.clear()
    assert streamed(write_shards("mixed", [12] * 20))[1].classes == ["0", "1", "2"] and "sorted" not in messages.text


def test_classes_that_a_few_shards_leave_in_doubt_are_read_from_all():
    def label(number):
        return {3: "rare", 100: "rarer"}.get(number, "ab"[number % 2])

    assert streamed(write_shards("set", [12] * 20, label=label))[1].classes == ["a", "b", "rare", "rarer"]


def test_what_a_few_shards_did_not_show_is_reported_and_screening_reads_it():
    write_shards("set", [12] * 3 + [11, 13] + [12] * 15)
    data = streamed("set")[1]
    list(data.train.batches([Request(0, np.arange(start, start + 8)) for start in range(0, 240, 8)]))
    assert sorted(name[-11:] for name in data.train.unreadable) == ["003.tar[11]", "004.tar[12]"]
    assert sorted(numbers("set", EPOCH, "data.screen=true")) == list(range(240))
    write_shards("other", [12] * 20, label=lambda number: 3 if number == 40 else number % 3)
    with pytest.raises(UserError, match=r"003.tar\[4\] has the label 3.*data.screen=true"):
        numbers("other", EPOCH)
    assert len(streamed("other", "data.screen=true")[1].classes) == 4


def test_labels_in_json_with_names_tags_or_values():
    Path("set").mkdir()
    for shard in range(2):
        facts = {
            n: {"label": "ab"[n % 2], "age": n / 4, "tags": ["x", "y"][: 1 + n % 2]}
            for n in range(8 * shard, 8 * shard + 8)
        }
        files = {
            f"d/{n}.{end}": content
            for n, own in facts.items()
            for end, content in (("json", json.dumps(own).encode()), ("png", image_of(n)))
        }
        write_tar(Path(f"set/{shard}.tar"), files)
    for column, expected in (
        (None, lambda n: n % 2),
        ("json.age", lambda n: [n / 4]),
        ("json.tags", lambda n: [1, n % 2]),
    ):
        assert all(
            list(map(expected, own)) == labels for own, labels in batches("set", EPOCH, {"data": {"labels": column}})
        )
    features = datasets.Features({"img": datasets.Image(), "kind": datasets.ClassLabel(names=["z", "y", "x"])})
    datasets.Dataset.from_dict(
        {"img": list(map(image_of, range(8))), "kind": [n % 3 for n in range(8)]}, features
    ).to_parquet("a.parquet")
    [(own, labels)] = batches("a.parquet", EPOCH)
    assert streamed("a.parquet")[1].classes == ["z", "y", "x"] and [n % 3 for n in own] == labels


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_is_read_as_tarfile_reads_it(form):
    folder = Path("long" * 20, "läng" * 10)
    folder.mkdir(parents=True)
    for number, size in enumerate((0, 1, 511, 512, 513)):
        for ending in ("cls", "Seg.PNG"):
            (folder / f"{number}.{ending}").write_bytes(bytes(size))
    (folder / "._0.cls").touch(), (folder / "link.cls").symlink_to("0.cls")
    with tarfile.open("a.tar", "w", format=form) as archive:
        archive.add(folder)
    with tarfile.open("a.tar") as archive, Path("a.tar").open("rb") as file:
        places = {Path(one.name).name: (one.offset_data, one.size) for one in archive}
        assert list(samples_in(file.fileno())) == [
            {"cls": places[f"{n}.cls"], "seg.png": places[f"{n}.Seg.PNG"]} for n in range(5)
        ]


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "parquet"])
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_shard_that_is_stored_cut_short_is_named(kind, kept):
    path = write_shards("set", [12] * 8, kind) / f"train-002.{kind}"
    os.truncate(path, int(path.stat().st_size * kept) // 512 * 512 + int(kept * 100))
    with pytest.raises(UserError, match=rf"train-002.{kind} is (cut short|empty)"):
        numbers("set", EPOCH)


def test_a_shard_that_changes_under_a_run_is_noticed(server):
    url, _ = server
    write_shards("set", [12] * 20)
    found = batches(f"{url}/train-{{000..019}}.tar", EPOCH, "data.cache_mb=0.12")
    next(found), write_shards("set", [12] * 20, label=lambda number: (number + 1) % 3)
    with pytest.raises(RunError, match="has changed since it was listed"):
        list(found)


def test_auto_streams_what_would_not_fit():
    write_shards("set", [12] * 8)
    assert [
        streamed("set", "data.stream=auto", f"data.cache_mb={mb}")[1].resolved["data.stream"] for mb in (0.1, 10)
    ] == [True, False]


@pytest.mark.parametrize("setting", ["data.folds=2", "train.sampling=balanced", "data.shrink_to=4"])
def test_what_needs_the_whole_set_is_refused(setting):
    with pytest.raises(UserError, match=f"{setting.partition('=')[0]} needs the whole set"):
        streamed(write_shards("set", [12] * 2), setting)
