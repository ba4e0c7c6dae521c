"""Test-time augmentation: a model's outputs, averaged over an image's flips and shifts."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import UserError
from trainer.models.calling import described, logits_of


def with_tta(forward: Callable[[Any], Any], tta: bool | str) -> Callable[[Any], Any]:
    def averaged(images: Any) -> Tensor:
        if not (isinstance(images, Tensor) and images.ndim == 4):
            raise UserError(f"eval.tta flips images, and the model's inputs are {described(images)}. Remove it.")
        # A copy, because a CUDA graph writes each pass's outputs to the same place.
        scores = [logits_of(forward(view)).clone() for view in _views(images, tta)]
        if scores[0].ndim > 2:
            raise UserError(
                f"eval.tta is for one answer an image, and the model gives {described(scores[0])}. Remove it."
            )
        return torch.stack(scores).mean(0)

    return averaged if tta else forward


def _views(images: Tensor, tta: bool | str) -> Iterator[Tensor]:
    for view in (images, images.flip(3)):
        yield view
        if tta == "shift":
            yield from (functional.pad(view, (by, -by, by, -by), "replicate") for by in (1, -1))
    if tta == "all":
        yield from map(images.flip, [(2,), (2, 3)])
