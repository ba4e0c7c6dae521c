"""The one training loop."""

from collections.abc import Iterable
from contextlib import closing
from functools import partial
from itertools import repeat

from trainer.backend.base import Backend
from trainer.checkpoint.format import Progress
from trainer.data import DataModule
from trainer.engine.accumulation import Part, parts_of_step
from trainer.engine.control import Control
from trainer.engine.evaluate import validate
from trainer.engine.gradient_cache import second_passes
from trainer.engine.meter import Clock, Meter
from trainer.tasks.base import Task
from trainer.tasks.predictions import Predictions
from trainer.tracking.reporter import Reporter
from trainer.utils.seeding import Stream, derive, seed_globals


def train(
    backend: Backend,
    data: DataModule,
    task: Task,
    progress: Progress,
    reporter: Reporter,
    control: Control,
    predictions: Predictions | None = None,
) -> None:
    """Moves `progress` on to the run's end, or to the step at which a stop was asked for.

    The samples, the random numbers and the learning rate all follow from the step, so there is no position to restore.
    """
    plan, phases = backend.plan, task.phases
    meter, clock = Meter(task, backend, progress), Clock(backend, progress, data.rate_names)
    with closing(data.training_batches(plan, backend.micro_batches, progress.step)) as batches:
        while not control.should_stop(progress):
            step = progress.step + 1
            lr = backend.begin_step(step)
            parts: Iterable[Part] = parts_of_step(backend, task, partial(clock.wait_for, batches))
            parts = list(parts) if len(phases) > 1 else parts
            for number, phase in enumerate(phases):
                with backend.phase(phase.phase, step):
                    _accumulate(backend, phase, parts, meter, step, number)
            backend.end_step(step)
            task.end_step(backend.world)
            progress.step = step
            reporter.advance(step)

            row = {"lr": lr, **meter.read(), **clock.lap()} if plan.logs_at(step) else {}
            control.on_step(progress, row)
            if plan.evaluates_at(step) or progress.stopped:
                row |= {} if plan.logs_at(step) else {"lr": lr, **meter.read(), **clock.lap()}
                if data.val_sets:
                    with clock.paused():
                        row |= validate(backend, data.val_sets, task, "val", predictions)
                        control.on_eval(progress, row)
            if row:
                row = {"epoch": step / plan.steps_per_epoch, **row}
                progress.last_row = row if "lr" in row else progress.last_row  # and not a callback's values alone
                reporter.log(step, row)
            if control.should_save(progress):
                meter.settle()  # a run whose loss is not finite ends here, unsaved
                control.save(progress)


def _accumulate(backend: Backend, task: Task, parts: Iterable[Part], meter: Meter, step: int, phase: int) -> None:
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
            meter.add(own, part, losses, outputs)
            del outputs  # they may hold the step's largest tensor
            with backend.buffers.unchanged():
                backend.backward(*part.weighted(losses))
