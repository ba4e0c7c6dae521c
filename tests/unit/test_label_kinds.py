"""Tags and measured values, from tables, arrays and columns."""

import json
from pathlib import Path

import datasets
import numpy as np
import pytest

from support.formats import flat, opened, png
from trainer import UserError

TAGS = [["ash"], ["ash", "elm"], ["elm", "oak"], ["oak"], ["ash", "elm", "oak"], []]
ROWS = [[int(name in own) for name in ("ash", "elm", "oak")] for own in TAGS]


@pytest.fixture(autouse=True)
def _images():
    for number in range(40):
        flat(f"set/images/{number}.png", number)


def write(header, cells, name="train.csv", delimiter=","):
    rows = [f"{number}{delimiter}{cell}" for number, cell in enumerate(cells)]
    Path("set", name).write_text("\n".join([f"id{delimiter}{header}", *rows]))


def read(*overrides, source="set", split="train"):
    found = opened(source, *overrides, holdout=0)[split]
    return found.kind, found.classes, found.labels.tolist()


@pytest.mark.parametrize(
    "joined",
    [*(one.join for one in (" ", "|", ";", ", ", " | ", "+", "/")), str, json.dumps, lambda own: str(np.array(own))],
)
def test_tags_with_any_usual_separator(joined, messages):
    write("tags", ['"{}"'.format(joined(own).replace('"', '""')) for own in TAGS])
    assert read("task.kind=multilabel") == ("multilabel", ["ash", "elm", "oak"], ROWS) and not messages.text
    write("tags", ['"{}"'.format(joined(own).replace('"', '""')) for own in TAGS[:-1]])
    with pytest.raises(UserError, match=r"task\.kind=multilabel"):
        read()


def test_names_of_two_words_are_no_tags(messages):
    write("label", ["golden retriever", "german shepherd", "pug", "tiger cat", "black&white"])
    assert read()[0] == "multiclass" and not messages.text


def test_validation_is_read_as_training_was():
    write("finding", ["No Finding", "Mass|Edema", "Edema"])
    write("finding", ["No Finding", "Mass"], "val.csv")
    assert read("task.kind=multilabel", split="val")[1:] == (["Edema", "Mass", "No Finding"], [[0, 0, 1], [0, 1, 0]])
    write("red oak,elm", ["1,1", "0,1", "1,0"])
    write("Elm,Red Oak", ["0,1", "1,0"], "val.csv")
    assert read(split="val") == ("multilabel", ["red oak", "elm"], [[1, 0], [0, 1]])
    write("weight", ["1.5", "2"])
    write("weight", ["3", "-4"], "val.csv")
    assert read(split="val") == ("regression", ["weight"], [[3], [-4]])


@pytest.mark.parametrize("spelt", [("0", "1"), ("0.0", "1.0"), ("FALSE", "TRUE"), ("-1", "1")])
def test_columns_of_zeros_and_ones(spelt):
    write(
        "patient_id,ash,elm,oak,is_valid",
        [f"p{n}," + ",".join(spelt[bit] for bit in [*row, 0]) for n, row in enumerate(ROWS)],
    )
    assert read() == ("multilabel", ["ash", "elm", "oak"], ROWS)
    assert read("data.labels=[oak,ash]")[1:] == (["oak", "ash"], [row[::-2] for row in ROWS])


def test_a_row_for_each_tag():
    Path("set/train.csv").write_text("id,tag\n" + "".join(f"{n},{tag}\n" for n, own in enumerate(TAGS) for tag in own))
    assert read("task.kind=multilabel")[2] == ROWS[:-1]
    with pytest.raises(UserError, match=r"as ash on line 3, and as elm on line 4.*task.kind=multilabel"):
        read()


def test_lists_in_json_lines_parquet_and_arrays():
    expected = "multilabel", ["ash", "elm", "oak"], ROWS
    lines = [json.dumps({"file_name": f"images/{n}.png", "labels": own}) for n, own in enumerate(TAGS)]
    Path("set/metadata.jsonl").write_text("\n".join(lines))
    assert read() == expected
    pixels = np.zeros((6, 4, 4, 3), np.uint8)
    datasets.Dataset.from_dict({"image": list(map(png, pixels)), "labels": TAGS, "age": [0.5] * 5 + [2]}).to_parquet(
        "t.parquet"
    )
    assert read(source="t.parquet") == expected
    assert read("data.labels=age", source="t.parquet") == ("regression", ["age"], [[0.5]] * 5 + [[2]])
    np.savez("t.npz", x=pixels, y=ROWS, classes=expected[1])
    assert read(source="t.npz") == expected
    np.savez("t.npz", x=pixels, y=np.arange(-3, 3))
    assert read("task.kind=regression", source="t.npz")[2] == [[value] for value in range(-3, 3)]


@pytest.mark.parametrize(
    ("cells", "delimiter"),
    [
        (["1.5", "-2", "1234.25"], ","),
        (["1,5", "-2", "1.234,25"], ";"),
        (["15e-1", "-2.0", '"1,234.25"'], ","),
        (["1.5E+00", "-2E+00", "1.23425E+03"], ","),
    ],
)
def test_fractional_numbers_are_a_regression(cells, delimiter):
    write("weight", cells, delimiter=delimiter)
    assert read() == ("regression", ["weight"], [[1.5], [-2], [1234.25]])


def test_several_values_and_the_kind_can_be_asked_for():
    write("left,top", ["0.5,1.5", "2,3.25"])
    assert read() == ("regression", ["left", "top"], [[0.5, 1.5], [2, 3.25]])
    assert read("data.labels=left", "task.kind=multiclass") == ("multiclass", ["0.5", "2"], [0, 1])
    write("age", range(20, 60))
    with pytest.raises(UserError, match=r"set task\.kind=regression"):
        read()
    assert read("task.kind=regression")[2] == [[age] for age in range(20, 60)]


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("weight", [*["1.5"] * 9, "n/a"], "line 11: n/a is not a number"),
        ("weight", [*["1.5"] * 9, "1e99"], "line 11: 1e99 is not a number"),
        ("weight", [*["1.5"] * 9, ""], "no label on line 11"),
        ("weight", ["1.5", "1.5"], "one value of weight"),
        ("weight", ['"1,234"', '"2,500"'], "line 2: 1,234 may have a decimal comma or one for thousands"),
        ("tags", ['"1,5"', '"2,7"'], "Set task.kind to regression or multilabel"),
        ("genus,male,smoker", ["a,0,1", "b,1,1"], "Set data.labels to one of genus, male, smoker"),
    ],
)
def test_labels_that_are_wrong_or_ambiguous(header, cells, message):
    write(header, cells)
    with pytest.raises(UserError, match=message):
        read()


def test_a_stray_word_among_numbers_and_a_class_in_two_spellings_are_refused():
    write("grade", [*"012" * 4, "#DIV/0!", "1."])
    with pytest.raises(UserError, match="numbers but for #DIV/0!"):
        read()
    with pytest.raises(UserError, match=r"1 and 1\."):
        read("task.kind=multiclass")
