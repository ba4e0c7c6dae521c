"""The one training loop."""

from contextlib import closing
from functools import partial

from trainer.backend.base import Backend
from trainer.checkpoint.format import Progress
from trainer.data import DataModule
from trainer.engine.accumulation import Part, parts_of_step
from trainer.engine.control import Control
from trainer.engine.evaluate import validate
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
    config, plan, world = backend.config, backend.plan, backend.world
    meter, clock = Meter(task, backend, progress), Clock(backend, progress, data.rate_names)
    with closing(data.train.batches(data.sampler.requests(plan, backend.micro_batches, progress.step))) as batches:
        while not control.should_stop(progress):
            step = progress.step + 1
            lr = backend.begin_step(step)
            # Gradient accumulation.
            for part in parts_of_step(backend, task, partial(clock.wait_for, batches)):
                # Dropout's masks follow from the micro-batch, whichever process it falls to.
                seed_globals(derive(config.seed, Stream.MICRO_BATCH, step, part.micro_batch.index), world.device)
                _accumulate(backend, task, meter, part)
            backend.end_step(step)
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


def _accumulate(backend: Backend, task: Task, meter: Meter, part: Part) -> None:
    with backend.accumulating(part.micro_batch):
        outputs = task.forward(backend.forward, part.batch)
        losses = task.losses(outputs, part.batch)
        meter.add(part, losses, outputs)
        del outputs  # they may hold the step's largest tensor
        with backend.buffers.unchanged():
            backend.backward(*part.weighted(losses))
