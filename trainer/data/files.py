"""Records whose rows are encoded one by one: files, the members of a tar, or the cells of a column."""

import hashlib
import math
import os
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from pathlib import Path
from typing import Self, TypeAlias

import numpy as np

from trainer.data.records import Labels, Records, digest_of
from trainer.data.unreadable import UnreadableError
from trainer.utils import ProgressLog, first_line

# A path, or a file's content.
Encoded: TypeAlias = str | bytes
_MOST_HASHED_BYTES, _MOST_HASHED_FILES = 256 << 20, 10_000


class Blobs(ABC):
    """The stored bytes of each sample, or the path of its file."""

    origin: str  # the same for the same set at the next start
    title: str
    sizes: np.ndarray
    stamps: np.ndarray  # int64; another one once a sample has been replaced

    @abstractmethod
    def get(self, row: int) -> Encoded: ...

    @abstractmethod
    def name(self, row: int) -> str: ...


class Files(Blobs):
    """The paths are one run of bytes, because forked workers would copy a list of strings page by page."""

    def __init__(self, origin: Path, paths: Iterable[str], part: str = "") -> None:
        text, ends, sizes, stamps = bytearray(), array("q", [0]), array("q"), array("q")
        work = ProgressLog(f"listing {origin}")
        for path in map(_as_bytes, paths):
            text += path
            ends.append(len(text))
            size, stamp = stamp_of(path)
            sizes.append(size)
            stamps.append(stamp)
            work.advance()
        self.origin, self._text = f"{origin.resolve()} {part}", text
        self.title = str(origin)
        self._ends, self.sizes, self.stamps = (np.frombuffer(column, np.int64) for column in (ends, sizes, stamps))

    def get(self, row: int) -> str:
        return os.fsdecode(bytes(self._text[self._ends[row] : self._ends[row + 1]]))

    def name(self, row: int) -> str:
        return self.get(row)


def _whole(file: Encoded) -> bytes:
    if isinstance(file, bytes):
        return file
    with open(file, "rb", buffering=0) as stream:  # noqa: PTH123 (a Path costs as much as the read)
        return stream.read()


def _as_bytes(path: str) -> bytes:
    try:
        return os.fsencode(path)
    except UnicodeEncodeError:  # a table names an accented file, and the locale is ASCII
        return path.encode(errors="surrogateescape")


def stamp_of(path: bytes) -> tuple[int, int]:
    """Returns a file's size and stamp. If there is no such file, the decoder will say why."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return 0, 0
    name = zlib.crc32(path.rpartition(b"/")[2])
    # Python's hash of whole numbers is the same in every process. A change of permissions moves ctime.
    return status.st_size, hash((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


class InMemory(Blobs):
    """A few samples by their names. One that is missing has the reason in its place."""

    def __init__(self, contents: list[bytes | str], names: list[str]) -> None:
        self._contents, self._names, self.origin, self.title = contents, names, "", ""
        self.sizes = self.stamps = np.array([len(content) for content in contents])

    def get(self, row: int) -> Encoded:
        if isinstance(content := self._contents[row], str):
            raise UnreadableError(self._names[row], content)
        return content

    def name(self, row: int) -> str:
        return self._names[row]


class FileRecords(Records):
    def __init__(self, blobs: Blobs, labels: Labels) -> None:
        super().__init__(labels)
        self.blobs = blobs
        # Screening fills in these two, by place: the digests of the stored bytes, and those of the decoded values.
        self.screened_digests: np.ndarray | None = None
        self.screened_values: np.ndarray | None = None

    def row(self, index: int) -> Encoded:
        return self.blobs.get(int(self.places[index]))

    def encoded(self, index: int) -> tuple[Encoded, str]:
        return self.row(index), self.name(index)

    def take(self, indices: np.ndarray) -> Self:
        """Returns records that never had the other rows, so that deleting a broken file changes no run."""
        part = self.subset(indices)
        part._part_of = None
        if not self.classes_declared and self.kind == "multiclass":
            present, part.labels = np.unique(part.labels, return_inverse=True)
            part.classes = [self.classes[label] for label in present]
        return part

    def name(self, index: int) -> str:
        return self.blobs.name(int(self.places[index]))

    def digests(self, indices: np.ndarray) -> np.ndarray:
        if self.screened_digests is not None:
            return self.screened_digests[self.places[indices]]
        return np.array([self.digest(index) for index in indices], "u8")

    def digest(self, index: int) -> int:
        try:
            return digest_of(_whole(self.row(index)))
        except (OSError, ValueError):  # the decoder will say why
            return 0

    def decoded_digests(self) -> np.ndarray | None:
        return None if self.screened_values is None else self.screened_values[self.places]

    def content(self) -> bytes:
        """Hashes every file's size, and the bytes of evenly spaced ones. Hashing all would hold up each start."""
        sizes = self.blobs.sizes[self.places].astype("<i8")
        digest = hashlib.sha256(sizes.tobytes())
        stride = max(math.ceil(sizes.sum() / _MOST_HASHED_BYTES), math.ceil(len(sizes) / _MOST_HASHED_FILES))
        for index in range(0, len(self), stride):
            file, name = self.encoded(index)
            try:
                digest.update(_whole(file))
            except OSError as error:
                if not self.is_lazy:
                    raise UnreadableError(name, first_line(error)) from None
        return digest.digest()
