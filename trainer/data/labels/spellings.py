"""One class under several spellings."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from trainer.config.data import DataConfig
from trainer.data.labels.parsing import sorted_classes
from trainer.data.records import Records


def as_seen(name: str) -> str:
    """Returns the name without what no one sees: no-break and doubled spaces, and characters of no width."""
    return " ".join(re.sub("[\u200b\u2060\ufeff\xad]", "", name).split()) or name


def as_meant(name: str) -> str:
    """Returns one key for names that differ only in letter case, word separators, or a final point or .0."""
    plain = re.sub(r"(?<=\d)\.0+$|\.$", "", unicodedata.normalize("NFKC", as_seen(name)).casefold())
    return re.sub(r"(?<=[^\W\d_])[ _-]+(?=[^\W_])", " ", plain)


def class_key(config: DataConfig) -> Callable[[str], str]:
    """Returns the function that gives two names of one class the same result."""
    return as_meant if config.spellings == "merge" else str if config.spellings == "exact" else as_seen


def alike(classes: Sequence[str]) -> list[list[str]]:
    by_meaning = defaultdict(list)
    for name in classes:
        by_meaning[as_meant(name)].append(name)
    return [names for names in by_meaning.values() if len(names) > 1]


def unify_spellings(source: Records, config: DataConfig, known: Sequence[str]) -> None:
    """Each class gets its name among the known ones, or else its most frequent spelling."""
    if config.spellings == "exact" or source.kind == "regression":
        return
    key, by_count = class_key(config), np.argsort(-source.counts(), kind="stable")
    chosen = {key(source.classes[label]): as_seen(source.classes[label]) for label in by_count[::-1]}
    chosen |= {key(name): name for name in known}
    if (names := [chosen[key(name)] for name in source.classes]) != source.classes:
        classes = list(dict.fromkeys(names)) if source.classes_declared else sorted_classes(names)
        numbers = {name: number for number, name in enumerate(classes)}
        source.renumber(classes, {old: numbers[new] for old, new in zip(source.classes, names, strict=True)})
