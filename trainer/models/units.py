"""A trained regression model that gives its values in the target's own units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.calling import logits_of


@dataclass(frozen=True)
class _Unstandardise:
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, model: nn.Module, inputs: Any, outputs: Any) -> Tensor:
        values = logits_of(outputs).float()
        return values * values.new_tensor(self.std) + values.new_tensor(self.mean)


def units_of(model: nn.Module) -> _Unstandardise | None:
    return next((hook for hook in model._forward_hooks.values() if isinstance(hook, _Unstandardise)), None)


def in_own_units(model: nn.Module, mean: Sequence[float], std: Sequence[float]) -> nn.Module:
    """Adds a hook, so that the module keeps its class and the names of its weights. It replaces an earlier one."""
    for key in [key for key, hook in model._forward_hooks.items() if isinstance(hook, _Unstandardise)]:
        del model._forward_hooks[key]
    if mean:
        model.register_forward_hook(_Unstandardise(mean, std))
    return model


class Unstandardised(nn.Module):
    """The same as a module around a function, such as a graph that takes no hook."""

    mean: Tensor
    std: Tensor

    def __init__(self, inner: Callable[..., Any], mean: Sequence[float], std: Sequence[float]) -> None:
        super().__init__()
        self.inner = inner
        self.register_buffer("mean", torch.tensor(mean))
        self.register_buffer("std", torch.tensor(std))

    def forward(self, inputs: Any) -> Tensor:
        return self.inner(inputs) * self.std + self.mean
