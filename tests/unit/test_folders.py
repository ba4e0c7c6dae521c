"""Class folders and their splits give the right labels, or a message that names the cause."""

import os
import shutil
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support.formats import flat, named_pixels, opened
from trainer import UserError


def test_labels_are_matched_by_name_across_splits():
    for path, value in {"Train/ant": 1, "Train/bee": 2, "Train/café": 3, "Test/ant": 9}.items():
        flat(f"set/{path}/a.png", value)
    flat(unicodedata.normalize("NFD", "set/VALID/café/deeper/b c.PNG"), 4)
    train, val, test = opened("set").values()
    assert named_pixels(train) == [("ant", 1), ("bee", 2), ("café", 3)]
    assert (named_pixels(val), val.labels.tolist(), named_pixels(test)) == ([("café", 4)], [2], [("ant", 9)])
    sources = opened("set", val="set/Test")
    assert named_pixels(sources["val"]) == [("ant", 9)] and "test" not in sources


def test_a_test_split_validates_unless_a_hold_out_is_asked_for():
    for value, path in enumerate(("train/ant/a", "train/ant/b", "train/bee/a", "train/bee/b", "test/ant/a")):
        flat(f"set/{path}.png", value)

    def sizes(**settings):
        return {split: len(source) for split, source in opened("set", **settings).items()}

    assert sizes() == {"train": 4, "val": 1}
    assert sizes(val="holdout") == {"train": 2, "val": 2, "test": 1}
    assert sizes(val="holdout", test=None) == {"train": 2, "val": 2}


@pytest.mark.parametrize("place", ["test", "test/images"])
def test_test_images_without_classes_are_not_scored(place, messages):
    for value, path in enumerate(("train/ant/a", "train/ant/b", "train/bee/a", "train/bee/b", f"{place}/a")):
        flat(f"set/{path}.png", value)
    assert len(opened("set")["val"]) == 2 and "The test split is not scored" in messages.text


def test_clutter_is_ignored_and_a_class_may_be_called_train(messages):
    clutter = ("train/._a.png", ".cache/a.png", "__MACOSX/bus/a.png", "bus/.thumbnails/a.png", "bus/@eaDir/a.png")
    for path in ("bus/a.png", "train/a.png", *clutter):
        flat(f"set/{path}")
    for name, text in (("bus/Thumbs.db", ""), ("bus/notes.txt", "BMW buses are not real"), ("README.md", "# Set")):
        Path("set", name).write_text(text)
    os.mkfifo("set/bus/pipe.png")
    for name, target in (("loop", "set/bus"), ("up", "set"), ("self", "set/bus/self")):
        Path("set/bus", name).symlink_to(Path(target).absolute())
    train = opened("set", holdout=0)["train"]
    assert (train.classes, len(train), messages.text) == (["bus", "train"], 2, "")


def test_links_and_images_without_an_extension_count():
    flat("elsewhere/a.png", 1), flat("set/bee/a.png", 2)
    Path("set/ant").symlink_to("../elsewhere")
    Path("set/bee/b.png").symlink_to("../../elsewhere/a.png")
    shutil.copy("set/bee/a.png", os.fsdecode(b"set/bee/c\xff"))
    assert named_pixels(opened("set", holdout=0)["train"]) == [("ant", 1), ("bee", 2), ("bee", 1), ("bee", 2)]


def test_transparency_gets_a_background_unless_it_is_dropped(messages):
    flat("set/ant/a.png", 9), flat("set/bee/a.png")
    Image.new("RGBA", (4, 4), (50, 0, 0, 0)).save("set/bee/a.png")
    assert named_pixels(opened("set", holdout=0, alpha="white")["train"]) == [("ant", 9), ("bee", 255)]
    assert not messages.text
    assert named_pixels(opened("set", holdout=0)["train"])[1] == ("bee", 255)
    assert named_pixels(opened("set", holdout=0, alpha="drop")["train"])[1] == ("bee", 50)


def test_the_hold_out_takes_the_same_share_of_each_class():
    for index in range(61):
        flat(f"set/{'a' if index < 40 else 'b' if index < 60 else 'c'}/{index}.png", index)
    train, val = opened("set", holdout=0.25).values()
    assert np.bincount(val.labels, minlength=3).tolist() == [10, 5, 0]
    assert sorted(value for _, value in named_pixels(train) + named_pixels(val)) == list(range(61))


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ([], "does not exist"),
        (["a.png"], "no class folders"),
        (["ant/a.png"], "has one class"),
        (["val/ant/a.png"], "no training split"),
        (["train/a.png", "val/a.png"], "has no class folders"),
        (["train/ant/a.png", "train/bee/a.png", "val/a.png"], "val has no class folders"),
        (["train/ant/a.png", "train/bee/a.png", "val/wasp/a.png"], "training lacks: wasp"),
        (["train/ant/a.png", "train/bee/a.png", "test/ant/a.png", "test/wasp/a.png"], "training lacks: wasp"),
    ],
)
def test_folders_that_are_not_a_data_set(paths, message):
    for path in paths:
        flat(f"set/{path}")
    with pytest.raises(UserError, match=message):
        opened("set")
