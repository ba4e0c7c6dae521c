"""Image sets as they are downloaded give their true labels, or a message with the key that settles a doubt."""

import csv
import io
import json
import random
import shutil
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from scipy.io import savemat

from support.formats import flat, named_pixels, opened
from trainer import UserError

NAMES = ("ash", "birch", "cedar")
# An image's one value is its number, and its class follows from that.
TRAIN, VAL = range(12), range(20, 26)


def name(number):
    return NAMES[number % 3]


def truth(numbers):
    return sorted((name(number), number) for number in numbers)


def images(pattern, numbers=TRAIN):
    for number in numbers:
        flat("set/" + pattern.format(n=number, c=name(number), half=number % 2), number)


def table(path, header, row, numbers=TRAIN):
    rows = [row.format(n=number, c=name(number), k=number % 3, half=number % 2) for number in numbers]
    Path("set", path).parent.mkdir(parents=True, exist_ok=True)
    Path("set", path).write_text("\n".join([header] * bool(header) + rows) + "\n")


def read(source="set", *overrides, **settings):
    sources = opened(source, *overrides, **{"holdout": 0} | settings)
    return {split: sorted(named_pixels(one)) for split, one in sources.items()}


def competition():
    images("train_images/a{n:03}.png"), images("test_images/b{n}.png", VAL)
    table("labels.csv", "id_code,grade", "a{n:03},{c}")
    table("sample_submission.csv", "id_code,grade", "b{n},ash", VAL)


def numbers_that_both_splits_use():
    images("train/{n:05}.png")
    for number in range(4):
        flat(f"set/test/{number:05}.png", 99)
    table("train.csv", ",id,width,label", "{half},{n},4,{c}")
    table("test.csv", "id,width", "{n},4", range(4))


def parts():
    images("scans_part_{half}/S_{n}.png")
    table("scans_metadata.csv", "lesion_id,image_id,dx,age", "L_{n},S_{n},{c},{n}")


def metadata():
    images("train/batch_{half}/{n}.png")
    table("train/metadata.csv", "file_name,label", "batch_{half}/{n}.png,{c}")


def metadata_in_each_folder():
    images("site{half}/{n}.png")
    for half in (0, 1):
        table(f"site{half}/metadata.csv", "file_name,label", "{n}.png,{c}", TRAIN[half::2])


def json_lines():
    images("{n}.png")
    table("metadata.jsonl", "", '{{"file_name": "{n}.png", "label": "{c}", "text": "a tree"}}')


def paths_of_another_machine():
    images("data/imgs/{half}/{n}.png")
    table("annotations/labels.tsv", "image\tlabel", "C:\\kaggle\\input\\imgs\\{half}\\{n}.JPG\t{c}")


def masks_beside_the_images():
    images("train_images/{n}.png")
    for number in TRAIN:
        flat(f"set/train_masks/{number}.png", 99)
    table("train.csv", "id,label", "{n},{c}")


def wrapped():
    images("archive/trees/{c}/{n}.png")


def class_folders_in_parts():
    images("part_{half}/{c}/{n}.png")


def table_against_folders():
    images("camera_{half}x/{n}.png")
    table("info.csv", "image,species", "{n}.png,{c}")


def table_of_other_facts():
    images("{c}/{n}.png")
    table("credits.csv", "file,photographer", "{c}/{n}.png,p{half}")
    table("answers.csv", "path,label,probability", "{c}/{n}.png,{half},0.9")
    table("to_check.csv", "path,label", "{c}/{n}.png,elm", range(2))


def table_that_agrees():
    images("{c}/{n}.png")
    table("labels.csv", "id,label", "{n},{k}", reversed(TRAIN))


def one_hot():
    for split, numbers in (("train", TRAIN), ("valid", VAL)):
        images(split + "/{n}.png", numbers)
        rows = [f"{n}.png, " + ", ".join(str(int(name(n) == own)) for own in NAMES[::-1]) for n in numbers]
        Path(f"set/{split}/_classes.csv").write_text("\n".join(["filename, " + ", ".join(NAMES[::-1]), *rows]))


def one_table_for_both_splits():
    images("train/{n}.png"), images("val/{n}.png", VAL)
    table("labels.csv", "id,label", "{n},{c}", [*TRAIN, *VAL])


def prefixed_and_nested():
    images("seg_train/seg_train/{c}/{n}.png"), images("seg_test/seg_test/{c}/{n}.png", VAL)
    images("seg_pred/seg_pred/{n}.png", VAL)


def joined_names():
    images("TrainSet/{c}/{n}.png"), images("Validation Images/{c}/{n}.png", VAL)


def beside_samples():
    images("data/train/{c}/{n}.png"), images("data/val/{c}/{n}.png", VAL), images("samples/{n}.png", VAL)


def tiny_imagenet():
    images("train/{c}/images/{c}_{n}.png"), images("val/images/val_{n}.png", VAL), images("test/images/{n}.png", VAL)
    table("val/val_annotations.txt", "", "val_{n}.png\t{c}\t0\t4\t{n}\t31", VAL)
    table("wnids.txt", "", "{c}", range(3))


def flat_val():
    images("train/{c}/{c}_{n}.png"), images("val/ILSVRC2012_val_{n:08}.png", VAL)


def imagenet_with_synsets():
    flat_val()
    table("imagenet_2012_validation_synset_labels.txt", "", "{c}", VAL)


def imagenet_with_caffes_list():
    flat_val()
    table("val.txt", "", "ILSVRC2012_val_{n:08}.png {k}", VAL)


def imagenet_with_its_kit():
    flat_val()
    ids = {"cedar": 1, "ash": 2, "birch": 3}
    table("devkit/data/ILSVRC2012_validation_ground_truth.txt", "", "\n".join(str(ids[name(n)]) for n in VAL), [0])
    synsets = np.array([(id, own) for own, id in ids.items()], [("ILSVRC2012_ID", "O"), ("WNID", "O")])
    savemat("set/devkit/data/meta.mat", {"synsets": synsets})


def imagenet_of_kaggle():
    images("ILSVRC/Data/CLS-LOC/train/{c}/{c}_{n}.png")
    images("ILSVRC/Data/CLS-LOC/val/val_{n}.png", VAL), images("ILSVRC/Data/CLS-LOC/test/test_{n}.png", VAL)
    table("ILSVRC/Annotations/CLS-LOC/val/val_20.xml", "", "<annotation/>", [0])
    table("ILSVRC/ImageSets/CLS-LOC/val.txt", "", "val_{n} {n}", VAL)
    table("ILSVRC/ImageSets/CLS-LOC/test.txt", "", "test_{n} {n}", VAL)
    table("LOC_train_solution.csv", "ImageId,PredictionString", "{c}_{n},{c} 1 2 {n} 4", TRAIN[:8])
    table("LOC_val_solution.csv", "ImageId,PredictionString", "val_{n},{c} 1 2 {n} 4 {c} 5 6 7 8", VAL)
    table("LOC_sample_submission.csv", "ImageId,PredictionString", "test_{n},ash 1 1 2 2", VAL)


def hdf5_pairs():
    Path("set").mkdir()
    for split, numbers in (("train", TRAIN), ("valid", VAL)):
        with h5py.File(f"set/patches_{split}_x.h5", "w") as file:
            file.create_dataset(
                "data", data=np.stack([np.full((4, 4, 3), n, np.uint8) for n in numbers]), compression="lzf"
            )
        with h5py.File(f"set/patches_{split}_y.h5", "w") as file:
            file["data"] = np.array([name(n) for n in numbers], "S").reshape(-1, 1, 1, 1)
        table(f"patches_{split}_meta.csv", ",coord_x,tumor_patch", "{n},{n},True", numbers)


ONE_SPLIT = [
    *(competition, numbers_that_both_splits_use, parts, metadata, metadata_in_each_folder, json_lines),
    *(paths_of_another_machine, masks_beside_the_images, wrapped, class_folders_in_parts),
    *(table_of_other_facts, table_that_agrees),
]
TWO_SPLITS = [
    *(one_hot, one_table_for_both_splits, prefixed_and_nested, joined_names, beside_samples, tiny_imagenet),
    *(imagenet_with_synsets, imagenet_with_its_kit, imagenet_of_kaggle, hdf5_pairs),
]


@pytest.mark.parametrize("write", ONE_SPLIT + TWO_SPLITS)
def test_a_layout_and_its_zip_give_the_true_labels(write):
    write()
    expected = {"train": truth(TRAIN)} | ({"val": truth(VAL)} if write in TWO_SPLITS else {})
    assert read() == expected
    assert read(shutil.make_archive("download", "zip", "set")) == expected
    assert read(shutil.make_archive("with-folder", "zip", ".", "set")) == expected


@pytest.mark.parametrize("write", [competition, numbers_that_both_splits_use, parts, metadata, one_hot])
def test_any_way_of_saving_the_tables_gives_the_same_set(write):
    write()
    rng, expected = random.Random(0), read()
    tables = {
        path: list(csv.reader(path.read_text().splitlines(), skipinitialspace=True)) for path in Path().rglob("*.csv")
    }
    for _ in range(25):
        for path, (header, *rows) in tables.items():
            rows = [[rng.choice([str, str.upper])(cell) if cell not in NAMES else cell for cell in row] for row in rows]
            rows.insert(rng.randrange(len(rows)), rng.choice([[], [""] * len(header)]))
            spell = rng.choice([str, str.upper, str.title])
            title = rng.choice([[], [["Labels, final"], []], [["Export", *[""] * (len(header) - 1)]]])
            header = [cell if cell in NAMES else spell(cell) for cell in header]
            csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t|")).writerows([*title, header, *rows])
            path.write_bytes(text.getvalue().encode(rng.choice(["utf-8", "utf-8-sig", "utf-16"])))
        assert read() == expected, text.getvalue()


def test_a_table_that_agrees_with_the_folders_leaves_the_run_as_it_was():
    table_that_agrees()
    beside = opened("set")["train"].fingerprint
    Path("set/labels.csv").unlink()
    assert opened("set")["train"].fingerprint == beside


def test_numbers_for_named_classes_are_refused_until_their_order_is_given():
    imagenet_with_caffes_list()
    with pytest.raises(UserError, match=r"nothing says which class each is.*data\.numbered_classes=sorted"):
        read()
    assert read(numbered_classes="sorted")["val"] == truth(VAL)
    backwards = dict(zip(names := sorted({name(n) for n in VAL}), reversed(names), strict=True))
    assert read(numbered_classes=names[::-1])["val"] == sorted((backwards[own], n) for own, n in truth(VAL))


def test_a_table_of_labels_that_disputes_the_class_folders_is_refused():
    images("{c}/{n}.png")
    table("labels.csv", "path,label", "{c}/{n}.png,{c}")
    Path("set/labels.csv").write_text(Path("set/labels.csv").read_text().replace(",ash", ",birch", 1))
    with pytest.raises(UserError, match="other labels than their folders' names"):
        read()


def test_a_table_and_folders_that_differ_are_refused_until_one_is_chosen():
    table_against_folders()
    with pytest.raises(UserError, match=r"info\.csv gives the images other labels.*data\.labels=folders"):
        read()
    assert read("set/info.csv")["train"] == read(labels="species")["train"] == truth(TRAIN)
    assert opened("set", labels="folders")["train"].classes == ["camera_0x", "camera_1x"]


def test_a_missing_image_is_never_taken_from_another_split_or_folder():
    numbers_that_both_splits_use()
    Path("set/train/00002.png").unlink()
    assert read()["train"] == truth(n for n in TRAIN if n != 2)
    shutil.rmtree("set")
    for folder, value in (("a/1", 1), ("a/2", 2), ("b/1", 3), ("b/3", 4)):
        flat(f"set/images/{folder}.png", value)
    Path("set/train.csv").write_text("path,label\na/1.png,x\na/2.png,y\nb/1.png,x\nb/2.png,y\n")
    assert read()["train"] == [("x", 1), ("x", 3), ("y", 2)]


def test_the_first_rows_images_may_be_missing():
    parts()
    Path("set/scans_part_0/S_0.png").unlink()
    assert read()["train"] == truth(TRAIN[1:])


def test_an_id_in_two_folders_is_settled_by_image_dir():
    images("large/{n}.png")
    for number in TRAIN:
        flat(f"set/small/{number}.png", 99)
    table("train.csv", "id,label", "{n},{c}")
    with pytest.raises(UserError, match=r"may be set/large/0.png, set/small/0.png. Set data.image_dir"):
        read()
    assert read(image_dir="large") == read("set/train.csv", image_dir="set/large") == {"train": truth(TRAIN)}


def test_validation_may_be_named_apart():
    tiny_imagenet()
    assert read("set/train", val="set/val") == {"train": truth(TRAIN), "val": truth(VAL)}


def test_imagenets_own_numbers_are_never_taken_for_places():
    imagenet_with_its_kit()
    Path("set/devkit/data/meta.mat").unlink()
    with pytest.raises(UserError, match=r"Put the kit's meta.mat beside it"):
        read()


@pytest.mark.parametrize(
    "folders",
    [
        ("train_images", "test_images"),
        ("imgs_train", "imgs_test", "extra"),
        ("data/Training Set", "data/Testing Set"),
        ("train2017", "val2017"),
        ("train", "dev"),
        ("xray_train", "xray_val", "a", "b", "c"),
    ],
)
def test_folders_named_like_splits_are_refused_as_classes(folders):
    for folder in folders:
        flat(f"set/{folder}/1.png")
    with pytest.raises(UserError, match=r"no class folders.*data.labels=folders"):
        read()


@pytest.mark.parametrize("pattern", ["batch_{half}/{n}.png", "train/images_00{half}/{n}.png", "site{half}/{c}/{n}.png"])
def test_folders_that_may_be_parts_are_never_classes_in_silence(pattern):
    images(pattern)
    with pytest.raises(UserError, match=r"data\.labels=folders"):
        read()


@pytest.mark.parametrize(
    "names",
    [
        ("class_0", "class_1"),
        ("valid", "invalid"),
        ("bullet_train", "test_tube", "cat", "dog"),
        ("test_positive", "healthy"),
    ],
)
def test_classes_with_such_words_stay_classes(names, messages):
    for own in names:
        flat(f"set/{own}/1.png")
    assert opened("set", holdout=0)["train"].classes == sorted(names) and not messages.text


def test_several_tables_or_sets_get_a_question():
    images("images/{n}.png")
    table("coarse.csv", "id,label", "{n},{half}"), table("fine.csv", "id,label", "{n},{c}")
    with pytest.raises(UserError, match=r"several sets: coarse.csv, fine.csv. Name one file in data.source"):
        read()
    assert read("set/fine.csv")["train"] == truth(TRAIN)


def test_zips_inside_a_zip_and_a_zip_that_has_changed():
    images("{n}.png")
    inner = shutil.make_archive("train", "zip", "set")
    for label, expected in (("{c}", truth(TRAIN)), ("{half}", sorted((str(n % 2), n) for n in TRAIN))):
        table("train.csv", "id,label", "{n}," + label)
        with zipfile.ZipFile("download.zip", "w") as archive:
            archive.write(inner, "train.zip"), archive.write("set/train.csv", "train.csv")
        assert read("download.zip")["train"] == expected


def test_a_zip_stays_in_its_folder_and_within_the_limit():
    wrapped()
    shutil.make_archive("download", "zip", "set")
    with zipfile.ZipFile("download.zip", "a") as archive:
        archive.writestr("../../../../outside.txt", "x")
    assert read("download.zip", cache_dir="a/cache")["train"] == truth(TRAIN) and not list(Path().rglob("outside.txt"))
    Path("short.zip").write_bytes(Path("download.zip").read_bytes()[:-100])
    with pytest.raises(UserError, match=r"short.zip is cut short"):
        read("short.zip")
    with zipfile.ZipFile("large.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("zeros.png", bytes(257 << 20))
    with pytest.raises(UserError, match="would unpack to"):
        read("large.zip")


def test_a_line_that_is_not_json_is_named():
    json_lines()
    with Path("set/metadata.jsonl").open("a") as file:
        file.write(json.dumps([1]))
    with pytest.raises(UserError, match="line 13: it is not a JSON object"):
        read()


@pytest.mark.parametrize(("write", "path"), [(one_hot, "train/_classes.csv"), (parts, "scans_metadata.csv")])
def test_nothing_takes_the_place_of_an_empty_table(write, path):
    write()
    Path("set", path).write_text("")
    with pytest.raises(UserError, match=f"{path} lists no images"):
        read()
