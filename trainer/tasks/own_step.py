"""The user's own step: a function of the model and a batch, or one for each phase, and a loss across samples."""

import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.data import Batch
from trainer.errors import UserError
from trainer.models.calling import Forward, described
from trainer.models.probe import Trial
from trainer.models.stepping import Stepping
from trainer.tasks.base import Count, Task, mean_of
from trainer.tasks.counts import checked_count
from trainer.tasks.feeding import Feed
from trainer.utils import some_of

LOSSES, FIGURES, ROWS = "losses", "figures", "rows"


class FirstPass(NamedTuple):
    outputs: dict[str, dict[str, Tensor]]
    needs_gradients: bool


class OwnStep(Task):
    """Its outputs are the step's named losses and figures, or for a `batch_loss` its named rows."""

    loss_origin = "your step's"

    def __init__(self, model: nn.Module, step: Any, batch_loss: Any, is_paired: bool) -> None:
        """`is_paired` says that a batch is inputs and targets, as those of `data.source` are."""
        steps = step if isinstance(step, Mapping) else {"": step}
        self.spans_batch, self._batch_loss, self._is_paired = batch_loss is not None, batch_loss, is_paired
        named = {phase: partial(_rows_of if batch_loss else _outputs_of, phase, one) for phase, one in steps.items()}
        self.model: Stepping = Stepping(model, named)
        self._phases, self._feed, self._losses = tuple(steps), Feed(model), list[str]()

    def learn(self, first: FirstPass, count: Any, example: Batch) -> None:
        """Takes the names of the losses and the figures from a first pass, and the user's `count`."""
        self.model.needs_gradients, outputs = first.needs_gradients, first.outputs
        self._losses = ["loss"] if self.spans_batch else list(outputs[LOSSES])
        figures = self.whole_loss(outputs[ROWS])[1] if self.spans_batch else outputs[FIGURES]
        self.train_metrics = [*(name for name in self._losses if name != "loss"), *figures]
        self.val_metrics = [*self._losses, *figures]
        self.count_origin = "assumed" if count is None else "given"
        if count is not None:
            given = count(self._given(example.on_host.inputs, example.on_host))
            keys = {name: self._key_of(name, given) for name in (*self._losses, *figures)}
            if lacking := [name for name in self._losses if isinstance(given, Mapping) and keys[name] is None]:
                raise UserError(f"count gave the keys {some_of(given)}, and none for {some_of(lacking)}. Add it.")
            self.counts = {
                name: partial(_counted, count, key, self._is_paired)
                for name, key in keys.items()
                if key is not None or name in self._losses
            }

    def _key_of(self, name: str, given: Any) -> str | None:
        """A phase's mean is counted under its logged name, under its own, or under its phase's."""
        phase = next((one for one in self._phases if one and name.startswith(f"{one}_")), "")
        spellings = (name, name.removeprefix(f"{phase}_"), phase) if name in self._losses else (name,)
        return next((one for one in spellings if one in given), None) if isinstance(given, Mapping) else None

    def _given(self, inputs: Any, batch: Batch) -> Any:
        return (inputs, batch.targets) if self._is_paired else inputs

    def forward(self, model: Forward, batch: Batch) -> dict[str, dict[str, Tensor]]:
        merged: dict[str, dict[str, Tensor]] = {LOSSES: {}, FIGURES: {}, ROWS: {}}
        with self._feed.inputs(batch) as inputs:
            for phase in self._phases:
                # A step may take entries out of its batch, which the next pass needs too.
                given = self._given(dict(inputs) if isinstance(inputs, dict) else inputs, batch)
                for kind, named in model((phase, given)).items():
                    if twice := named.keys() & (merged[LOSSES].keys() | merged[FIGURES].keys()):
                        raise UserError(f"step gives two values named {some_of(twice)}. Rename one.")
                    merged[kind] |= named
        return merged

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self.whole_loss(outputs[ROWS])[0]} if self.spans_batch else outputs[LOSSES]

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        if self.spans_batch:
            loss, figures = self.whole_loss(outputs[ROWS])
            named = {"loss": loss, **figures}
        else:
            named = outputs[LOSSES] | outputs[FIGURES]
        if unknown := named.keys() - set(self.val_metrics):
            raise UserError(f"step gives {some_of(unknown)} for some batches only. Give the same entries for each.")
        return {name: value for name, value in named.items() if name != "loss" or not training}

    def whole_loss(self, outputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        named = _sorted_out("", self._batch_loss(dict(outputs)), "batch_loss")
        first, *others = named[LOSSES].values()
        parts = {name: loss.detach() for name, loss in named[LOSSES].items() if name != "loss"}
        return sum(others, first), parts | named[FIGURES]

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return {} if "loss" in self._losses else {"loss": sum(means[name] for name in self._losses)}

    def use_counts(self, counts: Mapping[str, Count | None], sums: Collection[str]) -> None:
        if not self.spans_batch:
            super().use_counts(counts, sums)

    @property
    def phases(self) -> Sequence[Task]:
        parts = [copy(self) for _ in self._phases]
        for part, phase in zip(parts, self._phases, strict=True):
            part.phase, part._phases = phase, (phase,)
        return parts

    @property
    def by_rows(self) -> Task:
        return _ByRows(self) if self.spans_batch else self

    def trial(self, batch: Batch) -> Trial:
        return Trial(self.model, (batch.inputs,), partial(self.forward, batch=batch))


class _ByRows(Task):
    """Has a mean over the rows of each output, which adds up if each row depends on its own sample alone."""

    count_origin = "given"

    def __init__(self, step: OwnStep) -> None:
        self.model, self._step = step.model, step

    def forward(self, model: Forward, batch: Batch) -> Any:
        return self._step.forward(model, batch)

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        return {name: (rows.float() + 1).square().mean() for name, rows in outputs[ROWS].items()}


def _counted(count: Callable[[Any], Any], key: str | None, is_paired: bool, batch: Batch) -> float:
    given = count(tuple(batch) if is_paired else batch.inputs)
    return checked_count(given if key is None else given[key])


def _outputs_of(phase: str, step: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any) -> dict[str, Any]:
    return _sorted_out(phase, step(model, batch), "step")


def _sorted_out(phase: str, returned: Any, origin: str) -> dict[str, dict[str, Tensor]]:
    """Parts the losses from the other figures, under the names that they are logged by."""
    entries = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    losses = loss if isinstance(loss := entries.pop("loss", None), Mapping) else {"loss": loss}
    if not losses or not all(isinstance(one, Tensor) and one.is_floating_point() for one in losses.values()):
        raise UserError(
            f'{origin} gave {described(returned)}. It must give the loss as a tensor, or a dict with it under "loss". '
            "For a loss across samples, step gives a row for each sample, and batch_loss takes those."
        )
    if len(losses) > 1 and "loss" in losses:
        raise UserError(f'{origin} gave several means, of which one is named "loss", as their sum is. Rename it.')
    for name, value in entries.items():
        if not isinstance(value, Tensor | numbers.Real):
            raise UserError(f"{origin} gave {described(value)} as {name}, and only numbers can be logged. Remove it.")
    device = next(iter(losses.values())).device
    return {
        LOSSES: {f"{phase}_{name}" if phase else name: mean_of(one) for name, one in losses.items()},
        FIGURES: {
            name: torch.as_tensor(value).detach().to(device, non_blocking=True) for name, value in entries.items()
        },
    }


def _rows_of(_phase: str, step: Callable[[nn.Module, Any], Any], model: nn.Module, batch: Any) -> dict[str, Any]:
    rows = step(model, batch)
    tensors = list(rows.values()) if isinstance(rows, Mapping) else []
    if not (tensors and all(isinstance(one, Tensor) and one.ndim and len(one) == len(tensors[0]) for one in tensors)):
        raise UserError(
            f"With batch_loss, step must give a dict of tensors with a row for each sample, and it gave "
            f"{described(rows)}. Repeat a single value, such as a temperature, with .expand(len(rows))."
        )
    return {ROWS: dict(rows)}
