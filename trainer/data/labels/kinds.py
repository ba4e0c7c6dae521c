"""Labels of one kind as those of another, as `task.kind`, the training split or a model asks."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from trainer.data.labels.tags import labels_from_tags
from trainer.data.records import Labels, Records
from trainer.errors import UserError
from trainer.utils import some_of


def as_kind(source: Records, kind: str, where: str, known: Sequence[str] = ()) -> None:
    if kind in ("auto", source.kind):
        return
    if (source.kind, kind) == ("multiclass", "multilabel"):
        labels = labels_from_tags(source.classes, source.labels, where, known)
    elif (source.kind, kind) == ("multiclass", "regression"):
        labels = Labels(np.array([[_number(name, where)] for name in source.classes])[source.labels], ["target"], True)
    elif kind == "regression":
        labels = Labels(source.labels.astype(np.float64), source.classes, True)
    else:
        raise UserError(
            f"{where} has the labels of a {source.kind} task, and this one is {kind}. Label every split alike, "
            "or set task.kind."
        )
    source.label_with(labels._replace(column=source.label_column))


def _number(text: str, where: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise UserError(f"{where} has the label {text}, and a regression needs numbers. Correct it, or set task.kind.")


def unknown_classes(source: Records, classes: Sequence[str], numbers: Mapping[str, int], where: str) -> list[str]:
    """Returns the classes in use that `numbers` lacks. A lone measured value is matched whatever its name."""
    if source.kind == "regression":
        if len(classes) == len(source.classes) == 1:
            source.classes = list(classes)
        if lacking := [name for name in classes if name not in source.classes]:
            raise UserError(f"{where} lacks the values {some_of(lacking)}. Add them, or set data.labels.")
        return []
    return [source.classes[label] for label in np.flatnonzero(source.counts()) if source.classes[label] not in numbers]
