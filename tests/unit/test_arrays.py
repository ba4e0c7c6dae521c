"""IDX, CIFAR, .npz and NetCDF files give the right values, or a message that names the cause."""

import gzip
import io
import os
import pickle
import shutil
import struct
import zipfile
from pathlib import Path

import netCDF4
import numpy as np
import pytest

from support.formats import as_cifar, as_npz, make_splits, opened, write_netcdf, write_tar
from support.images import write_idx
from trainer import UserError
from trainer.data.formats import limits
from trainer.data.formats.netcdf_header import check_length
from trainer.data.formats.plain_pickle import load_plain
from trainer.vision.formats.idx import read_idx

RNG = np.random.default_rng(0)
IMAGES, LABELS = RNG.integers(0, 256, (30, 5, 6), dtype=np.uint8), np.arange(30, dtype=np.int32) // 10
IMAGES[:, 0, :2] = 255, 129  # the fill values of an unsigned and of a signed byte
CLASSIC = ("NETCDF3_CLASSIC", "NETCDF3_64BIT_OFFSET", "NETCDF3_64BIT_DATA")


def everything(location, **settings):
    train = opened(location, holdout=0, **settings)["train"]
    return train.block(np.arange(len(train)))


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("folder", [".", "MNIST/raw"])
def test_idx_files(tmp_path, suffix, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for split, part in (("train", slice(25)), ("t10k", slice(28, 30))):
        write_idx(Path(folder, f"{split}-images-idx3-ubyte{suffix}"), IMAGES[part])
        write_idx(Path(folder, f"{split}-labels-idx1-ubyte{suffix}"), LABELS[part])
    train, val = opened(tmp_path).values()
    assert np.array_equal(train.block(np.arange(25))[..., 0], IMAGES[:25]) and np.array_equal(train.labels, LABELS[:25])
    assert np.array_equal(val.image(1)[..., 0], IMAGES[29]) and val.labels.tolist() == [2, 2]


def test_idx_of_any_type_and_shape_is_read_whole_or_refused():
    rng = np.random.default_rng(1)
    for _ in range(100):
        code, kind = [(8, "u1"), (9, "i1"), (11, ">i2"), (12, ">i4"), (13, ">f4"), (14, ">f8")][rng.integers(6)]
        array = rng.uniform(0, 100, rng.integers(1, 5, rng.integers(1, 5))).astype(kind)
        content = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()
        content = gzip.compress(content) if rng.random() < 0.5 else content
        Path("file").write_bytes(content)
        assert np.array_equal(read_idx(Path("file")), array)
        Path("file").write_bytes(content[: rng.integers(len(content))])
        with pytest.raises(UserError, match="cut short"):
            read_idx(Path("file"))


HUGE = b"\0\0\x08\x03" + b"\xff" * 12


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda images, labels: images.write_bytes(HUGE), "is cut short"),
        (lambda images, labels: images.write_bytes(gzip.compress(HUGE)), "past the limit of 256 MB or 100 times"),
        (lambda images, labels: images.write_bytes(images.read_bytes() + b"\0"), "longer than its header"),
        (lambda images, labels: images.write_text("<html>Not found</html>"), "not an IDX file"),
        (lambda images, labels: write_idx(labels, LABELS[:-1]), "30 images, but .* 29 labels"),
        (lambda images, labels: write_idx(images, IMAGES[:0]), "holds no images"),
        (lambda images, labels: shutil.copy(labels, images), "swapped"),
        (lambda images, labels: labels.unlink(), "has no labels"),
    ],
)
def test_damaged_idx_files(tmp_path, damage, message):
    images, labels = tmp_path / "train-images-idx3-ubyte", tmp_path / "train-labels-idx1-ubyte"
    write_idx(images, IMAGES)
    write_idx(labels, LABELS)
    damage(images, labels)
    with pytest.raises(UserError, match=message):
        opened(tmp_path)


def test_the_shipped_digits():
    train = opened("uci-digits", holdout=0)["train"]
    assert np.bincount(train.labels).tolist() == [178, 182, 177, 183, 181, 182, 181, 179, 174, 180]
    assert train.image(0)[0, :, 0].tolist() == [0, 0, 80, 207, 143, 16, 0, 0]


def python2_pickle(rows, **lists):
    """As the published archives are: Python 2's strings, and NumPy's array of that time."""

    def text(value):
        return b"T" + struct.pack("<I", len(value)) + value

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\0K\1\x87R(K\3"
        + text(b"|")
        + b"NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\0tb"
    )
    start = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\0\x85" + text(b"b") + b"\x87R"
    array = start + b"(K\1" + struct.pack("<cHcH", b"M", len(rows), b"M", 3072) + b"\x86" + dtype + b"\x89"
    items = b"".join(text(k.encode()) + b"](" + b"".join(b"K" + bytes([n]) for n in v) + b"e" for k, v in lists.items())
    return b"\x80\2}(" + text(b"data") + array + text(rows.tobytes()) + b"tb" + items + b"u."


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("binary", [False, True])
def test_cifar_100_unpacked_with_fine_or_coarse_labels(binary):
    rows, fine, coarse = RNG.integers(0, 256, (4, 3072), dtype=np.uint8), [0, 1, 2, 2], [0, 0, 1, 1]
    names = {"fine_label_names": ["oak", "elm", "cod"], "coarse_label_names": ["tree", "fish"]}
    batch = python2_pickle(rows, fine_labels=fine, coarse_labels=coarse)
    assert np.array_equal(pickle.loads(batch, encoding="latin1")["data"], rows)
    files = {"train": batch, "test": batch, "meta": pickle.dumps(names)}
    if binary:
        batch = np.column_stack([coarse, fine, rows]).astype(np.uint8).tobytes()
        files = {"train.bin": batch, "test.bin": batch} | {f"{k}.txt": "\n".join(v).encode() for k, v in names.items()}
    Path("data/cifar-100").mkdir(parents=True)
    for name, content in files.items():
        Path("data/cifar-100", name).write_bytes(content)
    train = opened("data")["train"]
    assert (train.classes, train.labels.tolist()) == (["oak", "elm", "cod"], fine)
    assert train.image(3)[1, 2].tolist() == rows[3, [34, 1024 + 34, 2048 + 34]].tolist()
    val = opened("data", labels="coarse_labels")["val"]
    assert (val.classes, val.labels.tolist()) == (["tree", "fish"], coarse)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("made",)


@pytest.mark.parametrize(
    ("payload", "message"),
    [(MakesAFolder(), "mkdir, which is not allowed"), (np.array([None]), "an array of type"), (set, "not allowed")],
)
def test_a_cifar_pickle_may_hold_plain_data_only(payload, message):
    members = {"cifar-10-batches-py/data_batch_1": pickle.dumps({"data": payload, "labels": []})}
    with pytest.raises(UserError, match=message):
        opened(write_tar(Path("set.tar"), members))
    assert not Path("made").exists()


def test_plain_pickles_load_as_python_loads_them_and_damaged_ones_raise():
    rng, refused = np.random.default_rng(2), 0
    for protocol in [2, 3, 4, 5] * 40:
        array = rng.uniform(0, 100, rng.integers(1, 4, 2)).astype(rng.choice(["u1", "<i8", ">i2", "f4"]))
        array = array.T if rng.random() < 0.5 else array
        content = bytearray(pickle.dumps({"array": array, "list": [1, "é", b"\xff", np.int64(7)]}, protocol))
        loaded = load_plain(bytes(content))
        assert np.array_equal(loaded["array"], array) and loaded["list"] == [1, "é", b"\xff", 7]
        content[rng.integers(len(content))] = rng.integers(256)
        try:
            load_plain(bytes(content))
        except ValueError:
            refused += 1
    assert refused > 40


@pytest.mark.parametrize("write", [as_cifar, as_npz])
def test_an_archive_that_is_cut_short(tmp_path, write):
    path = write(tmp_path, make_splits())
    whole = path.read_bytes()
    for length in (100, len(whole) // 2, len(whole) - 9):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match="cut short"):
            opened(path)


def test_archives_that_unpack_past_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "FREE_EXPANSION", 1 << 20)
    np.savez_compressed("set.npz", x=np.zeros((4, 1000, 1000), np.uint8), y=[0, 0, 1, 1])
    for path in ("set.npz", write_tar(Path("cifar-10-python.tar.gz"), {"data_batch_1": bytes(4 << 20)})):
        with pytest.raises(UserError, match="past the limit"):
            opened(path)


def test_an_npz_header_that_declares_more_than_is_there():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|u1", "fortran_order": False, "shape": (10**6,) * 3})
    with zipfile.ZipFile("set.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
        archive.writestr("y.npy", header.getvalue())
    with pytest.raises(UserError, match="cut short"):
        opened("set.npz")


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (LABELS * 5 + 1, ["1", "6", "11"]),
        (LABELS[:, None].astype(float), ["0", "1", "2"]),
        (np.eye(3)[LABELS], ["0", "1", "2"]),
        (np.array(["007", "NA", "é"])[LABELS], ["007", "NA", "é"]),
        (np.array([b"a", b"b", b"c"])[LABELS], ["a", "b", "c"]),
    ],
)
def test_labels_as_numbers_text_or_one_hot_rows(labels, classes):
    np.savez("set.npz", IMAGES, labels)
    train = opened("set.npz", labels="arr_1", holdout=0)["train"]
    assert train.classes == classes and np.array_equal(train.labels, LABELS)


def test_two_classes_with_one_name_stay_apart():
    np.savez("set.npz", x=IMAGES, y=LABELS, class_names=["z", "crane", "crane"])
    assert opened("set.npz")["train"].classes == ["z", "crane", "crane (2)"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": IMAGES, "y": LABELS[1:]}, "30 images, but there are 29 labels"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "holds no images"),
        ({"x": IMAGES.reshape(30, -1), "y": LABELS}, "Reshape it"),
        ({"x": np.zeros((30, 5, 6, 7)), "y": LABELS}, "Set data.axes"),
        ({"x": IMAGES.view(np.int8), "y": LABELS}, "signed bytes"),
        ({"x": np.where(IMAGES == 129, np.nan, 1), "y": LABELS}, r"x\[0\] has missing or infinite values"),
        ({"x": IMAGES, "y": LABELS / 4, "classes": ["a", "b"]}, "not classes: one is 0.25"),
        ({"x": IMAGES, "y": LABELS - 1}, "no label, or a negative one, for 10 of its 30"),
        ({"x": IMAGES, "y": LABELS.astype(object)}, "could run code"),
        ({"x": IMAGES, "y": LABELS, "classes": ["a", "b"]}, "has the label 2, and names only 2"),
        ({"x": IMAGES, "time": LABELS}, "Set data.labels to one of"),
        ({"red": IMAGES, "blue": IMAGES, "y": LABELS}, "Set data.images to one of"),
    ],
)
def test_arrays_that_are_wrong_or_ambiguous(arrays, message):
    np.savez("set.npz", **arrays)
    with pytest.raises(UserError, match=message):
        opened("set.npz")


@pytest.mark.parametrize(
    ("kind", "images", "attributes", "settings"),
    [
        ("NETCDF4", IMAGES, {}, {}),
        ("NETCDF4", IMAGES, {"_FillValue": 255}, {}),
        ("NETCDF3_64BIT_DATA", IMAGES, {}, {}),
        ("NETCDF3_CLASSIC", IMAGES.view("i1"), {"_Unsigned": "true"}, {}),
        ("NETCDF3_CLASSIC", IMAGES.view("i1"), {}, {"dtype": "uint8"}),
        ("NETCDF3_CLASSIC", IMAGES.view("S1"), {}, {}),
        ("NETCDF4_CLASSIC", IMAGES.astype("i4"), {}, {}),
    ],
)
def test_every_value_of_a_byte_in_netcdf_is_a_pixel(kind, images, attributes, settings):
    block = everything(write_netcdf("set.nc", kind, {"images": attributes}, images=images, labels=LABELS), **settings)
    assert type(block) is np.ndarray and block.dtype == np.uint8 and np.array_equal(block[..., 0], IMAGES)


def test_packed_netcdf_values_are_unpacked_and_missing_ones_are_named_or_filled():
    packed = IMAGES.astype("i2") * 100
    packed[7, 3, 3] = -1
    attributes = {"sst": {"scale_factor": 0.001, "add_offset": 273.15, "_FillValue": -1}}
    write_netcdf("set.nc", attributes=attributes, sst=packed, wind=IMAGES, storm=LABELS)
    with pytest.raises(UserError, match=r"set.nc:sst\[7\] has missing"):
        everything("set.nc", images="sst", labels="storm")
    expected = np.where(packed < 0, 280, packed * 0.001 + 273.15).astype(np.float32)
    assert np.array_equal(everything("set.nc", images="sst", labels="storm", fill=280)[..., 0], expected)


def test_netcdf_groups_named_axes_coordinates_and_text_labels():
    cube = RNG.normal(size=(30, 7, 7, 7)).astype("f4")
    with netCDF4.Dataset("set.nc", "w") as file:
        for axis in ("band", "y", "x"):
            file.createDimension(axis, 7)
        file.createVariable("y", "f4", ("y",))[:] = np.arange(7)
        for split in ("train", "validation"):
            group = file.createGroup(split)
            group.createDimension("sample", None)
            group.createVariable("cube", "f4", ("sample", "band", "y", "x"), zlib=True)[:] = cube
            group.createVariable("label", str, ("sample",))[:] = np.array(["a", "b", "c"], object)[LABELS]
    val = opened("set.nc")["val"]
    assert val.classes == ["a", "b", "c"]
    assert np.array_equal(val.block(np.array([29, 3, 3, 17])), cube[[29, 3, 3, 17]].transpose(0, 2, 3, 1))


def test_a_netcdf_file_that_declares_too_many_samples():
    with netCDF4.Dataset("set.nc", "w") as file:
        file.createDimension("n", 10**11), file.createDimension("side", 4)
        file.createVariable("images", "u1", ("n", "side", "side"), chunksizes=(1, 4, 4))
        file.createVariable("labels", "u1", ("n",), chunksizes=(10,))
    with pytest.raises(UserError, match="past the limits of 200,000,000 images"):
        opened("set.nc")


@pytest.mark.parametrize("kind", CLASSIC)
def test_the_classic_header_gives_the_length_that_netcdf_c_wrote(kind):
    rng, path = np.random.default_rng(3), Path("set.nc")
    for _ in range(40):
        with netCDF4.Dataset(path, "w", format=kind) as file:
            file.title = "t" * rng.integers(9)
            lengths = {"record": rng.integers(1, 4), "a": rng.integers(1, 6), "bb": rng.integers(1, 6)}
            for axis, length in lengths.items():
                file.createDimension(axis, None if axis == "record" else length)
            for number in range(rng.integers(1, 5)):
                axes = [axis for axis in lengths if rng.random() < 0.6]
                variable = file.createVariable("v" * (number + 1), rng.choice(["i1", "i2", "f4", "f8"]), axes)
                variable.steps = np.arange(rng.integers(1, 4), dtype="i2")
                variable[...] = np.full([lengths[axis] for axis in axes], 1 / 3 if variable.dtype.kind == "f" else 1)
        whole = path.read_bytes()
        check_length(path)
        # Up to three bytes at the end are padding.
        for length in (len(whole) - 4, rng.integers(4, len(whole) - 3)):
            path.write_bytes(whole[:length])
            with pytest.raises(UserError, match="cut short"):
                check_length(path)


@pytest.mark.parametrize("kind", [*CLASSIC, "NETCDF4"])
def test_a_netcdf_file_that_is_cut_short(kind):
    path = write_netcdf(Path("set.nc"), kind, labels=LABELS, images=IMAGES.astype("i2"))
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(UserError, match="cut short"):
        opened(path)
