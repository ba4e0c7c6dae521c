"""What all formats that hold images as one array have in common: the checks, the order of axes, and the type."""

import math
from collections.abc import Sequence

import numpy as np

from trainer.data.formats.limits import MOST_SAMPLES
from trainer.data.labels.parsing import labels_from_array
from trainer.data.reading import Reading
from trainer.data.records import Records
from trainer.errors import UserError
from trainer.vision.decoding.raster import MOST_PIXELS, MOST_VALUES
from trainer.vision.source import ArraySource

IMAGE_NAMES = ("image", "images", "img", "imgs", "x", "samples", "pixels", "pixelvalues", "data", "inputs", "features")
_CHANNEL_AXES = ("c", "ch", "chan", "channel", "channels", "band", "bands", "rgb", "color", "colour", "variable")
_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)


def source_in_memory(
    images: np.ndarray, labels: np.ndarray, where: str, config: Reading, names: Sequence[str] | None = None
) -> Records:
    pixels = as_images(images, labels.shape, where, config)
    return ArraySource(pixels, labels_from_array(labels, where, names, config.kind), where)


def as_images(images: np.ndarray, labels_shape: tuple[int, ...], where: str, config: Reading) -> np.ndarray:
    check_shapes(images.shape, labels_shape, where)
    images = with_channels_last(images, has_channels_first(images.shape, (), where, config))
    return converted(images, choose_dtype(images, where, config), np.arange(len(images)), where, config)


def check_shapes(images: tuple[int, ...], labels: tuple[int, ...], where: str) -> None:
    if len(images) not in (3, 4):
        raise UserError(f"{where} has the shape {images}. Reshape it to count x height x width (x channels).")
    if not math.prod(images):
        raise UserError(f"{where} holds no images: its shape is {images}. Write or fetch the set again.")
    if labels[:1] != images[:1]:
        raise UserError(
            f"{where} has {images[0]} images, but there are {labels[0] if labels else 0} labels. "
            "Use images and labels of the same set."
        )
    if images[0] > MOST_SAMPLES or math.prod(images[1:]) > (MOST_PIXELS if len(images) == 3 else MOST_VALUES):
        raise UserError(
            f"{where} declares the shape {images}, past the limits of {MOST_SAMPLES:,} images and {MOST_PIXELS:,} "
            "pixels in each. If the file is sound, cut it into smaller ones."
        )


def has_channels_first(shape: tuple[int, ...], axis_names: Sequence[str], where: str, config: Reading) -> bool:
    if len(shape) == 3:
        return False
    if config.axes != "auto":
        return config.axes == "nchw"
    _, first, middle, last = shape
    named = [name.lower() in _CHANNEL_AXES for name in axis_names[1::2]]
    # By the axes' names, else by which two make a square, else by which end is as short as colour is.
    squares, colours = (middle == last, middle == first), (first in (1, 3), last in (1, 3))
    for at_first, at_last in (named or (False, False), squares, colours, (first <= 4, last <= 4)):
        if at_first != at_last:
            return at_first
    raise UserError(f"{where} has the shape {shape}. Which axis is the channels? Set data.axes to nhwc or nchw.")


def with_channels_last(images: np.ndarray, channels_first: bool) -> np.ndarray:
    return images[..., None] if images.ndim == 3 else images.transpose(0, 2, 3, 1) if channels_first else images


def choose_dtype(values: np.ndarray, where: str, config: Reading) -> np.dtype:
    """Whole numbers from 0 to 255 are pixels, whatever type holds them. Anything else is taken as it is."""
    if values.dtype.kind not in "biuf":
        raise UserError(f"{where} holds {values.dtype} values, not numbers. Set data.images to the pixels.")
    if config.dtype != "auto":
        return np.dtype(config.dtype)
    if values.dtype == np.int8 and values.min() < 0:
        raise UserError(
            f"{where} holds signed bytes, some negative. Set data.dtype=uint8 if they stand for pixels from 0 to 255, "
            "or data.dtype=float32 to keep their sign."
        )
    return _UINT8 if values.dtype.kind != "f" and values.min() >= 0 and values.max() <= 255 else _FLOAT32


def converted(images: np.ndarray, dtype: np.dtype, indices: np.ndarray, where: str, config: Reading) -> np.ndarray:
    """Returns a contiguous array of the type, with no value changed beyond float32's rounding."""
    if images.dtype == _UINT8 and dtype == _UINT8:
        return np.ascontiguousarray(images)
    if images.dtype == np.int8 and config.dtype == "uint8":
        return np.ascontiguousarray(images).view(np.uint8)
    with np.errstate(invalid="ignore", over="ignore"):
        result = np.ascontiguousarray(images, dtype)
    wrong = result != images if dtype == _UINT8 else ~np.isfinite(result)
    if not wrong.any():
        return result
    if dtype == _FLOAT32 and config.fill is not None:
        return np.where(wrong, np.float32(config.fill), result)
    index = indices[wrong.reshape(len(wrong), -1).any(1)][0]
    if dtype == _UINT8:
        raise UserError(f"{where}[{index}] holds {images[wrong][0]}, which is no 8-bit pixel. Set data.dtype=float32.")
    raise UserError(
        f"{where}[{index}] has missing or infinite values. Set data.fill to a number to put in their place."
    )
