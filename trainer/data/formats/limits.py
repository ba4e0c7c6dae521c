"""What a file may declare or unpack to. Past these it is refused before the memory is asked for."""

import io
from pathlib import Path
from typing import IO, Any

from trainer.errors import UserError
from trainer.utils import usable_memory

MOST_SAMPLES = 200_000_000  # in one split
MOST_CLASSES = 1_000_000
FREE_EXPANSION, MOST_EXPANSION = 256 << 20, 100  # any file may unpack to the first, and beyond it by this factor


def check_expansion(path: Path | str, size: int, stored: int | None = None) -> None:
    """`stored` is the size of a file that is not on this machine."""
    stored = Path(path).stat().st_size if stored is None else stored
    if size > max(FREE_EXPANSION, MOST_EXPANSION * stored):
        raise UserError(
            f"{path} has {stored:,} bytes and would unpack to {size:,}, past the limit of "
            f"{FREE_EXPANSION >> 20} MB or {MOST_EXPANSION} times its size. If it is sound, store it uncompressed."
        )


def check_fits_memory(path: Path, size: int) -> None:
    check_expansion(path, size)
    if size > usable_memory():
        raise UserError(
            f"{path} holds {size / 2**30:.1f} GB, more than this machine's memory. Store it as NetCDF, "
            "which is read piece by piece."
        )


class Unpacking(io.RawIOBase):
    """Passes on what a compressed file unpacks to, up to the limit."""

    def __init__(self, stream: IO[bytes] | io.BufferedIOBase, where: str, stored: int) -> None:
        self._stream, self._where, self._stored, self._given = stream, where, stored, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._stream.read(len(buffer))
        self._given += len(chunk)
        check_expansion(self._where, self._given, self._stored)
        buffer[: len(chunk)] = chunk
        return len(chunk)
