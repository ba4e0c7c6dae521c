"""The same labelled images written in each format, by the format's own library where it has one."""

import csv
import io
import pickle
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from support.images import save, write_idx
from trainer import load_config
from trainer.data.splits.opening import open_splits
from trainer.vision.formats.images import ImageFormats

CLASSES = 12  # more than ten, because as text 10 sorts before 2


def make_splits(train=48, test=13, shape=(32, 32, 3)):
    """Labels take turns, so no format holds the samples in the order of class folders."""
    rng = np.random.default_rng(0)
    counts = {"train": train, "test": test}
    return {
        split: (rng.integers(0, 256, (count, *shape), dtype=np.uint8), np.arange(count) * 5 % CLASSES)
        for split, count in counts.items()
    }


def open_images(config, packing="no"):
    return open_splits(config, ImageFormats(config, packing=packing))


def opened(source, *overrides, **settings):
    return open_images(load_config({"data": {"source": str(source), **settings}}, *overrides)).sources


def named_pixels(source):
    """Each image's class and first value."""
    return [(source.classes[label], source.image(index)[0, 0, 0]) for index, label in enumerate(source.labels)]


def flat(path, value=0):
    save(Path(path), np.full((4, 4, 3), value, np.uint8))


def png(pixels):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def write_tar(path, members):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def write_netcdf(path, kind="NETCDF4", attributes=None, **variables):
    import netCDF4

    with netCDF4.Dataset(path, "w", format=kind) as file:
        for name, values in variables.items():
            axes = [file.createDimension(f"{name}_{axis}", length) for axis, length in enumerate(values.shape)]
            own = dict((attributes or {}).get(name, {}))
            variable = file.createVariable(name, values.dtype, axes, fill_value=own.pop("_FillValue", None))
            variable[:] = values
            variable.setncatts(own)
    return path


def as_folders(root, splits):
    for split, (images, labels) in splits.items():
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            save(root / split / str(label) / f"{index:03}.png", image)
    return root


def as_table(root, splits):
    rows = [("Split", "File", "Label")]
    for split, (images, labels) in splits.items():
        for index, (image, label) in enumerate(zip(images, labels, strict=True)):
            save(root / "images" / f"{split}{index}.bmp", image)
            rows.append((split, f"images/{split}{index}.bmp", label))
    with (root / "all.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    return root / "all.tsv"


def as_nested_idx(root, splits):
    for split, (images, labels) in splits.items():
        for name, array in ((f"{split}-images-idx3-ubyte", images), (f"{split}-labels-idx1-ubyte", labels)):
            (root / name).mkdir()
            write_idx(root / name / f"{name}.gz", array)
    return root


def cifar_batch(images, labels, protocol=2):
    rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
    return pickle.dumps({b"data": rows, b"labels": labels.tolist()}, protocol)


def as_cifar(root, splits):
    images, labels = splits["train"]
    members = {
        "data_batch_2": cifar_batch(images[20:], labels[20:], protocol=5),
        "data_batch_1": cifar_batch(images[:20], labels[:20]),
        "test_batch": cifar_batch(*splits["test"], protocol=4),
        "batches.meta": pickle.dumps({"label_names": [str(label) for label in range(CLASSES)]}),
    }
    return write_tar(root / "cifar-10-python.tar.gz", {f"cifar-10-batches-py/{k}": v for k, v in members.items()})


def as_npz(root, splits):
    arrays = {
        f"{name}_{split}": array for split, pair in splits.items() for name, array in zip("xy", pair, strict=True)
    }
    np.savez_compressed(root / "set.npz", **arrays)
    return root / "set.npz"


def as_cdf5_files(root, splits):
    for split, (images, labels) in splits.items():
        write_netcdf(root / f"mnist_{split}_images.nc", "NETCDF3_64BIT_DATA", images=images, labels=labels.astype("u1"))
    return root


def as_classic_netcdf(root, splits):
    """It has no unsigned type, so the pixels are shorts."""
    variables = {}
    for split, (images, labels) in splits.items():
        variables |= {f"{split}_samples": images.astype("i2"), f"{split}_labels": labels.astype("i4")}
    return write_netcdf(root / "set.nc", "NETCDF3_CLASSIC", **variables)


def as_netcdf4_groups(root, splits):
    variables = {}
    for split, (images, labels) in splits.items():
        variables |= {f"{split}_radiance": images.transpose(0, 3, 1, 2), f"{split}_class": labels}
    return write_netcdf(root / "set.h5", **variables)


def dataset_dict(splits):
    import datasets

    features = datasets.Features({"picture": datasets.Image(), "digit": datasets.ClassLabel(num_classes=CLASSES)})
    columns = {
        split: {"picture": [{"bytes": png(image), "path": None} for image in images], "digit": labels}
        for split, (images, labels) in splits.items()
    }
    return datasets.DatasetDict({k: datasets.Dataset.from_dict(v, features) for k, v in columns.items()})


def as_parquet(root, splits):
    (root / "data").mkdir()
    for split, dataset in dataset_dict(splits).items():
        for shard in range(2):
            dataset.shard(2, shard).to_parquet(root / f"data/{split}-{shard:05}-of-00002.parquet")
    return root


def as_saved(root, splits):
    dataset_dict(splits).save_to_disk(root)
    return root


def as_webdataset(root, splits):
    for split, (images, labels) in splits.items():
        for shard, indices in enumerate(np.array_split(np.arange(len(images)), 2)):
            members = {}
            for index in indices:
                members |= {f"{index}.png": png(images[index]), f"{index}.cls": str(labels[index]).encode()}
            write_tar(root / f"{split}-{shard}.tar", members)
    return root


WRITERS = {name[3:]: writer for name, writer in globals().items() if name.startswith("as_")}


def write_all(root, splits):
    """The location of each format, by its name."""
    for name in WRITERS:
        (root / name).mkdir()
    return {name: writer(root / name, splits) for name, writer in WRITERS.items()}
