"""The one decoder, for every source and for prediction. The content decides the format, never the name."""

import errno
import io
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, UnidentifiedImageError

from trainer.data.files import Encoded
from trainer.data.unreadable import UnreadableError
from trainer.errors import MissingExtraError, RunError
from trainer.utils import first_line
from trainer.vision.decoding import jpeg_region, raster
from trainer.vision.decoding.raster import MOST_PIXELS

Box: TypeAlias = tuple[int, int, int, int]  # top, left, height and width

# Pillow's other readers stay out: one starts Ghostscript, and several take any bytes for an image.
_FORMATS: tuple[str, ...] = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")
SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|RIFF....WEBP|BM....\0\0\0\0|II[*+]\0|MM\0[*+]|GIF8[79]a"
    rb"|....ftyp(avif|hei[cx])|\0\0\0\x0cjP ",
    re.DOTALL,
)
_HEIC = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1(?!.*avif))", re.DOTALL)
_GREY_MODES = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_QUARTER_TURNS = (5, 6, 7, 8)
_BACKGROUNDS = {"black": 0, "white": 255}
# Faults of the machine. Leaving a sound file out for one would change the run by chance.
_NOT_THE_FILE = (errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ETIMEDOUT, errno.ENOTCONN)
_TOO_LARGE = f"it has more than {MOST_PIXELS:,} pixels"

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # MOST_PIXELS takes its place


class Traits(NamedTuple):
    channels: int
    transparent: bool
    deep: bool = False  # it has more than 8 bits


class Decoding(NamedTuple):
    alpha: str = "drop"  # white or black lay the image on that, and keep makes it a channel
    full_depth: bool = False  # float32, with whole numbers of up to 16 bits scaled to 0..1
    fill: float | None = None
    pillow_only: bool = False  # Pillow reads every TIFF, even one that it gets wrong
    takes_heic: bool = True


PLAIN = Decoding()


def decode(file: Encoded, name: str | None = None, how: Decoding = PLAIN) -> np.ndarray:
    """Returns the upright pixels, as height x width x channels."""
    return decode_with_traits(file, name, how)[0]


def decode_with_traits(
    file: Encoded, name: str | None, how: Decoding, least_side: int | None = None
) -> tuple[np.ndarray, Traits]:
    """With `least_side`, a JPEG may come at a half, a quarter or an eighth of its size."""
    with _opened(file, name, how) as image:
        if isinstance(image, raster.Header):
            values = raster.read_tiff(file, with_pixels=True)[1]  # type: ignore[index]
            assert values is not None
            return _from_raster(values, image.white, image.has_alpha, how)
        if how.full_depth and _is_16_bit_colour_png(image):
            values = raster.read_png(Path(file).read_bytes() if isinstance(file, str) else file)
            values = values[..., [0, 0, 0, 1]] if values.shape[2] == 2 else values  # Pillow takes it for colour
            return _from_raster(raster.upright(values, _orientation(image)), 65535, values.shape[2] == 4, how)
        if least_side:
            image.draft(None, (least_side, least_side))
        elif not how.full_depth and how.alpha != "keep" and (pixels := _by_simplejpeg(image)) is not None:
            return pixels, Traits(pixels.shape[2], False)
        traits = _traits(image)
        return pixels_of(image, how), traits


def plain_jpeg(content: bytes, name: str, how: Decoding) -> jpeg_region.Jpeg | None:
    """Returns the JPEG's header, if any JPEG decoder would give what `decode` does."""
    if how.full_depth or how.alpha == "keep" or not (jpeg := jpeg_region.whole_baseline(content)):
        return None
    if jpeg.has_metadata:
        with _opened(content, name, how) as image:
            return None if isinstance(image, raster.Header) or _orientation(image) in _UPRIGHT else jpeg
    return jpeg


def decode_part(file: Encoded, name: str, how: Decoding, box_of: Callable[[int, int], Box]) -> np.ndarray:
    """`box_of` takes the image's height and width."""
    content = content_of(file, name)
    jpeg = plain_jpeg(content, name, how)
    if jpeg and (part := jpeg_region.decode_region(content, jpeg, *box_of(jpeg.height, jpeg.width))) is not None:
        return part
    return part_of(decode(content, name, how), box_of)


def part_of(image: np.ndarray, box_of: Callable[[int, int], Box]) -> np.ndarray:
    top, left, height, width = box_of(*image.shape[:2])
    return image[top : top + height, left : left + width]


def content_of(file: Encoded, name: str) -> bytes:
    if isinstance(file, bytes):
        return file
    with _explaining(file, name), open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        return stream.read()


def _from_raster(values: np.ndarray, white: int | None, has_alpha: bool, how: Decoding) -> tuple[np.ndarray, Traits]:
    if white is None and not how.full_depth:
        raise ValueError("its float, signed or 32-bit pixels do not fit among 8-bit ones (see data.dtype)")
    see_through = has_alpha and bool(values[..., -1].min() < (white or 1))
    traits = Traits(values.shape[2] - has_alpha, see_through, white != 255)
    pixels = np.ascontiguousarray(values, np.float32) / np.float32(white or 1)
    if not np.isfinite(pixels).all():
        if how.fill is None:
            raise ValueError("it has missing or infinite values (data.fill replaces them)")
        pixels = np.where(np.isfinite(pixels), pixels, np.float32(how.fill))
    if has_alpha and how.alpha != "keep":
        pixels, share = np.ascontiguousarray(pixels[..., :-1]), pixels[..., -1:]
        if how.alpha in _BACKGROUNDS:
            pixels = pixels * share + np.float32(_BACKGROUNDS[how.alpha] / 255) * (1 - share)
    return pixels if how.full_depth else np.round(255 * pixels).astype(np.uint8), traits


def _is_16_bit_colour_png(image: Any) -> bool:
    return image.format == "PNG" and bool(image.tile) and image.tile[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")


def _by_simplejpeg(image: Any) -> np.ndarray | None:
    """Returns Pillow's pixels without its copies, or None for a file that Pillow must turn, convert or judge."""
    if image.format not in ("JPEG", "MPO") or image.mode not in ("RGB", "L") or _orientation(image) in _UPRIGHT:
        return None
    image.fp.seek(0)
    try:
        return simplejpeg.decode_jpeg(image.fp.read(), "RGB" if image.mode == "RGB" else "GRAY", strict=True)
    except (ValueError, KeyError):
        return None


def pixels_of(image: Image.Image, how: Decoding) -> np.ndarray:
    image.load()
    if (turn := _UPRIGHT.get(_orientation(image))) is not None:
        image = image.transpose(turn)
    opacity = _opacity(image) if how.alpha != "drop" else None
    if how.alpha == "keep" and opacity is None:
        opacity = np.full(image.size[::-1], 255, np.uint8)
    if how.full_depth:
        is_deep = image.mode[0] in "IF"
        values = np.atleast_3d(np.asarray(image)) if is_deep else _colours(image)
        white = None if image.mode == "F" else 65535 if is_deep else 255
        if opacity is not None:
            values = np.dstack([values, opacity * np.float32((white or 1) / 255)])
        return _from_raster(values, white, opacity is not None, how)[0]
    pixels = _colours(image)
    if opacity is None or how.alpha == "keep":
        return pixels if opacity is None else np.dstack([pixels, opacity])
    share = opacity[..., None].astype(np.uint16)
    return ((pixels * share + _BACKGROUNDS[how.alpha] * (255 - share) + 127) // 255).astype(np.uint8)


def decoded_shape(file: Encoded, name: str | None = None, how: Decoding = PLAIN) -> tuple[int, int, int]:
    with _opened(file, name, how) as image:
        if isinstance(image, raster.Header):
            return *image.shape[:2], image.shape[2] + (how.alpha == "keep" and image.has_alpha)
        if image.format == "TIFF":  # Pillow turns these itself, as it loads them
            image.load()
        height, width = image.size if _orientation(image) in _QUARTER_TURNS else image.size[::-1]
        return height, width, _channels(image) + (how.alpha == "keep")


class Depth(NamedTuple):
    is_deep: bool
    has_own_units: bool
    has_bands: bool
    pillow_misreads: bool
    has_alpha: bool


def depth_of(file: Encoded, name: str | None = None) -> Depth:
    """Reads the header alone."""
    with _opened(file, name, Decoding(full_depth=True)) as image:
        if isinstance(image, raster.Header):
            has_bands = image.shape[2] not in (1, 3)
            return Depth(image.is_deep, image.white is None, has_bands, image.pillow_misreads, image.has_alpha)
        return Depth(_is_deep(image), False, False, False, image.has_transparency_data)


def examine(file: Encoded, name: str | None = None, how: Decoding = PLAIN) -> Traits:
    """Raises what `decode` would. A JPEG is read to its end at an eighth of its size, which is faster."""
    with _opened(file, name, how) as image:
        if not isinstance(image, raster.Header):
            image.draft(None, (1, 1))
            return _traits(image)
    return decode_with_traits(file, name, how)[1]


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or _is_16_bit_colour_png(image)


def _channels(image: Image.Image) -> int:
    return 1 if image.mode in _GREY_MODES else 3


def _traits(image: Image.Image) -> Traits:
    deep = _is_deep(image)
    image.load()
    opacity = _opacity(image)
    return Traits(_channels(image), opacity is not None and bool(opacity.min() < 255), deep)


def stored_as(file: Encoded, name: str | None = None, how: Decoding = PLAIN) -> str:
    with _opened(file, name, how) as image:
        return image.stored if isinstance(image, raster.Header) else f"{image.format} {image.mode}"


@contextmanager
def _opened(file: Encoded, name: str | None, how: Decoding) -> Iterator[Image.Image | raster.Header]:
    """Gives a header for a TIFF that Pillow is not to read."""
    with _explaining(file, name), open(file, "rb") if isinstance(file, str) else io.BytesIO(file) as stream:  # noqa: PTH123
        start, formats = stream.read(32), _FORMATS
        if not how.pillow_only and (header := _tiff_header(file, start, how)):
            yield header
            return
        if how.takes_heic and _HEIC.match(start):
            formats = (_heif_plugin(),)
        with Image.open(stream, formats=formats) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(_TOO_LARGE)
            # Pillow gives a 16-bit PGM the 32-bit mode.
            if image.mode == "F" or (image.mode == "I" and image.format != "PPM"):
                raise ValueError("float, signed and 32-bit pixels have no fixed range (store them as TIFF)")
            if image.format == "PNG" and "transparency" in image.info:
                _rescale_transparent_colour(image)
            yield image


@contextmanager
def _explaining(file: Encoded, name: str | None) -> Iterator[None]:
    name = name or (file if isinstance(file, str) else "given as bytes")
    try:
        yield
    except (MemoryError, MissingExtraError):
        raise
    except Exception as error:  # each reader fails in ways of its own
        if getattr(error, "errno", None) in _NOT_THE_FILE:
            raise RunError(f"Cannot read {name}: {first_line(error)}. Check the disk, and run again.") from None
        raise UnreadableError(name, _reason(error, file)) from None


def _tiff_header(file: Encoded, start: bytes, how: Decoding) -> raster.Header | None:
    found = raster.read_tiff(file, with_pixels=False) if raster.is_tiff(start) else None
    return found[0] if found and (how.full_depth or found[0].pillow_misreads) else None


@cache
def _heif_plugin() -> str:
    try:
        import pillow_heif
    except ImportError:
        raise ValueError('HEIC needs an extra (pip install "portable-trainer[heic]")') from None
    pillow_heif.register_heif_opener()
    return "HEIF"


def _rescale_transparent_colour(image: Any) -> None:
    """Pillow brings a PNG's pixels to 8 bits, and leaves the colour that stands for transparent at the file's depth."""
    colour, stored = image.info["transparency"], image.tile[0].args
    if stored in ("L;2", "L;4"):
        image.info["transparency"] = colour * 255 // (2 ** int(stored[-1]) - 1)
    elif stored == "RGB;16B":
        image.info["transparency"] = tuple(value >> 8 for value in colour)


def _reason(error: Exception, file: Encoded) -> str:
    if isinstance(error, Image.DecompressionBombError):
        return _TOO_LARGE
    if not isinstance(error, UnidentifiedImageError):
        return first_line(error)
    if isinstance(file, str):
        with open(file, "rb") as stream:  # noqa: PTH123
            file = stream.read(32)
    if not file:
        return "it is empty"
    if file.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer (run git lfs pull)"
    return "its header is damaged" if SIGNATURE.match(file) else "it is not an image of a supported format"


def _orientation(image: Image.Image) -> int:
    try:
        tag = image.getexif().get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError):  # viewers show a photo with broken EXIF data as it is stored
        return 1
    return tag if isinstance(tag, int) else 1


def _colours(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):  # Pillow's own conversion clips at 255
        return np.round(np.asarray(image) / 257).astype(np.uint8)[..., None]
    image.info.pop("transparency", None)
    mode = "L" if image.mode in _GREY_MODES else "RGB"
    return np.atleast_3d(np.array(image if image.mode == mode else image.convert(mode)))


def _opacity(image: Image.Image) -> np.ndarray | None:
    if not image.has_transparency_data:
        return None
    if image.mode.startswith("I"):
        return np.where(np.asarray(image) == image.info["transparency"], 0, 255).astype(np.uint8)
    return np.asarray((image if image.mode.endswith("A") else image.convert("RGBA")).getchannel("A"))
