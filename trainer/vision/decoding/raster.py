"""The images that Pillow would cut to 8 bits or to three channels: TIFFs of measurements, and 16-bit PNGs."""

import io
import logging
import math
from typing import Any, NamedTuple

import numpy as np

from trainer.utils.extras import require

MOST_PIXELS = 120_000_000  # in one image. A file that declares more is refused before the memory is asked for
MOST_VALUES = 4 * MOST_PIXELS  # over all its channels

_TIFF_STARTS = (b"II*\0", b"II+\0", b"MM\0*", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_BAND_AXES = "SCEQ"  # tifffile's samples, channels, wavelengths, and axes with no name
# How an image lies in the file, by its EXIF orientation: whether it is transposed, and the steps of rows and columns.
_UPRIGHT = {2: (0, 1, -1), 3: (0, -1, -1), 4: (0, -1, 1), 5: (1, 1, 1), 6: (1, 1, -1), 7: (1, -1, -1), 8: (1, -1, 1)}

logging.getLogger("tifffile").addHandler(logging.NullHandler())  # it remarks on many sound files


class Header(NamedTuple):
    shape: tuple[int, int, int]  # upright, without alpha
    stored: str
    white: int | None  # None for floats, signed and 32-bit numbers, which have their own units
    has_alpha: bool
    pillow_misreads: bool  # even where 8 bits are wanted

    @property
    def is_deep(self) -> bool:
        return self.white != 255


def is_tiff(start: bytes) -> bool:
    return start[:4] in _TIFF_STARTS


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    is_transposed, rows, columns = _UPRIGHT.get(orientation, (0, 1, 1))
    return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::rows, ::columns]


def read_tiff(file: str | bytes, with_pixels: bool) -> tuple[Header, np.ndarray | None] | None:
    """Returns upright height x width x bands, with any alpha last, or None for an ordinary picture."""
    require("Reading a TIFF", "tifffile", "imagecodecs")
    import tifffile

    with tifffile.TiffFile(file if isinstance(file, str) else io.BytesIO(file)) as tiff:
        page, series = tiff.pages.first, tiff.series[0]
        if page.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or page.dtype is None:
            return None
        bits = int(np.max(page.bitspersample))
        has_alpha = page.extrasamples[-1:] in ((1,), (2,)) and page.samplesperpixel in (2, 4)
        index, order = _axes(series)
        kept = [side for side, part in zip(series.shape, index, strict=True) if part != 0]
        height, width, bands = [*(kept[axis] for axis in order), 1][:3]
        is_unsigned = page.dtype.kind in "ub" and bits <= 16
        is_picture = bands == page.samplesperpixel and bands - has_alpha == (3 if page.photometric == _RGB else 1)
        if is_picture and is_unsigned and bits <= 8:
            return None
        if height * width > MOST_PIXELS or math.prod(series.shape) > MOST_VALUES:
            raise ValueError(f"it has more than {MOST_PIXELS:,} pixels or {MOST_VALUES:,} values")
        orientation = int(page.tags.valueof("Orientation", 1))
        white, inverted = 2**bits - 1 if is_unsigned else None, page.photometric == _WHITE_IS_ZERO
        shape = (width, height) if 5 <= orientation <= 8 else (height, width)
        misread = not is_picture or inverted or white != 65535 or (bands > 1 and page.planarconfig != 1)
        header = Header((*shape, bands - has_alpha), f"TIFF {bands} x {page.dtype}", white, has_alpha, misread)
        if not with_pixels:
            return header, None
        pixels = np.atleast_3d(series.asarray(maxworkers=1)[index].transpose(order))
    if inverted:
        colours = pixels[..., : bands - has_alpha]
        colours[:] = white - colours if white else -colours if pixels.dtype.kind == "f" else ~colours
    return header, upright(pixels, orientation)


def _axes(series: Any) -> tuple[tuple[Any, ...], list[int]]:
    """Returns the index of the first of several frames, and the order that then puts the bands last."""
    axes: str = series.axes
    bands = next((axes.rindex(name) for name in _BAND_AXES if name in axes), None)
    kept = [axis for axis, name in enumerate(axes) if name in "YX" or axis == bands]
    if axes == "QYX" and series.shape[2] < min(series.shape[:2]):  # an array with its bands last, a page for each row
        bands = 2
    order = sorted(range(len(kept)), key=lambda place: kept[place] == bands)
    return tuple(slice(None) if axis in kept else 0 for axis in range(len(axes))), order


def read_png(content: bytes) -> np.ndarray:
    require("Reading a 16-bit colour PNG", "imagecodecs")
    import imagecodecs

    return np.atleast_3d(imagecodecs.png_decode(content))
