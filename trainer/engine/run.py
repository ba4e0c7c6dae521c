"""One process's run from start to end: the folder and its lock, the resume, the loop, and the results."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath
from typing import Any

from torch import nn

from trainer.backend.base import Backend
from trainer.backend.environment import describe, headline
from trainer.backend.torch_flags import torch_flags
from trainer.checkpoint.format import Manifest, Progress, RunRecord
from trainer.checkpoint.ownership import ENVIRONMENT, UNREADABLE
from trainer.checkpoint.resume import (
    StoredRun,
    check_resumable,
    differences,
    goes_on_alike,
    hint_at_a_shorter_run,
    peek,
    read_stored_run,
)
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.sources import Weights, read_weights
from trainer.checkpoint.state import gather_ema, load_objects, load_training_state, load_weights
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.weights import load_extra_state
from trainer.config import Config, updated
from trainer.distributed.nodes import on_each_node
from trainer.distributed.world import World, explaining_lost_peers, join
from trainer.engine.announce import announce
from trainer.engine.callbacks import Callbacks
from trainer.engine.choices import choices_of
from trainer.engine.control import RunControl
from trainer.engine.early_stopping import has_ended
from trainer.engine.evaluate import validate
from trainer.engine.loop import train
from trainer.engine.meter import check_that_it_trained
from trainer.engine.objects import Result, UserObjects
from trainer.engine.resolve import RunSpec, resolve_run
from trainer.engine.results import Outcome, report_and_conclude, write_results
from trainer.engine.saver import Saver
from trainer.engine.unreadable import UnreadableSamples
from trainer.errors import Stopped, TrainerError
from trainer.models.placeholders import assign, is_deferred, load_all, recipe_of
from trainer.models.recipes import Deferred, unset
from trainer.models.state import state_tensors
from trainer.models.units import in_own_units
from trainer.optim.schedulers import OwnScheduler
from trainer.storage import open_store
from trainer.storage.cache import release_all
from trainer.storage.lock import locked
from trainer.tracking.choices import CHOICES
from trainer.tracking.console import ConsoleProgress
from trainer.tracking.reporter import Reporter
from trainer.tracking.trackers import Trackers, check_trackers
from trainer.tracking.validation import Answer, Validation
from trainer.tracking.wandb_tracker import WandbTracker
from trainer.utils import if_out_of_memory, log
from trainer.utils.seeding import globals_restored
from trainer.utils.signals import StopRequest

_IF_THE_STATE_IS_TOO_LARGE = "If the model itself is too large, use backend/zero3 or backend/zero3-offload."


def run(config: Config, objects: UserObjects, stop: StopRequest, model_everywhere: bool) -> Result:
    """Without `model_everywhere`, only the first process's result is sure to have the trained model."""
    with explaining_lost_peers(), globals_restored(), torch_flags(config):
        world = join(config.backend)
        config = updated(config, {"run.dir": world.broadcast(config.run.dir)})
        objects = objects.with_factory(config)
        check_trackers(config.log)
        with ExitStack() as stack:
            stack.callback(release_all)
            outcome = _Run(config, objects, world, stop, stack, model_everywhere).carry_out()
        # A launcher ends the rest once one process exits, so none leaves before the first has closed the folder.
        world.broadcast(None)
    if isinstance(outcome, Stopped):
        raise outcome
    return outcome


def _answers(backend: Backend, spec: RunSpec) -> list[tuple[str, str]]:
    if not (spec.config.log.report and spec.task.has_answers):
        return []
    log.info("The model answers a few prompts for the report. log.report=false does without.")
    with backend.evaluating():
        return spec.task.answers(backend.forward)


def _load_final(model: nn.Module, weights: Weights) -> None:
    for name, tensor in state_tensors(model).items():
        if name in weights.tensors:  # and not another name of a tied weight, or a borrowed one
            assign(tensor, weights.tensors[name])
    load_extra_state(model, weights)


def _read_final(location: str, config: Config, model: nn.Module) -> None:
    _load_final(model, read_weights(location, config.run.retry_seconds))
    load_all(model)


@dataclass
class _Run:
    """Only the first process touches the folder. The others learn what they need through `on_main`."""

    asked: Config
    objects: UserObjects
    world: World
    stop: StopRequest
    stack: ExitStack
    model_everywhere: bool

    def __post_init__(self) -> None:
        assert self.asked.run.dir is not None
        self.store = open_store(self.asked.run.dir, self.asked.run.retry_seconds)
        self.folder = RunFolder(self.store)
        self.check_lock: Callable[[], None] = lambda: None
        self.reporter = Reporter()
        self.summary: dict[str, Any] | None = None
        self.preempted = False

    def carry_out(self) -> Result | Stopped:
        # A finished run stays untouched and a mistake leaves no new folder, so both are found before the lock is taken.
        seen = self.world.on_main(lambda: peek(self.folder, with_ema=bool(self.asked.ema.decay)))
        spec = resolve_run(self.asked, self.objects, self.world, seen.resume_record) if seen else None
        if spec and seen and seen.record and seen.summary:
            changed = differences(seen.record, spec.record, self.asked.train.micro_batch_size)
            # Another test split is scored from the last checkpoint.
            tests = seen.record.data.get("test"), spec.record.data.get("test")
            same_test = tests[0] == tests[1] or not seen.record.knows_test_split
            if not changed and spec.plan.steps == seen.record.steps and same_test:
                return self._already_finished(spec, seen.summary)

        stored = self.world.on_main(self._lock_and_read)
        if not (spec and seen) or stored.resume_record != seen.resume_record:
            spec = resolve_run(self.asked, self.objects, self.world, stored.resume_record)
        check_resumable(stored, spec.record, self.asked, self.store.location)
        announce(spec, choices=choices_of(self.asked, spec, self.objects))
        if self.world.is_main and self.store.local_path and not stored.record:
            hint_at_a_shorter_run(Path(self.store.location), spec.record)

        outcome = self._train(spec, stored)
        if not has_ended(progress := outcome.progress, spec.plan):
            saved = "which is saved" if progress.step else "before any training"
            log.info(
                f"Stopped at step {progress.step} of {spec.plan.steps}, {saved}. The same command resumes the run."
            )
            self.preempted = not self.stop.by_hand
            return Stopped(progress.step)
        summary = self.summary = self.world.on_main(partial(self._write_results, spec, outcome))
        if spec.data.finish:
            on_each_node(self.world, spec.data.finish)
        return self._result(spec, summary)

    def _lock_and_read(self) -> StoredRun:
        self.check_lock = self.stack.enter_context(locked(self.store, self.asked.run.lease_seconds))
        return read_stored_run(self.folder)

    def _train(self, spec: RunSpec, stored: StoredRun) -> Outcome:
        resumed, record, data = stored.checkpoint, spec.record, spec.data
        progress = deepcopy(resumed.progress) if resumed else Progress()
        repeats = bool(stored.record and not differences(stored.record, record, "auto"))
        if stored.record and (resumed or repeats):
            record = record.model_copy(update={"wandb_id": stored.record.wandb_id})
        progress.stopped &= not resumed or record.steps == resumed.run.steps  # a longer run goes on
        if resumed and not (repeats and goes_on_alike(resumed.run, record)):
            progress.changed_at = progress.step
        samples, keeps_scores = data.val_samples, bool(self.asked.data.folds)
        predictions = None if samples is None else spec.task.core.predictions(samples, keeps_scores)
        if resumed:
            log.info(f"Resuming from step {progress.step}.")
            load_weights(spec.model, self.store, resumed, self.world)
        with if_out_of_memory(_IF_THE_STATE_IS_TOO_LARGE), spec.backend(self.model_everywhere) as backend:
            if resumed:
                load_training_state(backend, self.store, resumed)
                self._resume_objects(spec, resumed, is_unchanged=repeats and record.steps == resumed.run.steps)
            self.world.on_main(lambda: self._begin_reporting(backend, spec, record, progress.step, repeats))
            checkpoints, callbacks = CheckpointStore(self.store), Callbacks(spec.callbacks, backend, progress)
            saver = Saver(backend, checkpoints, record, resumed, spec.monitor, self._before_commit, spec.stateful)
            unreadable = UnreadableSamples(data, self.world)
            control = RunControl(backend, saver, spec.monitor, self.stop, progress.step, callbacks, unreadable)
            advice = f"Lower train.micro_batch_size (now {spec.plan.micro_batch_size}). {_IF_THE_STATE_IS_TOO_LARGE}"
            with saver.writer, closing(self.reporter), if_out_of_memory(advice):
                if not resumed:
                    progress.first_answers = [answer for _, answer in _answers(backend, spec)]
                callbacks.call("on_start")
                train(backend, data, spec.task, progress, self.reporter, control, predictions)
            if not has_ended(progress, spec.plan):
                return Outcome(progress, saver.best)
            check_that_it_trained(backend, progress)
            test_metrics = {} if data.test is None else validate(backend, {"": data.test}, spec.task, "test")
            if predictions and data.val:
                if not predictions.is_filled:  # it was killed after its last save
                    validate(backend, data.val_sets, spec.task, "val", predictions)
                predictions.gather(self.world)
            unreadable.settle(progress)
            at_the_end: dict[str, float] = {}
            callbacks.call("on_end", at_the_end)
            pairs = zip(_answers(backend, spec), progress.first_answers, strict=False)
            answers = [Answer(prompt=prompt, before=before, after=after) for (prompt, after), before in pairs]
            ema = {} if backend.is_never_whole else gather_ema(backend)
            return Outcome(progress, saver.best, test_metrics, ema, predictions, at_the_end, answers)

    def _resume_objects(self, spec: RunSpec, resumed: Manifest, is_unchanged: bool) -> None:
        objects, scheduler = spec.stateful, spec.optimization.scheduler
        # Its stored state would bring back the earlier length and rates.
        if isinstance(scheduler, OwnScheduler) and scheduler.follows_the_step and not is_unchanged:
            scheduler.check_grows_from(resumed.run.steps)
            scheduler.catch_up(resumed.progress.step)
            del objects["scheduler"]
        load_objects(objects, self.store, resumed, self.world)

    def _begin_reporting(self, backend: Backend, spec: RunSpec, record: RunRecord, step: int, repeats: bool) -> None:
        """`repeats` says that the folder holds an earlier attempt at this very run."""
        self.folder.begin(record.encode(), backend.config, step)
        self.folder.write_json(UNREADABLE, spec.data.left_out)
        facts = describe(self.world.device, try_deepspeed=False)
        choices = choices_of(self.asked, spec, self.objects).model_dump()
        self.folder.write_json(ENVIRONMENT, {"seed": backend.config.seed, **facts, CHOICES: choices})
        log.info(f"machine: {headline(facts)}; seed {backend.config.seed}")
        self.stack.callback(self._flush_if_possible)
        local = Path(self.store.location) if self.store.local_path else Path(os.environ.get("WANDB_DIR", "."))
        tracker = self.tracker = WandbTracker(
            backend.accelerator, backend.config, local, PurePath(self.store.location).name, record.wandb_id
        )
        self.stack.callback(lambda: tracker.close(self.summary, self.preempted))
        if repeats:
            tracker.skip_logged_steps()
        others = Trackers(backend.config, local, step)
        display, sinks = ConsoleProgress(backend.plan, step, spec.data), [tracker.log, others.log]
        self.reporter = Reporter(display, self.folder.append_metrics, sinks, others.close)
        self.stack.callback(self.reporter.close)

    def _before_commit(self) -> None:
        """A checkpoint must find its log rows when it is resumed."""
        self.check_lock()
        self.folder.flush_metrics()

    def _flush_if_possible(self) -> None:
        """After a failure, the last rows help to find its cause."""
        with suppress(TrainerError):
            if self.summary is None:
                self.store.stop_retrying()
                self._before_commit()

    def _write_results(self, spec: RunSpec, outcome: Outcome) -> dict[str, Any]:
        self.check_lock()
        summary = write_results(self.folder, spec, outcome, built_here=self.objects.model is None)
        validation = outcome.predictions.summary(outcome.progress.step) if outcome.predictions else None
        if outcome.answers:
            validation = Validation(
                step=outcome.progress.step, classes=[], confusion=[], mistakes=[], answers=outcome.answers
            )
        report_and_conclude(self.folder, spec.record.config, validation)
        if validation and outcome.predictions:
            self.tracker.log_media(validation, outcome.predictions.evenly_spaced_examples)
        if spec.config.log.wandb.artifact:
            self.tracker.log_model(self.store, summary)
        return summary

    def _already_finished(self, spec: RunSpec, summary: dict[str, Any]) -> Result:
        log.info(
            f"The run in {self.store.location} is finished, so nothing is done. "
            "To go on, ask for more epochs or steps. To train again, set run.dir to another folder."
        )
        read = partial(read_weights, self.store.location, self.asked.run.retry_seconds)
        if (self.model_everywhere or self.world.is_main) and not is_deferred(spec.model):
            weights = self.world.on_main(read) if self.model_everywhere else read()
            _load_final(spec.model, weights)
        return self._result(spec, summary)

    def _result(self, spec: RunSpec, summary: dict[str, Any]) -> Result:
        spec.task.give_back()
        model = spec.model.eval() if self.objects.model is None else spec.model
        if (target := spec.data.target) and target.mean:
            in_own_units(model, target.mean, target.std)
        if not is_deferred(model):
            return Result(self.store.location, summary, spec.config, model)
        borrowed = set(spec.record.borrowed)
        for name, parameter in model.named_parameters():  # a resume's recipes need the other processes
            if name not in borrowed and recipe_of(parameter):
                assign(parameter, Deferred(unset(parameter.shape, parameter.dtype)))
        location = str(self.store.local_path.absolute()) if self.store.local_path else self.store.location
        return Result(self.store.location, summary, spec.config, model, partial(_read_final, location, self.asked))
