"""Which part of a model is its classifier."""

from collections.abc import Iterable, Sequence

import torch
from torch import nn

from trainer.errors import UserError

LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def find_head(model: nn.Module, called: Sequence[nn.Module] = (), outputs: int | None = None) -> list[nn.Module]:
    """Returns what timm's `get_classifier()` gives, or else the last layer of those `called`, or of all.

    With `outputs`, only layers that have that many count.
    """

    def layers(modules: Iterable[nn.Module]) -> list[nn.Module]:
        return [m for m in modules if isinstance(m, LAYERS) and (outputs is None or len(m.weight) == outputs)]

    if not callable(get_classifier := getattr(model, "get_classifier", None)):
        return layers([*model.modules(), *called])[-1:]
    named = get_classifier()
    heads = [head for head in (named if isinstance(named, tuple | list) else [named]) if head is not None]
    if outputs is None:
        return heads
    return [layer for head in heads for layer in layers(head.modules())[-1:]] or layers(model.modules())[-1:]


@torch.no_grad()
def scale_head(model: nn.Module, outputs: int | None, factor: float) -> None:
    """A random head's first gradients are noise, which harms pretrained weights. At zero, one before a ReLU is dead."""
    for head in find_head(model, outputs=outputs):
        for parameter in head.parameters():
            parameter.mul_(factor)


def head_parameters(model: nn.Module, called: Sequence[nn.Module]) -> set[nn.Parameter]:
    if not (found := {parameter for head in find_head(model, called) for parameter in head.parameters()}):
        raise UserError("The model has no linear layer to take for its head. Give it a get_classifier() method.")
    return found
