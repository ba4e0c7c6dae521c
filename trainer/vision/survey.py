"""The settings left on auto, worked out from evenly spaced samples. Every process comes to the same values."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from trainer.data.records import evenly_spaced
from trainer.data.unreadable import UnreadableError
from trainer.vision.source import Source

_SURVEYED_IMAGES = 256
_SMALL_SIDE = 128
_PIXELS_FOR_STATISTICS, _MOST_VALUES_FOR_STATISTICS = 1 << 22, 1 << 25
_MOST_PIXELS_READ, _MOST_IMAGES_READ = 1 << 26, 4096


@dataclass(frozen=True)
class Survey:
    small_uniform_size: tuple[int, int] | None
    mean_pixels: float


def survey(source: Source) -> Survey:
    sizes, failure = [], None
    for index in evenly_spaced(len(source), _SURVEYED_IMAGES):
        try:
            sizes.append(source.shape(index)[:2])
        except UnreadableError as error:
            failure = failure or error
    if failure and not (sizes and source.is_lazy):
        raise failure
    height, width = sizes[0]
    # Measurements are no photos: their grid is kept at any size.
    is_measured = source.dtype != np.uint8 and source.decoding is None
    keep = len(set(sizes)) == 1 and (max(height, width) <= _SMALL_SIDE or is_measured)
    return Survey((height, width) if keep else None, float(np.mean([math.prod(size) for size in sizes])))


def indices_for_statistics(samples: int, stored_pixels: float, size: tuple[int, int], channels: int) -> np.ndarray:
    wanted = max(
        64, min(_PIXELS_FOR_STATISTICS // math.prod(size), int(_MOST_PIXELS_READ / stored_pixels), _MOST_IMAGES_READ)
    )
    return evenly_spaced(samples, min(wanted, max(4, _MOST_VALUES_FOR_STATISTICS // (math.prod(size) * channels))))


def mean_and_std(images: torch.Tensor) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Measures each channel: on the 0..1 scale for 8-bit pixels, and in the data's own units for floats."""
    measure = _of_pixels if images.dtype == torch.uint8 else _of_floats
    means, stds = zip(*map(measure, images.unbind(-1)), strict=True)
    return means, tuple(std or 1.0 for std in stds)  # a constant channel is only shifted


def _of_pixels(channel: torch.Tensor) -> tuple[float, float]:
    """Counting the 256 values is exact, so threads and hardware change nothing."""
    values = np.arange(256) / 255
    shares = torch.bincount(channel.flatten(), minlength=256).numpy() / channel.numel()
    mean = float(shares @ values)
    return round(mean, 4), round(math.sqrt(shares @ (values - mean) ** 2), 4)


def _of_floats(channel: torch.Tensor) -> tuple[float, float]:
    values = channel.numpy().astype(np.float64)
    mean, std = float(values.mean()), float(values.std())
    digits = 4 - math.floor(math.log10(std)) if std else 300
    return round(mean, digits), round(std, digits)
