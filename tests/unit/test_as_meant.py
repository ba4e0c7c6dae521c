"""Sets are read as they are meant, or refused with the cause. Unless it is noise, an image's colour is its class."""

import io
import json
import tarfile
import zipfile
from collections import Counter
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import trainer
from support.formats import open_images, opened, png
from support.images import save
from trainer import load_config
from trainer.data.sampler import Request
from trainer.errors import UserError
from trainer.vision.models.published import pretrained_outputs

NAMES = ["fern", "moss", "reed"]
BOTH = pytest.mark.parametrize("stream", ["data.stream=false", "data.stream=true"])


def pixels(number, kind=None):
    values = np.random.default_rng(number).integers(0, 40, (12, 12, 3), dtype=np.uint8)
    values[..., number % 3 if kind is None else kind] += 200
    return values


def jpeg(values):
    Image.fromarray(values).save(out := io.BytesIO(), "JPEG")
    return out.getvalue()


def put(path, content):
    (path := Path(path)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())


def tar(path, files):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.endswith("gz") else "w") as archive:
        for name, content in files:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))


def zipped(files):
    with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def table(labels, header="path,label"):
    for number in range(len(labels)):
        save(Path(f"set/images/{number}.png"), pixels(number))
    put("set/train.csv", f"{header}\n" + "".join(f"images/{n}.png,{label}\n" for n, label in enumerate(labels)))


def classes(count=12, root="set"):
    for number in range(count):
        put(f"{root}/{NAMES[number % 3]}/{number}.jpg", jpeg(pixels(number)))


def read(source, *overrides):
    """How many training images there are of each label and colour."""
    train = opened(source, "data.holdout=0", *overrides)["train"]
    if train.is_streamed:
        [train] = train.supplied([Request(0, np.arange(len(train)))], prefetch=False)
    return Counter(
        (train.classes[label], int(train.image(n).mean((0, 1)).argmax())) for n, label in enumerate(train.labels)
    )


def each(count, names=NAMES):
    return {(name, kind): count for kind, name in enumerate(names)}


def glyphs(ink):
    for number in range(12):
        glyph = np.full((8, 8, 4), (*[ink(number)] * 3, 0), np.uint8)
        glyph[number // 2, :, 3] = 255
        save(Path(f"set/{'ab'[number % 2]}/{number}.png"), glyph if number % 2 else glyph.swapaxes(0, 1))


@pytest.mark.parametrize(("ink", "background"), [(0, "white"), (255, "black")])
@pytest.mark.parametrize("screen", ["true", "lazy"])
def test_transparent_images_are_laid_on_a_background_that_shows_them(ink, background, screen):
    glyphs(lambda _: ink)
    train = opened("set", "data.holdout=0", f"data.screen={screen}")["train"]
    for index in range(len(train)):
        with Image.open(train.name(index)) as image:
            expected = Image.alpha_composite(Image.new("RGBA", image.size, background), image).convert("RGB")
        assert np.array_equal(train.image(index), expected)


def test_images_that_no_background_shows_are_refused_with_the_key():
    glyphs(lambda number: 255 * (number < 6))
    with pytest.raises(UserError, match=r"would vanish on white.*data\.alpha=keep"):
        opened("set")


def test_a_pack_that_dropped_transparency_is_not_used_for_a_rare_transparent_image():
    for number in range(200):
        save(Path(f"set/{NAMES[number % 2]}/{number:03}.png"), pixels(number))
    save(Path("set/fern/002.png"), np.zeros((12, 12, 4), np.uint8))
    for alpha, shown in (("drop", 0), ("auto", 255), ("drop", 0)):
        config = load_config("data.source=set", "data.holdout=0", f"data.alpha={alpha}")
        assert (open_images(config, packing="wanted").train.image(1) == shown).all()


@pytest.mark.parametrize(
    ("name", "pattern", "form"),
    [
        ("{}.png", "*.png", "PNG"),
        ("{}_mask.png", "*_mask.png", "PNG"),
        ("masks/{}.png", "masks", "PNG"),
        ("bw{}.jpg", "bw*", "JPEG"),
    ],
)
def test_masks_beside_photos_are_refused_with_a_pattern_that_leaves_them_out(name, pattern, form):
    classes(root="set/x")
    for number in range(12):
        (mask := np.zeros((12, 12), np.uint8))[:8, :8] = 255
        Image.fromarray(mask).save(out := io.BytesIO(), form)
        put(f"set/x/{NAMES[number % 3]}/{name.format(number)}", out.getvalue())
    with pytest.raises(UserError, match="looks like the mask of") as refusal:
        opened("set")
    assert f"'data.exclude={pattern}'" in str(refusal.value) and read("set", f"data.exclude={pattern}") == each(4)


def test_classes_of_face_masks_and_photos_in_two_formats_are_no_masks():
    for number in range(12):
        for name in ("with_mask", "without_mask"):
            put(f"set/{name}/{name}_{number}.jpg", jpeg(pixels(number)))
            put(f"set/{name}/{name}_{number}.png", png(pixels(number)))
    assert read("set").total() == 48


@pytest.mark.parametrize("patterns", ["[*7.JPG, moss/1.*]", "[**/7.jpg,1.jpg]", "[1.jpg, '?7.jpg', 7.jpg]"])
@pytest.mark.parametrize("source", ["set", "set/list.csv"])
def test_excluded_files_are_left_out_of_folders_and_of_tables(patterns, source):
    classes()
    put("set/list.csv", "path,label\n" + "".join(f"{NAMES[n % 3]}/{n}.jpg,{NAMES[n % 3]}\n" for n in range(12)))
    assert read(source, f"data.exclude={patterns}") == each(4) | {("moss", 1): 2}


def test_a_repository_is_refused_with_its_table_whose_columns_can_be_chosen_by_position():
    for number in range(12):
        save(Path(f"set/src/cells/data/images/{number}.png"), pixels(number))
    save(Path("set/doc/overview.png"), pixels(99))
    put(listing := "set/src/cells/data/labels.csv", "".join(f"images/{n}.png 0.5 {NAMES[n % 3]}\n" for n in range(12)))
    with pytest.raises(UserError, match=f"{listing} lists most of the images"):
        opened("set")
    with pytest.raises(UserError, match=r"counted from 1: 2 \(such as 0.5\), 3 \(such as fern\)"):
        opened(listing)
    assert read(listing, "data.labels=3") == read(listing, {"data": {"images": 1, "labels": 3}}) == each(4)
    for key, message in (("1", "has the images"), ("0", "no column 0"), ("4", "from 1 to 3")):
        with pytest.raises(UserError, match=message):
            opened(listing, f"data.labels={key}")


def test_a_repositorys_own_folders_do_not_become_classes():
    classes()
    save(Path("set/docs/logo.png"), pixels(99))
    put("set/pyproject.toml", "")
    with pytest.raises(UserError, match=r"own folders would become classes: docs.*data\.exclude"):
        opened("set")
    assert read("set", "data.exclude=docs/") == each(4)


def shards(form, label, count=24):
    for shard in range(2):
        numbers = range(shard * count // 2, (shard + 1) * count // 2)
        if form == "tar":
            pairs = [((f"{n}.png", png(pixels(n))), (f"{n}.cls", str(label(n)).encode())) for n in numbers]
            tar(f"set/train-{shard}.tar", [file for pair in pairs for file in pair])
        else:
            kind = datasets.ClassLabel(names=NAMES) if form == "declared" else datasets.Value("int64")
            parquet(f"set/train-{shard}.parquet", [(n, n % 3, label(n)) for n in numbers], kind)


def parquet(path, samples, kind):
    rows = {
        "image": [{"bytes": png(pixels(n, k)), "path": None} for n, k, _ in samples],
        "label": [s[2] for s in samples],
    }
    Path(path).parent.mkdir(exist_ok=True)
    datasets.Dataset.from_dict(rows, features=datasets.Features(image=datasets.Image(), label=kind)).to_parquet(path)


@BOTH
@pytest.mark.parametrize("form", ["tar", "parquet", "declared"])
def test_minus_one_is_no_class_in_shards(form, stream):
    shards(form, lambda number: number % 3 if number % 5 else -1)
    with pytest.raises(UserError, match="has no label, or a negative one"):
        opened("set", stream, "data.holdout=0")


@pytest.mark.parametrize("mark", ["-1", "-1.0", "-999"])
def test_a_negative_placeholder_is_no_class_in_a_table(mark):
    table([number % 3 if number % 5 else mark for number in range(15)])
    with pytest.raises(UserError, match="no label, or a negative one, for 3 of its 15 samples"):
        opened("set")


@pytest.mark.parametrize("form", ["table", "tar", "parquet"])
def test_labels_of_only_minus_one_and_one_are_two_classes(form):
    table([1, -1] * 6) if form == "table" else shards(form, lambda number: number % 2 * 2 - 1)
    assert opened("set", f"data.stream={str(form != 'table').lower()}")["train"].classes == ["-1", "1"]


@BOTH
def test_each_shard_has_its_own_list_of_classes(stream):
    for shard, names in enumerate([NAMES[1:], NAMES, NAMES[::-1]]):
        samples = [(20 * shard + n, NAMES.index(name), name) for n, name in enumerate(names * 2)]
        parquet(f"set/train-{shard}.parquet", samples, datasets.ClassLabel(names=names))
    assert read("set", stream) == {("fern", 0): 4, ("moss", 1): 6, ("reed", 2): 6}


def _pairs(key=str, image=lambda number: ("png", png(pixels(number))), label=lambda number: NAMES[number % 3]):
    return [((f"{key(n)}.{image(n)[0]}", image(n)[1]), (f"{key(n)}.cls", label(n).encode())) for n in range(12)]


TARS = {
    "mixed endings": [
        f
        for p in _pairs(image=lambda n: ("png", png(pixels(n))) if n % 5 == 2 else ("jpg", jpeg(pixels(n))))
        for f in p
    ],
    "labels last": [pair[part] for part in (0, 1) for pair in _pairs()],
    "one key": [file for pair in _pairs(key=lambda _: "sample") for file in pair],
    "dots in keys": [file for pair in _pairs(key=lambda n: f"scan.v1.{n}") for file in pair],
    "dots in endings": [(name.replace(".png", ".left.png"), content) for pair in _pairs() for name, content in pair],
}


@BOTH
@pytest.mark.parametrize("ending", ["tar", "tar.gz"])
@pytest.mark.parametrize("kind", TARS)
def test_a_tar_gives_every_sample_with_its_own_label(kind, ending, stream):
    for shard in range(2):
        tar(f"set/train-{shard}.{ending}", TARS[kind])
    assert read("set", stream) == each(8)


@BOTH
def test_labels_in_a_tar_stay_as_they_are_written(stream):
    names = ["1e3", "true", "null"]
    for shard in range(2):
        tar(f"set/train-{shard}.tar", [file for pair in _pairs(label=lambda n: names[n % 3]) for file in pair])
    assert read("set", stream) == each(8, names)


@BOTH
def test_one_key_for_samples_whose_files_are_apart_is_refused(stream):
    for shard in range(2):
        tar(f"set/train-{shard}.tar", [pair[part] for part in (0, 1) for pair in _pairs(key=lambda _: "a")])
    with pytest.raises(UserError, match="several samples named a"):
        opened("set", stream)


def test_inner_zips_stay_apart_even_with_equal_names_inside():
    def split(start, count):
        return zipped({f"images/{NAMES[n % 3]}/{n}.png": png(pixels(n + start)) for n in range(count)})

    put("set.zip", zipped({"train.zip": split(0, 12), "test.zip": split(30, 6)}))
    assert {name: len(source) for name, source in opened("set.zip").items()} == {"train": 12, "val": 6}


def test_a_zip_in_which_one_file_would_replace_another_is_refused():
    files = {f"train/{NAMES[n % 3]}/{n}.png": png(pixels(n)) for n in range(6)}
    put("set.zip", zipped(files | {"train.zip": zipped({name: png(pixels(9)) for name in files})}))
    with pytest.raises(UserError, match=r"two different files named train/fern/0\.png"):
        opened("set.zip")


@pytest.mark.parametrize("encoding", ["utf-8", "cp437"])
def test_a_zips_names_are_read_without_the_flag_for_utf_8(encoding):
    stand_in = "X" * len("café".encode(encoding))
    content = zipped({f"{(stand_in, 'tea')[n % 2]}/{n}.png": png(pixels(n)) for n in range(6)})
    put("set.zip", content.replace(f"{stand_in}/".encode(), "café/".encode(encoding)))
    assert opened("set.zip")["train"].classes == ["café", "tea"]


def test_damage_anywhere_in_a_zips_directory_gives_a_message_or_the_set():
    content = zipped({f"{NAMES[n % 3]}/{n}.png": png(pixels(n)) for n in range(6)})
    start, refused = content.index(b"PK\x01\x02"), 0
    for place in [*range(start, start + 46), *range(len(content) - 22, len(content))]:
        put(f"{place}.zip", content[:place] + bytes([content[place] ^ 0xFF]) + content[place + 1 :])
        try:
            assert len(opened(f"{place}.zip", "data.holdout=0")["train"]) == 6
        except UserError:
            refused += 1
    assert refused > 20


ANNOTATED = {
    "a COCO set": {
        "train2017/{}.jpg": 0,
        "val2017/{}.jpg": 0,
        "annotations/instances_train2017.json": json.dumps({"images": [{"file_name": "0.jpg"}], "annotations": []}),
    },
    "a Pascal VOC set": {
        "VOC/JPEGImages/{}.jpg": 0,
        "VOC/SegmentationClass/{}.png": 0,
        "VOC/Annotations/{}.xml": "<annotation></annotation>",
        "VOC/ImageSets/Main/train.txt": "0\n1\n",
    },
    "a YOLO set": {
        "train/images/{}.jpg": 0,
        "train/labels/{}.txt": "0 0.5 0.5 0.1 0.1",
        "valid/images/{}.jpg": 0,
        "README.roboflow.txt": "0.jpg was resized",
    },
    "a set of images and their masks": {"images/{}.jpg": 0, "masks/{}.png": 0},
}


@pytest.mark.parametrize("kind", ANNOTATED)
def test_a_set_for_detection_or_segmentation_is_named(kind):
    for name, content in ANNOTATED[kind].items():
        for number in range(4):
            put(f"set/{name.format(number)}", content or png(pixels(number)))
    with pytest.raises(UserError, match=f"set looks like {kind}"):
        opened("set")


def test_a_readme_is_no_table():
    for number in range(4):
        save(Path(f"set/{number}.png"), pixels(number))
    put("set/README.roboflow.txt", "Exported on May 1\nIt has 2 images\n* 3 versions of each\n")
    with pytest.raises(UserError, match="has no class folders with images"):
        opened("set")


def test_columns_with_unsure_answers_are_refused_for_that():
    table([f"{n % 3 - 1},{n % 2}" for n in range(9)], "path,edema,mass")
    with pytest.raises(UserError, match=r"are 1, 0 and -1.*If -1 means unsure"):
        opened("set", "task.kind=multilabel")


def test_spaces_that_no_one_sees_make_no_other_class():
    table([["sea fern", "sea\xa0fern", "sea  fern"][n // 3 % 3] if n % 3 == 0 else NAMES[n % 3] for n in range(18)])
    assert read("set") == each(6, ["sea fern", "moss", "reed"])


@pytest.mark.parametrize("other", ["Sea Fern", "sea_fern", "sea fern."])
def test_other_spellings_are_refused_until_they_are_merged_or_kept(other):
    table([other if n == 3 else ["sea fern", "moss", "reed"][n % 3] for n in range(12)])
    with pytest.raises(UserError, match=r"several spellings.*data\.spellings"):
        opened("set")
    assert read("set", "data.spellings=merge") == each(4, ["sea fern", "moss", "reed"])
    assert read("set", "data.spellings=keep")[other, 0] == 1


@pytest.mark.parametrize(
    ("labels", "header", "cause"),
    [
        (["fern", "moss", "fern|moss"] * 4, "label", "lists of tags.*task.kind=multilabel"),
        ([f"img{n}" for n in range(24)], "label", "alone in their class"),
        ([20 + n // 2 for n in range(30)], "age", "amounts.*task.kind=regression"),
        ([0, 1] * 5 + ["?"] * 2, "label", r"numbers but for \?"),
    ],
)
def test_labels_that_may_be_no_classes_are_refused_until_the_task_is_named(labels, header, cause):
    table(labels, f"path,{header}")
    with pytest.raises(UserError, match=f"{cause}.*task.kind=multiclass"):
        opened("set", "data.holdout=0")
    assert len(opened("set", "data.holdout=0", "task.kind=multiclass")["train"].classes) == len(set(labels))


@pytest.mark.parametrize("validated", [1, 2])
def test_a_validation_split_that_lacks_most_classes_is_refused(validated):
    for number in range(20):
        save(Path(f"set/train/{number % 5}/{number}.png"), pixels(number))
        save(Path(f"set/val/{number % validated}/{number}.png"), pixels(number + 20))
    with pytest.raises(UserError, match=f"only {validated} of the 5 classes.*data.min_val_classes=0"):
        opened("set")
    assert len(opened("set", "data.min_val_classes=0")["val"]) == 20


def test_a_few_sample_images_do_not_take_the_place_of_the_archive_beside_them():
    classes(6, "set/samples")
    np.savez("set/train.npz", x=np.zeros((500, 12, 12, 3), np.uint8), y=np.arange(500) % 3)
    with pytest.raises(UserError, match=r"holds train\.npz, and far fewer bytes"):
        opened("set")
    assert len(opened("set", "data.exclude=samples", "data.holdout=0")["train"]) == 500


def test_a_pattern_that_matches_nothing_is_refused():
    classes()
    assert read("set", "data.exclude=[1.jpg]").total() == 11
    with pytest.raises(UserError, match=r"data.exclude has \*.gif, which matches nothing"):
        trainer.fit("data.source=set", "data.exclude=[*.gif, 1.jpg]", "data.min_val_classes=0", "train.batch_size=2")


def test_a_pretrained_models_classes_are_matched_by_name():
    from timm.data import ImageNetInfo

    synsets, config = ImageNetInfo("imagenet-1k").label_names(), load_config("model.pretrained=true").model
    assert pretrained_outputs(config, synsets[::-1]) == list(range(999, -1, -1))
    with pytest.raises(UserError, match=r"scores tench.*, and the data has bird0"):
        pretrained_outputs(config, [f"bird{number}" for number in range(1000)])
