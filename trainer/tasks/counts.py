"""How many terms a loss is a mean of. A micro-batch weighs that much in its step."""

import inspect
import numbers
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.data import Batch
from trainer.errors import UserError
from trainer.models.calling import described
from trainer.tasks.base import Count
from trainer.tasks.named_metrics import IGNORED

_OF_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss), (functional.cross_entropy, functional.nll_loss)
_OF_VALUES = (
    (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss, nn.PoissonNLLLoss),
    tuple(
        getattr(functional, name)
        for name in (
            *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss"),
            *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
        )
    ),
)


def known_count(loss: Any, has_whole_labels: bool) -> Count | None:
    """Returns the count of one of torch's losses. `has_whole_labels` says that each sample has one class."""
    function = loss.func if isinstance(loss, partial) else loss
    settings = loss.keywords if isinstance(loss, partial) else {}

    def setting(name: str, default: Any) -> Any:
        return settings.get(name, getattr(function, name, default))

    def is_one_of(kinds: tuple[Any, Any]) -> bool:
        # A subclass that computes something else, as a focal loss does, has a count of its own.
        own = inspect.getattr_static(type(function), "forward", None)
        return function in kinds[1] or any(own is kind.forward for kind in kinds[0])

    if is_one_of(_OF_CLASSES) and setting("reduction", "mean") == "mean":
        weights, ignored = setting("weight", None), setting("ignore_index", IGNORED)
        if has_whole_labels and weights is None and ignored < 0:
            return None
        return partial(labels_counted, ignored=ignored, weights=None if weights is None else weights.detach().cpu())
    return None if has_whole_labels or not (is_one_of(_OF_VALUES) or is_one_of(_OF_CLASSES)) else values_counted


def labels_counted(batch: Batch, ignored: int = IGNORED, weights: Tensor | None = None, first: int = 0) -> float:
    """`first` leaves out the start of each sequence, which a causal model does not predict."""
    labels = _tensor_targets(batch)
    if labels.is_floating_point():  # a probability for each class
        return labels.numel() / labels.shape[min(1, labels.ndim - 1)]
    labels = labels[..., first:] if first else labels
    kept = labels != ignored
    return float(kept.sum() if weights is None else weights.double()[labels[kept].long().cpu()].sum())


def values_counted(batch: Batch) -> float:
    return _tensor_targets(batch).numel()


def _tensor_targets(batch: Batch) -> Tensor:
    if not isinstance(batch.targets, Tensor):
        raise UserError(f"The targets are {described(batch.targets)}, and this loss takes a tensor. Pass another loss.")
    return batch.targets


def given_count(count: Callable[[Any], Any]) -> Count:
    return lambda batch: checked_count(count(batch.targets))


def checked_count(value: Any) -> float:
    is_number = (torch.is_tensor(value) and value.numel() == 1) or isinstance(value, numbers.Real)
    if not (is_number and 0 <= float(value) < float("inf")):
        shown = value if is_number else described(value)
        raise UserError(f"count gave {shown}. It must give a number of 0 or more, as (targets != -100).sum() does.")
    return float(value)
