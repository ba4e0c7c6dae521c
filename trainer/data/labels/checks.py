"""Refusing labels that would train something else than is meant, and validation that is no basis for a score."""

import re

import numpy as np

from trainer.config import Config
from trainer.config.data import DataConfig
from trainer.data.formats.naming import LABEL_NAMES, plain, words_of
from trainer.data.labels.spellings import alike
from trainer.data.labels.tags import list_of_tags
from trainer.data.records import Records, UnlabelledError
from trainer.errors import UserError
from trainer.utils import log, some_of

_FEW_SAMPLES, _MANY_VALUES, _MOSTLY = 10, 30, 0.8
_NUMBER = re.compile(r"[+-]?\d+(\.0*)?", re.ASCII)
_AMOUNTS = {"age", "price", "weight", "height", "count", "amount", "score", "year", "angle", "length", "months"}
_OF_ANY_KIND = ("y", "target", "targets")
_AS_CLASSES = "If they are the classes, set task.kind=multiclass."


def check_training_labels(train: Records, config: Config) -> None:
    location, counts = config.data.origin, train.counts()
    if train.kind == "regression":
        spans = np.ones(1) if train.is_streamed else np.ptp(train.labels, axis=0)
        if constant := [train.classes[column] for column in np.flatnonzero(spans == 0)]:
            raise UserError(
                f"{location} has one value of {constant[0]} for all samples. Set data.labels to the values."
            )
        return
    if train.kind == "multiclass" and (len(train.classes) if train.is_streamed else np.count_nonzero(counts)) < 2:
        raise UserError(
            f"{location} has one class, {train.classes[counts.argmax()]}. Point data.source at the folder that holds "
            "the class folders, or data.labels at the labels."
        )
    if not train.is_streamed and (absent := [train.classes[label] for label in np.flatnonzero(counts == 0)]):
        log.warning(f"These classes have no training sample: {some_of(absent)}.")
    if not config.run.checks or (train.kind == "multiclass" and train.classes_declared):
        return
    if train.kind == "multiclass" and config.task.label_kind == "auto" and (doubt := _doubt(train, counts)):
        raise UserError(f"The labels of {location} {doubt} {_AS_CLASSES}")
    if config.data.spellings == "auto" and (names := alike(train.classes)):
        raise UserError(
            f"{location} has labels that may be one class in several spellings: "
            f"{some_of(' and '.join(own) for own in names)}. Set data.spellings to merge, or to keep if they differ."
        )


def _doubt(train: Records, counts: np.ndarray) -> str | None:
    """Returns what else than classes the labels may be, and the key for that."""
    classes, column = train.classes, train.label_column
    if column and (example := list_of_tags(classes)):
        return f'look like lists of tags, such as "{example}". To read them so, set task.kind=multilabel.'
    is_number = np.array([bool(_NUMBER.fullmatch(name)) for name in classes])
    if is_number.all() and column and _are_amounts(classes, column):
        return f"are {len(classes):,} numbers in the column {column}. If they are amounts, set task.kind=regression."
    if np.count_nonzero(counts == 1) > max(_FEW_SAMPLES, len(train) / 2):
        return (
            f"leave most samples alone in their class, as {some_of(classes, 3)}. If they are ids, set data.labels to "
            "the labels, and if they are amounts, set task.kind=regression."
        )
    share = is_number.mean() if train.is_streamed else counts[is_number].sum() / len(train)
    if column and _MOSTLY < share < 1:
        odd = [name for name, fits in zip(classes, is_number, strict=True) if not fits]
        return f"are numbers but for {some_of(odd)}. If that means no label, label those samples or remove them."
    return None


def _are_amounts(classes: list[str], column: str) -> bool:
    words, name = words_of(column.rpartition(".")[2]), plain(column.rpartition(".")[2])
    if _AMOUNTS.intersection(words[-1:]):
        return len(classes) > _FEW_SAMPLES
    if name in _OF_ANY_KIND:  # classes are numbered from 0 or 1, without gaps
        return len(classes) > _MANY_VALUES and max(map(float, classes)) > 1.1 * len(classes)
    return len(classes) > _MANY_VALUES and name not in LABEL_NAMES and not {*LABEL_NAMES, "id"}.intersection(words)


def check_no_placeholder(source: Records, location: str, known: list[str]) -> None:
    """A lone negative number, such as -1, stands for no label. Labels of only -1 and 1 are two classes."""
    if source.kind != "multiclass" or (source.classes_declared and not source.is_streamed):
        return
    values = {name: float(name) for name in (*known, *source.classes) if _NUMBER.fullmatch(name)}
    negative = [name for name, value in values.items() if value < 0 and (source.label_column or value == -1)]
    is_signed_pair = set(values.values()) == {-1, 1} and values.keys() >= set(source.classes)
    if len(negative) != 1 or negative[0] not in source.classes or is_signed_pair:
        return
    if len(source.classes) == 1:
        raise UnlabelledError(f"{location} has no labels. Give every sample one.")
    which = f"some of its samples, which have {negative[0]}"
    if not source.is_streamed:
        rows = np.flatnonzero(source.labels == source.classes.index(negative[0]))
        which = f"{len(rows):,} of its {len(source):,} samples, such as {source.name(rows[0])}"
    raise UserError(f"{location} has no label, or a negative one, for {which}. Label or remove them.")


def check_validation_classes(trained: int, validated: int, config: DataConfig, is_held_out: bool) -> None:
    """The counts are of the classes that have a sample in each split."""
    is_too_few = validated < 2 or validated < config.min_val_classes * trained
    if is_too_few and config.min_val_classes:
        fix = (
            "Give more samples of each class, or set data.val"
            if is_held_out
            else "Add samples, or set data.val=holdout"
        )
        raise UserError(
            f"Validation has samples of only {validated:,} of the {trained:,} classes, so its score would say little "
            f"about the model. {fix}. To score these classes alone, set data.min_val_classes=0."
        )
