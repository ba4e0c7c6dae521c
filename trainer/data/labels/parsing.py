"""Labels as they are stored, turned into classes, tags or values in the same way for every source."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from trainer.data.formats.limits import MOST_CLASSES
from trainer.data.records import Labels, UnlabelledError
from trainer.errors import UserError
from trainer.utils import some_of
from trainer.utils.text import composed


def sorted_classes(names: Iterable[str]) -> list[str]:
    """Sorts by number if all are numbers, so that the folders 0 to 11 have the order of the labels 0 to 11."""
    ordered = sorted(set(names))
    return sorted(ordered, key=int) if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in ordered) else ordered


def labels_from_names(names: Sequence[str], where: str) -> Labels:
    spellings = {name: composed(name.strip()) for name in set(names)}
    if not any(spellings.values()):
        raise UnlabelledError(f"{where} has no labels. Give every sample one.")
    if "" in spellings.values():
        _refuse_gaps(np.array([not spellings[name] for name in names]), where)
    classes = _within_limit(sorted_classes(spellings.values()), where)
    numbers = {name: number for number, name in enumerate(classes)}
    return Labels(np.fromiter((numbers[spellings[name]] for name in names), np.int64, len(names)), classes)


def labels_from_array(values: np.ndarray, where: str, names: Sequence[str] | None = None, kind: str = "auto") -> Labels:
    """Takes text, numbers or rows of numbers. `names` are what whole numbers index, or those of the rows' columns."""
    if values.ndim > 1:
        values = values.squeeze(tuple(axis for axis in range(1, values.ndim) if values.shape[axis] == 1))
    is_numeric = values.dtype.kind in "biuf"
    if values.ndim == 2 and is_numeric:
        return _from_rows(values, where, names, kind)
    if values.ndim != 1:
        raise UserError(f"The labels of {where} have the shape {values.shape}. Give each sample a label, or one row.")
    if not is_numeric:
        return labels_from_names([as_text(value) for value in values.tolist()], where)
    is_fractional = values.dtype.kind == "f" and bool((np.nan_to_num(values, posinf=0, neginf=0) % 1).any())
    if kind == "regression" or (kind == "auto" and is_fractional and not names):
        return _measured(values[:, None], where, ["target"])
    if is_fractional and not names and np.isfinite(values).all():
        return labels_from_names([str(value) for value in values], where)
    missing = values < 0 if values.dtype.kind != "f" else np.isnan(values) | (values < 0)
    if missing.all():
        raise UnlabelledError(f"{where} has no labels. Give every sample one.")
    if missing.any() and (names or set(np.unique(values)) != {-1, 1}):
        _refuse_gaps(missing, where)
    if values.dtype.kind == "f" and not (whole := (values == np.floor(values)) & (values < 2**53)).all():
        raise UserError(
            f"The labels of {where} are not classes: one is {values[~whole][0]}. For values, set task.kind=regression."
        )
    numbers = values.astype(np.int64)
    if names is None:
        present, indices = np.unique(numbers, return_inverse=True)
        return Labels(indices, _within_limit([str(number) for number in present], where))
    if numbers.max() >= len(names):
        raise UserError(f"{where} has the label {numbers.max()}, and names only {len(names)} classes. Correct either.")
    return Labels(numbers, distinct_names([composed(name) for name in names]), declared=True)


def _from_rows(values: np.ndarray, where: str, names: Sequence[str] | None, kind: str) -> Labels:
    if names is not None and len(names) != values.shape[1]:
        raise UserError(
            f"{where} has {values.shape[1]} labels for each sample, and {len(names)} names. Correct either."
        )
    if np.isin(values, (-1, 1)).all() and kind != "regression":
        values = values > 0
    is_binary = bool(np.isin(values, (0, 1)).all())
    if is_binary and kind in ("auto", "multiclass") and (values.sum(1) == 1).all():
        return labels_from_array(values.argmax(1), where, names)
    own = distinct_names([composed(name) for name in names] if names else [str(n) for n in range(values.shape[1])])
    if is_binary and kind in ("auto", "multilabel"):
        return Labels(values.astype(np.uint8), own, declared=True)
    if kind == "regression" or (kind == "auto" and (np.nan_to_num(values, posinf=0, neginf=0) % 1).any()):
        return _measured(values, where, own if names else [f"target_{name}" for name in own])
    if np.isin(values, (-1, 0, 1)).all() and not is_binary:
        row = np.flatnonzero((values == -1).any(1))[0]
        raise UserError(
            f"The labels of {where} are 1, 0 and -1, as for sample {row}, counted from 0. If -1 means unsure, replace "
            "it with 0 or 1, or remove those samples. If these are values, set task.kind=regression."
        )
    row = np.flatnonzero(values.sum(1) != 1 if is_binary else ~np.isin(values, (0, 1)).all(1))[0]
    raise UserError(
        f"{where} has {values.shape[1]} labels for each sample, and sample {row}, counted from 0, has "
        f"{some_of(values[row], 12)}. Give it one 1 among zeros, or set task.kind to multilabel or regression."
    )


def _measured(values: np.ndarray, where: str, names: list[str]) -> Labels:
    if (missing := ~np.isfinite(values).all(1)).all():
        raise UnlabelledError(f"{where} has no labels. Give every sample one.")
    if missing.any():
        _refuse_gaps(missing, where)
    return Labels(values.astype(np.float64), names, declared=True)


def as_text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else "" if value is None else str(value)


def _refuse_gaps(missing: np.ndarray, where: str) -> None:
    raise UserError(
        f"{where} has no label, or a negative one, for {missing.sum():,} of its {len(missing):,} samples: "
        f"numbers {some_of(np.flatnonzero(missing)[:100])}, counted from 0. Label or remove them."
    )


def _within_limit(classes: list[str], where: str) -> list[str]:
    if len(classes) > MOST_CLASSES:
        raise UserError(f"{where} has more than {MOST_CLASSES:,} classes. Check that data.labels names the labels.")
    return classes


def distinct_names(names: list[str]) -> list[str]:
    """Splits are matched by name, and ImageNet has two classes called crane."""
    seen: set[str] = set()
    for number, name in enumerate(names):
        if name in seen:
            names[number] = f"{name} ({number})"
        seen.add(name)
    return names
