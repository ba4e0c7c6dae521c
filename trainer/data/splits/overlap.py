"""What a given validation or test split shares with training. The trainer keeps such a split as it is, and counts."""

from typing import Any

import numpy as np

from trainer.config.data import DataConfig
from trainer.data.files import FileRecords
from trainer.data.records import Records
from trainer.data.splits.copies import identities
from trainer.data.splits.groups import shared_groups
from trainer.data.splits.holdout import FEW_TO_VALIDATE, SplitRecord
from trainer.data.splits.opening import Splits
from trainer.utils import log

_TITLES = {"val": "validation", "test": "test"}


def count_overlap(splits: Splits[Any], config: DataConfig, earlier: SplitRecord | None) -> dict[str, int | None]:
    """Returns the summary's entries, and keeps the counts in the record, so that a resume reads nothing for them."""
    train, found = splits.train, dict[str, int | None]()
    for split, other in splits.sources.items():
        if not (title := _TITLES.get(split)):
            continue
        key, example = f"{train.fingerprint} {other.fingerprint}", ""
        if (
            split == "val"
            and splits.is_held_out
            and not (config.split_by == "position" or isinstance(config.folds, str))
        ):
            count: int | None = 0
        elif earlier and key in earlier.overlap:
            count = earlier.overlap[key]
        else:
            shared = _shared_names(train, other, config, splits.screening is True)
            count, example = None if shared is None else len(shared), f", such as {shared[0]}" if shared else ""
        if count is not None:
            splits.record.overlap[key] = count
        if count:
            log.warning(
                f"{count:,} of the {len(other):,} {title} samples are training samples too{example}, which "
                "raises the score. `trainer data check` lists them."
            )
        found[f"{split}_samples_in_train"] = count
        for name, groups in shared_groups(train, other).items():
            found[f"{split}_groups_in_train"] = max(groups, found.get(f"{split}_groups_in_train") or 0)
            if groups:
                log.warning(
                    f"The {title} samples share {groups:,} values of {name} with training, which raises the score."
                )
        if len(other) < FEW_TO_VALIDATE:
            log.warning(
                f"There are only {len(other)} {title} samples, so each is {1 / len(other):.0%} of the score. "
                "For a score to go by, raise data.holdout or give more samples."
            )
    return found


def _shared_names(train: Records, other: Records, config: DataConfig, is_screened: bool) -> list[str] | None:
    """Returns their names, or None for a stream or a large array file. Only `data.screen=true` reads those for it."""
    is_array = not isinstance(train, FileRecords) and not train.knows_digests
    if train.is_streamed or other.is_streamed:
        if not is_screened:
            return None
        train, other = train.listed(config), other.listed(config)
    elif is_array and config.screen is not True and len(train) * train.row(0).nbytes > config.resident_mb * 2**20:
        return None
    own, others = identities([train, other])
    return list(map(other.name, np.flatnonzero(np.isin(others, own)).tolist()))
