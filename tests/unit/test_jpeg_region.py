"""A region of a JPEG has the pixels of the whole, and a file is unreadable whichever region is asked for."""

import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from trainer.data.unreadable import UnreadableError
from trainer.vision.decoding import jpeg_region
from trainer.vision.decoding.decode import PLAIN, decode, decode_part

RNG = np.random.default_rng(0)
needs_the_library = pytest.mark.skipif(jpeg_region.library() is None, reason="needs libturbojpeg 3")


def jpeg(height, width, mode="RGB", **settings):
    pixels = RNG.integers(0, 256, (height // 3 + 1, width // 3 + 1, 3), np.uint8)
    Image.fromarray(pixels).resize((width, height)).convert(mode).save(out := io.BytesIO(), "JPEG", **settings)
    return out.getvalue()


def boxes(height, width, count):
    yield from ((0, 0, height, width), (height - 1, width - 1, 1, 1))
    for top, left in RNG.integers(0, (height, width), (count, 2)).tolist():
        yield top, left, *RNG.integers(1, (height - top + 1, width - left + 1)).tolist()


def check(content, count=12):
    whole = np.atleast_3d(ImageOps.exif_transpose(Image.open(io.BytesIO(content))))
    for top, left, height, width in boxes(*whole.shape[:2], count):
        part = decode_part(content, "a", PLAIN, lambda *_, box=(top, left, height, width): box)
        assert np.array_equal(part, whole[top : top + height, left : left + width]), (
            whole.shape,
            top,
            left,
            height,
            width,
        )


@needs_the_library
@pytest.mark.parametrize(
    "settings", [{"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"mode": "L"}, {"restart_marker_rows": 1}]
)
def test_any_region_has_pillows_pixels(settings, monkeypatch):
    monkeypatch.setattr("trainer.vision.decoding.decode.decode", None)
    for height, width in RNG.integers(1, 150, (40, 2)).tolist():
        check(jpeg(height, width, **settings))


def test_files_that_are_decoded_whole_give_the_same():
    (exif := Image.Exif())[274] = 6
    for settings in ({"progressive": True}, {"exif": exif}, {"keep_rgb": True}):
        check(jpeg(70, 90, **settings))


def test_real_photos(real_data):
    for path in sorted(real_data.glob("flowers/val/*/*.jpg"))[::4]:
        check(path.read_bytes(), 4)


def test_damage_anywhere_gives_what_the_whole_decode_gives():
    def attempt(read, *arguments):
        try:
            return read(*arguments)[:20, :20].tobytes()
        except UnreadableError:
            return None

    sound, refused = jpeg(96, 96), 0
    for _ in range(1500):
        content, place = bytearray(sound), int(RNG.integers(2, len(sound)))
        content[place : place + int(RNG.choice([1, 1, 30, 9999]))] = RNG.choice([b"\xff", b"", RNG.bytes(1)], 1).item()
        whole = attempt(decode, bytes(content))
        assert attempt(decode_part, bytes(content), "a", PLAIN, lambda h, w: (0, 0, min(h, 20), min(w, 20))) == whole, (
            place
        )
        refused += whole is None
    assert 100 < refused < 1400
