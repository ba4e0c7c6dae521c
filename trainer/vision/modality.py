"""Images, as the engine's `Modality`. This module is the object that it is given."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from trainer.config import Config, flattened, updated
from trainer.config.keys import automatic_keys
from trainer.config.schema import ModelConfig
from trainer.data import DataModule
from trainer.data.module import Inherited
from trainer.data.targets import Target
from trainer.distributed.nodes import on_each_node, run_long_on_main
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.storage.eviction import make_room
from trainer.utils import some_of
from trainer.vision.formats.exclusion import Exclusion
from trainer.vision.formats.reading import Reading
from trainer.vision.holdout import SplitRecord
from trainer.vision.models import registry
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.models.imagenet import published_classes
from trainer.vision.module import prepare_images
from trainer.vision.overlap import count_overlap
from trainer.vision.source import Source
from trainer.vision.splits import Splits, open_splits
from trainer.vision.stream.listing import shards_to_stream
from trainer.vision.stream.source import StreamedSource
from trainer.vision.transforms.convert import InputConverter


def prepare_data(config: Config, world: World, model: ModelConfig | None, inherited: Inherited) -> DataModule:
    wanted = registry.input_defaults(model) if model else InputDefaults()
    if world.processes > 1 and config.data.stream is not False:
        config, inherited = world.broadcast(run_long_on_main(world, partial(_agreed, config, inherited))) or (
            config,
            inherited,
        )
    splits = on_each_node(world, partial(_open, config, inherited))
    for rank, fingerprints in enumerate(seen := world.all_gather(splits.fingerprints())):
        if fingerprints != seen[0]:
            raise UserError(
                f"Process {rank} finds other data at {config.data.source} than the first process does. "
                "Give every node the same copy: `trainer data check` on each shows how they differ."
            )
    data = prepare_images(config, splits, world.device, world.cores, wanted)
    return replace(data, target=_target(splits.train, inherited, is_own_model=model is None))


def _target(train: Source, inherited: Inherited, is_own_model: bool) -> Target:
    """A head that is kept gives its values on the scale that it has learnt. The user's own model has no other."""
    earlier = Target(**inherited.target or {})
    if train.kind == earlier.kind == "regression" and inherited.classes == train.classes:
        return earlier
    if train.kind == "regression" and not is_own_model:
        return Target.standardising(train.sample().labels)
    return Target(kind=train.kind, separator=train.separator)


def fold_names(config: Config, world: World) -> list[str]:
    if isinstance(config.data.folds, int):
        return [str(number) for number in range(config.data.folds)]
    return on_each_node(world, partial(_fold_names, config))


def _fold_names(config: Config) -> list[str]:
    return open_splits(config).folds


def _agreed(config: Config, inherited: Inherited) -> tuple[Config, Inherited]:
    """One process decides on streaming, as the nodes' disks may differ, and reads what an index or a hold-out needs."""
    with Exclusion(config.data).applied():
        listing = shards_to_stream(str(config.data.source), Reading.of(config), config.run.retry_seconds)
    if not listing:
        return config if config.data.stream is True else updated(config, {"data.stream": False}), inherited
    record = _open(config := updated(config, {"data.stream": True}), inherited).record
    return config, replace(inherited, split=record.model_dump())


def _open(config: Config, inherited: Inherited) -> Splits:
    splits = open_splits(config, packing="wanted", inherited=inherited)
    splits.overlap = count_overlap(splits, config.data, SplitRecord(**inherited.split) if inherited.split else None)
    streams = [source for source in splits.sources.values() if isinstance(source, StreamedSource)]
    splits.record.shards = {key: index for source in streams for key, index in source.recorded.items()}
    if not streams:
        make_room(config.data)
    return splits


def inherit_preprocessing(config: Config, recorded: dict[str, Any] | None) -> Config:
    """Weights are of most use on inputs like those that they were trained on."""
    if not recorded:
        return config
    theirs = {f"data.{key}": value for key, value in recorded.items()}
    values = {key: theirs[key] for key in automatic_keys(flattened(config)) if key in theirs}
    own, meanings = flattened(config), ("data.scale", "data.channel_order")
    other_meaning = any(own[key] != theirs.get(key, own[key]) for key in meanings)
    # A mean is of use only with the scale, the order and the channels that it was measured in.
    is_deeper = config.data.dtype == "float32" and recorded.get("dtype", "uint8") == "uint8"
    if (
        is_deeper
        or config.data.channels not in ("auto", theirs["data.channels"])
        or (other_meaning and not {"data.mean", "data.std", *meanings} <= values.keys())
    ):
        values = {key: value for key, value in values.items() if key in ("data.image_size", "data.interpolation")}
    return updated(config, values)


def build_model(
    config: ModelConfig, classes: list[str] | None, inputs: Any, cache: Path, sample: Callable[[int], Any] | None = None
) -> nn.Module:
    shape = tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None
    return registry.build_model(config, len(classes) if classes else None, shape, cache, sample)


def pretrained_facts(config: ModelConfig) -> tuple[int | None, dict[str, Any]]:
    published = registry.input_defaults(config)
    return published.classes, published.preprocessing()


def pretrained_outputs(config: ModelConfig, classes: list[str]) -> list[int]:
    names, aliases = published_classes(len(classes))
    if not aliases:  # nothing is known of them but their number
        return list(range(len(classes)))
    numbers = aliases | {name: number for number, name in enumerate(names)}
    if unknown := [name for name in classes if name not in numbers]:
        raise UserError(
            f"The pretrained {config.name} scores ImageNet's classes, and the data has {some_of(unknown)}. "
            "Name the classes by their synsets, or fine-tune it on this data first."
        )
    return [numbers[name] for name in classes]


def input_converter(source: dict[str, Any], target: dict[str, Any]) -> nn.Module:
    return InputConverter(source, target)
