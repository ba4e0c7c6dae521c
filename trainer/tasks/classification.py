"""The loss, class weights and metrics of single-label classification."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.config import Config
from trainer.config.keys import did_you_mean
from trainer.data.sampler import known_labels
from trainer.errors import UserError
from trainer.models.calling import logits_of
from trainer.utils.text import composed


class CrossEntropy(nn.Module):
    """The model may have more outputs than there are classes."""

    weights: Tensor | None

    def __init__(self, weights: np.ndarray | None, label_smoothing: float) -> None:
        super().__init__()
        self.register_buffer("weights", None if weights is None else torch.tensor(weights, dtype=torch.float32))
        self.label_smoothing = label_smoothing

    def forward(self, outputs: Any, targets: Tensor) -> Tensor:
        logits = logits_of(outputs)
        if targets.ndim == logits.ndim == 2 and targets.shape[1] < logits.shape[1]:
            targets = functional.pad(targets, (0, logits.shape[1] - targets.shape[1]))
        if self.weights is None:
            return functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)
        # One value a sample: PyTorch's own mean divides by the batch's weights, and so depends on the micro-batch.
        weights = functional.pad(self.weights, (0, logits.shape[1] - len(self.weights)), value=1.0)
        return functional.cross_entropy(
            logits, targets, weights, reduction="none", label_smoothing=self.label_smoothing
        )


def class_weights(config: Config, labels: np.ndarray | None, classes: list[str] | None) -> np.ndarray | None:
    """Scales the weights so that those of the drawn samples average 1, which keeps the learning rate's meaning."""
    if (asked := config.train.class_weights) is None:
        return None
    counts = np.bincount(known_labels(labels, "train.class_weights"), minlength=len(classes or ()))
    classes = classes or [str(label) for label in range(len(counts))]
    if asked == "balanced":
        weights = 1 / np.where(counts, counts, counts.max())
    elif isinstance(asked, Mapping):
        by_name = {composed(name): weight for name, weight in asked.items()}
        for name in by_name.keys() - set(classes):
            raise UserError(
                f"train.class_weights names {name}, which is not a class.{did_you_mean(name, classes)} "
                "Put a name such as 007 in quotes."
            )
        weights = np.array([by_name.get(name, 1.0) for name in classes])
    elif len(weights := np.array(asked)) != len(classes):
        raise UserError(f"train.class_weights has {len(weights)} values for {len(classes)} classes. Give one for each.")
    drawn = counts if config.train.sampling == "shuffle" else counts > 0
    if not (mean := np.average(weights, weights=drawn)):
        raise UserError("train.class_weights is 0 for every class that has samples. Raise one.")
    return weights / mean


def top1(outputs: Any, labels: Tensor) -> Tensor:
    best = (logits := logits_of(outputs)).max(1)
    return (best.indices == _hard(labels, logits)) & ~best.values.isnan()  # PyTorch takes NaN for the largest


def top5(outputs: Any, labels: Tensor) -> Tensor:
    best = (logits := logits_of(outputs)).topk(min(5, logits.shape[1]), dim=1)
    return (best.indices == _hard(labels, logits).unsqueeze(1)).any(1) & ~best.values[:, 0].isnan()


def cross_entropy(outputs: Any, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits_of(outputs), targets)


def _hard(labels: Tensor, logits: Tensor) -> Tensor:
    return labels.argmax(1) if labels.ndim == logits.ndim else labels


def check_logits(outputs: Any, classes: int, may_have_more: bool = True) -> None:
    outputs = logits_of(outputs)
    width = outputs.shape[1] if isinstance(outputs, Tensor) and outputs.ndim == 2 else 0
    if width < classes or (width > classes and not may_have_more):
        given = f"the shape {list(outputs.shape)}" if isinstance(outputs, Tensor) else f"a {type(outputs).__name__}"
        raise UserError(
            f"The model must give a score for each of the {classes} classes, and it gives {given}. "
            "Size its last layer by a num_classes argument."
        )
