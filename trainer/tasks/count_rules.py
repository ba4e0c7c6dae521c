"""The rules that a loss may be a mean by, as far as a batch suggests them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.data import Batch
from trainer.tasks.base import Count

ASSUMED = "a mean over the terms that are counted"
MARKS = (-100, -1, 255)  # the usual labels for what is to be ignored


@dataclass(frozen=True)
class Rule:
    words: str  # they complete "The loss is"
    count: Count | None = None  # None for the rows
    is_sum: bool = False
    ignores: tuple[str, int] | None = None  # a column, and the value in it that does not count

    def weight(self, batch: Batch, rows: int) -> float:
        return 1.0 if self.is_sum else rows if self.count is None else self.count(batch)


ROWS, SUM = Rule("a mean over samples"), Rule("a sum over the batch", is_sum=True)


def columns_of(batch: Batch) -> dict[str, Tensor]:
    """Returns a batch's tensors by a name for people, the targets first."""

    def named(value: Any, name: str, depth: int) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor) and value.ndim and value.layout == torch.strided:
            yield name, value
        elif depth and isinstance(value, Mapping):
            yield from (one for key, item in value.items() for one in named(item, str(key), depth - 1))
        elif depth and isinstance(value, tuple | list) and all(isinstance(item, Tensor) for item in value):
            yield from (one for at, item in enumerate(value) for one in named(item, f"{name}[{at}]", 0))

    found = [*named(batch.targets, "labels", 1), *named(batch.inputs, "inputs", 1)]
    return dict(sorted(found, key=lambda item: "label" not in item[0] and "target" not in item[0]))


def rules_for(batches: list[Batch], assumed: Count | None) -> list[Rule]:
    """Returns the rules for the columns that all these batches have, the likeliest first."""
    each = list(map(columns_of, batches))
    likely, others = list[Rule](), list[Rule]()
    for name in (name for name in each[0] if all(name in columns for columns in each)):
        column = each[0][name]
        others.append(Rule(f"a mean over the values of {name}", partial(_values, name)))
        if column.ndim == 1 and not column.is_floating_point():
            others.append(Rule(f"a mean over the total of {name}", partial(_total, name)))
        if column.is_floating_point():
            others.append(Rule(f"a mean over the values of {name} that are not NaN", partial(_numbers, name)))
        for mark in (0,) if column.dtype == torch.bool else (*MARKS, 0, 1):
            for first in range(2 if column.ndim == 2 else 1):
                words = f"a mean over the {name} that are not {mark}" + ", after each row's first" * first
                rule = Rule(words, partial(_kept, name, mark, first), ignores=(name, mark))
                has_mark = any((columns[name].double() == mark).any() for columns in each)
                (likely if mark == MARKS[0] and has_mark else others).append(rule)
    return [*([Rule(ASSUMED, assumed)] if assumed else []), *likely, ROWS, *others, SUM]


def _values(name: str, batch: Batch) -> float:
    return columns_of(batch)[name].numel()


def _total(name: str, batch: Batch) -> float:
    return float(columns_of(batch)[name].sum())


def _numbers(name: str, batch: Batch) -> float:
    return float(columns_of(batch)[name].isnan().logical_not().sum())


def _kept(name: str, mark: int, first: int, batch: Batch) -> float:
    column = columns_of(batch)[name][..., first:]
    return float(((column if column.is_floating_point() else column.long()) != mark).sum())


def with_marks(batch: Batch, name: str, mark: int) -> Batch:
    """Returns the batch with the later half of its first row marked, or all of that row if it is one label."""
    column = columns_of(batch)[name]
    marked = column.clone()
    marked[0].view(-1)[marked[0].numel() // 2 :] = mark
    inputs, targets = tree_map_only(Tensor, lambda one: marked if one is column else one, tuple(batch))
    return Batch(inputs, targets)
