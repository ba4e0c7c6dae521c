"""Opening a run's data: `data.source` by its modality, or the user's own datasets."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.sources import Weights
from trainer.config import Config
from trainer.data import DataModule
from trainer.data.collation import Collation
from trainer.data.datasets import prepare_datasets
from trainer.data.reading import Formats, Reading
from trainer.data.records import Records
from trainer.data.splits.holdout import SplitRecord
from trainer.data.splits.opening import Splits, open_splits
from trainer.data.splits.overlap import count_overlap
from trainer.data.stream.listing import shards_to_stream
from trainer.data.stream.records import StreamedRecords
from trainer.data.targets import Target
from trainer.distributed.launch.placement import placement
from trainer.distributed.nodes import on_each_node, run_long_on_main
from trainer.distributed.world import World
from trainer.engine.objects import UserObjects
from trainer.errors import UserError
from trainer.modality import Modality, load_modality
from trainer.models.hugging_face import named_arguments
from trainer.models.units import units_of
from trainer.storage.eviction import make_room


def open_source(
    config: Config, modality: Modality, world: World, model: nn.Module | None, earlier: RunRecord | Weights | None
) -> DataModule:
    """`earlier` is the run that is resumed, or the weights that it starts from. Every process must call this."""
    split = SplitRecord(**earlier.split) if earlier and earlier.split else None
    formats = modality.formats(config, "training", earlier.preprocessing if earlier else None)
    stream: Any = config.data.stream
    if world.processes > 1 and stream is not False:
        agreed = run_long_on_main(world, partial(_agreed, config, formats, split))
        stream, split = world.broadcast(agreed) or (stream, split)
    splits = on_each_node(world, partial(_open, config, formats, split, stream))
    for rank, fingerprints in enumerate(seen := world.all_gather(splits.fingerprints())):
        if fingerprints != seen[0]:
            raise UserError(
                f"Process {rank} finds other data at {config.data.origin} than the first process does. "
                "Give every node the same copy: `trainer data check` on each shows how they differ."
            )
    # A resume is compared by the data's content, and the files that it left out may be gone by now.
    if splits.unused_patterns and not isinstance(earlier, RunRecord):
        raise UserError(splits.unused_patterns)
    data = modality.data_module(config, splits, world, config.model if model is None else None)
    return (
        replace(data, target=_scaled_target(splits.train, earlier, model))
        if splits.train.kind == "regression"
        else data
    )


def _agreed(config: Config, formats: Formats, split: SplitRecord | None) -> tuple[bool, SplitRecord | None]:
    """One process decides on streaming, as the nodes' disks may differ, and reads what an index or a hold-out needs."""
    reading = Reading.of(config, formats)
    with reading.exclusion.applied():
        is_streamed = shards_to_stream(str(config.data.source), reading) is not None
    return (True, _open(config, formats, split, True).record) if is_streamed else (config.data.stream is True, split)


def _open(config: Config, formats: Formats, split: SplitRecord | None, stream: bool | str) -> Splits[Any]:
    splits = open_splits(config, formats, split, stream=stream, local_processes=placement().local_processes)
    splits.overlap = count_overlap(splits, config.data, split)
    streams = [records for records in splits.sources.values() if isinstance(records, StreamedRecords)]
    splits.record.shards = {key: index for records in streams for key, index in records.recorded.items()}
    if not streams:
        make_room(config.data)
    return splits


def _scaled_target(train: Records, earlier: RunRecord | Weights | None, model: nn.Module | None) -> Target:
    """A head that is kept gives its values on the scale that it has learnt. The user's own model has no other."""
    if isinstance(model, nn.Module) and (units := units_of(model)):
        return Target(kind="regression", **vars(units))
    if earlier and earlier.classes == train.classes and (theirs := Target(**earlier.target or {})).kind == "regression":
        return theirs
    return Target.standardising(train.sample().labels) if model is None else Target(kind="regression")


def fold_names_of(config: Config, world: World) -> list[str]:
    """Every process must call this."""
    if isinstance(config.data.folds, int):
        return [str(number) for number in range(config.data.folds)]
    formats = load_modality(config.data.modality).formats(config, "checking")
    return on_each_node(world, lambda: open_splits(config, formats).folds)


def open_datasets(config: Config, objects: UserObjects, world: World) -> DataModule:
    if config.data.group or config.data.folds:
        raise UserError("data.group and data.folds split data.source. With train_data, pass each fold's val_data.")
    model, loss = objects.model, objects.loss or config.train.loss
    collation = Collation(objects.collate, "default" if loss is None else "model" if loss == "model" else "given")
    if objects.step is not None:
        collation = replace(collation, loss="step")
    elif isinstance(model, nn.Module):
        collation = replace(collation, arguments=named_arguments(model))
    data = prepare_datasets(config, world.device, world.cores, objects.train_data, objects.val_data, collation)
    if data.is_stream and world.processes > 1 and len(set(world.all_gather(data.train.fingerprint()))) > 1:
        raise UserError(
            "train_data gives each process other samples. It must give all the same, and the trainer shares them "
            "out. Do not split it by rank, and give its shuffle a seed."
        )
    return data
