"""The first half of preprocessing: images of any size to the model's size, on the host."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.utils.seeding import Stream, derive, uniforms
from trainer.vision.decoding.decode import Box, part_of

_CROP_TRIES = 10
_SLACK = 0.05  # the size before the crop is rounded down, as timm does, but 224 / 0.9656 is still 232
_MAX_ASPECT = 4 / 3
_MOST_PIXELS, _KERNEL_REACH = 1 << 24, 8
# What `interpolate(antialias=True)` calls, in the form that writes to a given place.
_RESIZES = {
    "bilinear": torch.ops.aten._upsample_bilinear2d_aa.out,
    "bicubic": torch.ops.aten._upsample_bicubic2d_aa.out,
}
_LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


@dataclass(frozen=True)
class Geometry:
    size: tuple[int, int]
    channels: int
    centre_crop: float | None = None  # the share of the short side that is kept; None keeps the whole image
    crop_scale: tuple[float, float] | None = None  # the range of a random resized crop's share of the area
    interpolation: str = "bilinear"
    fit: str = "crop"
    square_crops: bool = False  # whatever the shape of the size is

    @property
    def cover(self) -> tuple[int, int]:
        """Returns the size that an image is made to cover before its centre is cropped."""
        rows, columns = (int(side / (self.centre_crop or 1) + _SLACK) for side in self.size)
        return rows, columns

    def leaves_unchanged(self, shape: tuple[int, ...]) -> bool:
        return shape == (*self.size, self.channels) and self.crop_scale is None and self.centre_crop in (None, 1)

    def draws(self, seed: int, epoch: int, indices: np.ndarray) -> list[list[float]]:
        count = 2 * _CROP_TRIES + 2 if self.crop_scale else 0
        return uniforms(derive(seed, Stream.CROP, epoch), indices, count).tolist()

    def apply(self, image: np.ndarray, draws: list[float]) -> Tensor:
        self.fill(place := np.empty((*self.size, self.channels), image.dtype), image, draws)
        return torch.from_numpy(place)

    def fill(self, place: np.ndarray, image: np.ndarray, draws: list[float]) -> None:
        """It slices in NumPy, whose copies stay in the calling thread, and makes as few torch calls as it can."""
        height, width = image.shape[:2]
        if self.crop_scale:
            return self.fit_whole(part_of(image, partial(self.box, draws)), place)
        if self.centre_crop is None:
            return self.fit_whole(image, place)
        if self.fit != "crop":
            top, left = (round(side * (1 - self.centre_crop) / 2 - _SLACK) for side in (height, width))
            return self.fit_whole(image[top : height - top, left : width - left], place)
        (rows, columns), cover = self.size, self.cover
        if cover[0] * width >= cover[1] * height:
            height, width = cover[0], cover[0] * width // height
        else:
            height, width = cover[1] * height // width, cover[1]
        if height * width > _MOST_PIXELS and (middle := _middle(image, 4 * max(cover) / min(cover))).size < image.size:
            return self.fill(place, middle, draws)
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        self._resize(image, whole := np.empty((height, width, self.channels), place.dtype))
        place[:] = whole[top : top + rows, left : left + columns]
        return None

    def box(self, draws: list[float], height: int, width: int) -> Box:
        """Returns the random crop of an image."""
        assert self.crop_scale
        return random_box(height, width, self.crop_scale, draws, self._aspect(height, width))

    def _aspect(self, height: int, width: int) -> float:
        """Returns the aspect ratio that random crops lie around, so that they stretch as validation's images do."""
        rows, columns = self.size
        if self.fit == "crop" and (rows == columns or self.square_crops):
            return 1
        return columns / rows if self.fit == "crop" and self.centre_crop else width / height

    def fit_whole(self, image: np.ndarray, place: np.ndarray) -> None:
        if self.fit != "pad":
            return self._resize(image, place)
        factor = min(side / own for side, own in zip(self.size, image.shape[:2], strict=True))
        height, width = (max(1, round(side * factor)) for side in image.shape[:2])
        self._resize(image, inner := np.empty((height, width, self.channels), place.dtype))
        place[:] = 0 if place.dtype == np.uint8 else inner.mean((0, 1), np.float64)  # float data has no black
        top, left = (self.size[0] - height) // 2, (self.size[1] - width) // 2
        place[top : top + height, left : left + width] = inner
        return None

    def _resize(self, image: np.ndarray, place: np.ndarray) -> None:
        image = _with_channels(image, self.channels)
        if image.shape == place.shape:
            place[:] = image
        else:
            source = _as_batch(image if image.flags.c_contiguous and image.flags.writeable else image.copy())
            _RESIZES[self.interpolation](source, place.shape[:2], False, out=_as_batch(place))


def _middle(image: np.ndarray, aspect: float) -> np.ndarray:
    """Drops the ends of a long, thin image, which a centre crop would drop after they were enlarged."""
    longest = math.ceil(aspect * min(image.shape[:2])) + _KERNEL_REACH
    top, left = (max(0, side - longest) // 2 for side in image.shape[:2])
    return image[top : image.shape[0] - top, left : image.shape[1] - left]


def _as_batch(image: np.ndarray) -> Tensor:
    return torch.from_numpy(image.reshape(1, *image.shape).transpose(0, 3, 1, 2))


def random_box(
    height: int, width: int, scale: tuple[float, float], draws: list[float], around: float = 1
) -> tuple[int, int, int, int]:
    """Draws an Inception-style crop: top, left, height and width. torchvision would use the global generator."""
    *tries, down, across = draws
    for size_draw, aspect_draw in zip(tries[::2], tries[1::2], strict=True):
        area = height * width * (scale[0] + size_draw * (scale[1] - scale[0]))
        aspect = around * _MAX_ASPECT ** (2 * aspect_draw - 1)
        rows, columns = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < rows <= height and 0 < columns <= width:
            return int(down * (height - rows + 1)), int(across * (width - columns + 1)), rows, columns
    most = _MAX_ASPECT if around == 1 else 1  # a long shape often fits no try, and would mostly be stretched
    rows, columns = min(height, round(width * most / around) or 1), min(width, round(height * most * around) or 1)
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _with_channels(image: np.ndarray, channels: int) -> np.ndarray:
    if image.shape[2] == channels:
        return image
    if image.shape[2] == 1:
        return np.repeat(image, channels, axis=2)
    if (image.shape[2], channels) == (3, 1):
        grey = (image * _LUMA).sum(axis=2, keepdims=True)
        return np.round(grey).astype(np.uint8) if image.dtype == np.uint8 else grey
    raise UserError(
        f"An image of {image.shape[2]} channels cannot be made into {channels}. "
        "Set data.channels=auto, and give every split the same channels."
    )
