"""A run's model and its task: built, tried and transformed."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_map_only

from trainer.backend.allocator import leaving_no_holes
from trainer.backend.hardware import has_fast_bf16
from trainer.backend.layout import Layout
from trainer.backend.sharded_init import built_on_main, on_main_for_all
from trainer.config import Config, updated
from trainer.data import Batch, DataModule
from trainer.distributed.world import World
from trainer.engine.batch_size import kept_for_a_sample, process_memory, share_kept
from trainer.engine.memory import LEAST_ESTIMATED, Footprint, fitting_layout
from trainer.engine.objects import UserObjects
from trainer.engine.tracing import traced_layout
from trainer.errors import UserError
from trainer.modality import Modality
from trainer.models.blocks import find_blocks
from trainer.models.factory import make_factories_importable
from trainer.models.placeholders import is_deferred
from trainer.models.probe import PROBE_SAMPLES, ModelProbe, Trial, probe_model
from trainer.models.transforms import freeze
from trainer.quantize import simulate_int8
from trainer.tasks.base import Task
from trainer.tasks.choice import TaskRequest
from trainer.tasks.feeding import Feed
from trainer.tasks.own_step import FirstPass, OwnStep
from trainer.utils import log, some_of
from trainer.utils.seeding import Stream, derive, seed_globals

T = TypeVar("T")


class Prepared(NamedTuple):
    task: Task  # with its model
    probe: ModelProbe
    layout: Layout  # the part of it that follows from trials
    settings: dict[str, Any]  # the backend's keys that make the run fit
    footprint: Footprint | None  # None for a small model


def prepare_task(
    config: Config,
    objects: UserObjects,
    modality: Modality,
    data: DataModule,
    examples: list[Batch],
    world: World,
    trains: bool,
    stack: ExitStack,
) -> Prepared:
    """Until `stack` closes, the model is on the run's device, if it has its weights and they fit."""
    if (
        world.device.type == "cpu"
        and world.processes > 1
        and (config.backend.shards_weights or modality.builds_from_weights)
    ):
        stack.enter_context(leaving_no_holes())
    build = partial(_build_model, config, objects, modality, data, examples[0], world, stack)
    is_sharded = objects.model is None and config.backend.shards_weights and world.processes > 1
    is_sharded &= not modality.builds_from_weights
    if is_sharded and ":" in config.model.name:
        make_factories_importable()
    model, outputs = built_on_main(world, build) if is_sharded else build()
    if objects.step is None:
        given = objects.loss, objects.metrics, objects.count
        task = modality.make_task(TaskRequest(config, data, model, examples[0], outputs, *given, trains), world)
    else:
        task = _own_step(objects, model)
        task.learn(outputs, objects.count, examples[0])

    def with_weights(work: Callable[[], T]) -> T:
        return on_main_for_all(world, task.model, work) if is_sharded else work()

    trial, *resized = map(task.core.trial, examples)
    probe = with_weights(partial(_probe, config, trial, resized))
    if config.model.freeze:
        freeze(model, config.model.freeze, probe.called)
    if trains:
        _check_trainable(model)
    is_own = objects.model is not None or objects.step is not None or ":" in config.model.name
    settings, footprint = _fitted(config, task, data, world, with_weights) if trains else ({}, None)
    tracing = partial(traced_layout, updated(config, settings), task.core, data, trial, world, is_own or task.may_vary)
    return Prepared(task, probe, with_weights(tracing), settings, footprint)


def _fitted(
    config: Config, task: Task, data: DataModule, world: World, with_weights: Callable[[Callable[[], Any]], Any]
) -> tuple[dict[str, Any], Footprint | None]:
    if (footprint := Footprint.of(task.model, config)).weights < LEAST_ESTIMATED:
        return {}, None
    is_mixed = config.backend.precision in ("bf16", "fp16") or (
        config.backend.precision == "auto" and has_fast_bf16(world.device)
    )
    scale = data.largest_over_example * share_kept(task.model, "bf16" if is_mixed else "fp32")
    trial = task.core.trial(data.largest_example(PROBE_SAMPLES))

    def kept(in_blocks: bool) -> float | None:
        def measure() -> float | None:
            try:
                return scale * kept_for_a_sample(trial, find_blocks(trial) if in_blocks else ())
            except UserError:  # it has no blocks
                return None

        return world.broadcast(with_weights(measure))

    # A model that is on the device for its trials has taken some of the free memory.
    lent = sum(one.nbytes for one in task.model.parameters() if one.is_cuda)
    memory, footprint = min(world.all_gather(process_memory(world) + lent)), replace(footprint, kept=kept(False) or 0)
    return fitting_layout(config, footprint, partial(kept, True), world.processes, memory, world.device.type == "cpu")


def _lend_to_the_device(model: nn.Module, world: World, stack: ExitStack) -> None:
    """Trials then cost little, and may call kernels that only the device has."""
    parameters = list(model.parameters())
    if world.device.type == "cpu" or not all(one.is_cpu for one in parameters) or is_deferred(model):
        return
    if 2 * sum(one.nbytes for one in parameters if not is_lazy(one)) < process_memory(world):
        stack.callback(model.cpu)
        model.to(world.device)


def _own_step(objects: UserObjects, model: nn.Module) -> OwnStep:
    return OwnStep(model, objects.step, objects.batch_loss, is_paired=objects.train_data is None)


def _first_pass(config: Config, objects: UserObjects, model: nn.Module, example: Batch) -> Any:
    if objects.step is None:
        passes = partial(Feed(model, config.task.measure), batch=example)
        return probe_model(Trial(model, example.inputs, passes), channels_last=False).outputs
    task = _own_step(objects, model)
    try:
        outputs = probe_model(task.trial(example), False, "your step").outputs
    except UserError as error:
        if not isinstance(error.__cause__, RuntimeError):
            raise
        task.model.needs_gradients = True
        outputs = probe_model(task.trial(example), False, "your step").outputs
    return FirstPass(tree_map_only(torch.Tensor, torch.Tensor.detach, outputs), task.model.needs_gradients)


def _build_model(
    config: Config,
    objects: UserObjects,
    modality: Modality,
    data: DataModule,
    example: Batch,
    world: World,
    stack: ExitStack,
) -> tuple[nn.Module, Any]:
    """Also returns its first outputs, from which a task is chosen. That pass gives lazy layers their weights."""
    seed_globals(derive(config.seed, Stream.WEIGHTS))
    model, inputs = objects.model, example.inputs
    if model is None:
        model = modality.new_model(config, data, example)
    _check_model(model)
    if config.quantize.mode == "float":  # int8's simulation is traced on the host
        _lend_to_the_device(model, world, stack)
    versions = _versions(model)
    first_outputs = _first_pass(config, objects, model, example)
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
    if complex_ones := [name for name, one in model.named_parameters() if one.is_complex()]:
        raise UserError(
            f"These parameters are complex, which sharding and clipping cannot take: {some_of(complex_ones)}. Store "
            "each as torch.view_as_real gives it, and call torch.view_as_complex on it in the forward pass."
        )


def _versions(model: nn.Module) -> dict[str, int]:
    """Returns the parameters' versions, which count their changes in place."""
    return {name: parameter._version for name, parameter in model.named_parameters() if not is_lazy(parameter)}
