"""The three kinds of labels, and what a trained model must know of them."""

from collections.abc import Sequence
from typing import Literal, Self, TypeAlias

import numpy as np
from pydantic import BaseModel, ConfigDict

Kind: TypeAlias = Literal["multiclass", "multilabel", "regression"]


def kind_of(labels: np.ndarray) -> Kind:
    """Labels are a class's index for each sample, or a row for each: uint8 for tags, and floats for values."""
    return "multiclass" if labels.ndim == 1 else "regression" if labels.dtype.kind == "f" else "multilabel"


def label_text(label: np.ndarray, classes: Sequence[str]) -> str:
    """Returns one sample's label, for a person to read."""
    if label.ndim == 0:
        return classes[int(label)]
    if label.dtype.kind == "f":
        return ", ".join(f"{value:.5g}" for value in label)
    return ", ".join(classes[number] for number in np.flatnonzero(label).tolist()) or "nothing"


class Target(BaseModel):
    """It is stored with a run, its weights and its exports."""

    model_config = ConfigDict(frozen=True)

    kind: Kind = "multiclass"
    separator: str = " "  # between the labels of one sample
    # A regression's model learns standardised values, so that one learning rate suits any unit.
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def standardising(cls, values: np.ndarray) -> Self:
        # Rounded, so that the order of a sum on another machine changes nothing.
        mean, std = ([float(np.float32(value)) for value in row] for row in (values.mean(0), values.std(0)))
        return cls(kind="regression", mean=tuple(mean), std=tuple(value or 1.0 for value in std))
