"""A run's model and its task: built, tried and transformed."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainer.backend.base import Layout
from trainer.backend.fsdp_units import find_units
from trainer.backend.hardware import peak_flops
from trainer.backend.sharded_init import built_on_main, on_main_for_all
from trainer.config import Config
from trainer.config.schema import BackendConfig
from trainer.data import Batch, DataModule
from trainer.distributed.world import World
from trainer.engine.objects import UserObjects
from trainer.errors import UserError
from trainer.modality import Modality
from trainer.models.blocks import find_blocks
from trainer.models.factory import make_factories_importable
from trainer.models.flops import flops_per_input_value
from trainer.models.probe import ModelProbe, Trial, probe_model, shape_of
from trainer.models.transforms import freeze
from trainer.quantize import simulate_int8
from trainer.storage.cache import cache_folder
from trainer.tasks.base import Task
from trainer.tasks.choice import TaskRequest
from trainer.utils import log, some_of
from trainer.utils.seeding import Stream, derive, seed_globals

T = TypeVar("T")


def prepare_task(
    config: Config,
    objects: UserObjects,
    modality: Modality,
    data: DataModule,
    examples: list[Batch],
    world: World,
    trains: bool,
) -> tuple[Task, ModelProbe, Layout]:
    """Returns the task with its model, what trials show of them, and the part of the layout that follows from that."""
    build = partial(_build_model, config, objects.model, modality, data, examples[0].inputs, world)
    is_sharded = objects.model is None and config.backend.shards_weights and world.processes > 1
    if is_sharded and ":" in config.model.name:
        make_factories_importable()
    model, outputs = built_on_main(world, build) if is_sharded else build()
    given = objects.loss, objects.metrics, objects.count
    task = modality.make_task(TaskRequest(config, data, model, examples[0], outputs, *given, trains), world)

    def with_weights(work: Callable[[], T]) -> T:
        return on_main_for_all(world, model, work) if is_sharded else work()

    trial, *resized = map(task.core.trial, examples)
    probe = with_weights(partial(_probe, config, trial, resized))
    if config.model.freeze:
        freeze(model, config.model.freeze, probe.called)
    if trains:
        _check_trainable(model)
    return task, probe, with_weights(partial(_layout_of, config.backend, trial, world))


def _build_model(
    config: Config, model: nn.Module | None, modality: Modality, data: DataModule, inputs: Any, world: World
) -> tuple[nn.Module, Any]:
    """Also returns its first outputs, from which a task is chosen. That pass gives lazy layers their weights."""
    seed_globals(derive(config.seed, Stream.WEIGHTS))
    if model is None:
        outputs = len(data.classes) if data.classes else None
        model = modality.build_model(config.model, outputs, shape_of(inputs), cache_folder(config.data), data.sample)
    _check_model(model)
    versions = _versions(model)
    first_outputs = probe_model(Trial(model, inputs), channels_last=False).outputs
    if changed := [name for name, version in _versions(model).items() if version != versions.get(name, version)]:
        cause = f"The forward pass changes {some_of(changed)}"
        fix = "Compute with a changed copy instead, as torch.nn.utils.parametrize does"
        if world.processes > 1 and config.run.checks:
            raise UserError(f"{cause}, so each process would get other weights. {fix}, or use one process.")
        log.warning(f"{cause}, which ties the run to one layout. {fix}.")
    return model if config.quantize.mode == "float" else simulate_int8(model, inputs, config.quantize), first_outputs


def _probe(config: Config, trial: Trial, resized: list[Trial]) -> ModelProbe:
    probe = probe_model(trial, config.backend.channels_last)
    for other in resized:
        probe_model(other, probe.suits_channels_last, "augment.sizes, which needs a model for any size")
    return probe


def _layout_of(backend: BackendConfig, trial: Trial, world: World) -> Layout:
    return Layout(
        units=find_units(trial) if backend.strategy == "fsdp" else (),
        blocks=find_blocks(trial) if backend.activation_checkpointing else (),
        flops=flops_per_input_value(trial) if peak_flops(backend, world.device) else None,
    )


def _check_trainable(model: nn.Module) -> None:
    halves = (torch.float16, torch.bfloat16)
    if halved := [name for name, p in model.named_parameters() if p.requires_grad and p.dtype in halves]:
        raise UserError(
            f"{some_of(halved)} must be float32 to train. Call model.float(), and set backend.precision instead."
        )


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, or set model.name in the config.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise UserError(f"The model is wrapped in {type(model).__name__}. Pass its .module, and set backend.strategy.")


def _versions(model: nn.Module) -> dict[str, int]:
    """Returns the parameters' versions, which count their changes in place."""
    return {name: parameter._version for name, parameter in model.named_parameters() if not is_lazy(parameter)}
