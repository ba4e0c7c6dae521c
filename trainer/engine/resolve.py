"""The one step from a config and the user's objects to the description of a run. Nothing is written here."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import nn

from trainer.backend.base import Backend
from trainer.backend.compile import repays_compiling
from trainer.backend.ddp import DdpBackend
from trainer.backend.layout import Layout
from trainer.backend.sync_batchnorm import check_sync_batchnorm
from trainer.backend.zero.engine import ZeroBackend
from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.objects import EXTRA_STATE
from trainer.checkpoint.resume import inherited_settings
from trainer.checkpoint.sources import Weights
from trainer.config import Config, flattened, updated
from trainer.config.keys import GIVEN_TO_FIT
from trainer.config.plan import Plan, make_plan
from trainer.config.schema import ModelConfig
from trainer.data import Batch, DataModule, to_device
from trainer.distributed.nodes import run_long_on_main
from trainer.distributed.world import World
from trainer.engine.callbacks import checked_callbacks
from trainer.engine.data import open_datasets, open_source
from trainer.engine.early_stopping import Monitor, choose_monitor
from trainer.engine.examining import (
    Examination,
    check_end_tokens,
    check_examination,
    check_training_pass,
    check_unmeasured,
    examine,
)
from trainer.engine.layout import choose_layout
from trainer.engine.micro_batch import MicroBatchChoice, plan_for_batchnorm
from trainer.engine.model import prepare_task
from trainer.engine.objects import UserObjects
from trainer.engine.optimization import automatic_backbone_lr, automatic_optimizer, make_optimization, plateau_metrics
from trainer.engine.record import make_record
from trainer.engine.splitting import SplitProbe
from trainer.engine.traits import traits_of
from trainer.engine.weights import load_start_weights, start_weights
from trainer.modality import Modality, load_modality, modality_name
from trainer.models.extra_state import ExtraState
from trainer.models.probe import PROBE_SAMPLES
from trainer.models.stepping import as_given
from trainer.optim import Optimization
from trainer.quantize import quantizing_settings
from trainer.tasks.base import Task
from trainer.tasks.whole_set import names_and_directions
from trainer.utils import if_out_of_memory


@dataclass(frozen=True)
class RunSpec:
    """Describes a run in full. Nothing is left on auto, and nothing changes it."""

    config: Config
    world: World
    data: DataModule
    plan: Plan
    task: Task
    optimization: Optimization
    callbacks: list[Any]
    parameters: int
    layout: Layout
    monitor: Monitor | None
    record: RunRecord
    examination: Examination
    memory: int | None  # the estimate of a process's peak, unless the model is small

    @property
    def model(self) -> nn.Module:
        return as_given(self.task.model)

    def backend(self, model_everywhere: bool = False) -> Backend:
        """`model_everywhere` says whether any process but the first has a use for the trained model."""
        kind: type[Backend] = ZeroBackend if self.layout.strategy.startswith("zero") else DdpBackend
        if self.layout.strategy == "fsdp":
            from trainer.backend.fsdp import FsdpBackend  # it takes a second to load

            kind = FsdpBackend
        if self.config.backend.exact:
            from trainer.backend.exact.adapters import EXACT

            kind = EXACT[kind]
        gives_back = model_everywhere or self.world.is_main
        return kind(self.config, self.layout, self.world, self.plan, self.task.model, self.optimization, gives_back)

    @property
    def stateful(self) -> dict[str, Any]:
        """These are the user's objects whose state is in the checkpoint, by name."""
        named = {"scheduler": self.optimization.scheduler, **self.task.stateful} | _by_name(self.callbacks)
        if self.config.checkpoint.extra_state and (extra_state := ExtraState(self.model)):
            named[EXTRA_STATE] = extra_state
        return {name: one for name, one in named.items() if hasattr(one, "state_dict")}


def resolve_run(
    requested: Config, objects: UserObjects, world: World, earlier: RunRecord | None = None, trains: bool = True
) -> RunSpec:
    """Turns what was asked for into the description of a run. Every process must call this.

    The config changes only here: by what stored files settle, and by what the data, the model and the plan show.
    The steps in between read it, and return values.

    Args:
        requested: The config as the user's layers give it.
        objects: What `fit` was given.
        world: The processes.
        earlier: The record of the run that this one would continue.
        trains: Whether the model will be trained, and not only scored.
    """
    with ExitStack() as stack:
        return _resolve(requested, objects, world, earlier, trains, stack)


def _resolve(
    requested: Config, objects: UserObjects, world: World, earlier: RunRecord | None, trains: bool, stack: ExitStack
) -> RunSpec:
    modality = load_modality(requested.data.modality)
    weights = None if earlier else start_weights(requested, world)
    config = updated(requested, _settled_beforehand(requested, objects, modality, world, earlier, weights, trains))

    with if_out_of_memory("Lower data.resident_mb."):
        if objects.train_data is None:
            data = open_source(config, modality, world, objects.model, earlier or weights)
        else:
            data = open_datasets(config, objects, world)
    config = updated(config, data.planned)
    batch = make_plan(config, data.epoch_samples, 1).batch_size  # a first plan, so that its errors come early
    examples = data.examples(PROBE_SAMPLES)
    with if_out_of_memory("The first process builds the whole model. Use a smaller model or data.image_size."):
        task, probe, layout, fitting, footprint = prepare_task(
            config, objects, modality, data, examples, world, trains, stack
        )
    model, core = as_given(task.model), task.core
    if objects.model is not None or not modality.builds_from_weights:
        load_start_weights(config, model, weights, data.classes, probe, modality, world, trains)
    config = updated(
        config, fitting | automatic_optimizer(config, model, earlier, objects.optimizer is not None or not trains)
    )

    # An automatic micro-batch follows the layout, and the precision must not.
    samples = batch if requested.train.micro_batch_size == "auto" else requested.train.micro_batch_size
    layout = choose_layout(config, samples, world, probe, layout, core, earlier)
    examination = _examined(config, task, data, world, checks_labels=trains and not earlier)
    task.place(world.device, layout.precision)
    has_own_loss = bool(objects.loss or objects.count or config.train.loss or data.has_mappings)
    has_collator = objects.collate is not None or data.pads
    split_probe = SplitProbe(data, core, world.device, has_own_loss, has_collator, examination.adds_up)
    plan = MicroBatchChoice(config, world, layout, split_probe, is_resumed=earlier is not None).plan()
    if trains:
        check_examination(examination, core, examples[0], plan, world.processes)
    is_own = objects.model is not None or ":" in config.model.name or core.count_origin != "known"
    if trains and is_own and config.task.measure and max(plan.micro_batches, world.processes) > 1:
        run_long_on_main(world, partial(check_training_pass, core, examples[0], plan, world.processes))
    if core.spans_batch and config.eval.batch_size == "auto":  # such a loss depends on the size of its batch
        plan = replace(plan, eval_batch_size=plan.batch_size)
    if config.backend.sync_batchnorm:
        check_sync_batchnorm(model, world, plan)
    elif plan.micro_batch_size == 1:
        plan = world.on_main(partial(plan_for_batchnorm, plan, requested.train, model, probe))

    measured = {"train.batch_size": batch, "train.micro_batch_size": plan.micro_batch_size, **data.resolved}
    measured |= {"backend.precision": layout.precision, "data.modality": modality_name(config.data.modality)}
    if config.backend.compile == "auto":
        flops = core.compilable_flops(plan.steps * plan.batch_size * data.tokens_a_sample) * trains
        measured["backend.compile"] = objects.model is None and repays_compiling(config.backend, layout, world, flops)
    if config.optim.backbone_lr == "auto":
        measured["optim.backbone_lr"] = world.on_main(partial(automatic_backbone_lr, model, probe, plan.steps))
    if objects.model is not None and config.model.name == ModelConfig().name:
        measured["model.name"] = GIVEN_TO_FIT
    config = updated(config, measured)

    callbacks = checked_callbacks(objects.callbacks)
    directions = (
        _directions(config, core, to_device(probe.outputs, world.device), examples[0], callbacks)
        if data.val_sets
        else {}
    )
    monitor = choose_monitor(config, directions, data.val_sets)
    watched = plateau_metrics(monitor, [f"val/{start}loss" for start in data.val_sets if "loss" in directions])
    optimization, described = make_optimization(config, objects, model, probe, plan, watched, trains)
    if trains and examination.obstacle and plan.passes(world.processes) > 1:
        example = data.example(plan.micro_batch_size)
        run_long_on_main(world, partial(check_unmeasured, examination.obstacle, core, example, plan))
    described |= {name: type(one).__name__ for name, one in _by_name(callbacks).items()}
    record = make_record(requested, config, earlier, world, data, task, plan, layout, probe, weights)
    traits: dict[str, Any] = {}
    # Measuring calls the user's loss, and one with a state of its own would not go on as in a run that began without.
    if trains and (not earlier or earlier.traits):
        lengths = {plan.steps, earlier.steps} if earlier else {plan.steps}
        traits = traits_of(config, objects, data, core, probe.outputs, optimization, lengths, world)
    record = record.model_copy(update={"objects": described, "traits": traits})
    # A weight in 4 bits is packed, and has its own shape in its quant_state.
    parameters = sum(getattr(one, "quant_state", one).shape.numel() for one in model.parameters())
    rows = math.ceil(plan.micro_batch_size * plan.micro_batches / plan.passes(world.processes))
    memory = footprint.total(config.backend, world.processes, rows) if footprint else None
    return RunSpec(
        config,
        world,
        data,
        plan,
        task,
        optimization,
        callbacks,
        parameters,
        layout,
        monitor,
        record,
        examination,
        memory,
    )


def _examined(config: Config, task: Task, data: DataModule, world: World, checks_labels: bool) -> Examination:
    """Measures the user's own loss, and gives the task the counts that were found."""
    if (core := task.core).count_origin == "known" or not config.task.measure:
        return Examination()
    if checks_labels and config.run.checks:
        world.on_main(partial(check_end_tokens, core, data))
    found = world.broadcast(run_long_on_main(world, partial(examine, core, data)))
    assert found
    overruled = {name: one.rule for name, one in found.findings.items() if not one.first_holds}
    if overruled and core.count_origin == "assumed":
        counts = {name: rule.count if rule else None for name, rule in overruled.items()}
        task.use_counts(counts, [name for name, rule in overruled.items() if rule and rule.is_sum])
    return found


def _settled_beforehand(
    config: Config,
    objects: UserObjects,
    modality: Modality,
    world: World,
    earlier: RunRecord | None,
    weights: Weights | None,
    trains: bool,
) -> dict[str, Any]:
    """Returns the settings that follow from a stored run, from start weights and from other keys."""
    settings = modality.settled(config, objects.model, earlier, world)
    if earlier:
        settings |= inherited_settings(flattened(config), earlier, world.processes)
    elif weights and weights.preprocessing and objects.train_data is None:
        settings |= modality.settings_from_weights(config, weights.preprocessing, trains)
        if not trains and weights.record and weights.record.config["data.source"] == config.data.source:
            settings |= weights.record.kept
    return settings | quantizing_settings(config, objects.model is not None)


def _directions(config: Config, task: Task, outputs: Any, batch: Batch, callbacks: list[Any]) -> dict[str, bool | None]:
    """Returns the name of each validation metric, with whether higher is better if the metric says so."""
    directions: dict[str, bool | None] = dict.fromkeys(task.val_metrics)
    directions |= dict.fromkeys(task.derived(dict.fromkeys(task.val_metrics, 0.0)))
    if task.whole_set:
        directions |= names_and_directions(task.whole_set, task.val_metrics, task.metric_inputs(outputs, batch))
    if any(hasattr(one, "on_eval") for one in callbacks) and (best := config.checkpoint.best or "").startswith("val/"):
        directions.setdefault(best.rpartition("/")[2], None)  # a callback may log it
    return directions


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    """Returns the callbacks that have a state. Others may come and go between the starts of a run."""
    return {f"callback {number}": one for number, one in enumerate(c for c in callbacks if hasattr(c, "state_dict"))}
