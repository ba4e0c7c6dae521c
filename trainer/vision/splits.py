"""From `data.source`, `data.val` and `data.test` to sources with the same classes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from trainer.config import Config, updated
from trainer.config.schema import DataConfig
from trainer.data.module import Inherited
from trainer.errors import UserError
from trainer.storage.cache import CacheError
from trainer.utils import log, some_of
from trainer.utils.imports import without_collecting
from trainer.vision.cache.shrinking import Shrinking
from trainer.vision.decode import Decoding
from trainer.vision.depth import choose_decoding
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats import open_location
from trainer.vision.holdout import SplitRecord, hold_out
from trainer.vision.kinds import as_kind, unknown_classes
from trainer.vision.label_checks import check_no_placeholder, check_training_labels, check_validation_classes
from trainer.vision.partition import check_columns, check_groups_apart, fold_names
from trainer.vision.screening import Unreadable, most_left_out, screened, screening_mode
from trainer.vision.source import Source, Split, SplitOpeners, UnlabelledError
from trainer.vision.spellings import unify_spellings
from trainer.vision.stream.source import StreamedSource

HOLDOUT = "holdout"
_A_HANDFUL = 5


@dataclass
class Splits:
    sources: dict[Split, Source] = field(default_factory=dict)
    unreadable: dict[Split, list[Unreadable]] = field(default_factory=dict)  # by the split that listed them
    listed: dict[Split, int] = field(default_factory=dict)
    packed: dict[Split, EncodedSource] = field(default_factory=dict)  # likewise, so a hold-out is within train

    screening: bool | str = True
    is_held_out: bool = False
    record: SplitRecord = field(default_factory=SplitRecord)
    overlap: dict[str, int | None] = field(default_factory=dict)  # for the summary
    folds: list[str] = field(default_factory=list)
    fold: str | None = None  # the one that validates

    @property
    def train(self) -> Source:
        return self.sources["train"]

    def left_out(self) -> list[dict[str, str]]:
        return [{"split": split, **image._asdict()} for split, images in self.unreadable.items() for image in images]

    def still_allowed(self, split: Split, config: DataConfig) -> int:
        """How many more of its images may turn out to be unreadable."""
        known = len(self.unreadable.get(split, ()))
        return max(0, most_left_out(len(self.sources[split]) + known, config) - known)

    def fingerprints(self) -> dict[Split, str]:
        return {split: source.fingerprint for split, source in self.sources.items()}

    def seal_packs(self) -> None:
        """It waits for the disk, and so is left to the end of a run."""
        for source in self.packed.values():
            if source.pack:
                source.pack.seal_if_complete(source.rows)


@without_collecting()  # a listing makes objects by the million, and no cycles
def open_splits(
    config: Config,
    strict: bool = True,
    packing: Literal["no", "wanted", "required"] = "no",
    inherited: Inherited | None = None,
    decoding: Decoding | None = None,
) -> Splits:
    """Without `strict`, any number of unreadable images is listed and left out, and none is shrunk.

    With folds and no `data.fold`, the first one validates. `decoding` is a trained model's.
    """
    settings, splits, inherited = config.data, Splits(), inherited or Inherited()
    assert settings.source is not None
    if reads_all := not strict or packing == "required":
        config = updated(config, {"data.stream": False, "data.screen": not strict or settings.screen is not False})
    indexes = (inherited.split or {}).get("shards")
    found = open_location(settings.source, "data.source", config, (), indexes)
    if "train" not in found:
        raise UserError(
            f"{settings.source} has a validation or test split, but no training split. Add `train` beside it."
        )

    def add(split: Split, opener: Callable[[], Source] | None, may_be_unlabelled: bool = False) -> None:
        nonlocal decoding
        if opener is None:
            return
        try:
            source = opener()
            splits.listed[split] = len(source)
            if source.is_streamed and reads_all:
                raise UserError(
                    "This command reads the whole set, and this one can only be streamed. Name a local copy."
                )
            if split == "train":
                splits.screening = _screening_mode(source, config)
            else:
                unify_spellings(source, settings, splits.train.classes)
            if not settings.is_lenient:
                where = str(settings.source) if split == "train" else f"The {split} split"
                check_no_placeholder(source, where, [] if split == "train" else splits.train.classes)
            if source.decoding:
                decoding = decoding or choose_decoding(source.sample(), config, inherited.preprocessing)
                source.decode_with(decoding)
            if split == "train" and strict:
                _shrink(source, settings)
            # The test split is read once.
            takes_pack = settings.pack and split != "test" and (split, settings.decode) != ("train", "device")
            if isinstance(source, EncodedSource) and packing != "no" and takes_pack:
                _use_pack(source, settings, required=packing == "required")
            if isinstance(source, EncodedSource):
                had_transparency = source.has_transparency
                source, splits.unreadable[split] = screened(source, settings, splits.screening, strict)
                if source.pack and source.has_transparency != had_transparency:
                    _use_pack(source, settings, required=packing == "required")
            if split != "train":
                _match(source, splits.train, split)
            if isinstance(source, EncodedSource) and source.pack:
                splits.packed[split] = source
            splits.sources[split] = source
        except UnlabelledError as error:
            if not may_be_unlabelled:
                raise
            log.info(f"The test split is not scored: {str(error).partition('. ')[0]}.")

    add("train", found.pop("train"))
    check_training_labels(splits.train, config)
    if not splits.train.is_streamed:  # a stream's columns are read with its hold-out
        check_columns(splits.train, settings)
    elif settings.group_column and settings.val != HOLDOUT and (settings.val or found):
        raise UserError("A stream's groups are read only for a hold-out. Remove data.group, or set data.stream=false.")
    if config.data.stream is True and not splits.train.is_streamed:
        raise UserError(f"data.stream reads .tar and .parquet shards, and {settings.source} has none. Remove it.")
    known, takes_own = splits.train.classes, settings.val is None and not settings.folds
    if settings.val not in (None, HOLDOUT):
        add("val", _first_of(open_location(str(settings.val), "data.val", config, known, indexes), "val", "test"))
    elif takes_own and "val" in found:
        add("val", found.pop("val"))
    elif takes_own:
        add("val", found.pop("test", None), may_be_unlabelled=True)
    if settings.test == "auto":
        # data.val may name this very split, which must then not pass for unseen data.
        if settings.val in (None, HOLDOUT):
            add("test", found.get("test") or found.get("val"), may_be_unlabelled=True)
            if settings.folds and "test" in found and "test" not in splits.sources:
                add("test", found.get("val"))
    elif settings.test is not None:
        add("test", _first_of(open_location(settings.test, "data.test", config, known, indexes), "test", "val"))
    if "val" not in splits.sources and (settings.holdout or settings.folds):
        _hold_out(splits, settings, SplitRecord(**inherited.split) if inherited.split else None)
    else:
        splits.record = SplitRecord.of(splits.train)
    _check_validation(splits, settings)
    for split in splits.sources.keys() - {"train"}:
        check_groups_apart(splits.train, splits.sources[split], "validation" if split == "val" else "the test split")
    splits.train.sample()
    splits.fingerprints()  # made once, and sent to the node's other processes with the sources
    return splits


def _screening_mode(train: Source, config: Config) -> bool | str:
    """That of the training split is that of all."""
    if isinstance(train, EncodedSource):
        return screening_mode(train, config.data)
    if not train.is_streamed:
        return True if config.data.screen == "auto" else config.data.screen
    needing = {
        "data.folds": config.data.folds,
        "train.class_weights": config.train.class_weights,
    }
    needing["train.repeats"] = config.train.repeats > 1
    needing |= {"train.sampling": config.train.sampling != "shuffle", "data.shrink_to": config.data.shrink_to}
    if keys := [key for key, value in (needing | {"data.jpeg_quality": config.data.jpeg_quality}).items() if value]:
        raise UserError(
            f"{keys[0]} needs the whole set at hand, and this one is streamed. Remove it, or set data.stream=false."
        )
    return config.data.screen is True or "lazy"


def _hold_out(splits: Splits, settings: DataConfig, earlier: SplitRecord | None) -> None:
    whole, splits.is_held_out = splits.train, True
    if isinstance(whole, StreamedSource) and settings.is_lenient:
        splits.sources["train"], splits.sources["val"] = whole.with_shards_held_out(settings.holdout)
        splits.record = SplitRecord.of(splits.train)
        return
    if settings.folds:
        splits.folds = fold_names(whole, settings)
        splits.fold = splits.folds[0] if settings.fold is None else str(settings.fold)
    splits.sources["train"], splits.sources["val"], splits.record = hold_out(whole, settings, splits.fold, earlier)


def _check_validation(splits: Splits, settings: DataConfig) -> None:
    train, val = splits.train, splits.sources.get("val")
    # A handful of images is a trial of the set-up, which is warned of and which no one takes for a score.
    if val is None or splits.is_held_out or train.kind != "multiclass" or len(val) <= _A_HANDFUL:
        return
    trained = len(train.classes) if train.is_streamed else np.count_nonzero(train.counts())
    validated = val.classes_present if isinstance(val, StreamedSource) else np.count_nonzero(val.counts())
    if validated is not None:
        check_validation_classes(int(trained), int(validated), settings, is_held_out=False)


def _shrink(source: Source, settings: DataConfig) -> None:
    if isinstance(source, EncodedSource):
        source.shrinking = Shrinking(settings.shrink_to, settings.jpeg_quality)
        if source.shrinking != Shrinking() and (settings.alpha == "keep" or any(d.has_bands for d in source.depths)):
            raise UserError("data.shrink_to and data.jpeg_quality are for grey and colour images. Remove them.")
    elif settings.shrink_to or settings.jpeg_quality:
        raise UserError(
            f"data.shrink_to and data.jpeg_quality are for image files, and {settings.source} holds arrays. "
            "Remove them."
        )


def _use_pack(source: EncodedSource, settings: DataConfig, required: bool) -> None:
    try:
        source.use_pack(settings)
    except CacheError as error:
        if required:
            raise
        log.warning(f"{error} Until then, the images are not packed.")


def _first_of(found: SplitOpeners, *splits: Split) -> Callable[[], Source]:
    return next((found[split] for split in splits if split in found), None) or found["train"]


def _match(source: Source, train: Source, split: Split) -> None:
    title = "Validation" if split == "val" else "The test split"
    numbers = {name: number for number, name in enumerate(train.classes)}
    # Such as test/images/, or a column of zeros left for the answers.
    is_constant = not source.is_streamed and bool((source.labels == source.labels[0]).all())
    if is_constant and split == "test" and len(source) > 1 and train.kind != "multiclass":
        raise UnlabelledError("All its images have the same label. Give them their own.")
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
