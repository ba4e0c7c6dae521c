"""A step's micro-batches, weighted so that its gradient is that of the whole batch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from trainer.backend.base import Backend
from trainer.config.plan import MicroBatch
from trainer.data import Batch
from trainer.tasks.base import Task


def weighted(backend: Backend, task: Task, fetch: Callable[[MicroBatch], Batch]) -> Iterator[tuple[MicroBatch, Batch]]:
    """Yields this process's micro-batches for one step, each with its weight. Every process must call this."""
    if task.count is None:
        yield from ((micro_batch, fetch(micro_batch)) for micro_batch in backend.micro_batches)
        return
    # The total must be known before the first backward pass, so the step's batches are all fetched first.
    batches = [fetch(micro_batch) for micro_batch in backend.micro_batches]
    own = [task.count(batch.on_host) for batch in batches]
    counts = [0.0] * backend.plan.passes(backend.world.processes)
    for micro_batch, count in zip(backend.micro_batches, own, strict=True):
        if not micro_batch.is_padding:
            counts[micro_batch.place] = count
    total = sum(backend.world.all_reduce(torch.tensor(counts, dtype=torch.float64)).tolist())
    for micro_batch, count in zip(backend.micro_batches, own, strict=True):
        yield replace(micro_batch, count=count, share=count * len(counts) / (total or math.inf)), batches.pop(0)
