"""What W&B gets at the end of a run, beside its metrics."""

import base64
import io
from collections import Counter
from collections.abc import Sequence
from typing import Any

from PIL import Image

from trainer.tracking.validation import Example, Validation, class_name

_MOST_CLASSES = 30  # more would make its chart unreadable


def media(validation: Validation, samples: Sequence[Example] | None) -> dict[str, Any]:
    """Without `samples`, no image and no file's name is sent."""
    confusion = {"val/confusion": _confusion(validation)} if validation.confusion else {}
    return confusion if samples is None else confusion | {"val/predictions": _predictions(validation, samples)}


def _confusion(validation: Validation) -> Any:
    """W&B's own helper takes a list of every sample, and makes a row for every pair of classes."""
    import wandb

    classes, mistakes = validation.classes, Counter[int]()
    for label, predicted, count in validation.confusion:
        mistakes.update(dict.fromkeys((label, predicted), count * (label != predicted)))
    shown = sorted(sorted(range(len(classes)), key=lambda number: -mistakes[number])[:_MOST_CLASSES])
    counts = {(label, predicted): count for label, predicted, count in validation.confusion}
    rows = [[classes[label], classes[other], counts.get((label, other), 0)] for label in shown for other in shown]
    columns: list[Any] = ["Actual", "Predicted", "nPredictions"]
    title = "Confusion matrix" + (f" of the {len(shown)} most confused classes" if len(shown) < len(classes) else "")
    table = wandb.Table(columns=columns, data=rows)
    return wandb.plot_table("wandb/confusion_matrix/v1", table, {name: name for name in columns}, {"title": title})


def _predictions(validation: Validation, samples: Sequence[Example]) -> Any:
    import wandb

    rows = [
        [
            wandb.Image(Image.open(io.BytesIO(base64.b64decode(one.picture))), file_type="jpg"),
            one.name,
            *(class_name(validation.classes, number) for number in (one.label, one.predicted)),
            one.probability,
        ]
        for one in {one.name: one for one in (*validation.mistakes, *samples)}.values()
        if one.picture
    ]
    return wandb.Table(columns=["image", "name", "label", "predicted", "probability"], data=rows)
