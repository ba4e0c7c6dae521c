"""Augmentation that covers parts of normalised images, with their mean or with each other. Channels are last."""

import math
import random

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.data.loader import to_device

_TRIES = 10
CUTOUT_DRAWS, ERASE_DRAWS = 2, 2 * _TRIES + 3
_ERASED_SHARE, _ERASED_ASPECT = (0.02, 0.33), (0.3, 3.3)  # torchvision's


def cut_out(images: Tensor, side: int, draws: np.ndarray) -> Tensor:
    """Masks a square around any pixel, so that it may reach past the edge (DeVries and Taylor, 2017)."""
    corners = (draws * images.shape[1:3]).astype(np.int64) - side // 2
    return _blanked(images, corners, corners + side)


def erased(images: Tensor, probability: float, draws: np.ndarray) -> Tensor:
    """Masks the first of ten random rectangles that fits, as torchvision's RandomErasing does for one image."""
    size = np.array(images.shape[1:3])
    areas = size.prod() * np.interp(draws[:, 3 : 3 + _TRIES], (0, 1), _ERASED_SHARE)
    aspects = np.exp(np.interp(draws[:, 3 + _TRIES :], (0, 1), np.log(_ERASED_ASPECT)))
    tries = np.round(np.sqrt(np.stack([areas * aspects, areas / aspects], 2))).astype(np.int64)
    fits = (tries < size).all(2)
    sides = tries[np.arange(len(tries)), fits.argmax(1)] * (fits.any(1) & (draws[:, 0] < probability))[:, None]
    corners = (draws[:, 1:3] * (size - sides + 1)).astype(np.int64)
    return _blanked(images, corners, corners + sides)


def _blanked(images: Tensor, starts: np.ndarray, ends: np.ndarray) -> Tensor:
    def within(axis: int) -> Tensor:
        places = np.arange(images.shape[axis + 1])
        inside = (starts[:, axis, None] <= places) & (places < ends[:, axis, None])
        return to_device(torch.from_numpy(inside), images.device)

    return images.masked_fill_(within(0)[:, :, None, None] & within(1)[:, None, :, None], 0)


def mixed(images: Tensor, labels: Tensor, classes: int, mixup: float, cutmix: float, key: int) -> tuple[Tensor, Tensor]:
    """Blends each sample with the one before it in the micro-batch. With both kinds on, the odds are even."""
    draw, others = random.Random(key), images.roll(1, 0)
    if mixup and (not cutmix or draw.random() < 0.5):
        own = draw.betavariate(mixup, mixup)
        images = images.lerp_(others, 1 - own)
    else:
        reach, spans = math.sqrt(1 - draw.betavariate(cutmix, cutmix)) / 2, []
        for length in images.shape[1:3]:
            centre, half = int(draw.random() * length), int(reach * length)
            spans.append(slice(max(centre - half, 0), min(centre + half, length)))
        images[:, *spans] = others[:, *spans]
        own = 1 - math.prod(span.stop - span.start for span in spans) / math.prod(images.shape[1:3])
    targets = functional.one_hot(labels, classes).float() if labels.ndim == 1 else labels
    return images, targets.lerp(targets.roll(1, 0), 1 - own)
