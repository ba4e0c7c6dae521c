"""The samples that a trained model is scored or calibrated on."""

from collections.abc import Mapping
from typing import Any

from trainer.config.data import DataConfig
from trainer.data.labels.kinds import unknown_classes
from trainer.data.locations import open_location
from trainer.data.reading import Formats, Reading
from trainer.data.records import Records, Split
from trainer.data.splits.holdout import UNKNOWN_HOLDOUT, SplitRecord
from trainer.data.splits.opening import HOLDOUT, open_splits, screening_of
from trainer.distributed.launch.placement import placement
from trainer.errors import UserError
from trainer.inference.classifier import Classifier
from trainer.inference.settings import EvalSettings
from trainer.utils import log, some_of

_IN_PLACE_OF: dict[Split, tuple[Split, ...]] = {
    "train": ("train",),
    "val": ("val", "test", "train"),
    "test": ("test", "val", "train"),
}


def open_split(settings: EvalSettings, split: Split, classifier: Classifier) -> Records:
    """Returns the split, with its labels numbered as the model's classes are."""
    classes, preprocessing = classifier.described()
    formats = classifier.modality.formats(settings.config, "scoring", preprocessing.model_dump())
    aliases = settings.trained.aliases
    _renumber(
        source := split_to_score(settings, split, formats, classifier.target.kind, (*classes, *aliases)),
        classes,
        aliases,
    )
    return source


def split_to_score(
    settings: EvalSettings, split: Split, formats: Formats, kind: str = "auto", classes: tuple[str, ...] = ()
) -> Records:
    """Returns the run's own split, or that of the data which the user has named."""
    config, record = settings.config, settings.trained.record
    data, known = config.data, settings.trained.split
    own: dict[str, Any] = {"kind": kind, "local_processes": placement().local_processes}
    named = getattr(data, split, None) if f"data.{split}" in settings.given else None
    named = None if named in (HOLDOUT, "auto") else named
    if not (named or data.origin):
        raise UserError(f"{settings.trained.origin} does not say where its data is. Set data.source.")
    if not named and (settings.on_its_own_data or data.val == HOLDOUT or data.mix):
        splits = open_splits(config, formats, known, **own)
        if (source := splits.sources.get(split)) is None:
            raise UserError(f"The run has no {split} split. Set data.{split} to some labelled samples.")
        if record and split in record.data and record.data[split].fingerprint != source.fingerprint:
            if splits.is_held_out and known and not known.held_out:
                raise UserError(
                    "The data has changed since the run, which recorded too little to find its hold-out again. "
                    "Undo the change, or set data.val to samples that it has not seen."
                )
            log.warning(f"The {split} data has changed since the run, so the metrics may differ from its own.")
    else:
        location = str(named or data.source)
        reading = Reading.of(config, formats, known=classes, **own)
        found = open_location(location, f"data.{split if named else 'source'}", reading)
        if (present := next((name for name in _IN_PLACE_OF[split] if name in found), None)) is None:
            raise UserError(f"{location} has no {split} split. Set data.source to a set with training samples.")
        source = found[present]()
        source = formats.prepare("test", source, screening_of(source, data), reading)[0]
        if present == "train" and not named:
            source = _as_the_run_split_it(source, split, known, data)
        if known and split != "train":
            known.warn_of_training_samples(source)
    return source


def _as_the_run_split_it(source: Records, split: Split, known: SplitRecord | None, config: DataConfig) -> Records:
    """The run's own samples may have moved. Those that it trained on must not then count as validation."""
    if known and known.share and (held := known.held_in(listed := source.listed(config))) is not None:
        return source.divided(listed.in_source(held))[split != "train"]
    if split != "train":
        log.info(f"The data has no {split} split, so all of it is scored.")
        if known and not known.trained:
            log.warning(UNKNOWN_HOLDOUT)
    return source


def _renumber(source: Records, classes: list[str], aliases: Mapping[str, int]) -> None:
    numbers = {**aliases, **{name: number for number, name in enumerate(classes)}}
    if unknown := unknown_classes(source, classes, numbers, "The data"):
        raise UserError(
            f"The data has classes that the model lacks: {some_of(unknown)}. The model has {some_of(classes, 10)}. "
            "Rename or remove them."
        )
    source.renumber(classes, numbers)
