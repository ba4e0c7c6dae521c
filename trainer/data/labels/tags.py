"""Several labels in one cell."""

import ast
from collections.abc import Collection, Sequence
from contextlib import suppress

import numpy as np

from trainer.data.labels.parsing import sorted_classes
from trainer.data.records import Labels, UnlabelledError
from trainer.errors import UserError
from trainer.utils import usable_memory
from trainer.utils.text import composed

# In order of preference: a tag may well have a space or a slash in it, and seldom a bar.
_SEPARATORS = ("|", ";", ",", "\t", "+", "&", "/", " ")
_PLAIN_SEPARATORS = 4


def labels_from_tags(cells: Sequence[str], rows: np.ndarray, where: str, known: Collection[str] = ()) -> Labels:
    """`rows` gives each sample's place among the distinct `cells`. A cell that is a known label stays whole."""
    whole = set(known)
    separator = _separator([cell for cell in cells if cell not in whole])
    tags = [[cell] if cell in whole else _split(cell, separator) for cell in cells]
    if not (classes := sorted_classes(tag for own in tags for tag in own)):
        raise UnlabelledError(f"{where} has no labels. Give the samples some.")
    if len(rows) * len(classes) > usable_memory() / 4:
        raise UserError(
            f"{where} has {len(classes):,} labels for {len(rows):,} samples, which is more than the memory holds. "
            "Check that data.labels names the labels, or drop the rare ones."
        )
    numbers, table = {name: number for number, name in enumerate(classes)}, np.zeros((len(cells), len(classes)), "u1")
    for row, own in zip(table, tags, strict=True):
        row[[numbers[tag] for tag in own]] = 1
    return Labels(table[rows], classes, declared=True, separator=separator)


def list_of_tags(classes: Sequence[str]) -> str | None:
    """Returns a class that looks like several others, if splitting them all leaves fewer names."""
    separator = _separator(classes)
    tags = {name: _split(name, separator) for name in classes}
    several = [name for name, own in tags.items() if len(own) > 1]
    alone = {own[0] for own in tags.values() if len(own) == 1}
    if made_of_others := [name for name in several if alone.issuperset(tags[name])]:
        # Among many classes of two words, such as "tiger cat", a few are so by chance.
        return made_of_others[0] if 4 * len(made_of_others) >= len(several) else None
    is_fewer = len({tag for own in tags.values() for tag in own}) < len(classes)
    return several[0] if several and (is_fewer or separator in "|;" or _listed(several[0])) else None


def _separator(cells: Sequence[str]) -> str:
    cells = [cell for cell in cells if _listed(cell) is None]
    for place, separator in enumerate(_SEPARATORS):
        having = [cell for cell in cells if separator in cell]
        if having and (place < _PLAIN_SEPARATORS or _gives_other_cells(having, separator, cells)):
            return separator
    return " " if cells else "|"


def _gives_other_cells(having: list[str], separator: str, cells: Sequence[str]) -> bool:
    """Tells whether a part also occurs without its partner, as "black" does not if "black&white" is one tag."""
    words = [word for cell in cells for word in cell.split() if word != separator]
    parts = {part.strip() for cell in having for part in cell.split(separator)}
    joined = {word for word in words if separator in word}
    return bool(parts & set(cells)) or sum(len(word.split(separator)) for word in joined) > len(
        {part for word in joined for part in word.split(separator)}
    )


def _split(cell: str, separator: str) -> list[str]:
    if (parts := _listed(cell)) is None:
        parts = cell.strip("[]").split(None if separator == " " else separator)
    return [composed(tag) for part in parts if (tag := part.strip().strip("'\""))]


def _listed(cell: str) -> list[str] | None:
    """Returns the items of a list as JSON or Python writes it."""
    if cell.startswith(("[", "(", "{")) and ("," in cell or len(cell.split()) < 2):  # NumPy's have no commas
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            if isinstance(items := ast.literal_eval(cell), list | tuple | set):
                return [str(item) for item in items]
    return None
