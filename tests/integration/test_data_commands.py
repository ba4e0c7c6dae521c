"""`trainer data check` and `trainer data show`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.images import save, write_folders
from support.runs import in_this_process


@pytest.fixture
def messy(tmp_path):
    write_folders(tmp_path / "set", lambda index: (10 + index, 20), train=9, val=3)
    save(tmp_path / "set/train/\x1b[31mred/grey.jpg", np.full((30, 8), 200, np.uint8))
    Image.open("set/train/ant/000.png").save("set/val/bee/leak.bmp")
    shutil.copy("set/train/cow/002.png", "set/train/cow/copy.png")
    Path("set/train/ant/empty.jpg").touch()
    return ["data.source=set", "train.batch_size=4"]


def test_check_finds_what_was_planted(messy):
    status, output, _ = in_this_process("data", "check", *messy, "--json")
    found = json.loads(output)
    train = found["splits"]["train"]
    assert (status, train["images"], train["imbalance"]) == (0, 11, 4)
    assert train["counts"] == {"\x1b[31mred": 1, "ant": 3, "bee": 3, "cow": 4}
    assert found["splits"]["val"]["counts"] == {"\x1b[31mred": 0, "ant": 1, "bee": 2, "cow": 1}
    assert (train["height"]["min"], train["height"]["max"], train["width"]["median"]) == (10, 30, 20)
    assert train["stored_as"] == {"PNG RGB": 10, "JPEG L": 1}
    files = [path for path in Path("set/train").glob("*/*") if path.stat().st_size]
    pixels = np.concatenate([np.reshape(Image.open(path).convert("RGB"), (-1, 3)) for path in files]) / 255
    assert np.allclose(train["mean"], pixels.mean(0)) and np.allclose(train["std"], pixels.std(0))
    assert found["unreadable"] == [{"split": "train", "name": "set/train/ant/empty.jpg", "reason": "it is empty"}]
    assert [
        (group["across_splits"], group["across_classes"], [Path(image["name"]).name for image in group["images"]])
        for group in found["duplicates"]
    ] == [(True, True, ["000.png", "leak.bmp"]), (False, False, ["002.png", "copy.png"])]


def test_check_prints_plain_text_and_fails_where_training_would(messy):
    keys = "data.source=set", "data.max_unreadable=0", "train.batch_size=64"
    status, output, errors = in_this_process("data", "check", *keys)
    assert status == 2 and "1 of the 12 train images cannot be read" in errors and "do not fill one batch" in errors
    for part in ("empty.jpg: it is empty", "1 across splits", "leak.bmp (val, bee)", "\\x1b[31mred", "10 PNG RGB"):
        assert part in output


def test_show_draws_the_augmented_samples_with_their_classes(monkeypatch):
    from trainer.commands import data_show

    left_red = np.zeros((16, 16, 3), np.uint8)
    left_red[:, :8, 0] = 255
    for index in range(20):
        save(Path(f"set/{'$red' if index % 2 else 'grün'}/{index}.png"), np.roll(left_red, 1 - index % 2, axis=2))
    drawn, write_grid = [], data_show.write_grid
    monkeypatch.setattr(data_show, "write_grid", lambda *given: drawn.extend(given) or write_grid(*given))
    settings = [
        "data.source=set",
        "data.holdout=0",
        "augment.flip=true",
        "model.name=mlp",
        "--count=16",
        "--out=new/grid.png",
    ]
    assert in_this_process("data", "show", *settings)[:2] == (0, "new/grid.png\n")
    images, captions, _ = drawn
    assert [["$red", "grün"][channel] for channel in images.sum((1, 2)).argmax(1)] == captions and len(captions) == 16
    assert {round(float(image[0, 0].max()), 3) for image in images} == {0, 1}  # some are flipped, and some are not
    picture = np.asarray(Image.open("new/grid.png").convert("RGB"))
    assert all((picture == colour).all(2).mean() > 0.05 for colour in ((255, 0, 0), (0, 255, 0)))
