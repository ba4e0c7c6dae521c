"""What the report and W&B show of the last validation. A run keeps it, so that its report needs no data."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

from PIL import Image
from pydantic import BaseModel, Field

# A true class, a predicted one, and how often. Only what occurred: at 1,000 classes, most pairs never do.
Confusion: TypeAlias = list[tuple[int, int, int]]


class Example(BaseModel):
    name: str
    label: int | str  # a class's index; or as text, the labels or values of another kind of task
    predicted: int | str
    probability: float | None = None
    loss: float | None = None
    picture: str = Field(pattern=r"^[A-Za-z0-9+/=]*$")  # a JPEG in base64; empty if the file is gone
    text: str = ""  # the start of a sample that is a text


class Answer(BaseModel):
    prompt: str
    before: str
    after: str


class Validation(BaseModel):
    step: int
    classes: list[str]
    confusion: Confusion
    mistakes: list[Example]  # the highest loss first
    kind: str = "multiclass"
    samples: int = 0
    per_class: dict[str, dict[str, Any]] = {}  # where no confusion matrix gives it
    points: dict[str, list[tuple[float, float]]] = {}  # some of a regression's true and predicted values
    answers: list[Answer] = []  # a language model's


def class_name(classes: Sequence[str], number: int | str) -> str:
    """A model may have more outputs than there are classes."""
    if isinstance(number, str):
        return number
    return classes[number] if number < len(classes) else f"(output {number})"


def by_class(confusion: Confusion, classes: Sequence[str]) -> dict[str, dict[str, Any]]:
    """Precision is None for a class that was never predicted, and recall for one with no sample."""
    samples, chosen, right = Counter[int](), Counter[int](), Counter[int]()
    for label, predicted, count in confusion:
        samples[label] += count
        chosen[predicted] += count
        right[label] += count * (label == predicted)
    return {
        name: {
            "precision": right[number] / chosen[number] if chosen[number] else None,
            "recall": right[number] / samples[number] if samples[number] else None,
            "samples": samples[number],
        }
        for number, name in enumerate(classes)
    }


def encoded(image: Image.Image, kind: str) -> str:
    image.save(stream := io.BytesIO(), kind, quality=85)
    return base64.b64encode(stream.getvalue()).decode()
