"""A module around the user's model, whose forward pass is the user's step.

Every backend needs one call that spans a pass, and a step may call any parts of the model, any number of times.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn


class Stepping(nn.Module):
    def __init__(self, model: nn.Module, steps: Mapping[str, Callable[[nn.Module, Any], Any]]) -> None:
        super().__init__()
        # Under torch.compile's name for it, the level is left out of every stored name.
        self._orig_mod, self.steps, self.training = model, dict(steps), model.training
        self.needs_gradients = False  # a step differentiates by itself, as for a gradient penalty

    def forward(self, phase: str, batch: Any) -> Any:
        with torch.set_grad_enabled(self.needs_gradients or torch.is_grad_enabled()):
            return self.steps[phase](self._orig_mod, batch)


def as_given(model: nn.Module) -> nn.Module:
    """Returns the module that the user knows."""
    return model._orig_mod if isinstance(model, Stepping) else model
