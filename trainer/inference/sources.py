"""The labelled images that a trained model is scored or calibrated on."""

from collections.abc import Mapping

from trainer.config import updated
from trainer.config.schema import DataConfig
from trainer.data.module import Inherited
from trainer.errors import UserError
from trainer.inference.classifier import Classifier
from trainer.inference.settings import EvalSettings
from trainer.utils import log, some_of
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats import open_location
from trainer.vision.holdout import UNKNOWN_HOLDOUT, SplitRecord
from trainer.vision.kinds import unknown_classes
from trainer.vision.screening import screened, screening_mode
from trainer.vision.source import Source, Split
from trainer.vision.splits import HOLDOUT, open_splits

_IN_PLACE_OF: dict[Split, tuple[Split, ...]] = {
    "train": ("train",),
    "val": ("val", "test", "train"),
    "test": ("test", "val", "train"),
}


def open_split(settings: EvalSettings, split: Split, classifier: Classifier) -> Source:
    """Its labels are numbered as the model's classes are."""
    classes, preprocessing = classifier.described()
    reading = {
        "task.kind": classifier.target.kind,
        "data.alpha": preprocessing.alpha,
        "data.dtype": "float32" if preprocessing.dtype == "float32" else settings.config.data.dtype,
    }
    config, record = updated(settings.config, reading), settings.trained.record
    data, known, aliases = config.data, settings.trained.split, settings.trained.aliases
    decoding = preprocessing.decoding._replace(takes_heic=not data.compat)
    named = getattr(data, split, None) if f"data.{split}" in settings.given else None
    named = None if named in (HOLDOUT, "auto") else named
    if not (named or data.source):
        raise UserError(f"{settings.trained.origin} does not say where its data is. Set data.source.")
    if not named and (settings.on_its_own_data or data.val == HOLDOUT):
        splits = open_splits(config, inherited=Inherited(known.model_dump() if known else None), decoding=decoding)
        if (source := splits.sources.get(split)) is None:
            raise UserError(f"The run has no {split} split. Set data.{split} to some labelled images.")
        if record and split in record.data and record.data[split].fingerprint != source.fingerprint:
            if splits.is_held_out and known and not known.held_out:
                raise UserError(
                    "The data has changed since the run, which recorded too little to find its hold-out again. "
                    "Undo the change, or set data.val to images that it has not seen."
                )
            log.warning(f"The {split} data has changed since the run, so the metrics may differ from its own.")
    else:
        location = str(named or data.source)
        found = open_location(location, f"data.{split if named else 'source'}", config, [*classes, *aliases])
        if (present := next((name for name in _IN_PLACE_OF[split] if name in found), None)) is None:
            raise UserError(f"{location} has no {split} split. Set data.source to a set with training images.")
        source = found[present]()
        source.decode_with(decoding)
        if isinstance(source, EncodedSource):
            source = screened(source, data, screening_mode(source, data))[0]
        if present == "train" and not named:
            source = _as_the_run_split_it(source, split, known, data)
        if known and split != "train":
            known.warn_of_training_images(source)
    _renumber(source, classes, aliases)
    return source


def _as_the_run_split_it(source: Source, split: Split, known: SplitRecord | None, config: DataConfig) -> Source:
    """The run's own images may have moved. Those that it trained on must not then count as validation."""
    if known and known.share and (held := known.held_in(listed := source.listed(config))) is not None:
        return source.divided(listed.in_source(held))[split != "train"]
    if split != "train":
        log.info(f"The data has no {split} split, so all of it is scored.")
        if known and not known.trained:
            log.warning(UNKNOWN_HOLDOUT)
    return source


def _renumber(source: Source, classes: list[str], aliases: Mapping[str, int]) -> None:
    numbers = {**aliases, **{name: number for number, name in enumerate(classes)}}
    if unknown := unknown_classes(source, classes, numbers, "The data"):
        raise UserError(
            f"The data has classes that the model lacks: {some_of(unknown)}. The model has {some_of(classes, 10)}. "
            "Rename or remove them."
        )
    source.renumber(classes, numbers)
