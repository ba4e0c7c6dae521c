"""A split's samples with their predictions and losses: what the report, the table of losses and the folds go by."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from safetensors.numpy import load, save

from trainer.data.targets import Target, label_text
from trainer.tasks import answer_table
from trainer.tasks.named_metrics import compute_metric, probabilities
from trainer.tracking.validation import Confusion, Example, Validation, by_class, class_name

_MISTAKES, _POINTS, _PLOTTED = 24, 1000, 6
_ARRAYS = ("labels", "losses", "best", "probability", "scores")


@dataclass(frozen=True)
class Scored:
    target: Target
    classes: list[str]
    names: list[str]
    labels: np.ndarray
    losses: np.ndarray
    best: np.ndarray  # the class, and below its probability. Both are for a multiclass task alone
    probability: np.ndarray
    scores: np.ndarray  # logits, or values. A multiclass task has no columns here unless the folds need them

    def encode(self) -> bytes:
        names = np.frombuffer("\0".join(self.names).encode(errors="surrogateescape"), np.uint8)
        arrays = {name: np.ascontiguousarray(getattr(self, name)) for name in _ARRAYS}
        return save(arrays | {"names": names}, {"producer": "portable-trainer"})

    @classmethod
    def decode(cls, content: bytes, target: Target, classes: list[str]) -> Self:
        arrays = load(content)
        return cls(
            target, classes, arrays.pop("names").tobytes().decode(errors="surrogateescape").split("\0"), **arrays
        )

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        arrays: dict[str, Any] = {name: np.concatenate([getattr(one, name) for one in parts]) for name in _ARRAYS}
        return replace(parts[0], names=[name for one in parts for name in one.names], **arrays)

    def confusion(self) -> Confusion:
        counts = Counter(zip(self.labels.tolist(), self.best.tolist(), strict=True) if self.labels.ndim == 1 else ())
        return [(label, predicted, count) for (label, predicted), count in sorted(counts.items())]

    def per_class(self) -> dict[str, dict[str, Any]]:
        """Returns the figures of each class, or of each value in a regression. What is not defined is None."""
        if (kind := self.target.kind) == "multiclass":
            return by_class(self.confusion(), self.classes)
        found: dict[str, dict[str, Any]] = {}
        for number, name in enumerate(self.classes):
            labels, scores = self.labels[:, [number]], self.scores[:, [number]]
            if kind == "regression":
                own = {metric: compute_metric(metric, kind, labels, scores) for metric in ("mae", "rmse", "r2")}
            else:
                pairs = Counter(zip((1 - labels[:, 0]).tolist(), (scores[:, 0] <= 0).tolist(), strict=True))
                own = by_class([(*pair, count) for pair, count in pairs.items()], [name])[name]
                own["average_precision"] = compute_metric("map", kind, labels, scores)
            found[name] = {key: None if value is None or math.isnan(value) else value for key, value in own.items()}
        return found

    def summary(self, step: int, picture: Callable[[int], str], text: Callable[[int], str]) -> Validation:
        """`picture` gives a sample's thumbnail, and `text` its start."""
        is_wrong = np.ones(len(self.names), bool)
        if self.target.kind != "regression":
            is_wrong = self.best != self.labels if self.labels.ndim == 1 else ((self.scores > 0) != self.labels).any(1)
        wrong, stride = np.flatnonzero(is_wrong), len(self.names) // _POINTS + 1
        worst = wrong[np.argsort(-self.losses[wrong], kind="stable")[:_MISTAKES]]
        plotted = self.classes[:_PLOTTED] if self.target.kind == "regression" else []
        points = np.nan_to_num(np.stack([self.labels[::stride], self.scores[::stride]], 2)) if plotted else self.scores
        return Validation(
            step=step,
            classes=self.classes,
            kind=self.target.kind,
            samples=len(self.names),
            confusion=self.confusion(),
            per_class={} if self.labels.ndim == 1 else self.per_class(),
            points={name: points[:, number].tolist() for number, name in enumerate(plotted)},
            mistakes=[self.example(index, picture(index), text(index)) for index in worst.tolist()],
        )

    def example(self, index: int, picture: str, text: str = "") -> Example:
        own: dict[str, Any] = {"name": self.names[index].encode(errors="replace").decode(), "picture": picture}
        own["text"] = text
        own["loss"] = float(np.nan_to_num(self.losses[index]))
        if self.target.kind == "multiclass":
            label, best, share = int(self.labels[index]), int(self.best[index]), float(self.probability[index])
            return Example(**own, label=label, predicted=best, probability=share)
        answer = self.scores[index] if self.target.kind == "regression" else self.scores[index] > 0
        return Example(
            **own, label=label_text(self.labels[index], self.classes), predicted=label_text(answer, self.classes)
        )

    def table(self, folds: Sequence[str] | None = None) -> bytes:
        """Returns CSV with `predict`'s columns, and then the true label, any fold, and the loss."""
        true = [f"true_{name}" for name in self.classes] if self.target.kind == "regression" else ["true_label"]
        header = [*answer_table.answer_columns(self.target, self.classes), *true, *["fold"] * bool(folds), "loss"]
        rows = (
            [
                answer_table.path_cell(name),
                *cells,
                *(folds[index : index + 1] if folds else ()),
                f"{self.losses[index]:.6g}",
            ]
            for index, (name, cells) in enumerate(zip(self.names, self._cells(), strict=True))
        )
        answer_table.write_rows([header, *rows], out := io.StringIO())
        return out.getvalue().encode(errors="surrogateescape")

    def _cells(self) -> Iterator[list[str]]:
        target, classes = self.target, self.classes
        if target.kind == "multiclass":
            for best, share, label in zip(self.best.tolist(), self.probability, self.labels.tolist(), strict=True):
                yield [
                    answer_table.as_cell(class_name(classes, best)),
                    f"{share:.6f}",
                    answer_table.as_cell(classes[label]),
                ]
        elif target.kind == "multilabel":
            for shares, labels in zip(probabilities(self.scores, target.kind), self.labels, strict=True):
                yield [
                    *answer_table.row_cells(shares, target, classes),
                    answer_table.tags_cell(labels, target, classes),
                ]
        else:
            yield from (list(map(answer_table.value_cell, row)) for row in np.hstack([self.scores, self.labels]))
