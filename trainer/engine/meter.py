"""The training metrics between two log rows. They stay on the device until they are needed, so a step never waits."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.backend.base import Backend
from trainer.backend.hardware import peak_flops, peak_memory
from trainer.checkpoint.format import Progress
from trainer.config.plan import MicroBatch
from trainer.data import Batch
from trainer.engine.accumulation import Part
from trainer.errors import RunError, not_finite
from trainer.models.flops import input_size
from trainer.tasks.base import Task, mean_of, sum_over_terms


class Meter:
    def __init__(self, task: Task, backend: Backend, progress: Progress, find_skipped: Callable[[], None]) -> None:
        """`find_skipped` brings the skipped steps of `progress` up to date. They count in no mean."""
        self._backend, self._progress, self._find_skipped = backend, progress, find_skipped
        self._rows = {name: row for row, name in enumerate(("loss", *task.train_metrics))}
        # By a mean's row and name: each of its values, with its step, its place and its share.
        self._values: dict[tuple[int, str], list[tuple[Tensor, int, int, float]]] = defaultdict(list)
        self._settled = progress.step

    @torch.no_grad()
    def add(self, task: Task, part: Part, losses: Mapping[str, Tensor], outputs: Any) -> None:
        if part.micro_batch.is_padding:
            return
        means = {(0, name): loss for name, loss in losses.items()}
        for name, value in task.measure(outputs, part.batch, training=True).items():
            count = part.counts.get(name)
            means[self._rows[name], name] = sum_over_terms(value, count) / count if count else mean_of(value)
        step, place = self._progress.step - self._settled, part.micro_batch.place
        for (row, name), mean in means.items():
            if share := part.share(name):  # the mean of no term is NaN
                self._values[row, name].append((mean.detach(), step, place, share))

    def settle(self) -> None:
        """Brings the metrics to the host. Every process must call this."""
        self._find_skipped()
        if not (steps := self._progress.step - self._settled):
            return
        # Each value has a place of its own, so that the sum does not depend on which process had it.
        passes = self._backend.plan.passes(self._backend.world.processes)
        table = torch.zeros(2, len(self._rows), steps, passes, dtype=torch.float64)
        for (row, _), entries in sorted(self._values.items()):
            values, step, place, share = zip(*entries, strict=True)
            shares = torch.tensor(share, dtype=torch.float64)
            table[:, row, list(step), list(place)] += torch.stack([torch.stack(values).cpu().double() * shares, shares])
        by_step, terms = self._backend.world.all_reduce(table).mean(3)
        skipped = [one.step - self._settled - 1 for one in self._progress.skipped if one.step > self._settled]
        by_step[:, skipped] = terms[:, skipped] = 0
        if broken := by_step[0].isfinite().logical_not().nonzero().flatten().tolist():
            raise not_finite("The loss is", self._settled + broken[0] + 1)
        self._settled += steps
        self._values.clear()
        self._progress.empty_steps += int((terms[0] == 0).sum()) - len(skipped)
        self._check_loss_scale()
        for name, row in self._rows.items():
            total = self._progress.unlogged.setdefault(name, [0.0, 0])
            # They are added one at a time, so that the sum does not depend on when it was settled.
            for value in by_step[row, terms[row] > 0].tolist():
                total[:] = total[0] + value, total[1] + 1

    def _check_loss_scale(self) -> None:
        if (scale := self._backend.loss_scale()) and scale.has_collapsed:
            raise RunError(
                f"By step {self._progress.step}, fp16's gradients overflow at every loss scale, so the steps are "
                "skipped. Set backend.precision to bf16 or fp32, or lower optim.lr."
            )

    def read(self) -> dict[str, float]:
        """Returns the means over all micro-batches since the last row. Every process must call this."""
        self.settle()
        totals, self._progress.unlogged = self._progress.unlogged, {}
        row = {f"train/{name}": total / steps if steps else math.nan for name, (total, steps) in totals.items()}
        norm = self._backend.gradient_norm
        return row if norm is None else row | {"grad_norm": norm.item()}


def check_that_it_trained(backend: Backend, progress: Progress) -> None:
    """Raises at the end of a run in which no step has learnt anything."""
    if (scale := backend.loss_scale()) and scale.has_skipped_all(progress.step):
        raise RunError(
            f"All {progress.step} steps were skipped, because fp16's gradients overflowed, so nothing was trained. "
            "Set backend.precision to bf16 or fp32, or train for longer, so that the loss scale can come down."
        )
    if len(progress.skipped) == progress.step:
        raise RunError(
            f"All {progress.step} steps were skipped, so nothing was trained. Mend the samples that are named above."
        )
    if progress.skipped and progress.skipped[-1].is_general and progress.skipped[-1].step == progress.step:
        raise not_finite("The run has stopped early, and its loss or gradient is", progress.step)
    if progress.empty_steps + len(progress.skipped) == progress.step:
        raise RunError(
            f"The loss had no term in any of the {progress.step} steps, so nothing was trained. "
            "Check that the labels are not all ignored, and what count gives."
        )


class Clock:
    """Training speed, and the share of it spent waiting for data. Evaluation does not count."""

    def __init__(self, backend: Backend, progress: Progress, rate_names: tuple[str, ...]) -> None:
        self._plan, self._progress, self._device = backend.plan, progress, backend.world.device
        self._world, self._rate_names = backend.world, rate_names
        self._tokens: int | None = None
        self._lap_step, self._lap_began, self._waited, self._values = progress.step, time.perf_counter(), 0.0, 0
        flops, peak = backend.layout.flops, peak_flops(backend.config.backend, self._device)
        self._least_seconds_a_value = flops / peak if flops and peak else None

    def wait_for(self, batches: Iterator[Batch], micro_batch: MicroBatch) -> Batch:
        began = time.perf_counter()
        batch = next(batches)
        self._waited += time.perf_counter() - began
        batch = batch.part_for(micro_batch, self._plan)
        if self._least_seconds_a_value and not micro_batch.is_padding:
            self._values += input_size(batch.inputs)
        if isinstance(inputs := batch.on_host.inputs, Mapping) and isinstance(inputs.get("input_ids"), Tensor):
            mask, ids = inputs.get("attention_mask"), inputs["input_ids"]
            tokens = int(mask.count_nonzero()) if isinstance(mask, Tensor) and mask.shape == ids.shape else ids.numel()
            self._tokens = (self._tokens or 0) + tokens * (not micro_batch.is_padding)
        return batch

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._lap_began += time.perf_counter() - began

    def lap(self) -> dict[str, float]:
        """Every process must call this."""
        now = time.perf_counter()
        steps, seconds = self._progress.step - self._lap_step, now - self._lap_began
        metrics = {
            **dict.fromkeys(self._rate_names, steps * self._plan.batch_size / seconds),
            "step_seconds": seconds / steps,
            "data_seconds": self._waited / steps,
            "data_wait": self._waited / seconds,
            "hours_left": (self._plan.steps - self._progress.step) * seconds / steps / 3600,
        }
        if self._least_seconds_a_value:
            metrics["mfu"] = self._values * self._least_seconds_a_value / seconds
        if self._tokens is not None:
            metrics["tokens_per_second"] = self._world.all_reduce(torch.tensor(self._tokens)).item() / seconds
            self._tokens = 0
        totals = self._progress.timed_totals
        totals |= {
            name: totals.get(name, 0) + metrics[name] * seconds
            for name in ("mfu", "tokens_per_second")
            if name in metrics
        }
        if self._device.type != "cpu":
            metrics["peak_memory_bytes"] = peak_memory(self._device)
        self._progress.timed_steps += steps
        self._progress.timed_seconds += seconds
        self._lap_step, self._lap_began, self._waited, self._values = self._progress.step, now, 0.0, 0
        return metrics
