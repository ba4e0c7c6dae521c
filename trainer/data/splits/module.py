"""The part of a run's data that follows from its splits, in any modality."""

from collections.abc import Mapping
from typing import Any, TypeVar

from trainer.config import Config
from trainer.data.loader import RecordLoader
from trainer.data.module import DataModule, LazySplit
from trainer.data.records import Split
from trainer.data.sampler import make_sampler
from trainer.data.splits.opening import Splits
from trainer.data.targets import Target

D = TypeVar("D", bound=DataModule)


def module_of_splits(
    kind: type[D], config: Config, splits: Splits[Any], loaders: Mapping[Split, RecordLoader], **fields: Any
) -> D:
    """`fields` are the modality's own: a description, the preprocessing, and any others of `kind`."""
    train, lazy = splits.train, [split for split, records in splits.sources.items() if records.is_lazy]
    resolved = {"data.screen": splits.screening, "data.stream": train.is_streamed} | fields.pop("resolved", {})
    if "sampler" not in fields:
        fields["sampler"] = (
            train.sampler(config) if train.is_streamed else make_sampler(config, len(train), train.labels)
        )
    return kind(
        train=loaders["train"],
        val=loaders.get("val"),
        test=loaders.get("test"),
        val_samples=splits.sources.get("val") if train.has_labels else None,
        name_of=train.name,
        classes=train.classes or None,
        labels=train.labels if train.has_labels else None,
        target=Target(kind=train.kind, separator=train.separator) if train.has_labels else None,
        lazy={split: LazySplit(loaders[split].unreadable, splits.still_allowed(split, config.data)) for split in lazy},
        left_out=splits.left_out(),
        split=splits.record.model_dump(),
        overlap=splits.overlap,
        resolved=resolved,
        **fields,
    )
