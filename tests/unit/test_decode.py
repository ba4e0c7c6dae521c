"""The decoder against pypng, torchvision's libjpeg, and the pixels that a file was written from."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import png
import pytest
import torchvision
from PIL import Image

from trainer.data.unreadable import UnreadableError
from trainer.vision.decoding.decode import Decoding, decode, decoded_shape, examine

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding", "ignore:Image size")

RNG = np.random.default_rng(0)
NOISE = RNG.integers(0, 256, (6, 10, 3), dtype=np.uint8)
SMOOTH = np.asarray(Image.fromarray(NOISE[:3, :4]).resize((64, 48), Image.Resampling.BICUBIC))


def encoded(image, kind, **options):
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def gap(first, second):
    return np.abs(first.astype(float) - second)


def by_pypng(path):
    """Colour and alpha on the 0..255 scale."""
    reader = png.Reader(bytes=path.read_bytes())
    reader.preamble()
    reader.sbit = None  # a hint about the original's depth, which pypng would act on
    width, height, rows, info = reader.asDirect()
    values = np.array(list(rows), float).reshape(height, width, -1) * 255 / (2 ** info["bitdepth"] - 1)
    return (values[..., :-1], values[..., -1:]) if info["alpha"] else (values, 255.0)


def test_every_image_of_pngsuite(real_data):
    paths = sorted((real_data / "pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        colour, alpha = by_pypng(path)
        assert gap(decode(str(path)), colour).max() < 1, path.name
        assert decoded_shape(str(path)) == decode(str(path)).shape, path.name
        for name, background in (("white", 255), ("black", 0)):
            expected = colour * alpha / 255 + background * (1 - alpha / 255)
            assert gap(decode(str(path), how=Decoding(name)), expected).max() < 2, path.name
        assert examine(str(path)).transparent == bool(np.min(alpha) < 255), path.name


def test_the_photo_in_three_orientations(real_data):
    upright = decode(str(real_data / "exif/Landscape_1.jpg"))
    for number, quarter_turns in ((1, 0), (3, 2), (6, -1)):
        path = str(real_data / f"exif/Landscape_{number}.jpg")
        stored = torchvision.io.decode_image(path).permute(1, 2, 0).numpy()
        assert gap(decode(path), np.rot90(stored, quarter_turns)).max() <= 2
        assert gap(decode(path), upright).mean() < 4 and decoded_shape(path) == upright.shape


# How each EXIF value says that the upright image was stored.
STORED = {
    1: lambda a: a,
    2: np.fliplr,
    3: lambda a: a[::-1, ::-1],
    4: np.flipud,
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "JPEG"])
@pytest.mark.parametrize("orientation", STORED)
def test_all_eight_orientations(kind, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    content = encoded(
        STORED[orientation](SMOOTH), kind, exif=exif, lossless=True, **{"quality": 98} if kind == "JPEG" else {}
    )
    Path("image").write_bytes(content)
    for file in (content, "image"):
        assert decoded_shape(file) == SMOOTH.shape
        assert gap(decode(file), SMOOTH).mean() < (3 if kind == "JPEG" else 1e-9)


@pytest.mark.parametrize(("mode", "progressive"), [("CMYK", False), ("L", False), ("RGB", True), ("L", True)])
def test_cmyk_grey_and_progressive_jpegs(mode, progressive):
    image = Image.fromarray(SMOOTH).convert(mode)
    if mode == "CMYK":  # with black ink too, which Pillow's own separation leaves out
        black = 1 - SMOOTH.max(2, keepdims=True) / 255
        inks = np.dstack([1 - SMOOTH / 255 / (1 - black), black])
        image = Image.frombytes("CMYK", (64, 48), np.round(inks * 255).astype(np.uint8).tobytes())
    Path("a.jpg").write_bytes(encoded(image, "JPEG", quality=97, subsampling=0, progressive=progressive))
    theirs = torchvision.io.decode_image("a.jpg", mode="GRAY" if mode == "L" else "RGB").permute(1, 2, 0).numpy()
    written = SMOOTH @ [[0.299], [0.587], [0.114]] if mode == "L" else SMOOTH
    assert decode("a.jpg").shape == written.shape
    assert gap(decode("a.jpg"), theirs).max() <= 2 and gap(decode("a.jpg"), written).mean() < 1.5


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "BMP", "TIFF", "PPM", "JPEG2000"])
def test_the_content_decides_and_not_the_extension(kind):
    Path("a.jpg").write_bytes(encoded(NOISE, kind, lossless=True))
    assert np.array_equal(decode("a.jpg"), NOISE)


@pytest.mark.parametrize(("kind", "order"), [("PNG", "<"), ("TIFF", "<"), ("TIFF", ">"), ("PPM", "<")])
def test_16_bits_are_scaled_and_not_clipped(kind, order):
    content = encoded(np.array([[0, 300, 257 * 100, 65535]], f"{order}u2"), kind)
    assert decode(content).flatten().tolist() == [0, 1, 100, 255]


def png_declaring(width, height):
    def chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(9))) + chunk(b"IEND", b"")


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (b"", "it is empty"),
        (b"<html>Not found</html>", "not an image"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"\0\0\0\x18ftypheic" + bytes(40), "header is damaged"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not an image"),
        (encoded(SMOOTH, "JPEG")[:-200], "truncated"),
        (encoded(SMOOTH, "PNG")[:-200], "truncated"),
        (encoded(np.ones((2, 2), np.float32), "TIFF"), "do not fit among 8-bit ones"),
        (png_declaring(11_000, 11_000), "more than 120,000,000 pixels"),
        (png_declaring(100_000, 100_000), "more than 120,000,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_is_named_with_its_reason(content, reason):
    Path("a.jpg").write_bytes(content)
    for read in (decode, examine):
        with pytest.raises(UnreadableError, match=f"^Cannot read a.jpg: .*{reason}"):
            read("a.jpg")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "BMP", "GIF"])
def test_what_passes_the_screen_also_decodes(kind):
    def passes(read, content):
        try:
            read(content)
        except UnreadableError:
            return False
        return True

    rng, sound, verdicts = np.random.default_rng(1), encoded(SMOOTH, kind), set()
    for _ in range(150):
        content, start = bytearray(sound), rng.integers(40, len(sound))
        content[start : start + rng.choice([1, 20, len(sound)])] = rng.bytes(rng.choice([1, 20]))
        verdicts.add(verdict := passes(examine, bytes(content)))
        assert verdict == passes(decode, bytes(content))
    assert False in verdicts
