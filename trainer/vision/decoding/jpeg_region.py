"""Decoding a region of a JPEG, with the pixels that decoding all of it gives. No Python binding offers the call."""

import ctypes
import importlib.util
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from trainer.vision.decoding.raster import MOST_PIXELS

# Colours are upsampled from their neighbours, so the pixels at a region's edge differ. It must start on a whole block.
_MARGIN, _BLOCK = 16, 32
_RGB, _GREY, _DECOMPRESS, _STOP_ON_WARNING = 0, 6, 1, 0
_BASELINE, _SCAN, _END, _EXIF_OR_XMP = 0xC0, 0xDA, 0xD9, 0xE1
_PLAIN_SEGMENTS = {0xC4, 0xDB, 0xDD, 0xFE, *range(0xE0, 0xF0)}  # tables, restarts, comments and applications' data
_IS_MARKER = ~np.isin(np.arange(256), [0, *range(0xD0, 0xD8)])  # after 0xFF, and not a stuffed byte or a restart


class Jpeg(NamedTuple):
    height: int
    width: int
    channels: int
    has_metadata: bool  # which may turn it


class _Region(ctypes.Structure):
    _fields_ = [(name, ctypes.c_int) for name in ("x", "y", "w", "h")]


def whole_baseline(content: bytes) -> Jpeg | None:
    """Returns None for any other file. A region's decoder stops early, and would miss a fault further on."""
    place, found, has_metadata = 2, None, False
    while content.startswith(b"\xff\xd8") and len(head := content[place : place + 10]) == 10 and head[0] == 0xFF:
        kind, place = head[1], place + 2 + int.from_bytes(head[2:4])
        if kind == _SCAN:
            is_whole = _first_marker(np.frombuffer(content, np.uint8)[place:]) == _END
            return Jpeg(*found, has_metadata) if found and is_whole and 0 < found[0] * found[1] <= MOST_PIXELS else None
        if kind == _BASELINE and not found and head[4] == 8 and head[9] in (1, 3):
            found = int.from_bytes(head[5:7]), int.from_bytes(head[7:9]), head[9]
        elif kind not in _PLAIN_SEGMENTS:
            return None
        has_metadata |= kind == _EXIF_OR_XMP
    return None


def _first_marker(scan: np.ndarray) -> int | None:
    following = scan[(scan[:-1] == 0xFF).nonzero()[0] + 1]
    return int(markers[0]) if len(markers := following[_IS_MARKER[following]]) else None


@cache
def library() -> ctypes.CDLL | None:
    """Loads the system's libturbojpeg 3, or else the one in the turbojpeg wheel."""
    spec = importlib.util.find_spec("turbojpeg")
    bundled = Path(spec.origin).parent.glob("turbojpeg.libs/libturbojpeg*") if spec and spec.origin else ()
    for name in ("libturbojpeg.so.0", "libturbojpeg.0.dylib", *bundled):
        with suppress(OSError, AttributeError):
            found, pointer = ctypes.CDLL(str(name)), ctypes.c_void_p
            found.tj3Init.restype, found.tj3Destroy.argtypes = pointer, [pointer]
            found.tj3Set.argtypes = [pointer, ctypes.c_int, ctypes.c_int]
            found.tj3DecompressHeader.argtypes = [pointer, ctypes.c_char_p, ctypes.c_size_t]
            found.tj3SetCroppingRegion.argtypes = [pointer, _Region]
            found.tj3Decompress8.argtypes = [
                pointer,
                ctypes.c_char_p,
                ctypes.c_size_t,
                pointer,
                ctypes.c_int,
                ctypes.c_int,
            ]
            return found
    return None


def decode_region(content: bytes, jpeg: Jpeg, top: int, left: int, height: int, width: int) -> np.ndarray | None:
    """Returns none if the library is missing, or has anything to say about the file."""
    if (turbo := library()) is None:
        return None
    x, y = max(0, left - _MARGIN) // _BLOCK * _BLOCK, max(0, top - _MARGIN)
    right, bottom = min(jpeg.width, left + width + _MARGIN), min(jpeg.height, top + height + _MARGIN)
    pixels = np.empty((bottom - y, right - x, jpeg.channels), np.uint8)
    # A new handle for each file, because one keeps the tables of the last, which would hide their absence from this.
    handle = turbo.tj3Init(_DECOMPRESS)
    try:
        failed = (
            turbo.tj3Set(handle, _STOP_ON_WARNING, 1)
            or turbo.tj3DecompressHeader(handle, content, len(content))
            or turbo.tj3SetCroppingRegion(handle, _Region(x, y, right - x, bottom - y))
            or turbo.tj3Decompress8(
                handle, content, len(content), pixels.ctypes.data, 0, _RGB if jpeg.channels == 3 else _GREY
            )
        )
    finally:
        turbo.tj3Destroy(handle)
    return None if failed else pixels[top - y : top - y + height, left - x : left - x + width]
