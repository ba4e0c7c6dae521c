"""A run's model, built and transformed, and the layout that suits it."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from trainer.backend.base import Layout
from trainer.backend.fsdp_units import find_units
from trainer.backend.hardware import channels_last_pays, choose_precision, peak_flops
from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.sources import Weights
from trainer.checkpoint.weights import load_exactly
from trainer.config import Config
from trainer.data import DataModule
from trainer.distributed.world import World
from trainer.engine.modality import Modality
from trainer.errors import UserError
from trainer.models.blocks import find_blocks
from trainer.models.calling import frozen_precision
from trainer.models.flops import flops_per_input_value
from trainer.models.hugging_face import may_generate
from trainer.models.probe import PROBE_SAMPLES, ModelProbe, probe_model
from trainer.models.transforms import ModelTransform, freeze
from trainer.quantize import simulate_int8
from trainer.storage.cache import cache_folder
from trainer.tasks.base import Task
from trainer.tasks.classification import check_logits
from trainer.utils import log, some_of
from trainer.utils.seeding import Stream, derive, seed_globals


def build_model(
    config: Config, model: nn.Module | None, modality: Modality, data: DataModule, world: World
) -> tuple[nn.Module, tuple[ModelProbe, Layout]]:
    """Also gives what forward passes show of it, and the part of the layout that follows from them."""
    inputs, *resized = data.examples(PROBE_SAMPLES)
    seed_globals(derive(config.seed, Stream.WEIGHTS))
    if model is None:
        model = modality.build_model(config.model, data.classes, inputs, cache_folder(config.data), data.sample)
    _check_model(model)
    versions = _versions(model)
    probe = probe_model(model, inputs, config.backend.channels_last)
    if changed := [name for name, version in _versions(model).items() if version != versions.get(name, version)]:
        cause = f"The forward pass changes {some_of(changed)}"
        fix = "Compute with a changed copy instead, as torch.nn.utils.parametrize does"
        if world.processes > 1 and not config.data.is_lenient:
            raise UserError(f"{cause}, so each process would get other weights. {fix}, or use one process.")
        log.warning(f"{cause}, which ties the run to one layout. {fix}.")
    for other in resized:
        probe_model(model, other, probe.suits_channels_last, "augment.sizes, which needs a model for any size")
    if data.preprocessing and data.classes:
        check_logits(probe.outputs, len(data.classes), may_have_more=data.target.kind == "multiclass")
    for transform in _model_transforms(config, inputs, probe):
        model = transform(model)
    backend = config.backend
    layout = Layout(
        units=find_units(model, inputs) if backend.strategy == "fsdp" else (),
        blocks=find_blocks(model, inputs) if backend.activation_checkpointing else (),
        flops=flops_per_input_value(model, inputs) if peak_flops(backend, world.device) else None,
    )
    return model, (probe, layout)


def check_trainable(model: nn.Module) -> None:
    halves = (torch.float16, torch.bfloat16)
    if halved := [name for name, p in model.named_parameters() if p.requires_grad and p.dtype in halves]:
        raise UserError(
            f"{some_of(halved)} must be float32 to train. Call model.float(), and set backend.precision instead."
        )


def _model_transforms(config: Config, inputs: Any, probe: ModelProbe) -> Iterator[ModelTransform]:
    if config.quantize.mode != "float":
        yield partial(simulate_int8, inputs=inputs, config=config.quantize)
    if config.model.freeze:
        yield partial(freeze, parts=config.model.freeze, called=probe.called)


def _check_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UserError(f"model is a {type(model).__name__}. Pass a torch.nn.Module, or set model.name in the config.")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise UserError(f"The model is wrapped in {type(model).__name__}. Pass its .module, and set backend.strategy.")


def choose_layout(
    config: Config,
    samples: int,
    world: World,
    probe: ModelProbe,
    found: Layout,
    model: nn.Module,
    task: Task,
    earlier: RunRecord | None,
) -> Layout:
    """The precision is chosen for a forward pass of `samples`."""
    strategy: str = config.backend.strategy
    if strategy == "auto":
        strategy = "single" if world.processes == 1 else "ddp"
    backend, frozen = config.backend, frozen_precision(model)
    if backend.param_dtype == "bf16" and strategy in ("single", "ddp"):
        raise UserError(
            "backend.param_dtype=bf16 needs ZeRO or FSDP. Remove it: backend.precision=bf16 works anywhere."
        )
    if world.processes % (backend.shard_size or 1):
        raise UserError(
            f"backend.shard_size is {backend.shard_size}, which does not divide {world.processes} processes. "
            "Change one."
        )
    asked = "bf16" if backend.param_dtype == "bf16" else backend.precision
    began_in_fp32 = earlier is not None and earlier.config["backend.precision"] == "fp32"
    precision = choose_precision(
        frozen if asked == "auto" and frozen != "fp32" else asked, world.device, probe, samples, began_in_fp32
    )
    wanted = config.backend.channels_last is True or channels_last_pays(world.device, precision)
    if (whole := config.eval.whole_weights) == "auto":
        whole = may_generate(model, has_own_metrics=bool(task.val_metrics.keys() - {"loss"} or task.whole_set))
    return replace(
        found,
        strategy=strategy,
        precision=precision,
        channels_last=probe.suits_channels_last and wanted,
        evaluates_whole=whole is True and backend.shards_weights,
    )


def _versions(model: nn.Module) -> dict[str, int]:
    """They count the changes in place."""
    return {name: parameter._version for name, parameter in model.named_parameters() if not is_lazy(parameter)}


def load_for_scoring(
    config: Config, model: nn.Module, weights: Weights | None, data: DataModule, modality: Modality
) -> None:
    """Loads the weights of a model that will not be trained, and raises if any part would stay random."""
    if weights:
        if weights.classes and data.classes and weights.classes != data.classes:
            raise UserError(
                f"{weights.origin} is for the classes {some_of(weights.classes)}, and the data has "
                f"{some_of(data.classes)}. Give the data the same list, or use `trainer eval`, which goes by the names."
            )
        load_exactly(model, weights)
    elif config.model.pretrained:
        known, wanted = modality.pretrained_facts(config.model)[0], len(data.classes or ())
        if config.model.args.get("num_classes", wanted) != known:
            raise UserError(
                f"The pretrained {config.model.name} scores {known} classes and the data has others, so its head "
                "would be random. Fine-tune it first, or use `trainer eval`, which matches ImageNet's classes by name."
            )
        if data.classes and modality.pretrained_outputs(config.model, data.classes) != list(range(wanted)):
            raise UserError(
                f"The data has the classes of {config.model.name} in another order. Use `trainer eval`, which matches "
                "them by name."
            )
