"""Tokenized rows as records, which the common code splits, holds out and folds."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from trainer.data.formats.table_columns import are_fractions
from trainer.data.labels.parsing import labels_from_array, labels_from_names
from trainer.data.labels.tags import labels_from_tags
from trainer.data.reading import Reading
from trainer.data.records import Labels, Records, UnlabelledError
from trainer.errors import UserError
from trainer.text.encoding import FLAG
from trainer.text.token_cache import TokenCache

_EXCERPT = 64  # tokens


class TokenRecords(Records):
    """The rows of one source, or of several that are mixed. A row's digest is that of its prompt."""

    keeps_order = knows_digests = True

    def __init__(
        self,
        caches: Sequence[TokenCache],
        task: str,
        tokenizer: Any,
        reading: Reading,
        declared: list[str] | None = None,
    ) -> None:
        """`declared` has the names of the classes, where the file lists them."""
        self.caches, self.task, self.tokenizer, self.declared = list(caches), task, tokenizer, declared
        self._starts = np.cumsum([0, *(cache.facts.rows for cache in caches)])
        self.places = np.arange(self._starts[-1])
        cells = [one for cache in caches for one in cache.facts.cells]
        before = np.cumsum([0, *(len(cache.facts.cells) for cache in caches)])
        numbers = self.column("cells") + before[self.sources] if any(cells) else self.places[:0]
        labels = (
            self._labels(cells, numbers, reading)
            if task == "labels"
            else Labels(np.zeros(len(self.places), np.int64), [])
        )
        keys = [key for key in reading.other_columns if any(key in one for one in cells)]
        columns = {key: np.array([one.get(key, "") for one in cells])[numbers] for key in keys}
        super().__init__(labels._replace(columns=columns))

    @property
    def sources(self) -> np.ndarray:
        """Returns the number of each row's source."""
        return np.searchsorted(self._starts, self.places, side="right") - 1

    def column(self, name: str) -> np.ndarray:
        """Returns a field of `token_cache.ROW` for each row."""
        parts = [cache.rows[name] for cache in self.caches]
        return np.asarray((parts[0] if len(parts) == 1 else np.concatenate(parts))[self.places])

    @property
    def lengths(self) -> np.ndarray:
        """Returns the tokens of each row, or of the longer side of a pair."""
        first = self.column("first")
        return np.maximum(first, self.column("length") - first)

    def _entry(self, index: int) -> tuple[TokenCache, Any]:
        number = int(np.searchsorted(self._starts, self.places[index], side="right")) - 1
        return self.caches[number], self.caches[number].rows[self.places[index] - self._starts[number]]

    def row(self, index: int) -> list[np.ndarray]:
        """Returns the row's tokens, or those of its chosen and its rejected side."""
        cache, entry = self._entry(index)
        tokens = np.array(cache.tokens[entry["start"] : entry["start"] + entry["length"]])
        return np.split(tokens, [entry["first"]]) if entry["first"] else [tokens]

    def name(self, index: int) -> str:
        cache, entry = self._entry(index)
        return cache.name(entry["file"], entry["line"])

    def excerpt(self, index: int) -> str:
        return self.tokenizer.decode((self.row(index)[0][:_EXCERPT] & ~FLAG).tolist(), skip_special_tokens=True)

    def content(self) -> bytes:
        return self.column("digest").tobytes()

    def digests(self, indices: np.ndarray) -> np.ndarray:
        return self.column("key")[indices]

    def decoded_digests(self) -> np.ndarray:
        return self.column("key")

    def _labels(self, cells: list[dict[str, str]], numbers: np.ndarray, reading: Reading) -> Labels:
        """Reads each distinct cell once. `numbers` has the place of each row's among them."""
        used, numbers = np.unique(numbers, return_inverse=True)
        cells, where = [cells[at] for at in used], self.caches[0].names[0].rpartition(",")[0]
        names = list(dict.fromkeys(name for one in cells for name in one if name.startswith("label ")))
        table = np.array([[one.get(name, "") for name in names] for one in cells], str).reshape(len(cells), len(names))
        if not (table != "").any():
            raise UnlabelledError(f"{where} has no labels. Give every row one, or set data.labels to their column.")
        first = table[:, 0].tolist()
        if len(names) == 1 and (reading.kind == "multilabel" or (reading.kind == "auto" and first[0].startswith("["))):
            if self.declared:
                first = [json.dumps([self.declared[at] for at in json.loads(cell)]) for cell in first]
            return labels_from_tags(first, numbers, where, reading.known)
        is_measured = (
            len(names) > 1 or reading.kind == "regression" or (reading.kind == "auto" and are_fractions(first))
        )
        for at, own in enumerate(table.tolist()):
            if odd := [cell for cell in own if not cell or (is_measured and _number(cell) is None)]:
                fault = f"its label {odd[0]} is not a number, as the others are" if odd[0] else "it has no label"
                raise UserError(f"{self.name(int(np.argmax(numbers == at)))}: {fault}. Correct it, or remove the row.")
        if is_measured:
            values = np.array([list(map(_number, own)) for own in table.tolist()])[numbers]
            columns = [name.removeprefix("label ") for name in names] if len(names) > 1 else None
            return labels_from_array(values, where, columns, reading.kind if columns else "regression")
        if self.declared and all(_number(cell) is not None for cell in first):
            return labels_from_array(np.array(first, float).astype(np.int64)[numbers], where, self.declared)
        distinct = labels_from_names(first, where)
        column = next(iter(self.caches[0].facts.forms)).rpartition(" labels in ")[2]
        return distinct._replace(values=distinct.values[numbers], column=column)


def _number(cell: str) -> float | None:
    try:
        return float({"true": 1, "false": 0}.get(cell.lower(), cell))
    except ValueError:
        return None
