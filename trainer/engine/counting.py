"""Measuring what each loss is a mean of: the rule by which a batch's loss and gradient are those of its parts."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.data import Batch, DataModule
from trainer.engine.splitting import random_states, without_batch_statistics
from trainer.models.calling import TrainingModes, autocast, call_model, frozen_precision
from trainer.models.shared_draws import SharedDraws
from trainer.models.traceless import CollectiveError
from trainer.tasks.base import Task
from trainer.tasks.count_rules import ASSUMED, MARKS, ROWS, Rule, rules_for, with_marks
from trainer.utils import first_line
from trainer.utils.seeding import Stream, derive, seed_globals

_SCANNED, _SCANNED_IN_A_STREAM = 32, 10
_PARTS = (range(2), range(2, 5))  # unequal, so that a mean of means shows
_SINGLES = tuple(range(at, at + 1) for at in range(_PARTS[-1].stop))  # no two counts cancel out in these
_SAMPLES, _ROUNDS = _PARTS[-1].stop, 3
_MOST_COMPARED_VALUES = 1 << 24
_ROUNDING, _ROUNDING_IN_HALF_PRECISION = 3e-4, 5e-2


class Finding(NamedTuple):
    rule: Rule | None  # None if no rule holds
    first_holds: bool  # the task's own count does, and then the rule has only words


class _Pass(NamedTuple):
    loss: float
    gradients: list[Tensor]


@dataclass
class _Comparison:
    cuts: Sequence[range]
    parts: list[Batch]
    whole: dict[str, _Pass]
    apart: list[dict[str, _Pass]]

    def errors(self, name: str, rules: list[Rule]) -> list[float]:
        """Returns how far each rule's weighted parts are from the batch, in its loss or in any one gradient."""
        error = cache(partial(self._error, name))  # most rules give the same weights
        return [error(tuple(map(rule.weight, self.parts, map(len, self.cuts))), rule.is_sum) for rule in rules]

    def _error(self, name: str, weights: tuple[float, ...], is_sum: bool) -> float:
        if min(weights) < 0 or not (total := 1.0 if is_sum else sum(weights)):
            return math.inf
        whole = self.whole[name]
        terms = [(weight / total, one[name]) for weight, one in zip(weights, self.apart, strict=True) if weight]
        size = sum(share * abs(one.loss) for share, one in terms) + abs(whole.loss) / 2
        errors = [abs(sum(share * one.loss for share, one in terms) - whole.loss) / (size + 1e-6)]
        # A gradient that is all rounding, as that of a bias before a softmax is, is judged against the others.
        floor = 0.01 * max(_norm(one.gradients) * share for share, one in terms) + 1e-12
        for at, wanted in enumerate(whole.gradients):
            summed = sum(share * one.gradients[at] for share, one in terms)
            errors.append(float((summed - wanted).norm()) / (float(wanted.norm()) + floor))
        return math.inf if any(map(math.isnan, errors)) else max(errors)


def _norm(tensors: Sequence[Tensor]) -> float:
    return math.sqrt(sum(float(one.norm()) ** 2 for one in tensors))


class CountProbe:
    """Runs within `leaving_no_trace`, and on a copy of the task where one can be made."""

    def __init__(self, task: Task, data: DataModule) -> None:
        self._task, self._data, self._device = task, data, next(task.model.parameters()).device
        self._compared = _last_parameters(task.model)
        # A GPU's convolutions round to TF32.
        is_exact = frozen_precision(task.model) == "fp32" and self._device.type == "cpu"
        self._rounding = _ROUNDING if is_exact else _ROUNDING_IN_HALF_PRECISION
        self._training, self._draws = True, False

    def measure(self) -> dict[str, Finding] | str:
        """Returns a finding for each loss, or the reason why nothing can be measured."""
        try:
            with without_batch_statistics(), _only_gradients_of(self._task.model, self._compared):
                with suppress(FloatingPointError):  # one bad sample must not keep a run from starting
                    return self._measure(shift=0)
                return self._measure(shift=_SCANNED_IN_A_STREAM if self._data.is_stream else 1)
        except CollectiveError:
            raise
        except Exception as error:  # the user's code fails in ways of its own, which training will show
            return first_line(error)

    def _measure(self, shift: int) -> dict[str, Finding]:
        samples = len(self._data.train)
        scanned = np.arange(_SCANNED_IN_A_STREAM) if self._data.is_stream else np.arange(_SCANNED) * samples // _SCANNED
        scanned = np.resize(unique := np.unique(scanned) + shift, max(len(unique), _SAMPLES))
        rows = [self._batch(scanned[at : at + 1]) for at in range(len(scanned))]
        names = self._choose_mode(first := self._batch(scanned[:_SAMPLES]))
        comparisons: dict[tuple[int, ...], _Comparison] = {}
        findings, sizes = {}, np.array([_size_of(row) for row in rows])
        for name in names:
            rules = rules_for([first, *rows], self._task.counts.get(name))
            if self._task.count_origin == "given" and name not in self._task.counts:
                rules = [ROWS, *rules]
            counts = {rule: np.array([rule.weight(row, 1) for row in rows]) for rule in rules}
            fitting, is_measured = rules, False
            for number in range(_ROUNDS):
                order, tells = _telling_order([*(counts[rule] for rule in fitting if not rule.is_sum), sizes], number)
                if not fitting or (number > 1 and not tells):
                    break
                if (chosen := (*scanned[np.r_[order[:2], order[-3:]]].tolist(), number)) not in comparisons:
                    comparisons[chosen] = self._of_rows(np.array(chosen[:-1]), singly=number == 0)
                if math.isfinite((whole := comparisons[chosen].whole[name]).loss + _norm(whole.gradients)):
                    fitting, is_measured = self._fitting(comparisons[chosen], name, fitting), True
            if not is_measured:
                raise FloatingPointError(f"the {name} is not finite")
            if fitting and np.ptp(counts[fitting[0]]) == 0 and self._device.type == "cpu":
                fitting = self._with_marked_labels(first, name, fitting)
            findings[name] = _finding(fitting, counts, own=rules[0] if name in self._task.counts else ROWS)
        return findings

    def _batch(self, indices: np.ndarray) -> Batch:
        return self._data.batch_of(indices).on_host

    def _choose_mode(self, batch: Batch) -> list[str]:
        """Takes training's mode if that draws nothing, or if only it has a loss. Returns the losses' names."""
        names = self._note_draws(batch)
        if self._draws:
            self._training = False
            with suppress(Exception):  # a detector has no loss in eval mode
                if self._note_draws(batch) == names:
                    return names
            self._training, self._draws = True, True
        return names

    def _note_draws(self, batch: Batch) -> list[str]:
        seed_globals(derive(0, Stream.PROBE), self._device)
        before = random_states(self._device)
        with torch.no_grad():
            names = list(self._losses(batch))
        self._draws = random_states(self._device) != before
        return names

    def _losses(self, batch: Batch) -> dict[str, Tensor]:
        model, modes = self._task.model, TrainingModes(self._task.model)
        inputs, targets = tree_map_only(Tensor, lambda tensor: tensor.to(self._device), tuple(batch))
        try:
            modes.train() if self._training else model.eval()
            for layer in (one for one in model.modules() if type(one).__module__ == nn.Dropout.__module__):
                layer.training = False
            with autocast(self._device, frozen_precision(model)):
                outputs = self._task.forward(
                    lambda given: call_model(model, given, False), Batch(inputs, targets, batch)
                )
            return self._task.losses(outputs, Batch(inputs, targets, batch))
        finally:
            modes.restore()

    def _pass(self, batch: Batch, rows: range | None = None) -> dict[str, _Pass]:
        seed_globals(derive(0, Stream.PROBE), self._device)
        with SharedDraws(rows, _SAMPLES) if rows and self._draws else nullcontext(), torch.enable_grad():
            losses = self._losses(batch)
        return {name: _Pass(float(loss.detach()), self._gradients(loss)) for name, loss in losses.items()}

    def _gradients(self, loss: Tensor) -> list[Tensor]:
        if self._compared and loss.requires_grad:
            # Reentrant checkpointing, and cuDNN's recurrent layers in eval mode, leave only the loss to compare.
            with suppress(RuntimeError):
                return list(torch.autograd.grad(loss, self._compared, retain_graph=True, materialize_grads=True))
        return [torch.zeros_like(parameter) for parameter in self._compared]

    def _of_rows(self, indices: np.ndarray, singly: bool) -> _Comparison:
        # With one row, a draw for each row could not be told from one draw for all.
        if singly and not self._draws:
            with suppress(Exception):  # a model may need two rows, as one that squeezes its outputs does
                return self._compare(_SINGLES, *self._batches(indices, _SINGLES))
        return self._compare(_PARTS, *self._batches(indices, _PARTS))

    def _batches(self, indices: np.ndarray, cuts: Sequence[range]) -> tuple[Batch, list[Batch]]:
        """The parts are collated by themselves, as in a run, unless a collator draws or mixes across the rows."""
        whole, apart = self._batch(indices), [self._batch(indices[rows]) for rows in cuts]
        if not _has_rows(whole):
            return whole, apart
        cut = [whole.rows(rows) for rows in cuts]
        return whole, apart if all(map(_differ_by_padding, apart, cut)) else cut

    def _compare(self, cuts: Sequence[range], whole: Batch, parts: list[Batch]) -> _Comparison:
        return _Comparison(cuts, parts, self._pass(whole), list(map(self._pass, parts, cuts)))

    def _fitting(self, comparison: _Comparison, name: str, rules: list[Rule]) -> list[Rule]:
        errors = comparison.errors(name, rules)
        most = min(self._rounding, 4 * min(errors) + self._rounding / 30)
        return [rule for rule, error in zip(rules, errors, strict=True) if error <= most]

    def _with_marked_labels(self, batch: Batch, name: str, fitting: list[Rule]) -> list[Rule]:
        """The rows that were seen all count the same, and later ones may have labels that the loss ignores."""
        if not _has_rows(batch):
            return fitting
        of_labels = [rule.ignores for rule in fitting if rule.ignores and rule.ignores[1] in MARKS]
        for column, mark in dict.fromkeys(one for one in of_labels if one[0] == of_labels[0][0]):
            with suppress(Exception):  # the loss does not take such a label
                marked = with_marks(batch, column, mark)
                comparison = self._compare(_PARTS, marked, [marked.rows(rows) for rows in _PARTS])
                fitting = self._fitting(comparison, name, fitting) or fitting
        return fitting


def _finding(fitting: list[Rule], counts: dict[Rule, np.ndarray], own: Rule) -> Finding:
    """The task's own count may be a function of the user's, which cannot be sent to the other processes."""
    if not fitting or fitting[0] != own:
        return Finding(fitting[0] if fitting else None, False)
    same = [rule for rule in fitting if rule.words != ASSUMED and np.array_equal(counts[rule], counts[own])]
    return Finding(Rule((same or fitting)[0].words), True)


def _telling_order(counts: list[np.ndarray], number: int) -> tuple[np.ndarray, bool]:
    """Orders the rows so that the two ends set the likeliest rules apart, and tells whether any can be."""
    rows = np.flatnonzero(counts[0] > 0)
    rows = np.resize(rows, max(len(rows), _SAMPLES)) if len(rows) else np.arange(len(counts[0]))
    for other in counts[1:]:
        if np.ptp(ratios := other[rows] / counts[0][rows].clip(min=1e-9)) > 1e-9:
            order = rows[np.argsort(ratios, kind="stable")]
            return order[::-1] if number % 2 else order, True
    return np.roll(rows, -(number * len(rows) // _ROUNDS + number)), False


def _size_of(row: Batch) -> int:
    """A count that no rule knows, such as that of a picture's boxes, likely goes with this."""
    return sum(int(leaf.count_nonzero()) for leaf in tree_leaves(tuple(row)) if isinstance(leaf, Tensor))


def _has_rows(batch: Batch) -> bool:
    leaves = [leaf for leaf in tree_leaves(tuple(batch)) if leaf is not None]
    return all(isinstance(leaf, Tensor) and leaf.shape[:1] == (_SAMPLES,) for leaf in leaves)


def _differ_by_padding(narrow: Batch, wide: Batch) -> bool:
    def is_within(own: Tensor, other: Tensor) -> bool:
        ends = [tuple(slice(size) for size in own.shape), tuple(slice(-size or None, None) for size in own.shape)]
        return own.ndim == other.ndim and any(other[end].nan_to_num().equal(own.nan_to_num()) for end in ends)

    leaves = [[leaf for leaf in tree_leaves(tuple(batch)) if leaf is not None] for batch in (narrow, wide)]
    return len(leaves[0]) == len(leaves[1]) and all(map(is_within, *leaves))


def _last_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Returns all that train, or of a large model the last ones, whose gradients need little of the graph."""
    chosen, room = [], _MOST_COMPARED_VALUES
    for parameter in reversed([one for one in model.parameters() if one.requires_grad and one.numel()]):
        if parameter.numel() <= room:
            chosen.append(parameter)
            room -= parameter.numel()
        elif chosen:
            break
    return chosen


@contextmanager
def _only_gradients_of(model: nn.Module, compared: list[nn.Parameter]) -> Iterator[None]:
    others = {one for one in model.parameters() if one.requires_grad} - set(compared)
    try:
        for parameter in others:
            parameter.requires_grad_(False)
        yield
    finally:
        for parameter in others:
            parameter.requires_grad_(True)
