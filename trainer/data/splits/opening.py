"""From `data.source`, `data.val` and `data.test` to records with the same classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from trainer.config import Config
from trainer.config.data import DataConfig
from trainer.data.files import FileRecords
from trainer.data.labels.checks import check_no_placeholder, check_training_labels, check_validation_classes
from trainer.data.labels.kinds import as_kind, unknown_classes
from trainer.data.labels.spellings import unify_spellings
from trainer.data.locations import open_location, open_mix
from trainer.data.reading import Formats, Reading
from trainer.data.records import Records, Split, UnlabelledError
from trainer.data.splits.holdout import SplitRecord, hold_out
from trainer.data.splits.partition import check_columns, check_groups_apart, fold_names
from trainer.data.stream.records import StreamedRecords
from trainer.data.unreadable import Unreadable, most_left_out, screening_mode
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.utils.imports import without_collecting

R = TypeVar("R", bound=Records)

HOLDOUT = "holdout"
_A_HANDFUL = 5


@dataclass
class Splits(Generic[R]):
    sources: dict[Split, R] = field(default_factory=dict)
    # These three go by the split that listed the samples, so a hold-out is within train.
    opened: dict[Split, R] = field(default_factory=dict)
    unreadable: dict[Split, list[Unreadable]] = field(default_factory=dict)
    listed: dict[Split, int] = field(default_factory=dict)
    screening: bool | str = True
    is_held_out: bool = False
    record: SplitRecord = field(default_factory=SplitRecord)
    overlap: dict[str, int | None] = field(default_factory=dict)  # for the summary
    folds: list[str] = field(default_factory=list)
    fold: str | None = None  # the one that validates
    unused_patterns: str | None = None  # a message, if data.exclude has any that match nothing

    @property
    def train(self) -> R:
        return self.sources["train"]

    def left_out(self) -> list[dict[str, str]]:
        return [{"split": split, **one._asdict()} for split, found in self.unreadable.items() for one in found]

    def still_allowed(self, split: Split, config: DataConfig) -> int:
        """Returns how many more of a split's samples may turn out to be unreadable."""
        known = len(self.unreadable.get(split, ()))
        return max(0, most_left_out(len(self.sources[split]) + known, config) - known)

    def fingerprints(self) -> dict[Split, str]:
        return {split: source.fingerprint for split, source in self.sources.items()}


@without_collecting()  # a listing makes objects by the million, and no cycles
def open_splits(config: Config, formats: Formats, earlier: SplitRecord | None = None, **settings: Any) -> Splits[Any]:
    """Opens every split. With folds and no `data.fold`, the first one validates.

    Args:
        config: Its data section names the locations.
        formats: What the modality knows of its files.
        earlier: The split of the run that is resumed, or whose weights are used.
        settings: Fields of `Reading`, which take the place of the config's.
    """
    reading, splits = Reading.of(config, formats, **settings), Splits[Any]()
    indexes = earlier.shards if earlier else None
    found = open_mix(reading) if reading.mix else open_location(str(reading.source), "data.source", reading, indexes)
    if "train" not in found:
        raise UserError(
            f"{reading.source} has a validation or test split, but no training split. Add `train` beside it."
        )

    def add(split: Split, opener: Callable[[], Records] | None, may_be_unlabelled: bool = False) -> None:
        try:
            if opener:
                _add(splits, split, opener(), reading, config)
        except UnlabelledError as error:
            if not may_be_unlabelled:
                raise
            log.info(f"The test split is not scored: {str(error).partition('. ')[0]}.")

    def elsewhere(location: str, *wanted: Split) -> Callable[[], Records]:
        knowing = reading.model_copy(update={"known": tuple(splits.train.classes)})
        there = open_location(location, f"data.{wanted[0]}", knowing, indexes)
        return next((there[split] for split in wanted if split in there), None) or there["train"]

    add("train", found.pop("train"))
    if splits.train.has_labels:
        check_training_labels(splits.train, config)
    if not splits.train.is_streamed:  # a stream's columns are read with its hold-out
        check_columns(splits.train, reading)
    elif reading.group_column and reading.val != HOLDOUT and (reading.val or found):
        raise UserError("A stream's groups are read only for a hold-out. Remove data.group, or set data.stream=false.")
    if reading.stream is True and not splits.train.is_streamed:
        raise UserError(f"data.stream reads .tar and .parquet shards, and {reading.source} has none. Remove it.")
    takes_own = reading.val is None and not reading.folds
    if reading.val not in (None, HOLDOUT):
        add("val", elsewhere(str(reading.val), "val", "test"))
    elif takes_own and "val" in found:
        add("val", found.pop("val"))
    elif takes_own:
        add("val", found.pop("test", None), may_be_unlabelled=True)
    if reading.test == "auto":
        # data.val may name this very split, which must then not pass for unseen data.
        if reading.val in (None, HOLDOUT):
            add("test", found.get("test") or found.get("val"), may_be_unlabelled=True)
            if reading.folds and "test" in found and "test" not in splits.sources:
                add("test", found.get("val"))
    elif reading.test is not None:
        add("test", elsewhere(reading.test, "test", "val"))
    if "val" not in splits.sources and (reading.holdout or reading.folds):
        _hold_out(splits, reading, earlier)
    else:
        splits.record = SplitRecord.of(splits.train)
    _check_validation(splits, reading)
    for split in splits.sources.keys() - {"train"}:
        check_groups_apart(splits.train, splits.sources[split], "validation" if split == "val" else "the test split")
    if unused := reading.exclusion.unused:
        splits.unused_patterns = f"data.exclude has {some_of(unused)}, which matches nothing. Correct or remove it."
    splits.train.sample()
    splits.fingerprints()  # made once, and sent to the node's other processes with the sources
    return splits


def _add(splits: Splits[Any], split: Split, records: Records, reading: Reading, config: Config) -> None:
    splits.listed[split], known = len(records), [] if split == "train" else splits.train.classes
    if records.is_streamed and reading.reads_all:
        raise UserError("This command reads the whole set, and this one can only be streamed. Name a local copy.")
    if split == "train":
        splits.screening = screening_of(records, reading)
        if records.is_streamed:
            _check_can_stream(config)
    else:
        unify_spellings(records, reading, known)
    if reading.checks:
        check_no_placeholder(records, str(reading.origin) if split == "train" else f"The {split} split", known)
    records, splits.unreadable[split] = reading.formats.prepare(split, records, splits.screening, reading)
    if split != "train" and splits.train.has_labels:
        _match(records, splits.train, split)
    splits.sources[split] = splits.opened[split] = records


def screening_of(records: Records, config: DataConfig) -> bool | str:
    """Returns what `data.screen` comes to for these records. That of the training split is that of all splits."""
    if isinstance(records, FileRecords):
        return screening_mode(len(records), int(records.blobs.sizes.sum()), config)
    if records.is_streamed:
        return config.screen is True or "lazy"
    return True if config.screen == "auto" else config.screen


def _check_can_stream(config: Config) -> None:
    needing = {"data.folds": config.data.folds, "train.class_weights": config.train.class_weights}
    needing |= {"train.repeats": config.train.repeats > 1, "train.sampling": config.train.sampling != "shuffle"}
    for key in (key for key, is_set in needing.items() if is_set):
        raise needs_the_whole_set(key)


def needs_the_whole_set(key: str) -> UserError:
    return UserError(
        f"{key} needs the whole set at hand, and this one is streamed. Remove it, or set data.stream=false."
    )


def _hold_out(splits: Splits[Any], settings: DataConfig, earlier: SplitRecord | None) -> None:
    whole, splits.is_held_out = splits.train, True
    if isinstance(whole, StreamedRecords) and settings.split_by == "position":
        splits.sources["train"], splits.sources["val"] = whole.with_shards_held_out(settings.holdout)
        splits.record = SplitRecord.of(splits.train)
        return
    if settings.folds:
        splits.folds = fold_names(whole, settings)
        splits.fold = splits.folds[0] if settings.fold is None else str(settings.fold)
    splits.sources["train"], splits.sources["val"], splits.record = hold_out(whole, settings, splits.fold, earlier)


def _check_validation(splits: Splits[Any], settings: DataConfig) -> None:
    train, val = splits.train, splits.sources.get("val")
    # A handful of samples is a trial of the set-up, which is warned of and which no one takes for a score.
    if (
        val is None
        or splits.is_held_out
        or len(val) <= _A_HANDFUL
        or train.kind != "multiclass"
        or not train.has_labels
    ):
        return
    trained = len(train.classes) if train.is_streamed else np.count_nonzero(train.counts())
    validated = val.classes_present if isinstance(val, StreamedRecords) else np.count_nonzero(val.counts())
    if validated is not None:
        check_validation_classes(int(trained), int(validated), settings, is_held_out=False)


def _match(source: Records, train: Records, split: Split) -> None:
    title = "Validation" if split == "val" else "The test split"
    numbers = {name: number for number, name in enumerate(train.classes)}
    # Such as test/samples/, or a column of zeros left for the answers.
    is_constant = not source.is_streamed and bool((source.labels == source.labels[0]).all())
    if is_constant and split == "test" and len(source) > 1 and train.kind != "multiclass":
        raise UnlabelledError("All its samples have the same label. Give them their own.")
    as_kind(source, train.kind, title, train.classes)
    if unknown := unknown_classes(source, train.classes, numbers, title):
        kind = UnlabelledError if is_constant else UserError
        skip = " To leave the split out, set data.test=null." if split == "test" else ""
        raise kind(
            f"{title} has classes that training lacks: {some_of(unknown)}. Training has "
            f"{some_of(train.classes, 10)}. Rename or remove them.{skip}"
        )
    if source.dtype != train.dtype:
        raise UserError(
            f"{title} has {source.dtype} values and training has {train.dtype}, which are on other scales. "
            "Store both alike, or set data.dtype."
        )
    source.renumber(train.classes, numbers)
