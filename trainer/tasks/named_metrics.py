"""The metrics that `eval.metrics` names: scikit-learn's, over the whole set."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.config.keys import did_you_mean
from trainer.data.targets import Kind
from trainer.errors import UserError
from trainer.models.calling import described

IGNORED = -100  # the label of a term that no loss or metric counts


class _Definition(NamedTuple):
    # Takes sklearn.metrics, the labels, and the scores or the best class.
    compute: Callable[[Any, np.ndarray, np.ndarray], float]
    higher_is_better: bool = True
    needs_scores: bool = True


def _by_label(function: Any, labels: np.ndarray, scores: np.ndarray, needs_both: bool) -> float:
    """Returns the mean over the labels for which it is defined."""
    columns = (labels[:, number] if labels.ndim > 1 else labels == number for number in range(scores.shape[1]))
    found = [
        function(own, scores[:, n]) for n, own in enumerate(columns) if own.any() and not (needs_both and own.all())
    ]
    return float(np.mean(found)) if found else math.nan


def probabilities(scores: np.ndarray, kind: Kind) -> np.ndarray:
    logits = torch.from_numpy(scores).double()
    return (logits.softmax(1) if kind == "multiclass" else logits.sigmoid()).numpy()


def _kappa(sk: Any, labels: np.ndarray, best: np.ndarray) -> float:
    # A grade that no image has still lies between its neighbours.
    return sk.cohen_kappa_score(labels, best, labels=np.arange(max(labels.max(), best.max()) + 1), weights="quadratic")


_METRICS: dict[Kind, dict[str, _Definition]] = {
    "multiclass": {
        "f1": _Definition(lambda sk, y, best: sk.f1_score(y, best, average="macro"), needs_scores=False),
        "balanced_accuracy": _Definition(lambda sk, y, best: sk.balanced_accuracy_score(y, best), needs_scores=False),
        "auc": _Definition(lambda sk, y, s: _by_label(sk.roc_auc_score, y, probabilities(s, "multiclass"), True)),
        "kappa": _Definition(_kappa, needs_scores=False),
    },
    "multilabel": {
        "map": _Definition(lambda sk, y, s: _by_label(sk.average_precision_score, y, s, False)),
        "f1": _Definition(lambda sk, y, s: sk.f1_score(y, s > 0, average="macro" if y.shape[1] > 1 else "binary")),
        "auc": _Definition(lambda sk, y, s: _by_label(sk.roc_auc_score, y, s, True)),
    },
    "regression": {
        "mae": _Definition(lambda sk, y, s: sk.mean_absolute_error(y, s), higher_is_better=False),
        "rmse": _Definition(lambda sk, y, s: sk.root_mean_squared_error(y, s), higher_is_better=False),
        "r2": _Definition(lambda sk, y, s: sk.r2_score(y, s)),
    },
}
_ALWAYS = {"multiclass": ("loss", "top1", "top5", "accuracy"), "multilabel": ("loss",), "regression": ("loss",)}


def metric_names(asked: str | Sequence[str], kind: Kind) -> list[str]:
    if asked == "auto":
        return [] if kind == "multiclass" else list(_METRICS[kind])
    names = [name.lower() for name in (asked.replace(",", " ").split() if isinstance(asked, str) else asked)]
    if unknown := [name for name in names if name not in (*_METRICS[kind], *_ALWAYS[kind])]:
        raise UserError(
            f"eval.metrics names {unknown[0]}, and a {kind} task has {', '.join(_METRICS[kind])}."
            f"{did_you_mean(unknown[0], _METRICS[kind])} Pass any other to trainer.fit as metrics=."
        )
    return [name for name in dict.fromkeys(names) if name in _METRICS[kind]]


def compute_metric(name: str, kind: Kind, labels: np.ndarray, scores: np.ndarray) -> float:
    """`scores` are logits, or a regression's values. NaN among them gives NaN."""
    from sklearn import metrics

    definition = _METRICS[kind][name]
    if not len(labels) or not np.isfinite(scores).all():
        return math.nan
    if not definition.needs_scores:
        scores = scores.argmax(1) if scores.ndim > 1 else scores.astype(np.int64)
    if kind != "multiclass":
        labels, scores = labels >= 0.5 if kind == "multilabel" else labels.astype(np.float64), scores.astype(np.float64)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a class that no image has
        return float(definition.compute(metrics, labels, scores))


@dataclass
class NamedMetric:
    name: str
    kind: Kind
    higher_is_better: bool | None = None
    _seen: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.higher_is_better = _METRICS[self.kind][self.name].higher_is_better

    def started(self, device: torch.device) -> "NamedMetric":
        return replace(self, _seen=[])

    def update(self, outputs: Any, targets: Any) -> None:
        is_tensors = isinstance(outputs, Tensor) and isinstance(targets, Tensor)
        if not is_tensors or not (self._fits_classes(outputs, targets) or outputs.numel() == targets.numel()):
            raise UserError(
                f"The metric {self.name} is for a {self.kind} task, and gets the outputs {described(outputs)} with the "
                f"targets {described(targets)}. Set task.kind, or pass a metric of your own to trainer.fit."
            )
        scores = outputs.detach().float()
        if self.kind != "multiclass":
            scores, targets = scores.reshape(len(scores), -1), targets.reshape(len(scores), -1)
        elif not self._fits_classes(outputs, targets):
            raise UserError(f"The metric {self.name} needs a class's index for each sample. Set task.kind.")
        else:
            scores, targets = scores.movedim(1, -1).flatten(0, -2), targets.flatten()
        if not _METRICS[self.kind][self.name].needs_scores:
            best = scores.max(1)
            scores = best.indices.float().masked_fill(best.values.isnan(), math.nan)
        self._seen.append((scores.clone(), targets.clone()))

    def _fits_classes(self, outputs: Tensor, targets: Tensor) -> bool:
        has_shape = outputs.ndim > 1 and targets.shape == (len(outputs), *outputs.shape[2:])
        return self.kind == "multiclass" and has_shape and not targets.is_floating_point()

    def state(self) -> tuple[Tensor, Tensor]:
        scores, targets = zip(*self._seen, strict=True)
        return torch.cat(scores).cpu(), torch.cat(targets).cpu()

    def merge(self, states: list[Any]) -> None:
        self._seen = states

    def compute(self) -> float:
        if not self._seen:
            return math.nan
        scores, labels = (part.numpy() for part in self.state())
        counted = labels != IGNORED if self.kind == "multiclass" else slice(None)
        return compute_metric(self.name, self.kind, labels[counted], scores[counted])
