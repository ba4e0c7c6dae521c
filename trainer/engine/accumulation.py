"""A step's micro-batches, weighted so that its gradient is that of the whole batch."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from trainer.backend.base import Backend
from trainer.backend.gradients import without_nans
from trainer.config.plan import MicroBatch
from trainer.data import Batch
from trainer.tasks.base import Task


@dataclass(frozen=True)
class Part:
    """One micro-batch of a step, with its weight in each of the step's means."""

    micro_batch: MicroBatch
    batch: Batch
    counts: Mapping[str, float] = field(default_factory=dict)  # the terms of each mean that is not one over rows
    shares: Mapping[str, float] = field(default_factory=dict)  # those, against the step's average micro-batch

    def share(self, name: str) -> float:
        return self.shares.get(name, self.micro_batch.size)

    def weighted(self, losses: Mapping[str, Tensor]) -> tuple[Tensor, MicroBatch]:
        """Returns one loss, and the micro-batch with the weight that the backend is to give it."""
        if len(losses) > 1:
            counted = [losses[name] * self.share(name) for name in losses if self.share(name)]
            # A mean of no terms stays in the graph, because every process must send the same gradients.
            empty = [losses[name] for name in losses if not self.share(name)]
            without_nans(empty, but=counted)
            first, *others = *counted, *(loss.nan_to_num(0, 0, 0) * 0 for loss in empty)
            return sum(others, first), replace(self.micro_batch, share=1.0)
        [name] = losses
        if not self.shares:
            return losses[name], self.micro_batch
        return losses[name], replace(self.micro_batch, count=self.counts.get(name), share=self.share(name))


def parts_of_step(backend: Backend, task: Task, fetch: Callable[[MicroBatch], Batch]) -> Iterator[Part]:
    """Yields this process's micro-batches for one step. Every process must call this."""
    passes = backend.plan.passes(backend.world.processes)
    of_sums = dict.fromkeys(task.sums, float(passes))  # the backend averages the passes
    if not task.counts:
        yield from (Part(micro_batch, fetch(micro_batch), shares=of_sums) for micro_batch in backend.micro_batches)
        return
    # The totals must be known before the first backward pass, so the step's batches are all fetched first.
    batches = [fetch(micro_batch) for micro_batch in backend.micro_batches]
    task.begin_step(batches, backend.world, may_skip_modules=not backend.layout.gathering)
    own = list(map(task.counted, batches))
    table = torch.zeros(passes, len(task.counts), dtype=torch.float64)
    for micro_batch, counts in zip(backend.micro_batches, own, strict=True):
        if not micro_batch.is_padding:
            table[micro_batch.place] = torch.tensor(list(counts.values()), dtype=torch.float64)
    totals = dict(zip(task.counts, map(sum, backend.world.all_reduce(table).T.tolist()), strict=True))
    for micro_batch, counts in zip(backend.micro_batches, own, strict=True):
        shares = {name: count * passes / (totals[name] or math.inf) for name, count in counts.items()}
        yield Part(micro_batch, batches.pop(0), counts, shares | of_sums)
