"""The losses of the tasks whose target is a row: several labels, or measured values."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.models.calling import described, logits_of
from trainer.models.units import Unstandardised


def fitted(outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns both as rows of floats. Broadcasting a column against a row would give a wrong loss in silence."""
    scores = logits_of(outputs)
    if not (
        isinstance(scores, Tensor) and isinstance(targets, Tensor) and scores.squeeze().shape == targets.squeeze().shape
    ):
        raise UserError(
            f"The model gives {described(scores)} for the targets {described(targets)}, and must give one output for "
            "each label or value. Size its last layer by a num_classes argument."
        )
    return scores.reshape(len(scores), -1), targets.reshape(len(scores), -1).to(scores.dtype)


class BinaryCrossEntropy(nn.Module):
    def __init__(self, label_smoothing: float = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, outputs: Any, targets: Tensor) -> Tensor:
        logits, targets = fitted(outputs, targets)
        smoothed = targets * (1 - self.label_smoothing) + self.label_smoothing / 2 if self.label_smoothing else targets
        return functional.binary_cross_entropy_with_logits(logits, smoothed)


class Huber(nn.Module):
    """In standard deviations, so that each of several values counts alike.

    Its gradient is bounded, as cross-entropy's is. The squared error diverges at the learning rates of classifiers.
    """

    std: Tensor

    def __init__(self, target: Target) -> None:
        super().__init__()
        self.register_buffer("std", torch.tensor(target.std or (1.0,)))

    def forward(self, outputs: Any, targets: Tensor) -> Tensor:
        values, targets = fitted(outputs, targets)
        return functional.huber_loss(errors := (values - targets) / self.std, torch.zeros_like(errors))


class OnRows(nn.Module):
    """The user's loss, with outputs and targets of one shape."""

    def __init__(self, loss: Any) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, outputs: Any, targets: Any) -> Any:
        scores = logits_of(outputs)
        is_alike = isinstance(scores, Tensor) and isinstance(targets, Tensor) and scores.numel() == targets.numel()
        return self.loss(*fitted(scores, targets)) if is_alike else self.loss(outputs, targets)


class InOwnUnits(nn.Module):
    """A loss or a metric that gets a regression's outputs in the units of the targets."""

    def __init__(self, function: Any, target: Target) -> None:
        super().__init__()
        self.function, self.values = function, Unstandardised(logits_of, target.mean, target.std)

    def forward(self, outputs: Any, *targets: Any) -> Any:
        return self.function(self.values(outputs), *targets)
