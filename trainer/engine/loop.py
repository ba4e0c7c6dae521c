"""The one training loop."""

from contextlib import closing
from functools import partial

from trainer.backend.base import Backend
from trainer.backend.digests import state_digest
from trainer.checkpoint.format import Progress
from trainer.data import DataModule
from trainer.engine.bad_steps import BadSteps
from trainer.engine.control import Control
from trainer.engine.cross_check import CrossCheck
from trainer.engine.evaluate import validate
from trainer.engine.meter import Clock, Meter
from trainer.engine.step import take_step
from trainer.tasks.base import Task
from trainer.tasks.predictions import Predictions
from trainer.tracking.reporter import DIGEST, Reporter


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
    plan, bad_steps, check = backend.plan, BadSteps(backend, data, task, progress), CrossCheck(backend, task)
    meter, clock = Meter(task, backend, progress, bad_steps.settle), Clock(backend, progress, data.rate_names)
    with closing(data.training_batches(plan, backend.micro_batches, progress.step)) as batches:
        while not control.should_stop(progress):
            step = progress.step + 1
            lr = backend.begin_step(step)
            take_step(backend, task, check.keeping(partial(clock.wait_for, batches)), step, meter.add)
            backend.end_step(step)
            task.end_step(backend.world)
            progress.step = step
            bad_steps.after_step()
            check.after_step(step)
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
                is_audited = backend.config.backend.exact and plan.logs_at(step)
                reporter.log(step, row | {DIGEST: state_digest(backend)} if is_audited else row)
            if control.should_save(progress):
                meter.settle()  # a run that has failed ends here, unsaved
                check.after_step(step, is_saved=True)
                control.save(progress)
