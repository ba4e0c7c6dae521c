"""The pack changes the speed and no result."""

import errno
import io
import multiprocessing
import os
import pickle
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash
from PIL import Image

import trainer
from support.formats import open_images
from support.images import CLASSES, save
from support.runs import ROOT, answer, config_for, difference, fit_all, in_this_process
from trainer.data import pack_file
from trainer.data.pack_file import PackFile
from trainer.vision.decoding import shrinking

CROPPED = ["augment.preset=imagenet", "data.image_size=16", "train.steps=8", "data.cache_dir=cache"]
SHRUNK = ["data.shrink_to=20", "data.jpeg_quality=80"]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Smooth JPEGs of many sizes, with a grey one and a transparent PNG among them."""
    root, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for split, count in (("train", 48), ("val", 6)):
        for index in range(count):
            coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 4), dtype=np.uint8))
            pixels = np.array(coarse.resize((90 + index, 130 - index), Image.Resampling.BICUBIC))
            kind = {1: (pixels[..., 0], "jpg"), 2: (pixels, "png")}.get(index, (pixels[..., :3], "jpg"))
            save(root / split / CLASSES[index % 3] / f"{index:02}.{kind[1]}", kind[0])
    return root


def packed(source, *overrides):
    return answer("data", "pack", f"data.source={source}", "data.cache_dir=cache", *overrides)


def opened(source, *overrides):
    config = trainer.load_config(f"data.source={source}", "data.cache_dir=cache", *overrides)
    return open_images(config, packing="wanted").sources


def by_pillow(name):
    if (image := Image.open(name)).mode == "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.atleast_3d(image if image.mode == "L" else image.convert("RGB"))


def holds_the_pixels(source):
    return all(np.array_equal(source.image(i), by_pillow(source.name(i))) for i in range(len(source)))


def files():
    return sorted(path for path in Path("cache/packs").glob("*/*") if path.name not in (".lock", ".in_use"))


@pytest.mark.parametrize("chosen", [[], SHRUNK[:1], SHRUNK], ids=str)
@pytest.mark.slow
def test_every_state_of_the_pack_gives_the_run_that_has_none(photos, chosen):
    base = [config_for(str(photos)), CROPPED, chosen]
    without = trainer.fit(base, "data.pack=false", "run.dir=without").dir
    assert not Path("cache/packs").exists()
    states = {
        "filled by workers as they go": ["data.workers=2"],
        "complete": [],
        "partly encoded": ["data.pack_mb=0.5"],
        "all encoded": ["data.pack_mb=0", "data.resident_mb=0"],
        "filled by the screen": ["data.cache_dir=other"],
    }
    for name, overrides in states.items():
        assert difference(without, trainer.fit(base, overrides, {"run.dir": name}).dir) == 0, name
    assert {path.suffix for path in files()} == {".pack"}


def test_two_processes_fill_one_pack(photos, tmp_path):
    base = [config_for(str(photos)), CROPPED, f"data.cache_dir={tmp_path / 'cache'}", "data.screen=false"]
    [folder] = fit_all(2, tmp_path, base, {"ddp": []}).values()
    assert [path.suffix for path in files()] == [".pack", ".pack"]
    assert difference(folder, trainer.fit(base, "data.pack=false").dir) < 1e-5


def test_the_first_start_decodes_each_image_once_and_says_so(photos, monkeypatch, messages):
    read, decode = [], shrinking.decode_with_traits
    monkeypatch.setattr(shrinking, "decode_with_traits", lambda file, *rest: read.append(file) or decode(file, *rest))
    trainer.fit(config_for(str(photos)), CROPPED, "data.workers=0")
    assert len(read) == len(set(read)) == 54
    assert "pack of train: 48 images decoded, 0 encoded; 2 MB in " in messages.text


def test_the_budget_holds_and_the_rest_is_encoded(photos):
    train = packed(photos, "data.pack_mb=1")["train"]
    assert min(train["decoded"], train["encoded"]) > 10 and train["decoded"] + train["encoded"] == 48
    assert 0.8 * 2**20 < train["bytes"] == Path(train["path"]).stat().st_size < 2**20 + 130 * 137 * 3
    assert holds_the_pixels(opened(photos, "data.pack_mb=1")["train"])


def test_a_small_disk_gets_what_a_third_of_it_holds(photos, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(0, 0, 240_000))
    train = packed(photos)["train"]
    assert (train["decoded"], train["encoded"], train["not_held"]) == (3, 0, 45)
    assert holds_the_pixels(opened(photos)["train"])


def test_a_pack_is_read_in_place_of_the_files_and_is_not_copied_to_a_worker(photos):
    shutil.copytree(photos, "set")
    packed("set", "data.pack_mb=1")
    source = opened("set", "data.pack_mb=1")["train"]
    expected = [by_pillow(source.name(index)) for index in range(48)]
    shutil.rmtree("set")
    assert len(sent := pickle.dumps(source)) < 20_000
    assert all(np.array_equal(pickle.loads(sent).image(index), image) for index, image in enumerate(expected))


def test_a_changed_image_drops_the_pack(photos, messages):
    shutil.copytree(photos, "set")
    before = packed("set")
    times = Path("set/train/ant/00.jpg").stat()
    shutil.copy("set/train/ant/03.jpg", "set/train/ant/00.jpg")
    os.utime("set/train/ant/00.jpg", ns=(times.st_atime_ns, times.st_mtime_ns))
    after = packed("set")
    assert files() == sorted(Path(after[split]["path"]).relative_to(Path.cwd()) for split in after)
    assert after["val"] == before["val"] and after["train"]["path"] != before["train"]["path"]
    assert holds_the_pixels(opened("set")["train"]) and "have changed" in messages.text


def test_another_background_has_a_pack_of_its_own(photos):
    packed(photos)
    dropped, white = (opened(photos, f"data.alpha={alpha}")["train"] for alpha in ("drop", "white"))
    [index] = [index for index in range(48) if dropped.name(index).endswith("png")]
    assert white.image(index).mean() > dropped.image(index).mean() + 20


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b[:30], lambda b: b"", lambda b: b"x" + b[1:]])
def test_a_damaged_pack_is_made_again(photos, damage, messages):
    path = Path(packed(photos)["train"]["path"])
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    assert packed(photos)["train"]["bytes"] == len(sound) and "is damaged" in messages.text
    assert holds_the_pixels(opened(photos)["train"])


def test_a_draft_from_before_a_restart_is_not_trusted(photos, monkeypatch):
    draft = opened(photos)["train"].pack.file.draft
    content = draft.read_bytes()
    draft.write_bytes(content[:1000] + bytes(50_000) + content[51_000:])  # as a power cut may leave it
    monkeypatch.setattr(pack_file, "_boot", lambda: "later")
    assert holds_the_pixels(opened(photos)["train"]) and draft.exists()
    os.utime(draft, (0, 0))
    opened(photos)
    assert not draft.exists()


def test_a_full_disk_is_reported_and_costs_only_time(photos, monkeypatch, messages):
    base, writev = [config_for(str(photos)), CROPPED], os.writev
    calls = iter(range(1000))

    def filling_up(descriptor, parts):
        if next(calls) < 5:
            return writev(descriptor, parts)
        writev(descriptor, parts[:1])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "writev", filling_up)
        full = trainer.fit(base, "run.dir=full").dir
        status, _, errors = in_this_process("data", "pack", f"data.source={photos}", "data.cache_dir=cache")
    assert "No space left" in messages.text and status == 1 and "incomplete" in errors
    assert difference(full, trainer.fit(base, "data.pack=false").dir) == 0
    assert packed(photos)["train"]["decoded"] == 48 and holds_the_pixels(opened(photos)["train"])


def pixels_for(row):
    return np.full((1 + row % 50, 200, 3), row % 251, np.uint8)


def keep_adding(file, rows):
    for row in rows:
        file.put(int(row), pixels_for(row))


def test_writers_that_race_and_are_killed_leave_only_whole_images():
    (file := PackFile(Path("a.pack"), 3000)).open()
    orders = [np.random.default_rng(seed).permutation(3000) for seed in range(4)]
    writers = [multiprocessing.get_context("fork").Process(target=keep_adding, args=(file, o)) for o in orders]
    for writer in writers:
        writer.start()
    while np.count_nonzero(file.entries()) < 1500:
        assert not any(writer.exitcode for writer in writers)
    for writer in writers:
        writer.kill()
        writer.join()
    assert all(np.array_equal(file.get(row), pixels_for(row)) for row in np.flatnonzero(file.entries()).tolist())


def test_reading_ahead_asks_once_for_all_of_each_record_that_is_held(monkeypatch):
    (file := PackFile(Path("a.pack"), 4)).open()
    contents, asked, ask = {2: b"b" * 9000, 0: b"a" * 5000}, [], pack_file._ask_for
    for row, content in contents.items():
        file.put(row, content)
    monkeypatch.setattr(pack_file, "_ask_for", lambda *given: asked.append(given[1:]) or ask(*given))
    file.read_ahead(np.arange(4))
    stored, count = file.draft.read_bytes(), len(asked)
    assert all(any(one in stored[start : start + size] for start, size in asked) for one in contents.values())
    file.read_ahead(np.arange(4))
    assert len(asked) == count


def test_a_stored_version_1_pack_opens_and_is_as_the_docs_say():
    """Never make it again: it stands for what users have stored."""
    path, pixels = Path(shutil.copy(ROOT / "tests/stored/pack-v1.pack", ".")), np.arange(18).reshape(2, 3, 3)
    (file := PackFile(path, 3)).open()
    assert np.array_equal(file.get(0), pixels) and file.get(1) is None and file.get(2) == b"encoded"
    head = struct.pack("<8sQQ3Q", b"PTRPACK\0", 1, 3, 2 * 48 + 1, 0, 2 * 94)
    records = struct.pack("<QQIII", 0, 18, 2, 3, 3) + bytes(range(18)) + struct.pack("<QQIII", 2, 7, 0, 0, 0)
    assert path.read_bytes() == head + records + b"encoded"


def test_a_stored_version_2_pack_is_as_the_docs_say_and_no_flipped_bit_gives_other_pixels():
    content, pixels = (ROOT / "tests/stored/pack-v2.pack").read_bytes(), np.arange(18).reshape(2, 3, 3)
    records = (
        struct.pack("<QQIII", 0, 18, 2, 3, 3) + bytes(range(18)),
        struct.pack("<QQIII", 2, 7, 0, 0, 0) + b"encoded",
    )
    head = struct.pack("<8sQQ3Q", b"PTRPACK\0", 2, 3, 2 * 48 + 1, 0, 2 * 102)
    assert content == head + b"".join(record + xxhash.xxh3_64_digest(record)[::-1] for record in records)
    for bit in [None, *range(8 * len(content))]:
        damaged = bytearray(content)
        if bit is not None:
            damaged[bit // 8] ^= 1 << bit % 8
        (path := Path(f"{bit}.pack")).write_bytes(damaged)
        (file := PackFile(path, 3)).open()
        file.read_ahead(np.arange(3))
        first, second, third = map(file.get, range(3))
        assert np.array_equal(first, pixels) or (bit is not None and first is None)
        assert second is None and (third == b"encoded" or (bit is not None and third is None))


def test_shrinking_is_close_to_pillow_and_leaves_validation_alone(photos):
    # A JPEG's own scaling rounds an odd side up, which moves the far edge by up to a quarter of a pixel.
    shrunk, encoded = (opened(photos / "train", *overrides) for overrides in (SHRUNK[:1], SHRUNK))
    assert holds_the_pixels(shrunk["val"]) and holds_the_pixels(encoded["val"])
    for index in range(len(train := shrunk["train"])):
        whole, small = by_pillow(train.name(index)), train.image(index)
        scale = 20 / min(whole.shape[:2])
        assert small.shape == (round(whole.shape[0] * scale), round(whole.shape[1] * scale), whole.shape[2])
        reference = Image.fromarray(whole.squeeze()).resize(small.shape[1::-1], Image.Resampling.BICUBIC)
        assert np.abs(small - np.atleast_3d(reference).astype(int)).mean() < 4
        Image.fromarray(small.squeeze()).save(again := io.BytesIO(), "JPEG", quality=80)
        assert np.array_equal(encoded["train"].image(index), by_pillow(again))
    assert packed(photos, *SHRUNK, "data.pack_mb=0")["train"]["encoded"] == 48
    file = opened(photos, *SHRUNK, "data.pack_mb=0")["train"].pack.file
    assert min(Image.open(io.BytesIO(file.get(0))).size) == 20


def test_shrinking_is_part_of_the_run_and_the_pack_is_not(photos):
    base = [config_for(str(photos)), CROPPED, "run.dir=run"]
    trainer.fit(base)
    assert trainer.fit(base, "train.steps=9", "data.pack=false").summary["steps"] == 9
    with pytest.raises(trainer.UserError, match=r"data\.shrink_to: null -> 20"):
        trainer.fit(base, "train.steps=10", SHRUNK)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["data.source=uci-digits"], "holds arrays"),
        (["data.source=uci-digits", "data.shrink_to=4"], "are for image files"),
        (["data.pack=false"], "no run would read"),
        (["data.cache_dir=file/cache"], "Cannot write the cache"),
    ],
)
def test_what_cannot_be_packed(photos, words, message):
    Path("file").touch()
    status, _, errors = in_this_process("data", "pack", f"data.source={photos}", *words)
    assert status == 2 and message in errors
