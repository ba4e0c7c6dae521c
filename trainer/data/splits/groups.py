"""Columns that say which samples belong together, such as a patient's id. A hold-out must not part those."""

from collections.abc import Iterable, Sequence

import numpy as np

from trainer.config.data import DataConfig
from trainer.data.formats.naming import LABEL_NAMES, SPLIT_NAMES, plain, words_of
from trainer.data.records import Records

FOUND = "found "  # before the name of such a column, among a source's columns
LEAST_GROUPS = 5
_INDIVIDUALS = (
    *("patient", "subject", "participant", "person", "individual", "identity", "donor", "animal", "user", "writer"),
    *("speaker", "lesion", "study", "case", "exam", "visit", "scan", "series", "slide", "specimen", "video", "clip"),
    *("sequence", "scene", "session", "track", "group", "mrn", "pid"),
)
_ENDINGS = ("", "id", "ids", "uid", "uuid", "instanceuid", "no", "nr", "num", "number", "code", "key", "name", "idx")
_NAMES = {one + ending for one in _INDIVIDUALS for ending in _ENDINGS}
_NO_GROUPS = {*LABEL_NAMES, *SPLIT_NAMES, "fold", "split", "license", "licence", "batch", "shard"}
_MISSING = ("", "None", "nan", "NaN", "NA", "null")


def _names_individuals(name: str) -> bool:
    words = words_of(name.removeprefix("json."))
    # The last word alone does not count, as age_group shows.
    return any("".join(words[start:]) in _NAMES for start in range(max(1, len(words) - 1)))


def _likely_groups(names: Iterable[str], config: DataConfig) -> list[str]:
    """Returns those of the columns that may hold groups, by their names alone."""

    def is_an_id(words: list[str]) -> bool:
        return words[-1:] in (["id"], ["uid"], ["uuid"]) and _NO_GROUPS.isdisjoint(words)

    if config.group or config.split_by == "position":
        return []
    return [name for name in names if _names_individuals(name) or is_an_id(words_of(name))]


def found_groups(source: Records) -> dict[str, np.ndarray]:
    """Returns a number for each sample by the name of each column whose values repeat. An empty cell is alone."""
    found = {}
    for key, values in source.columns.items():
        if not key.startswith(FOUND):
            continue
        name, numbers = key.removeprefix(FOUND), np.unique(values, return_inverse=True)[1]
        numbers = np.where(np.isin(values, _MISSING), len(values) + np.arange(len(values)), numbers)
        distinct = len(np.unique(numbers))
        # Any other id may be a camera's, or another name for the class.
        if distinct < len(values) and (
            _names_individuals(name) or (distinct >= LEAST_GROUPS and _varies(source, numbers))
        ):
            found[name] = numbers
    return found


def _varies(source: Records, numbers: np.ndarray) -> bool:
    """Tells whether some class has several of these numbers."""
    if source.kind != "multiclass":
        return True
    return len(np.unique(numbers * len(source.classes) + source.labels)) > len(np.unique(source.labels))


def shared_groups(train: Records, other: Records) -> dict[str, int]:
    """Counts the values that both have, for each column that was found."""
    names = [name for name in found_groups(train) if FOUND + name in other.columns]
    shared = {name: np.intersect1d(train.columns[FOUND + name], other.columns[FOUND + name]) for name in names}
    return {name: len(np.setdiff1d(values, _MISSING)) for name, values in shared.items()}


def columns_beside(names: Sequence[str], config: DataConfig) -> dict[str, str]:
    """Returns the columns to keep beside the labels, by their keys: those of groups and folds, and likely groups."""
    named = {
        key: name
        for key, wanted in config.other_columns.items()
        for name in reversed(names)
        if plain(wanted) in (plain(name), plain(name.removeprefix("json.")))
    }
    return named | {FOUND + name: name for name in _likely_groups(names, config) if name not in named.values()}
