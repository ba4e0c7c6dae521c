"""NumPy's .npz files. They are held in memory, and never unpickled."""

import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from trainer.data.formats.array_file import Variable
from trainer.data.formats.limits import check_fits_memory
from trainer.errors import UserError
from trainer.utils import first_line

_FAULTS = (OSError, EOFError, ValueError, SyntaxError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


@contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except _FAULTS as error:
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Write or fetch it again.") from None


def npz_variables(path: Path) -> list[Variable]:
    variables = []
    with _opened(path) as archive:
        for member in (member for member in archive.infolist() if member.filename.endswith(".npy")):
            with archive.open(member) as file:
                read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                shape, _, dtype = read_header(file)
            name = member.filename.removesuffix(".npy")
            variables.append(Variable(path, name, shape, partial(_read, path, member, shape, dtype)))
    if not variables:
        raise UserError(f"{path} is a zip file with no NumPy arrays. Unpack it, and name the folder.")
    return variables


def _read(path: Path, member: zipfile.ZipInfo, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if dtype.hasobject:
        raise UserError(
            f"{path}:{member.filename} holds Python objects, and loading them could run code. "
            "Save numbers, or text with .astype(str)."
        )
    if (size := math.prod(shape) * dtype.itemsize) > member.file_size:
        raise UserError(
            f"{path}:{member.filename} is cut short: the shape {shape} takes {size:,} bytes. Write it again."
        )
    check_fits_memory(path, member.file_size)
    with _opened(path) as archive, archive.open(member) as file:
        return npy.read_array(file, allow_pickle=False)
