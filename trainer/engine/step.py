"""The passes and the update of one step."""

from collections.abc import Callable, Iterable, Mapping
from itertools import repeat
from typing import Any, TypeAlias

from torch import Tensor

from trainer.backend.base import Backend
from trainer.config.plan import MicroBatch
from trainer.data import Batch
from trainer.engine.accumulation import Part, parts_of_step
from trainer.engine.gradient_cache import second_passes
from trainer.tasks.base import Task
from trainer.utils.seeding import Stream, derive, seed_globals

# Sees each micro-batch's task, losses and outputs, before its backward pass.
Observer: TypeAlias = Callable[[Task, Part, Mapping[str, Tensor], Any], None]


def take_step(
    backend: Backend, task: Task, fetch: Callable[[MicroBatch], Batch], step: int, observe: Observer | None = None
) -> None:
    """Every process must call this."""
    phases, parts = task.phases, parts_of_step(backend, task, fetch)
    again = list(parts) if len(phases) > 1 else parts
    for number, phase in enumerate(phases):
        with backend.phase(phase.phase, step):
            accumulate(backend, phase, again, step, number, observe)


def accumulate(
    backend: Backend, task: Task, parts: Iterable[Part], step: int, phase: int, observe: Observer | None
) -> None:
    """Sums the gradients of this process's micro-batches."""

    def seed(part: Part) -> None:
        # Dropout's masks follow from the micro-batch, whichever process it falls to.
        place = (step, part.micro_batch.index, phase) if phase else (step, part.micro_batch.index)
        seed_globals(derive(backend.config.seed, Stream.MICRO_BATCH, *place), backend.world.device)

    passes = second_passes(backend, task, list(parts), step, seed) if task.spans_batch else zip(repeat(task), parts)
    for own, part in passes:
        seed(part)
        with backend.accumulating(part.micro_batch):
            outputs = own.forward(backend.forward, part.batch)
            losses = own.losses(outputs, part.batch)
            if observe:
                observe(own, part, losses, outputs)
            del outputs  # they may hold the step's largest tensor
            with backend.buffers.unchanged():
                backend.backward(*part.weighted(losses))
