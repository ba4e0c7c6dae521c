"""CSV and TSV files as people and spreadsheets save them."""

import csv
import io
import random
import unicodedata
from pathlib import Path

import pytest

from support.formats import flat, named_pixels, opened
from trainer import UserError

ROWS = [("img/a b.png", "007"), ("img/é.png", "NA"), ("img/c,d;e.png", "café, noir"), ("img/f.png", "1e3")]
EXPECTED = sorted((label, value) for value, (_, label) in enumerate(ROWS))


@pytest.fixture(autouse=True)
def _images():
    for value, (path, _) in enumerate(ROWS):
        flat(f"set/{path}", value)


def read(text, encoding="utf-8", **settings):
    Path("set/t.csv").write_bytes(text.encode(encoding))
    return named_pixels(opened("set/t.csv", holdout=0, **settings)["train"])


def test_any_mix_of_the_ways_in_which_a_table_is_saved():
    rng = random.Random(0)
    for _ in range(300):
        spell = rng.choice([str, str.upper, lambda p: p.replace("/", "\\"), lambda p: f"./{p}", lambda p: f" {p} "])
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
        form = "NFC" if encoding == "cp1252" else rng.choice(["NFC", "NFD"])
        rows = [[unicodedata.normalize(form, cell) for cell in (spell(path), label)] for path, label in ROWS]
        header = rng.choice([["path", "label"], ["File Name", "CLASS"], ["Bild", "Klasse"], None])
        if header:
            rows.insert(0, header)
            if header[0] != "Bild" and rng.random() < 0.5:  # pandas' index, and a column of notes
                rows = [[str(number or ""), *row, "x.y" if number else "note"] for number, row in enumerate(rows)]
        if rng.random() < 0.5:
            rows = [row[::-1] for row in rows]
        blank = rng.choice([[], [""] * len(rows[0]), [" "]])
        for _ in range(rng.randrange(3)):
            rows.insert(rng.randrange(len(rows) + 1), blank)
        if header:
            rows = rng.choice([[], [["Image list"], []], [["Export", "March"]], [["# file, label"]]]) + rows
        quoting, ending = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), rng.choice(["\n", "\r\n", "\r"])
        text = io.StringIO()
        csv.writer(text, delimiter=rng.choice(",;\t|"), quoting=quoting, lineterminator=ending).writerows(rows)
        assert read(text.getvalue(), encoding) == EXPECTED, (text.getvalue(), encoding)


def test_any_damage_gives_a_message_or_a_set_and_never_a_crash():
    rng, sound, refused = random.Random(1), 'path,label\nimg/a b.png,x\n"img/c,d;e.png",y\nimg/f.png,y\n', 0
    for _ in range(400):
        text = list(sound)
        for _ in range(rng.randint(1, 4)):
            text[rng.randrange(len(text))] = rng.choice(['"', ",", "\n", "", "\0", ";", "\t", "/", "#"])
        try:
            assert {value for _, value in read("".join(text))} <= {0, 2, 3}
        except UserError:
            refused += 1
    assert 50 < refused < 400


def test_a_list_of_paths_and_numbers_with_spaces_between():
    assert read("img/f.png 10\nimg/é.png 2\n") == [("2", 1), ("10", 3)]


def test_a_first_row_whose_label_could_be_a_header_is_kept():
    assert read("img/f.png,image\nimg/é.png,text\n") == [("image", 3), ("text", 1)]


def test_labels_that_look_like_ids_or_like_one_class_are_refused():
    for number in range(12):
        flat(f"set/{number}.png")
    text = "path,label\n" + "".join(f"{number}.png,{number}\n" for number in range(12))
    with pytest.raises(UserError, match="alone in their class"):
        read(text)
    with pytest.raises(UserError, match=r"several spellings: 1 and 1\.0"):
        read("path,label\n0.png,1\n1.png,1.0\n2.png,2\n")


def test_columns_and_an_encoding_can_be_named():
    text = "photo,mask,род,вид\nimg/f.png,m.png,а,б\nimg/a b.png,m.png,а,в\n"  # noqa: RUF001
    Path("set/t.csv").write_bytes(text.encode("cp1251"))
    train = opened("set/t.csv", holdout=0, images="photo", labels="Вид", encoding="cp1251")["train"]
    assert named_pixels(train) == [("б", 3), ("в", 0)]  # noqa: RUF001


def test_a_folder_of_tables_and_a_test_table_without_labels(messages):
    Path("set/train.csv").write_text(
        "path,label\n" + "".join(f'"{path}",{i % 2}\n' for i, (path, _) in enumerate(ROWS))
    )
    Path("set/test.csv").write_text("id,path\n1,img/f.png\n")
    Path("set/sample_submission.csv").write_text("path,label\nimg/f.png,0\n")
    flat("set/more/x.png")
    assert {split: len(source) for split, source in opened("set").items()} == {"train": 2, "val": 2}
    assert "The test split is not scored" in messages.text
    Path("set/valid.csv").write_text("path,label\nimg/f.png,1\n")
    assert named_pixels(opened("set")["val"]) == [("1", 3)]


def test_a_table_beside_class_folders_is_pointed_out_and_not_used(messages):
    flat("set/more/x.png")
    Path("set/predictions.csv").write_text("path,label\nimg/f.png,a\nmore/x.png,b\n")
    Path("set/notes.csv").write_text("day,weather\n1,rain\n")
    assert opened("set", holdout=0)["train"].classes == ["img", "more"]
    assert "To use predictions.csv, name it" in messages.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n", "lists no images"),
        ("day,weather\n1,rain\n", "lists no images"),
        ("path,label\nimg/f.png,a\n\nimg/é.png,\n", "no label on line 4"),
        ("path,label\nimg/f.png,tench, Tinca\n", "line 2: it has 3 cells"),
        ('path,label\nimg/f.png,"a\nimg/é.png,b\n', "line 2: a cell runs over several lines"),
        ("path,label\nimg/f.png,a\nimg/é.png,b\nimg/f.png,b\n", "as a on line 2, and as b on line 4"),
        ("path,label,split\nimg/f.png,a,fold1\n", "line 2: the split is 'fold1'"),
        ("path,genus,colour\nimg/f.png,a,b\n", "Set data.labels to one of genus, colour"),
        ("path,class,category\nimg/f.png,a,b\n", "has class and category. Set data.labels"),
        ("img/f.png,a,b\n", "has no header"),
        ("path\nimg/f.png\n", "has no labels"),
        ("path,label\ng.png,a\nh.png,b\n", "set/g.png: No such file"),
    ],
)
def test_a_table_that_is_wrong_or_ambiguous(text, message):
    with pytest.raises(UserError, match=message):
        read(text)
