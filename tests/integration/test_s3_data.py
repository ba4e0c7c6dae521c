"""Data under s3://."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import trainer
from support.formats import WRITERS, flat, make_splits, named_pixels, opened, write_all
from support.runs import config_for, difference, fit_all
from trainer import UserError

SHORT = ["train.steps=4", "data.cache_dir=cache"]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("formats")


@pytest.fixture(scope="module")
def locations(root):
    return write_all(root, make_splits(train=24, test=3))


def upload(bucket, folder, prefix):
    for path in Path(folder).rglob("*"):
        if path.is_file():
            bucket.put_object(Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
    return f"s3://{bucket.name}/{prefix}"


def watch_downloads(relay, seconds=0.0):
    """Gives a list that gets the path of each, and the threads of the relay that were serving one at that time."""
    seen, busy = [], set()

    def note(method, path):
        if method == "GET" and "?" not in path:
            busy.add(threading.get_ident())
            seen.append((path, len(busy)))
            time.sleep(seconds)
            busy.discard(threading.get_ident())

    relay.fault = note
    return seen


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_the_same_data_in_s3(bucket, root, locations, name):
    url = upload(bucket, root / name, "été [1]") + str(locations[name]).removeprefix(str(root / name))
    for remote, local in zip(opened(url).values(), opened(locations[name]).values(), strict=True):
        assert remote.fingerprint == local.fingerprint


def test_two_processes_fetch_each_object_once_and_in_parallel(bucket, relay, locations, tmp_path):
    url = upload(bucket, locations["folders"], "photos")
    downloads = watch_downloads(relay, seconds=0.2)
    [folder] = fit_all(2, tmp_path, config_for(url), {"run": SHORT}).values()
    paths, at_once = zip(*downloads, strict=True)
    assert len(paths) == len(set(paths)) == 27 and max(at_once) > 4
    assert difference(folder, trainer.fit(config_for(str(locations["folders"])), SHORT).dir) < 1e-5


def test_a_later_start_follows_the_store_and_fetches_only_what_changed(bucket, relay):
    for path, value in (("ant/a.bmp", 1), ("bee/b.bmp", 2), ("bee/c.bmp", 3), ("cow/d.bmp", 4)):
        flat(f"set/{path}", value)
    url = upload(bucket, "set", "set")
    upload(bucket, "set", "set-old")
    for key in ("set/", "set/ant/", "set/empty/", "set/.hidden/a.bmp"):
        bucket.put_object(Key=key, Body=b"")
    assert len(opened(url, holdout=0, cache_dir="cache")["train"]) == 4
    shutil.rmtree("set")
    flat("set/ant/a.bmp", 9)  # the same size as before
    upload(bucket, "set", "set")
    bucket.Object("set/cow/d.bmp").delete()
    next(Path("cache").rglob("c.bmp")).unlink()
    downloads = watch_downloads(relay)
    assert named_pixels(opened(url, holdout=0, cache_dir="cache")["train"]) == [("ant", 9), ("bee", 2), ("bee", 3)]
    assert sorted(path[-5:] for path, _ in downloads) == ["a.bmp", "c.bmp"]


def test_a_table_brings_only_the_images_that_it_lists(bucket, relay):
    for value in range(3):
        flat(f"set/images/{value}.png", value)
    Path("set/lists").mkdir()
    Path("set/lists/a.csv").write_text("path,label\n..\\images\\0.png,a\n../Images/2.png,b\n")
    url, downloads = upload(bucket, "set", "set"), watch_downloads(relay)
    assert named_pixels(opened(f"{url}/lists/a.csv", holdout=0)["train"]) == [("a", 0), ("b", 2)]
    assert len(downloads) == 3


def test_passing_faults_are_retried_and_an_empty_location_is_named(bucket, relay, locations):
    url, faults = upload(bucket, locations["npz"].parent, "set"), iter([None, 503, None, "drop", 500])
    relay.fault = lambda *_: next(faults, None)
    assert len(opened(f"{url}/")["train"]) == 24 and relay.failed == 3
    with pytest.raises(UserError, match="There is nothing at"):
        opened(f"{url}/se")


def test_a_missing_bucket_and_a_key_that_would_lead_out_of_the_cache_are_named(bucket, relay):
    with pytest.raises(UserError, match=r"s3://absent-bucket/set.* Check the bucket"):
        opened("s3://absent-bucket/set")
    if "TRAINER_TEST_S3_PORT" not in os.environ:  # SeaweedFS stores no such key
        bucket.put_object(Key="set/../../../a.png", Body=b"x")
        with pytest.raises(UserError, match=r"set/\.\./\.\./\.\./a\.png.*Rename it"):
            opened(f"s3://{bucket.name}/set")
