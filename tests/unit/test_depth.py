"""Pixels keep their information: 16 bits, bands, polarity and HEIC."""

import sys
from pathlib import Path

import numpy as np
import pillow_heif
import png
import pytest
import tifffile
from PIL import Image, ImageOps

import trainer
from support.formats import flat, opened
from trainer import UserError
from trainer.data.unreadable import UnreadableError
from trainer.vision.decoding import decode as decoder
from trainer.vision.decoding.decode import Decoding, decode, decoded_shape

FULL = Decoding(full_depth=True)
VALUES = np.random.default_rng(0).integers(0, 65536, (20, 24, 13), np.uint16)


def check(path, expected, how=FULL):
    np.testing.assert_allclose(decode(path, how=how), expected, rtol=1e-6, atol=1e-7)
    assert decoded_shape(path, how=how) == expected.shape


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("alpha", [0, 1])
def test_a_16_bit_png_has_every_bit(channels, alpha):
    with Path("a.png").open("wb") as file:
        writer = png.Writer(24, 20, greyscale=channels == 1, alpha=bool(alpha), bitdepth=16)
        writer.write(file, VALUES[..., : channels + alpha].reshape(20, -1).tolist())
    expected = VALUES[..., :channels] / 65535
    check("a.png", expected.repeat(3, 2) if channels == alpha else expected)


@pytest.mark.parametrize("bands", [2, 3, 4, 13])
@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2", "i2", "f4"])
def test_a_tiff_of_any_bands_however_they_lie(bands, dtype):
    values = VALUES[..., :bands].astype(dtype)
    expected, first = values / {"u1": 255, "u2": 65535}.get(dtype[-2:], 1), values.transpose(2, 0, 1)
    for stored, settings in (
        (values, {"planarconfig": "contig", "compression": "lzw"}),
        (first, {"planarconfig": "separate", "tile": (16, 16)}),
        (first, {}),
        (values, {}),
        (first, {"ome": True, "metadata": {"axes": "CYX"}}),
    ):
        tifffile.imwrite("a.tif", stored, photometric="minisblack", **settings)
        check("a.tif", expected)
        if dtype == "u1":
            check("a.tif", values, Decoding())


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_white_is_white_in_either_polarity(dtype):
    values, white = VALUES[..., :1].astype(dtype), np.iinfo(dtype).max
    tifffile.imwrite("a.tif", white - values[..., 0], photometric="miniswhite")
    check("a.tif", values / white)
    check("a.tif", np.round(values / white * 255), Decoding())


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_deep_tiff_is_turned_upright_as_pillow_turns_a_photo(orientation):
    picture = Image.fromarray(VALUES[..., 0])
    picture.getexif()[274] = orientation
    tifffile.imwrite("a.tif", VALUES[..., 0], extratags=[(274, "H", 1, orientation, True)])
    check("a.tif", np.asarray(ImageOps.exif_transpose(picture))[..., None] / 65535)


def test_frames_are_no_bands_and_alpha_is_one_on_request():
    tifffile.imwrite("a.tif", VALUES.transpose(2, 0, 1), imagej=True, metadata={"axes": "TYX"})
    check("a.tif", VALUES[..., :1] / 65535)
    for values in (VALUES[..., :4], VALUES[..., :4].astype(np.uint8)):
        tifffile.imwrite("a.tif", values, photometric="rgb", extrasamples=["unassalpha"])
        check("a.tif", values[..., :3] / np.iinfo(values.dtype).max)
        check("a.tif", values / np.iinfo(values.dtype).max, FULL._replace(alpha="keep"))


def test_missing_values_are_named_or_filled():
    tifffile.imwrite("a.tif", np.array([[1, np.nan]], np.float32))
    with pytest.raises(UnreadableError, match=r"data\.fill"):
        decode("a.tif", how=FULL)
    check("a.tif", np.array([[[1], [-2]]]), FULL._replace(fill=-2))


def test_heic_is_upright_and_without_its_extra_says_how_to_get_it(monkeypatch):
    pixels = np.zeros((32, 64, 3), np.uint8)
    pixels[:, :32] = 200, 40, 40
    (exif := Image.Exif())[274] = 6
    pillow_heif.from_pillow(Image.fromarray(pixels)).save("a.heic", quality=95, exif=exif.tobytes())
    assert np.abs(decode("a.heic").astype(int) - np.rot90(pixels, -1)).mean() < 4
    assert decoded_shape("a.heic") == (64, 32, 3)
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    decoder._heif_plugin.cache_clear()
    with pytest.raises(UnreadableError, match=r"pip install .portable-trainer\[heic\]"):
        decode("a.heic")


def deep_set(count=4):
    for number in range(count):
        Path(f"set/{number % 2}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full((4, 4), 1040 + number, np.uint16)).save(f"set/{number % 2}/deep{number}.png")


def first_values(*overrides):
    source = opened("set", *overrides, holdout=0)["train"]
    return sorted(source.image(index)[0, 0, 0] for index in range(len(source)))


def test_a_set_is_read_at_the_depth_that_most_of_it_has(messages):
    deep_set(), flat("set/0/photo.png", 51)
    assert first_values() == pytest.approx([*((1040 + n) / 65535 for n in range(4)), 0.2]) and not messages.text
    assert first_values("data.dtype=uint8") == [4, 4, 4, 4, 51] and not messages.text
    for number in range(5):
        flat(f"set/1/{number}.png", 51)
    with pytest.raises(trainer.UserError, match=r"most others have 8.*data\.dtype=uint8"):
        first_values()
    assert first_values("data.dtype=float32")[0] == pytest.approx(1040 / 65535)


def test_a_setting_that_needs_8_bits_is_refused_until_the_cut_is_asked_for():
    deep_set()
    with pytest.raises(trainer.UserError, match=r"set augment\.policy=null.*data\.dtype=uint8"):
        first_values("augment.policy=trivialaugment")
    assert first_values("augment.policy=trivialaugment", "data.dtype=uint8") == [4] * 4


def test_images_with_other_bands_are_named_before_training():
    deep_set()
    tifffile.imwrite("set/0/bands.tif", VALUES, photometric="minisblack", planarconfig="contig")
    with pytest.raises(UserError, match=r"deep0.png has 1 and set/0/bands.tif has 13"):
        first_values()
