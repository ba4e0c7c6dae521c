"""The confusion matrix and the table of classes, as a page shows them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

from trainer.tracking.validation import Validation, by_class, class_name, encoded

_MOST_CLASSES_IN_A_TABLE, _PAIRS = 24, 12


def class_details(validation: Validation | None) -> dict[str, Any] | None:
    if not (validation and validation.confusion):
        return None
    classes, confusion = validation.classes, validation.confusion
    metrics = by_class(confusion, classes)
    samples = [own["samples"] for own in metrics.values()]
    errors = sorted((cell for cell in confusion if cell[0] != cell[1]), key=lambda cell: -cell[2])
    taken_for = {label: class_name(classes, predicted) for label, predicted, _ in reversed(errors)}
    table = [own | {"name": name, "taken_for": taken_for.get(n, "")} for n, (name, own) in enumerate(metrics.items())]
    inside = [(label, predicted, count) for label, predicted, count in confusion if predicted < len(classes)]
    fits = len(classes) <= _MOST_CLASSES_IN_A_TABLE
    return {
        "classes": classes,
        "samples": sum(samples),
        "name_of": lambda number: class_name(classes, number),
        "cells": {(label, other): (count, count / samples[label]) for label, other, count in inside} if fits else None,
        "heatmap": None if fits else _heatmap(inside, samples),
        "pairs": errors[:_PAIRS],
        "table": sorted(table, key=lambda own: (own["recall"] is None, own["recall"])),
    }


def _heatmap(confusion: Sequence[tuple[int, int, int]], samples: Sequence[int]) -> str:
    """Classes share a cell until it is large enough to see. Right predictions are blue, and wrong ones red."""
    together = math.ceil(len(samples) / 250)
    side = math.ceil(len(samples) / together)
    right, wrong = np.zeros((2, side, side))
    for label, predicted, count in confusion:
        (right if label == predicted else wrong)[label // together, predicted // together] += count / samples[label]
    right, wrong = (np.sqrt(shares / (shares.max() or 1))[..., None] for shares in (right, wrong))
    pixels = 255 - np.where(right > 0, right * (225, 160, 60), wrong * (55, 205, 215))
    return encoded(Image.fromarray(pixels.astype(np.uint8)), "PNG")
