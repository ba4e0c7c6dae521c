"""The report: one HTML file that fetches nothing and runs no script."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from PIL import Image

from trainer.tracking.html import chart
from trainer.tracking.validation import Validation, by_class, class_name, encoded
from trainer.utils import printable

_MOST_CLASSES_IN_A_TABLE, _PAIRS = 24, 12
_STYLES = {"train": "training", "val": "validation", "val_ema": "EMA"}
_NAMED = {
    "map": "mAP",
    "f1": "F1",
    "auc": "AUC",
    "balanced_accuracy": "balanced accuracy",
    "kappa": "kappa",
    "r2": "R²",
}
_HEADLINES = {
    "val_top1": ("top-1", "{:.2%}"),
    "val_top5": ("top-5", "{:.2%}"),
    **{f"val_{key}": (title, "{:.4f}") for key, title in _NAMED.items()},
    **{f"val_{key}": (key.upper(), "{:.4g}") for key in ("mae", "rmse")},
    "val_loss": ("loss", "{:.4f}"),
    "val_ema_top1": ("top-1, EMA", "{:.2%}"),
    "test_top1": ("test top-1", "{:.2%}"),
    "steps": ("steps", "{:,}"),
    "parameters": ("parameters", "{:,}"),
    "val_perplexity": ("perplexity", "{:,.2f}"),
    "val_token_accuracy": ("token accuracy", "{:.2%}"),
    "val_margin": ("margin", "{:.4f}"),
    **{f"{unit}_per_second": (f"{unit}/s", "{:,.0f}") for unit in ("images", "samples", "tokens")},
    **{key: (key, "{}") for key in ("strategy", "processes", "precision", "device")},
}


@dataclass(frozen=True)
class Run:
    name: str
    rows: list[dict[str, Any]]
    summary: Mapping[str, Any] | None  # None while it is unfinished
    config: Mapping[str, Any]  # by dotted key
    environment: Mapping[str, Any]
    validation: Validation | None
    without_validation: str = "This run has no validation with classes."
    is_fold: bool = False  # of the first run, which has the validation of all


def render(runs: Sequence[Run]) -> bytes:
    page = _template().render(
        runs=runs,
        headlines=_headlines(runs),
        charts=[drawn for drawn in _charts(runs) if drawn],
        frame=chart,
        differences=_differences(runs),
        details=[_details(run.validation) if run.validation and run.validation.confusion else None for run in runs],
        class_name=class_name,
        scatter=chart.scatter,
        facts=[dict(_flat(run.environment)) for run in runs],
    )
    return page.encode(errors="replace")


@cache
def _template() -> Any:
    from jinja2 import Environment, PackageLoader, StrictUndefined

    environment = Environment(
        loader=PackageLoader("trainer.tracking.html", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Escaping leaves control characters, of which one can reverse the text around it.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["shown"] = _shown
    environment.filters["number"] = lambda value: "–" if value is None else f"{value:.4g}"  # noqa: RUF001
    environment.filters["percent"] = lambda share: "–" if share is None else f"{share:.1%}"  # noqa: RUF001
    return environment.get_template("page.html.jinja")


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _flat(tree: Mapping[str, Any]) -> list[tuple[str, Any]]:
    sections = {name: value if isinstance(value, dict) else {"": value} for name, value in tree.items()}
    return [(f"{name} {key}", value) for name, section in sections.items() for key, value in section.items()]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


def _headlines(runs: Sequence[Run]) -> dict[str, list[str]]:
    def metrics(run: Run) -> Mapping[str, Any]:
        so_far = {key.replace("/", "_"): value for row in run.rows for key, value in row.items()}
        return run.summary or so_far | {"steps": so_far.get("step", 0)}

    each = [metrics(run) for run in runs]
    return {
        title: [form.format(own[key]) if _is_number(own.get(key)) else str(own.get(key) or "") for own in each]
        for key, (title, form) in _HEADLINES.items()
        if any(key in own for own in each)
    }


def _charts(runs: Sequence[Run]) -> list[chart.Chart | None]:
    def series(keys: Mapping[str, str]) -> list[chart.Series]:
        return [
            chart.Series(number, style, [(row["step"], row[key]) for row in run.rows if _is_number(row.get(key))])
            for number, run in enumerate(runs)
            for key, style in keys.items()
        ]

    def of_each_split(name: str) -> list[chart.Series]:
        keys = dict.fromkeys(key for run in runs for row in run.rows for key in row if key.endswith(f"/{name}"))
        return series({key: _STYLES[split] for key in keys if (split := key.partition("/")[0]) in _STYLES})

    logged = {key.partition("/")[2] for run in runs for row in run.rows for key in row if "/" in key}
    plain = "{:.4g}".format
    return [
        chart.chart("Loss", of_each_split("loss"), plain, from_zero=True),
        chart.chart("Top-1 accuracy", of_each_split("top1"), lambda value: f"{100 * value:.4g}%", from_zero=False),
        chart.chart("Learning rate", series({"lr": ""}), plain, from_zero=True),
        *(
            chart.chart(
                f"{unit.title()} per second", series({f"{unit}_per_second": ""}), "{:,.6g}".format, from_zero=True
            )
            for unit in ("images", "samples", "tokens")
        ),
        *(
            chart.chart(_HEADLINES.get(f"val_{name}", [name])[0], of_each_split(name), plain, from_zero=False)
            for name in sorted(logged - {"loss", "top1", "top5", "samples"})
        ),
    ]


def _differences(runs: Sequence[Run]) -> dict[str, list[Any]]:
    keys = dict.fromkeys(key for run in runs for key in run.config if key != "run.dir")
    values = {key: [run.config.get(key) for run in runs] for key in keys}
    return {key: own for key, own in values.items() if any(value != own[0] for value in own)}


def _details(validation: Validation) -> dict[str, Any]:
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
