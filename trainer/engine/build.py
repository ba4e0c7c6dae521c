"""The components of a run, built from the config and the user's objects. Nothing is written here."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer.backend.base import Backend, Layout
from trainer.backend.ddp import DdpBackend
from trainer.backend.sharded_init import built_on_main
from trainer.backend.sync_batchnorm import check_sync_batchnorm
from trainer.backend.zero.engine import ZeroBackend
from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.objects import EXTRA_STATE
from trainer.checkpoint.resume import inherit
from trainer.checkpoint.sources import Weights, read_weights
from trainer.checkpoint.weights import apply_weights
from trainer.config import Config, updated
from trainer.config.keys import GIVEN_TO_FIT
from trainer.config.plan import Plan, idle_share, make_plan
from trainer.config.schema import ModelConfig, OptimConfig
from trainer.data import Batch, DataModule
from trainer.data.collation import Collation
from trainer.data.datasets import prepare_datasets
from trainer.data.module import Inherited
from trainer.distributed.nodes import run_long_on_main
from trainer.distributed.world import World
from trainer.engine.callbacks import checked_callbacks
from trainer.engine.early_stopping import Monitor, choose_monitor
from trainer.engine.micro_batch import MicroBatchChoice, plan_for_batchnorm
from trainer.engine.modality import Modality
from trainer.engine.model import build_model, check_trainable, choose_layout, load_for_scoring
from trainer.engine.objects import UserObjects
from trainer.engine.optimization import make_optimization, plateau_metrics
from trainer.engine.record import make_record
from trainer.engine.splitting import SplitProbe
from trainer.engine.teacher import load_teacher
from trainer.engine.traits import traits_of
from trainer.errors import UserError
from trainer.models.extra_state import ExtraState
from trainer.models.factory import make_factories_importable
from trainer.models.hugging_face import constant_arguments, named_arguments
from trainer.models.probe import PROBE_SAMPLES
from trainer.models.units import units_of
from trainer.optim import Optimization
from trainer.optim.registry import default_lr
from trainer.quantize import settled_for_quantizing
from trainer.tasks.base import Task
from trainer.tasks.choice import check_ignored_labels, make_task
from trainer.tasks.distillation import Distillation
from trainer.tasks.whole_set import names_and_directions
from trainer.utils import if_out_of_memory, log, some_of

_LEAST_STEPS_FOR_THE_DEFAULTS = 1000


@dataclass(frozen=True)
class Components:
    config: Config  # with what auto came to
    world: World
    data: DataModule
    plan: Plan
    task: Task
    model: nn.Module
    optimization: Optimization
    callbacks: list[Any]
    parameters: int
    layout: Layout
    monitor: Monitor | None
    record: RunRecord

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
        return kind(self.config, self.layout, self.world, self.plan, self.model, self.optimization, gives_back)

    @property
    def stateful(self) -> dict[str, Any]:
        """The user's objects whose state is in the checkpoint, by name."""
        named = {"scheduler": self.optimization.scheduler} | _by_name(self.callbacks)
        if self.record.rules > 3 and (extra_state := ExtraState(self.model)):
            named[EXTRA_STATE] = extra_state
        return {name: one for name, one in named.items() if hasattr(one, "state_dict")}

    def announce(self, saving: bool = True) -> None:
        data, plan, layout, count = self.data, self.plan, self.layout, self.world.processes
        validated = sum(map(len, data.val_sets.values()))
        classes = f", {len(data.classes)} classes" if data.classes else ""
        if data.classes and data.target.kind != "multiclass":
            classes = f", {data.target.kind} of {some_of(data.classes)}"
        processes = "1 process" if count == 1 else f"{count} processes"
        log.info(f"data: {len(data.train):,} to train, {validated:,} to validate{classes}; {data.description}")
        for note in data.notes:
            log.info(note)
        where = f"{layout.strategy} on {processes}, {self.world.device.type}, {layout.precision}"
        log.info(f"model: {self.parameters:,} parameters; {where}")
        folder = f", in {self.config.run.dir}" if saving else ""
        shared = f", shared among {processes}" if plan.sharing else ""
        log.info(f"run: {plan.steps:,} steps of {plan.micro_batches} x {plan.micro_batch_size} samples{shared}{folder}")
        if saving and plan.steps < _LEAST_STEPS_FOR_THE_DEFAULTS and _has_bare_defaults(self.config):
            log.warning(
                f"The default model starts from random weights, and under {_LEAST_STEPS_FOR_THE_DEFAULTS:,} "
                f"steps are too few for it to learn much. This run has {plan.steps:,}. "
                "Name a config: `trainer train finetune data.source=...` starts from pretrained weights, "
                "and `trainer train scratch data.source=...` learns in few steps without them."
            )
        if idle := idle_share(plan.passes(count), count):
            uneven = f"{plan.micro_batches} micro-batches do not divide among {processes}"
            if plan.micro_batches < count:
                uneven = f"A micro-batch of this run cannot be shared, and so leaves too little work for {processes}"
            fix = " Use fewer processes, or in a new run a smaller train.micro_batch_size."
            log.warning(f"{uneven}, which stand idle {idle:.0%} of a step.{fix}")


def _has_bare_defaults(config: Config) -> bool:
    return config.model == ModelConfig() and config.optim.name == OptimConfig().name


def build_run(
    requested: Config,
    objects: UserObjects,
    modality: Modality,
    world: World,
    earlier: RunRecord | None = None,
    trains: bool = True,
) -> Components:
    """`earlier` is the record of the run that this one would continue."""
    config, weights = _starting_point(requested, objects, modality, world, earlier)
    if weights and weights.record and weights.record.is_compat and not trains:
        config = updated(config, {"data.compat": True})
    with if_out_of_memory("Lower data.resident_mb."):
        if objects.train_data is None:
            named = config.model if objects.model is None else None
            data = modality.prepare_data(config, world, named, _inherited(earlier, weights))
            if isinstance(objects.model, nn.Module) and (units := units_of(objects.model)):
                data = replace(data, target=data.target.model_copy(update=vars(units)))
        else:
            data = _prepare_datasets(config, objects, world)
    # A first plan, so that its errors come early.
    batch = make_plan(config, len(data.train), 1).batch_size
    config = updated(config, {"train.batch_size": batch})

    with if_out_of_memory("The first process builds the whole model. Use a smaller model or data.image_size."):
        build = partial(build_model, config, objects.model, modality, data, world)
        sharded = objects.model is None and config.backend.shards_weights and world.processes > 1
        if sharded and ":" in config.model.name:
            make_factories_importable()
        model, (probe, layout) = built_on_main(world, build) if sharded else build()
        teacher = load_teacher(config, world, data, modality)
    if trains:
        check_trainable(model)
    # Every backend starts from the first process's values.
    if not trains:
        world.on_main(partial(load_for_scoring, config, model, weights, data, modality))
    elif weights:
        world.on_main(partial(apply_weights, model, weights, data.classes, probe.called))
    if weights and (extra_state := ExtraState(model)):
        extra_state.load_state_dict(world.broadcast(extra_state.state_dict()))

    if objects.train_data is None:
        assert data.labels is not None
        labels = torch.tensor(data.labels[np.arange(PROBE_SAMPLES) % len(data.labels)])
        example = Batch(None, labels.float() if labels.ndim > 1 else labels)  # as validation has them, unmixed
    else:
        example = data.batch_of(np.arange(PROBE_SAMPLES)).on_host
    task = make_task(
        config, data, objects.loss, objects.metrics, objects.count, (model, probe.outputs, example), trains
    )
    # An automatic micro-batch follows the layout, and the precision must not.
    samples = batch if requested.train.micro_batch_size == "auto" else requested.train.micro_batch_size
    layout = choose_layout(config, samples, world, probe, layout, model, task, earlier)
    task.to(world.device)
    has_own_loss = bool(objects.loss or objects.count or config.train.loss or data.has_mappings)
    mixes = bool(config.augment.mixup or config.augment.cutmix)
    split_probe = SplitProbe(model, data, task, world.device, has_own_loss, objects.collate is not None, mixes)
    plan = MicroBatchChoice(config, world, layout, split_probe, is_resumed=earlier is not None).plan()
    if trains and not earlier and plan.passes(world.processes) > 1:
        check_ignored_labels(task, example.targets)
    if plan.micro_batch_size == 1 and not config.backend.sync_batchnorm:
        plan = world.on_main(partial(plan_for_batchnorm, plan, requested.train, model, probe))
    if config.backend.sync_batchnorm:
        check_sync_batchnorm(model, world, plan)
    own_task = task
    if teacher:
        (task := Distillation(task, teacher, config.distill, layout.precision)).to(world.device)

    chosen: dict[str, Any] = {"train.micro_batch_size": plan.micro_batch_size, "backend.precision": layout.precision}
    if objects.model is not None and config.model.name == ModelConfig().name:
        chosen["model.name"] = GIVEN_TO_FIT
    resolved = updated(config, data.resolved | chosen)
    callbacks = checked_callbacks(objects.callbacks)
    directions = _directions(config, task, (probe.outputs, example.targets), callbacks) if data.val_sets else {}
    monitor = choose_monitor(resolved, directions, data.val_sets)
    watched = plateau_metrics(monitor, [f"val/{start}loss" for start in data.val_sets if "loss" in directions])
    optimization, described = make_optimization(resolved, objects, model, probe, plan, watched)
    described |= {name: type(one).__name__ for name, one in _by_name(callbacks).items()}
    record = make_record(requested, resolved, earlier, world, data, model, plan, layout, probe, teacher, weights)
    # A run of an earlier release recorded none, and a loss with a state of its own would not go on as it did.
    is_measured = trains and record.rules > 3
    lengths = {plan.steps, earlier.steps} if earlier else {plan.steps}
    measure = partial(traits_of, config, objects, data, own_task, probe.outputs, model, optimization, lengths, world)
    record = record.model_copy(update={"objects": described, "traits": measure() if is_measured else {}})
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return Components(
        resolved, world, data, plan, task, model, optimization, callbacks, parameters, layout, monitor, record
    )


def _inherited(earlier: RunRecord | None, weights: Weights | None) -> Inherited:
    if earlier:
        return Inherited(earlier.known_split, earlier.preprocessing, earlier.target, earlier.classes)
    return Inherited(weights.split, weights.preprocessing, weights.target, weights.classes) if weights else Inherited()


def _directions(config: Config, task: Task, tried: tuple[Any, Any], callbacks: list[Any]) -> dict[str, bool | None]:
    """Each validation metric, with whether higher is better if it says so. `tried` are some outputs and targets."""
    directions: dict[str, bool | None] = dict.fromkeys([*task.val_metrics, *["perplexity"] * task.has_perplexity])
    if task.whole_set:
        directions |= names_and_directions(task.whole_set, task.val_metrics, task.metric_inputs(*tried))
    if any(hasattr(one, "on_eval") for one in callbacks) and (best := config.checkpoint.best or "").startswith("val/"):
        directions.setdefault(best.rpartition("/")[2], None)  # a callback may log it
    return directions


def _by_name(callbacks: list[Any]) -> dict[str, Any]:
    """Those with a state. Others may come and go between the starts of a run."""
    return {f"callback {number}": one for number, one in enumerate(c for c in callbacks if hasattr(c, "state_dict"))}


def _prepare_datasets(config: Config, objects: UserObjects, world: World) -> DataModule:
    if config.data.group or config.data.folds:
        raise UserError("data.group and data.folds split data.source. With train_data, pass each fold's val_data.")
    model, loss = objects.model, objects.loss or config.train.loss
    collation = Collation(objects.collate, "default" if loss is None else "model" if loss == "model" else "given")
    if isinstance(model, nn.Module):
        collation = replace(collation, arguments=named_arguments(model), constants=constant_arguments(model))
    data = prepare_datasets(config, world.device, world.cores, objects.train_data, objects.val_data, collation)
    if data.is_stream and world.processes > 1 and len(set(world.all_gather(data.train.fingerprint()))) > 1:
        raise UserError(
            "train_data gives each process other samples. It must give all the same, and the trainer shares them "
            "out. Do not split it by rank, and give its shuffle a seed."
        )
    return data


def _starting_point(
    requested: Config, objects: UserObjects, modality: Modality, world: World, earlier: RunRecord | None
) -> tuple[Config, Weights | None]:
    """The config with all that can be settled before the data is opened, and the weights to start from."""
    config, weights = settled_for_quantizing(requested, objects.model is not None), None
    if earlier:
        config = inherit(config, earlier, world.processes)
    elif location := config.model.weights:
        own = run_long_on_main(world, partial(read_weights, location, config.run.retry_seconds))
        described = world.broadcast(own and replace(own, tensors={}))  # the others need no tensors
        weights = own or described
        if weights and objects.train_data is None:
            config = modality.inherit_preprocessing(config, weights.preprocessing)
    return updated(config, {"optim.lr": default_lr(config.optim)}) if config.optim.lr is None else config, weights
