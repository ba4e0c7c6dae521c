"""Drawing a hold-out, and knowing later which samples a model was trained on and which it was not."""

import base64
from typing import Any, Self

import numpy as np
from pydantic import BaseModel

from trainer.config.data import DataConfig
from trainer.data.labels.checks import check_validation_classes
from trainer.data.records import Records, digest_of, evenly_spaced
from trainer.data.splits.partition import Units, drawn_fold, drawn_holdout
from trainer.errors import UserError
from trainer.storage.cache import short_hash
from trainer.utils import log

_MOST_TRAINED = 1024
FEW_TO_VALIDATE = 50
UNKNOWN_HOLDOUT = (
    "The model's run recorded only a checksum of its hold-out, and this data is not the same. "
    "Any of these samples that it was trained on raise the score."
)
_UNSEEN = "Set data.val to samples that it has not seen, or data.holdout=0 and no folds to train without a score."


class SplitRecord(BaseModel):
    """Stored with a run, its weights and its exports. The digests are little-endian uint64, in base64."""

    trained: str = ""  # of evenly spaced training samples, if they were recorded
    held_out: str = ""  # of every sample of a hold-out
    classes: list[str] = []
    # With these, a source that has not changed is split again without a digest.
    share: float = 0
    samples: int = 0
    fingerprint: str = ""
    shards: dict[str, Any] = {}  # of a stream: the index of each split's shards, by a digest of their versions
    fold: str = ""  # such as "2 of 5", if the hold-out is one
    # Where copies stay on one side: a bit for each sample, which is set if it is held out, and what it was drawn from.
    rows: str = ""
    drawn_from: str = ""
    overlap: dict[str, int] = {}  # how many samples of another split train too, by the two splits' fingerprints

    @classmethod
    def of(cls, train: Records) -> Self:
        train = train.sample()
        return cls(trained=_encoded(train.digests(evenly_spaced(len(train), _MOST_TRAINED))), classes=train.classes)

    def held_in(self, source: Records) -> np.ndarray | None:
        """Marks the samples of the run's hold-out, if the source has any that the run has seen. None otherwise.

        Samples that were added count as training samples. A class that was added gets a hold-out of its own.
        """
        if not self.share:
            return None
        as_given = Units.as_given(source)
        if not self.fold and self.samples == len(source):
            held = drawn_holdout(source, self.share, as_given)
            if held.any() and source.divided(held)[1].fingerprint == self.fingerprint:
                return held
        digests = _all_digests(source) if self.held_out else np.zeros(0, np.uint64)
        if not np.isin(digests, _decoded(self.trained)).any():
            return None
        known = _decoded(self.held_out)
        has_classes = source.kind == "multiclass" and source.has_labels
        if has_classes and (is_new := ~np.isin(source.classes, self.classes)[source.labels]).any():
            is_new &= ~np.isin(digests, _decoded(self.trained))
            known = np.concatenate([known, digests[drawn_holdout(source, self.share, as_given) & is_new]])
        if not (held := np.isin(digests, known)).any():
            raise UserError(
                "The data has samples that the model was trained on, and none that its run held out. "
                "Set data.val to samples that it has not seen."
            )
        return held

    def was_trained_on_any(self, digests: np.ndarray) -> bool:
        return bool(np.isin(_decoded(self.trained), digests).any())

    def warn_of_training_samples(self, source: Records) -> None:
        if self.trained and self.was_trained_on_any(_all_digests(source.sample())):
            log.warning("The model was trained on some of these samples, so their score is higher than new ones get.")


def hold_out(
    source: Records, config: DataConfig, fold: str | None, earlier: SplitRecord | None
) -> tuple[Records, Records, SplitRecord]:
    """Returns the training samples, the hold-out or fold, and their record.

    `earlier` is of the run that is resumed, or whose weights this one starts from.
    """
    title = "" if fold is None else f"{fold} of {config.folds}" + (f" by {config.group}" if config.group else "")
    if earlier and earlier.rows and earlier.drawn_from == _drawn_from(source, config, title):
        held = np.unpackbits(np.frombuffer(base64.b64decode(earlier.rows), np.uint8), count=len(source)).astype(bool)
        (train, val), held_out = source.divided(held), earlier.held_out
    else:
        listed = source.listed(config)
        held = _held(listed, config, fold, title, earlier)
        held_out = _encoded(listed.digests(np.flatnonzero(held)))
        # Folds are exempt, because together they score every sample.
        if fold is None and listed.kind == "multiclass" and listed.has_labels:
            trained, validated = (len(np.unique(listed.labels[marks])) for marks in (~held, held))
            check_validation_classes(trained, validated, config, is_held_out=True)
        if (distinct := len(_decoded(held_out))) < min(FEW_TO_VALIDATE, held.sum()):
            log.warning(
                f"The {held.sum():,} validation samples are copies of only {distinct}, none of which trains. "
                "For a score to go by, give more samples that differ."
            )
        train, val = source.divided(held := listed.in_source(held))
        if earlier and earlier.share and not title and (earlier.held_out, earlier.share) != (held_out, config.holdout):
            log.info(f"The hold-out is {len(val):,} samples that these weights were not trained on.")
    record = SplitRecord.of(train)
    record.held_out, record.fingerprint, record.samples, record.fold = held_out, val.fingerprint, len(source), title
    record.share = len(val) / len(source) if title else config.holdout
    if config.split_by == "content":
        record.rows, record.drawn_from = (
            base64.b64encode(np.packbits(held).tobytes()).decode(),
            _drawn_from(source, config, title),
        )
    return train, val, record


def _drawn_from(source: Records, config: DataConfig, title: str) -> str:
    columns = [
        (name, digest_of("\0".join(values.tolist()).encode(errors="replace")))
        for name, values in source.columns.items()
    ]
    return short_hash(f"{source.fingerprint} {title} {config.group} {sorted(columns)}")


def _held(source: Records, config: DataConfig, fold: str | None, title: str, earlier: SplitRecord | None) -> np.ndarray:
    is_given = isinstance(config.folds, str)  # by a column, which is followed as a given split is
    units = Units.as_given(source) if is_given else Units.of(source, config)
    if fold is not None:
        if not (drawn := drawn_fold(source, config, fold, units)).any():
            raise UserError(f"Fold {fold} has no sample. Lower data.folds.")
        if not earlier or (
            (config.split_by == "position" or earlier.rows)
            and earlier.fingerprint == source.divided(drawn)[1].fingerprint
        ):
            return drawn
    # For a fold, the data has changed, or another scikit-learn draws other folds.
    if earlier and (fold is None or earlier.fold == title) and (held := earlier.held_in(source)) is not None:
        return held if config.split_by == "position" or is_given else _without_leaks(source, held, units, earlier)
    if fold is None and not (drawn := drawn_holdout(source, config.holdout, units)).any():
        raise UserError(
            f"{'No class has a' if source.has_labels else 'There is no'} sample to spare for validation, "
            "as copies and groups stay on one side. "
            "Give data.val, or set data.holdout=0."
        )
    if earlier and config.split_by == "content":
        if earlier.was_trained_on_any(source.digests(np.flatnonzero(drawn))):
            raise UserError(f"The model was trained on some of the samples that would validate it. {_UNSEEN}")
        if not earlier.trained and earlier.classes == source.classes:
            raise UserError(f"{UNKNOWN_HOLDOUT} {_UNSEEN}")
    return drawn


def _without_leaks(source: Records, held: np.ndarray, units: Units, earlier: SplitRecord) -> np.ndarray:
    """An earlier hold-out may have parted a group, or copies of a sample."""
    # Copies share a digest. So where a hold-out that parted them is found by digests, they all look held out.
    if not earlier.rows and source.divided(held)[1].fingerprint != earlier.fingerprint:
        _, places, counts = np.unique(source.digests(np.flatnonzero(held)), return_inverse=True, return_counts=True)
        held[held] = counts[places] == 1
    if not (held := units.wholly(held)).any():
        raise UserError(
            f"Each sample that the model's run held out has a copy or a group that it trained on. {_UNSEEN}"
        )
    return held


def _all_digests(source: Records) -> np.ndarray:
    return source.digests(np.arange(len(source)))


def _encoded(digests: np.ndarray) -> str:
    return base64.b64encode(np.unique(digests).astype("<u8").tobytes()).decode()


def _decoded(text: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), "<u8")
