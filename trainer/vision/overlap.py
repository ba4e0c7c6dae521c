"""What a given validation or test split shares with training. The trainer keeps such a split as it is, and counts."""

import numpy as np

from trainer.config.schema import DataConfig
from trainer.utils import log
from trainer.vision.copies import identities
from trainer.vision.groups import shared_groups
from trainer.vision.holdout import FEW_TO_VALIDATE, SplitRecord
from trainer.vision.source import Source
from trainer.vision.splits import Splits

_TITLES = {"val": "validation", "test": "test"}


def count_overlap(splits: Splits, config: DataConfig, earlier: SplitRecord | None) -> dict[str, int | None]:
    """Returns the summary's entries, and keeps the counts in the record, so that a resume reads nothing for them."""
    train, found = splits.train, dict[str, int | None]()
    for split, other in splits.sources.items():
        if not (title := _TITLES.get(split)):
            continue
        key, example = f"{train.fingerprint} {other.fingerprint}", ""
        if split == "val" and splits.is_held_out and not (config.is_lenient or isinstance(config.folds, str)):
            count: int | None = 0
        elif earlier and key in earlier.overlap:
            count = earlier.overlap[key]
        else:
            shared = _shared_images(train, other, config, splits.screening is True)
            count, example = None if shared is None else len(shared), f", such as {shared[0]}" if shared else ""
        if count is not None:
            splits.record.overlap[key] = count
        if count:
            log.warning(
                f"{count:,} of the {len(other):,} {title} images are training images too{example}, which "
                "raises the score. `trainer data check` lists them."
            )
        found[f"{split}_samples_in_train"] = count
        for name, groups in shared_groups(train, other).items():
            found[f"{split}_groups_in_train"] = max(groups, found.get(f"{split}_groups_in_train") or 0)
            if groups:
                log.warning(
                    f"The {title} images share {groups:,} values of {name} with training, which raises the score."
                )
        if len(other) < FEW_TO_VALIDATE:
            log.warning(
                f"There are only {len(other)} {title} images, so each is {1 / len(other):.0%} of the score. "
                "For a score to go by, raise data.holdout or give more images."
            )
    return found


def _shared_images(train: Source, other: Source, config: DataConfig, is_screened: bool) -> list[str] | None:
    """Returns their names, or None for a stream or a large array file. Only `data.screen=true` reads those for it."""
    if train.is_streamed or other.is_streamed:
        if not is_screened:
            return None
        train, other = train.listed(config), other.listed(config)
    elif train.decoding is None and config.screen is not True and _bytes_of(train) > config.resident_mb * 2**20:
        return None
    own, others = identities([train, other])
    return list(map(other.name, np.flatnonzero(np.isin(others, own)).tolist()))


def _bytes_of(arrays: Source) -> int:
    return len(arrays) * int(np.prod(arrays.shape(0))) * arrays.dtype.itemsize
