"""The samples of a plain tar. tarfile takes as long over a sample's headers as a tenth of its decoding."""

import io
import os
import re
import tarfile
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby

_BLOCK = tarfile.BLOCKSIZE
_END = bytes(_BLOCK)
_PAX_FIELD = re.compile(rb"\d+ (path|size)=([^\n]*)\n")
_MOST_LONE = 0.25


class Members(dict[str, tuple[int, int]]):
    """Has where each of a sample's files starts, and its size, by the ending of its name, such as jpg or cls."""

    def __init__(self, key: str, places: dict[str, tuple[int, int]]) -> None:
        super().__init__(places)
        self.key = key


class AmbiguousKeyError(Exception):
    """Several samples have this key, and their files are not in an order that tells which belong together."""


def samples_in(descriptor: int, leniently: bool = False) -> list[Members]:
    """Returns each sample's files, which share a key in their names. Raises ValueError for a fault.

    `leniently` is for `data.archives=plain`, under which a sample's files must follow each other.
    """
    files = [file for file in _files(descriptor) if "__MACOSX" not in file[0] and _is_named(file[0])]
    if leniently:
        runs = groupby(files, lambda file: _at_first_dot(file[0])[0])
        return [Members(key, {_at_first_dot(name)[1]: (start, size) for name, start, size in own}) for key, own in runs]
    # WebDataset's keys end at the first dot, as in 1.left.jpg. But a key may have dots itself, as in a.1.jpg.
    samples = _grouped(files, _at_last_dot)
    lone = sum(len(members) == 1 for members in samples)  # a few may just lack a file
    return samples if _MOST_LONE * len(samples) > lone else _grouped(files, _at_first_dot)


def _is_named(name: str) -> bool:
    stem, _, ending = name.rpartition("/")[2].partition(".")
    return bool(stem and ending)


def _at_first_dot(name: str) -> tuple[str, str]:
    dot = name.index(".", name.rfind("/") + 1)
    return name[:dot], name[dot + 1 :].lower()


def _at_last_dot(name: str) -> tuple[str, str]:
    key, _, ending = name.rpartition(".")
    return key, ending.lower()


def _grouped(files: list[tuple[str, int, int]], cut: Callable[[str], tuple[str, str]]) -> list[Members]:
    """A sample's files need not follow each other. A name that comes again begins another sample."""
    samples, latest, repeated = list[Members](), dict[str, Members](), set[str]()
    for name, start, size in files:
        key, ending = cut(name)
        if key not in latest or ending in latest[key]:
            repeated.update([key] if key in latest else [])
            latest[key] = Members(key, {})
            samples.append(latest[key])
        latest[key][ending] = start, size
    counts: dict[str, int] = {}
    for members in samples if repeated else ():
        if members.key in repeated and counts.setdefault(members.key, len(members)) != len(members):
            raise AmbiguousKeyError(members.key)
    return samples


def _files(descriptor: int) -> Iterator[tuple[str, int, int]]:
    place, overrides = 0, dict[bytes, bytes]()
    while (header := os.pread(descriptor, _BLOCK, place)) != _END:
        if len(header) < _BLOCK:
            raise ValueError("it has no end mark")
        if header[257:262] != b"ustar":
            raise ValueError(f"it has no header at byte {place:,}")
        size = int(overrides.get(b"size") or int(header[124:136].strip(b"\0 ") or b"0", 8))
        kind, place = header[156:157], place + _BLOCK
        if size < 0 or (kind in b"xL" and size > 1 << 16):
            raise ValueError(f"its header at byte {place - _BLOCK:,} is damaged")
        if kind == b"x":
            overrides = dict(_PAX_FIELD.findall(os.pread(descriptor, size, place)))
        elif kind == b"L":
            overrides = {b"path": os.pread(descriptor, size, place).rstrip(b"\0")}
        else:
            if kind in b"0\0":
                prefix = header[345:500].partition(b"\0")[0] if header[262:263] == b"\0" else b""
                name = overrides.get(b"path") or prefix + b"/" * bool(prefix) + header[:100].partition(b"\0")[0]
                yield name.decode(errors="replace"), place, size
            overrides = {}
        place += -(-size // _BLOCK) * _BLOCK


def as_tar(files: Iterable[tuple[str, bytes]]) -> memoryview:
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files:
            (info := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return out.getbuffer()
