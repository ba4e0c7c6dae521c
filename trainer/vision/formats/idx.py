"""IDX files, the format of MNIST and Fashion-MNIST."""

import gzip
import math
import re
import struct
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trainer.data.formats.limits import check_fits_memory
from trainer.data.formats.naming import files_by_split, only_one
from trainer.data.reading import Reading
from trainer.data.records import Records, SplitOpeners, UnlabelledError
from trainer.errors import UserError
from trainer.vision.formats.arrays import source_in_memory

_IMAGES = re.compile(r"(?P<split>([^.].*)?)images[-._]idx[34][-._]ubyte(\.gz)?", re.IGNORECASE)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK = 1 << 24


def is_idx_images(path: Path) -> bool:
    return _IMAGES.fullmatch(path.name) is not None


def open_idx(
    files: Sequence[Path], root: Path | None, config: Reading, names: Sequence[str] | None = None
) -> SplitOpeners:
    # A download is often kept beside its unpacked copy, or unpacked into a folder of its own name.
    copies = {(_home(path), _prefix(path)): path for path in sorted(files, key=lambda path: path.suffix != ".gz")}
    groups = files_by_split(list(copies.values()), root)
    return {split: partial(_open_pair, paths, config, names) for split, paths in groups.items()}


def _prefix(images: Path) -> str:
    match = _IMAGES.fullmatch(images.name)
    assert match
    return match["split"].lower()


def _home(images: Path) -> Path:
    own_folder = "images" in images.parent.name.lower() and "ubyte" in images.parent.name.lower()
    return images.parent.parent if own_folder else images.parent


def _open_pair(candidates: Sequence[Path], config: Reading, names: Sequence[str] | None) -> Records:
    path = only_one(candidates)
    labels_path = _labels_for(path)
    images, labels = read_idx(path), read_idx(labels_path)
    if images.ndim not in (3, 4) or labels.ndim != 1:
        raise UserError(
            f"{path} has the shape {images.shape} and its labels {labels.shape}. "
            "Expected count x height x width (x channels), and one label an image. Are the files swapped?"
        )
    return source_in_memory(images, labels, str(path), config, names)


def _labels_for(images: Path) -> Path:
    wanted = re.compile(re.escape(_prefix(images)) + r"labels[-._]idx1[-._]ubyte(\.gz)?", re.IGNORECASE)
    for pattern in ("*", "*/*"):
        for path in sorted(_home(images).glob(pattern)):
            if wanted.fullmatch(path.name) and path.is_file():
                return path
    raise UnlabelledError(f"{images} has no labels. Put {_prefix(images)}labels-idx1-ubyte beside it.")


def read_idx(path: Path) -> np.ndarray:
    try:
        with path.open("rb") as raw:
            # The content decides: browsers unpack a download and keep its .gz.
            packed = raw.peek(2)[:2] == b"\x1f\x8b"
            file = gzip.GzipFile(fileobj=raw) if packed else raw
            zeros, kind, axes = struct.unpack(">HBB", file.read(4))
            if zeros or kind not in _TYPES or not 0 < axes <= 4:
                raise UserError(f"{path} is not an IDX file. Fetch it again.")
            shape, dtype = struct.unpack(f">{axes}I", file.read(4 * axes)), np.dtype(_TYPES[kind])
            size, body = math.prod(shape) * dtype.itemsize, bytearray()
            if not size:
                raise UserError(f"{path} holds no images or labels: its shape is {shape}. Fetch the set again.")
            if packed or size <= path.stat().st_size:
                check_fits_memory(path, size)
                while len(body) <= size and (chunk := file.read(_CHUNK)):
                    body += chunk
    except (OSError, EOFError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is cut short or unreadable ({error}). Fetch it again.") from None
    if len(body) != size:
        fault = "is cut short" if len(body) < size else "is longer than its header says"
        raise UserError(f"{path} {fault}: the shape {shape} takes {size:,} bytes. Fetch it again.")
    return np.frombuffer(body, dtype).reshape(shape)
