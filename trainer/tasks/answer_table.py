"""Predictions as CSV: the columns of each kind of task, and cells that stay text in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from typing import TextIO

import numpy as np

from trainer.data.targets import Target
from trainer.utils import printable

# A spreadsheet runs a cell that begins so. In some locales, a semicolon or a tab begins a cell too.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=\s*[=+\-@＝＋－＠])|^(?=[\t\r])")  # noqa: RUF001
_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?(e[+-][0-9]+)?")
THRESHOLD = 0.5  # the probability above which an image has a label of a multi-label task


def as_cell(text: str) -> str:
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\g<0>'", text)


def path_cell(path: str) -> str:
    """With ./ before it, a path is no formula and still the file's path."""
    return as_cell(f"./{path}" if _FORMULA.match(path) else path)


def value_cell(value: float) -> str:
    return f"{value:.8g}"


def tags_cell(present: np.ndarray, target: Target, classes: Sequence[str]) -> str:
    is_inside = any(target.separator in name for name in classes)
    return as_cell(("|" if is_inside else target.separator).join(classes[n] for n in np.flatnonzero(present).tolist()))


def answer_columns(target: Target, classes: Sequence[str]) -> list[str]:
    if target.kind == "multiclass":
        return ["path", "label", "probability"]
    return ["path", *["label"] * (target.kind == "multilabel"), *map(as_cell, classes)]


def row_cells(scores: np.ndarray, target: Target, classes: Sequence[str]) -> list[str]:
    """Returns the cells after the path, from a sample's values or from the probability of each label."""
    if target.kind == "regression":
        return list(map(value_cell, scores))
    return [tags_cell(scores > THRESHOLD, target, classes), *(f"{share:.6f}" for share in scores)]


def write_rows(rows: Iterable[Sequence[str]], out: TextIO, delimiter: str = ",") -> None:
    # With no carriage return among the line's ends, the writer would leave one unquoted.
    writer, quoting = (
        csv.writer(out, delimiter=delimiter, lineterminator="\n", quoting=kind)
        for kind in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    )
    at_terminal = out.isatty()
    for cells in rows:
        (quoting if "\r" in "".join(cells) else writer).writerow(map(printable, cells) if at_terminal else cells)
        out.flush()
