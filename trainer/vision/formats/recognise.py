"""Which format a file or a folder is in."""

import gzip
import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

from trainer.data.files import stamp_of
from trainer.data.formats import hugging_face, whole_tars, zips
from trainer.data.formats.hdf5 import hdf5_file
from trainer.data.formats.naming import only_one, split_in
from trainer.data.formats.netcdf import NetcdfFile
from trainer.data.formats.table import NoListError, read_table
from trainer.data.reading import FOLDERS, Reading
from trainer.data.records import SplitOpeners
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.vision.decoding.decode import SIGNATURE
from trainer.vision.formats import cifar, idx
from trainer.vision.formats.folder import open_folders
from trainer.vision.formats.folder_roles import FolderRoles, find_roles, has_classes, plain_splits
from trainer.vision.formats.image_table import Finder, open_tables
from trainer.vision.formats.labelled_folder import LabelledFolder
from trainer.vision.formats.listing import (
    IMAGE_EXTENSIONS,
    entries_in,
    folders_in,
    has_images,
    image_folders,
    images_in,
)
from trainer.vision.formats.other_tasks import check_is_for_classes
from trainer.vision.formats.variables import open_array_files, open_npz

# Each takes the files, the folder that they were found in, and the settings.
_OPENERS: dict[str, Callable[[Sequence[Path], Path | None, Reading], SplitOpeners]] = {
    "IDX": idx.open_idx,
    "CIFAR": cifar.open_cifar,
    "npz": open_npz,
    "NetCDF": partial(open_array_files, NetcdfFile),
    "Parquet": hugging_face.open_parquet,
    "WebDataset": whole_tars.open_tars,
    "HDF5": partial(open_array_files, hdf5_file),
}
_BY_NAME = {"npz": r"\.npz$", "NetCDF": r"\.(nc[345]?|cdf)$", "Parquet": r"\.parquet$", "HDF5": r"\.(h5|hdf5)$"}
_BY_START = {"NetCDF": rb"CDF[\x01\x02\x05]|\x89HDF", "Parquet": rb"PAR1", "npz": rb"PK\x03\x04"}
_MOST_DEPTH, _FAR_LARGER = 3, 10


def open_path(path: Path, config: Reading) -> SplitOpeners:
    if not path.is_dir():
        return open_files([path], None, config)
    if hugging_face.is_saved(path):
        return hugging_face.open_saved(path, config)
    on_top = _sets_in(path, 0)
    if "IDX" in on_top:
        return idx.open_idx(on_top["IDX"], path, config)
    if config.labels == FOLDERS or (config.folders_first and _are_class_folders(path, config)):
        return open_folders(FolderRoles([path], plain_splits(path)), config, literally=True)
    roles = find_roles(path, config.known)
    # A stray archive must not take the place of images.
    by_folders = any(has_classes(folders, config.known) for folders in roles.splits.values() or [roles.wrappers[-1:]])
    sets = on_top or ({} if by_folders else _sets_in(path, _MOST_DEPTH))
    if config.checks and not sets:
        check_is_for_classes(path, roles)
    if found := LabelledFolder(path, roles, config).open(has_other_data=bool(sets)):
        if unused := [file for files in sets.values() for file in files]:
            _check_is_stray(unused, path, config)
        return found
    if len(sets) > 1:
        examples = ", ".join(f"{kind} ({files[0].name})" for kind, files in sets.items())
        raise UserError(f"{path} holds data in several formats: {examples}. Name a file or a folder that has one.")
    for kind, files in sets.items():
        return _OPENERS[kind](files, path, config)
    if not has_images(path) and (archives := sorted(file.name for file in path.glob("*.zip"))):
        raise UserError(f"{path} holds {some_of(archives)}, and no images. Name one in data.source, or unpack them.")
    return open_folders(roles, config)


def _check_is_stray(files: list[Path], root: Path, config: Reading) -> None:
    """An archive that is far larger than the images beside it is the set, and they are samples of it."""
    size, names = sum(file.stat().st_size for file in files), some_of(file.name for file in files)
    sums = accumulate(stamp_of(os.fsencode(image))[0] for image in images_in(str(root), quickly=True))
    if config.checks and not any(_FAR_LARGER * total >= size for total in sums):
        raise UserError(
            f"{root} holds {names}, and far fewer bytes in labelled image files. Name the one that is meant in "
            "data.source, or leave the other out with data.exclude."
        )
    log.warning(f"{root} is read as image files. To use {names}, name it in data.source.")


def _are_class_folders(root: Path, config: Reading) -> bool:
    """Under `data.folders_first`, only a table that is named for training wins over them."""
    for table in (file for file in root.glob("*.[cCtT][sS][vV]") if split_in(file.name) == "train"):
        with suppress(NoListError):
            read_table(table, config)
            return False
    parents = [folders[0] for folders in plain_splits(root).values()] or [root]
    return any(len(image_folders(parent, most=2)) > 1 for parent in parents)


def open_files(files: Sequence[Path], root: Path | None, config: Reading) -> SplitOpeners:
    kinds = {_kind_by_content(file) for file in files}
    if len(kinds) > 1:
        raise UserError(f"{some_of(files)} are in several formats: {', '.join(sorted(kinds))}. Name those of one.")
    if kinds == {"zip"}:
        return open_path(zips.unpacked(only_one(files), config), config)
    if kinds == {"table"}:
        return open_tables({"train": [Finder(files[0].parent, config).read(only_one(files))]}, config)
    return _OPENERS[kinds.pop()](files, root, config)


def _sets_in(root: Path, depth: int) -> dict[str, list[Path]]:
    """Returns the sets that are not image files, by their format."""
    sets = defaultdict(list)
    for path in _candidates(root, depth):
        if (kind := _kind_by_name(path)) and path.is_file():
            sets[kind].append(path)
    return dict(sets)


def _candidates(folder: Path, depth: int) -> Iterator[Path]:
    yield from (Path(entry.path) for entry in entries_in(folder) if not entry.name.lower().endswith(IMAGE_EXTENSIONS))
    for below in folders_in(folder) if depth else ():
        yield from _candidates(Path(below.path), depth - 1)


def _kind_by_name(path: Path) -> str | None:
    if idx.is_idx_images(path):
        return "IDX"
    if cifar.is_index_file(path):
        return "CIFAR"
    if re.search(r"\.(tar|tar\.gz|tgz)$", path.name.lower()):
        return _kind_of_tar(path)
    return next((kind for kind, pattern in _BY_NAME.items() if re.search(pattern, path.name.lower())), None)


def _kind_by_content(path: Path) -> str:
    start = _start_of(path)
    if start.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer, not the data. Run git lfs pull.")
    if not start:
        raise UserError(f"{path} is empty. Fetch or write it again.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a spreadsheet. Save it as CSV.")
    if SIGNATURE.match(start):
        raise UserError(f"{path} is one image. Name the folder that holds the class folders.")
    if start[257:262] == b"ustar":
        return _kind_of_tar(path)
    if start.startswith(b"PK") and zips.is_archive(path):
        return "zip"
    if start.startswith(b"\x89HDF") and _kind_by_name(path) == "HDF5":
        return "HDF5"
    kind = next((kind for kind, pattern in _BY_START.items() if re.match(pattern, start)), None) or _kind_by_name(path)
    if kind is None and b"\0\0" in start:
        raise UserError(
            f"{path} is in no known format. These are read: class folders, CSV and TSV, IDX (*-images-idx3-ubyte), "
            "CIFAR, .npz, NetCDF, HDF5, Parquet, WebDataset, and a zip of any of these."
        )
    return kind or "table"


def _kind_of_tar(path: Path) -> str:
    first_member = _start_of(path)[:100].partition(b"\0")[0].decode(errors="replace")
    return "CIFAR" if cifar.is_archive(path.name, first_member) else "WebDataset"


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        start = file.read(512)
    if start.startswith(b"\x1f\x8b"):
        with suppress(OSError, EOFError, zlib.error), gzip.open(path) as unpacked:  # its reader will name the fault
            return unpacked.read(512)
    return start
