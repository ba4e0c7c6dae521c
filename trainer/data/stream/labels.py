"""The labels of a stream: its classes from the labels that were seen, and each sample's label among them."""

import json
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np

from trainer.data.labels.parsing import sorted_classes
from trainer.data.records import UnlabelledError
from trainer.data.targets import Kind
from trainer.errors import UserError
from trainer.utils.text import composed

_LEAST_SIGHTINGS = 3  # of the rarest class. With fewer, there are likely others that were not seen


def kind_of_values(values: Sequence[Any], asked: str, where: str) -> Kind:
    if not (present := [value for value in values if value not in (None, -1)]):
        raise UnlabelledError(f"{where} has no labels. Give every sample one.")
    if asked != "auto":
        return asked  # type: ignore[return-value]
    if any(isinstance(value, list) for value in present):
        if all(isinstance(value, list) and set(value) <= {0, 1} for value in present):
            raise UserError(
                f"The labels of {where} are rows of 0 and 1, which are not streamed. Set data.stream=false."
            )
        return "multilabel"
    return "regression" if any(isinstance(value, float) and value % 1 for value in present) else "multiclass"


def names_in(value: Any) -> list[str]:
    items = value if isinstance(value, list) else [] if value is None else [value]
    return [composed(str(int(one) if isinstance(one, float) and one.is_integer() else one)) for one in items]


def classes_seen(by_shard: Sequence[Sequence[Any]], is_all: bool) -> list[str] | None:
    """Returns the classes, or None if these labels of evenly spaced shards leave a doubt."""
    counts = Counter(name for labels in by_shard for label in labels for name in names_in(label))
    classes, in_order = sorted_classes(counts), [label for labels in by_shard for label in labels]
    if is_all:
        return classes
    if not all(type(label) is int for label in in_order):
        return classes if min(counts.values()) >= _LEAST_SIGHTINGS and not are_sorted(by_shard) else None
    if (
        in_order == sorted(in_order)
        and in_order[0] == 0
        and all(np.diff(labels).max(initial=0) <= 1 for labels in by_shard)
    ):
        return [str(number) for number in range(in_order[-1] + 1)]  # sorted, and numbered from 0 without a gap
    is_dense = classes == [str(number) for number in range(min(in_order), max(in_order) + 1)]
    return classes if is_dense and min(counts.values()) >= _LEAST_SIGHTINGS and not are_sorted(by_shard) else None


def are_sorted(by_shard: Sequence[Sequence[Any]]) -> bool:
    """Tells whether two samples have one label far more often within a shard than across two."""
    counts = [Counter(map(json.dumps, labels)) for labels in by_shard if len(labels) > 1]
    if len(counts) < 2:
        return False
    within = np.mean([sum(n * (n - 1) for n in one.values()) / (one.total() * (one.total() - 1)) for one in counts])
    across = np.mean(
        [
            sum(n * b[key] for key, n in a.items()) / (a.total() * b.total())
            for a, b in combinations(counts[:: len(counts) // 16 + 1], 2)
        ]
    )
    return bool(within > 1.5 * across + 0.02)


def no_label(where: str) -> UserError:
    return UserError(f"{where} has no label, or a negative one. Label or remove such samples.")


class Encoder:
    """`key` gives all spellings of a class the same result."""

    def __init__(
        self, kind: Kind, classes: list[str], numbers: Mapping[str, int], key: Callable[[str], str], leniently: bool
    ) -> None:
        self.kind, self.classes, self.key, self.leniently = kind, classes, key, leniently
        self._numbers = {key(name): number for name, number in numbers.items()}

    @cached_property
    def blank(self) -> np.ndarray:
        if self.kind == "multiclass":
            return np.zeros((), np.int64)
        return np.zeros(len(self.classes), np.float64 if self.kind == "regression" else np.uint8)

    def __call__(self, value: Any, where: str, declared: list[str] | None) -> np.ndarray | int | None:
        """Encodes a label, or returns None if there is none. A file's whole numbers index its `declared` names."""
        if self.kind == "multiclass" and value == -1 and "-1" not in self._numbers and not self.leniently:
            raise no_label(where)
        if value is None or (declared and value == -1):
            return None
        if self.kind == "regression":
            with suppress(ValueError):
                value = float(value) if isinstance(value, str) and not self.leniently else value
            is_number = isinstance(value, int | float) and math.isfinite(value)
            return np.array([value], np.float64) if is_number else None
        if self.kind == "multilabel" and isinstance(value, str):
            raise UserError(f"{where} has its tags as text, and a stream takes lists. Set data.stream=false.")
        names = names_in(value)
        if declared:
            names = [declared[int(name)] if name.isdigit() and int(name) < len(declared) else name for name in names]
        if unknown := [name for name in names if self.key(name) not in self._numbers]:
            raise UserError(
                f"{where} has the label {unknown[0]}, which is not among the {len(self.classes):,} classes. If they "
                "were judged from a few shards, start a new run with data.screen=true, which reads all."
            )
        numbers = [self._numbers[self.key(name)] for name in names]
        if self.kind == "multiclass":
            return numbers[0] if len(numbers) == 1 else None
        (row := self.blank.copy())[numbers] = 1
        return row


def only_field(labels: list[str]) -> str:
    if len(labels) > 1:
        raise UserError("A stream has one field of labels. Name one, or set data.stream=false.")
    return labels[0]
