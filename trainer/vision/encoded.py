"""Sources whose images are encoded one by one: files, or the cells of a column."""

import hashlib
import math
import os
import zlib
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Iterable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from trainer.config.schema import DataConfig
from trainer.utils import ProgressLog, first_line
from trainer.vision.cache.pack import Pack, open_pack
from trainer.vision.cache.shrinking import Read, Shrinking
from trainer.vision.decode import (
    PLAIN,
    Box,
    Decoding,
    Depth,
    Encoded,
    Traits,
    UnreadableError,
    content_of,
    decode,
    decode_part,
    decoded_shape,
    depth_of,
    part_of,
    plain_jpeg,
    stored_as,
)
from trainer.vision.jpeg_region import Jpeg
from trainer.vision.source import Labels, Source, digest_of, evenly_spaced

_MOST_HASHED_BYTES, _MOST_HASHED_FILES = 256 << 20, 10_000
_SAMPLED_HEADERS, _SAMPLED_FOR_COLOUR = 64, 2048


class Blobs(ABC):
    origin: str  # the same for the same set at the next start
    title: str
    sizes: np.ndarray
    stamps: np.ndarray  # int64; another one once an image has been replaced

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
    """A file's size and stamp. The decoder will say why there is no such file."""
    try:
        status = os.stat(path)  # noqa: PTH116
    except (OSError, ValueError):
        return 0, 0
    name = zlib.crc32(path.rpartition(b"/")[2])
    # Python's hash of whole numbers is the same in every process. A change of permissions moves ctime.
    return status.st_size, hash((name, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


class InMemory(Blobs):
    """A few images by their names. One that is missing has the reason in its place."""

    def __init__(self, contents: list[bytes | str], names: list[str]) -> None:
        self._contents, self._names, self.origin, self.title = contents, names, "", ""
        self.sizes = self.stamps = np.array([len(content) for content in contents])

    def get(self, row: int) -> Encoded:
        if isinstance(content := self._contents[row], str):
            raise UnreadableError(self._names[row], content)
        return content

    def name(self, row: int) -> str:
        return self._names[row]


class EncodedSource(Source):
    decoding: Decoding

    def __init__(self, blobs: Blobs, labels: Labels) -> None:
        self.blobs, self.rows, self.decoding = blobs, np.arange(len(labels.values)), PLAIN
        self.label_with(labels)
        self.channels: np.ndarray | None = None  # by row, once the images have been screened
        self.screened_digests: np.ndarray | None = None  # likewise
        self.screened_pixels: np.ndarray | None = None  # likewise, the digests of the decoded images
        self.found_transparent = False  # by screening
        self.shrinking = Shrinking()
        self.pack: Pack | None = None

    def decode_with(self, decoding: Decoding) -> None:
        self.decoding, self.dtype = decoding, np.dtype(np.float32 if decoding.full_depth else np.uint8)

    @cached_property
    def depths(self) -> list[Depth]:
        """Of evenly spaced images."""
        found = []
        for index in evenly_spaced(len(self), _SAMPLED_HEADERS):
            with suppress(UnreadableError):
                found.append(depth_of(*self.encoded(index)))
        return found

    def use_pack(self, config: DataConfig) -> None:
        if self.decoding.full_depth:  # a pack holds bytes
            return
        is_other = not self.decoding.pillow_only and any(depth.pillow_misreads for depth in self.depths)
        # The cells of a column lie in one mapped file already.
        copies = isinstance(self.blobs, Files) or self.shrinking.quality
        encoded_bytes = self.shrinking.encoded_bytes(self.blobs.sizes) if copies else 0
        # Opaque images are the same on any background, and so share the pack that earlier releases made of them.
        is_shared = config.alpha == "auto" and self.decoding.alpha != "drop" and not self.has_transparency
        variant = "drop" if is_shared else self.decoding.alpha, " tifffile" * is_other
        pack = open_pack(self.blobs.origin, self.blobs.stamps, encoded_bytes, self.shrinking, config, *variant)
        self.pack = replace(pack, takes_transparent=not is_shared)

    @property
    def has_transparency(self) -> bool:
        return self.found_transparent or any(depth.has_alpha for depth in self.depths)

    @property
    def is_packed(self) -> bool:
        return self.pack is not None

    def unshrunk(self) -> "EncodedSource":
        if self.shrinking == Shrinking():
            return self
        whole = copy(self)
        whole.shrinking, whole.pack = Shrinking(), None
        return whole

    def encoded(self, index: int) -> tuple[Encoded, str]:
        row = int(self.rows[index])
        return self.blobs.get(row), self.blobs.name(row)

    def image(self, index: int) -> np.ndarray:
        held = self.pack.file.get(int(self.rows[index])) if self.pack else None
        if held is None:
            return self._read(index).pixels
        if isinstance(held, np.ndarray):
            return held
        if self.shrinking.quality:
            return decode(held, self.name(index))
        return self.shrinking.read(held, self.name(index), self.decoding).pixels

    def part(self, index: int, box_of: Callable[[int, int], Box], may_keep: bool) -> np.ndarray:
        """Only an image that is to be kept decoded, or is shrunk first, is decoded whole."""
        pack, row = self.pack, int(self.rows[index])
        held = pack.file.get(row) if pack else None
        if isinstance(held, np.ndarray):
            return part_of(held, box_of)
        pack = pack if may_keep and held is None else None
        if self.shrinking != Shrinking() or (pack and pack.takes_decoded):
            return super().part(index, box_of, may_keep)
        file, name = self.encoded(index)
        part = decode_part(content := held or content_of(file, name), name, self.decoding, box_of)
        if pack and isinstance(file, str) and pack.has_room:
            pack.file.put(row, content)
        return part

    def plain_jpeg(self, index: int) -> tuple[bytes, Jpeg] | None:
        content = content_of(*self.encoded(index))
        return (content, jpeg) if (jpeg := plain_jpeg(content, self.name(index), self.decoding)) else None

    def examine(self, index: int) -> tuple[Traits, int]:
        """Decodes the image from its file, and also returns the digest of its pixels. The pack may keep the work."""
        pack = self.pack
        keeps = pack and (pack.takes_decoded or (self.shrinking.quality and pack.has_room))
        if pack and keeps and pack.file.get(int(self.rows[index])) is None:
            read = self._read(index)
        else:
            read = self.shrinking.read(*self.encoded(index), self.decoding)
        return read.traits, digest_of(read.pixels.tobytes())

    def _read(self, index: int) -> Read:
        file, name = self.encoded(index)
        read = self.shrinking.read(file, name, self.decoding)
        if self.pack:
            as_it_is = isinstance(file, str) and not self.shrinking.quality
            self.pack.keep(int(self.rows[index]), read, str(file) if as_it_is else None)
        return read

    def shape(self, index: int) -> tuple[int, ...]:
        return decoded_shape(*self.encoded(index), self.decoding)

    def name(self, index: int) -> str:
        return self.blobs.name(int(self.rows[index]))

    def digests(self, indices: np.ndarray) -> np.ndarray:
        if self.screened_digests is not None:
            return self.screened_digests[self.rows[indices]]
        return np.array([self.digest(index) for index in indices], "u8")

    def digest(self, index: int) -> int:
        file = self.encoded(index)[0]
        try:
            return digest_of(_whole(file))
        except (OSError, ValueError):  # the decoder will say why
            return 0

    def pixel_digests(self) -> np.ndarray | None:
        return None if self.screened_pixels is None else self.screened_pixels[self.rows]

    def stored_as(self, index: int) -> str:
        return stored_as(*self.encoded(index), self.decoding)

    def most_channels(self, indices: np.ndarray) -> int:
        """1 only if every image is grey: a sample could miss the colour ones."""
        if self.channels is not None and self.decoding.alpha != "keep":
            return int(self.channels[self.rows[indices]].max())
        indices = indices[evenly_spaced(len(indices), _SAMPLED_FOR_COLOUR)] if self.is_lazy else indices
        return next((channels for index in indices if (channels := self._channels(index)) > 1), 1)

    def _channels(self, index: int) -> int:
        with suppress(*[UnreadableError] * self.is_lazy):
            return self.shape(index)[2]
        return 1

    def take(self, indices: np.ndarray) -> "EncodedSource":
        """Equal to a source that never had the others, so that deleting a broken file changes no run."""
        part = copy(self)
        vars(part).pop("fingerprint", None)
        part.rows, part.labels = self.rows[indices], self.labels[indices]
        part.columns = {name: values[indices] for name, values in self.columns.items()}
        if not self.classes_declared and self.kind == "multiclass":
            present, part.labels = np.unique(part.labels, return_inverse=True)
            part.classes = [self.classes[label] for label in present]
        return part

    def content(self) -> bytes:
        """Every image's size, and the bytes of evenly spaced ones: hashing all of ImageNet would hold up each start."""
        sizes = self.blobs.sizes[self.rows].astype("<i8")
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
