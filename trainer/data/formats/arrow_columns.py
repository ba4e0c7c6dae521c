"""The samples and the labels among the columns of a Hugging Face dataset. Its own decoder is never used."""

import json
import os
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from pyarrow import compute

from trainer.data.files import Blobs, Encoded, stamp_of
from trainer.data.formats.columns import columns_of_labels, sample_column
from trainer.data.labels.parsing import distinct_names, labels_from_array
from trainer.data.labels.tags import labels_from_tags
from trainer.data.reading import Reading
from trainer.data.records import Labels, Records
from trainer.data.splits.groups import columns_beside
from trainer.errors import UserError


class _Cells(Blobs):
    """A column of encoded images, of paths, or of both. The table is memory-mapped, and pickled as its paths."""

    def __init__(self, dataset: Any, column: str, where: str, folder: Path) -> None:
        self._table, self._column, self._where, self._folder = dataset.data, column, where, folder
        self.origin, self.title = f"{folder.resolve()} {where} {column}", where
        files = [os.fsencode(file["filename"]) for file in dataset.cache_files]
        self.stamps = np.arange(len(dataset)) ^ hash(tuple(stamp_of(file)[1] for file in files))
        self.sizes = np.concatenate([_lengths(chunk) for chunk in self._table.column(column).chunks])
        for row in np.flatnonzero(self.sizes == 0).tolist():
            if isinstance(path := self.get(row), str):
                self.sizes[row], self.stamps[row] = stamp_of(os.fsencode(path))

    def _cell(self, row: int) -> Any:
        return self._table.column(self._column)[row]

    def get(self, row: int) -> Encoded:
        value = self._cell(row).as_py()
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        return str(self._folder / value) if isinstance(value, str) else value or b""

    def name(self, row: int) -> str:
        cell = self._cell(row)
        if isinstance(cell, pa.StructScalar):
            cell = cell.get("path") if cell.is_valid else None
        path = cell.as_py() if isinstance(cell, pa.StringScalar | pa.LargeStringScalar) else None
        return f"{self._where}[{row}]" + (f" ({path})" if path else "")


def _lengths(chunk: Any) -> np.ndarray:
    if pa.types.is_struct(chunk.type):
        chunk = chunk.field("bytes")
    if not (pa.types.is_binary(chunk.type) or pa.types.is_large_binary(chunk.type)):
        return np.zeros(len(chunk), np.int64)
    return compute.binary_length(chunk).fill_null(0).to_numpy().astype(np.int64)


def records_from_columns(dataset: Any, where: str, folder: Path, config: Reading) -> Records:
    if not len(dataset):
        raise UserError(f"{where} holds no samples. Write or fetch the set again.")
    features = _flattened(dataset.features)
    holding = [name for name in dataset.column_names if _holds_samples(dataset, name, config)]
    images = sample_column(dataset.column_names, holding, config, where)
    others = {name: kind for name, kind in features.items() if name != images}
    named = [name for key, name in columns_beside(list(others), config).items() if key in config.other_columns]
    declared = [name for name, kind in others.items() if isinstance(kind, datasets.ClassLabel)]
    chosen = columns_of_labels([name for name in others if name not in named], declared, config, where)
    flat = [name for name in others if name not in chosen and not _is_nested(_column(dataset, name).type)]
    beside = columns_beside(flat, config)
    labels = _labels([_column(dataset, name) for name in chosen], chosen, features[chosen[0]], where, config)
    labels = labels._replace(
        columns={k: _as_numpy(_column(dataset, name), where).astype(str) for k, name in beside.items()}
    )
    if _is_nested(dataset.data.column(images).type):
        array = _as_numpy(dataset.data.column(images), f"{where}:{images}")
        return config.formats.from_array(array, labels, where, config)
    return config.formats.from_files(_Cells(dataset, images, where, folder), labels)


def _column(dataset: Any, name: str) -> Any:
    top, *inner = [name] if name in dataset.features else name.split(".")
    return compute.struct_field(dataset.data.column(top), inner) if inner else dataset.data.column(top)


def _labels(columns: list[Any], names: list[str], feature: Any, where: str, config: Reading) -> Labels:
    if len(columns) > 1:
        return labels_from_array(np.stack([_as_numpy(one, where) for one in columns], 1), where, names, config.kind)
    [column], item = columns, getattr(feature, "feature", feature)
    classes = item.names if isinstance(item, datasets.ClassLabel) else None
    if _is_nested(column.type) and _holds_tags(column, classes):
        cells = [json.dumps([classes[tag] if classes else tag for tag in tags or ()]) for tags in column.to_pylist()]
        distinct, rows = np.unique(cells, return_inverse=True)
        return labels_from_tags(distinct.tolist(), rows, where)
    labels = labels_from_array(_as_numpy(column, f"{where}:{names[0]}"), where, classes, config.kind)
    return labels._replace(classes=names) if labels.classes == ["target"] else labels._replace(column=names[0])


def labels_from_values(values: dict[str, list[Any]], where: str, config: Reading) -> Labels:
    """Takes columns of values as JSON holds them. Numbers among text are text."""

    def column(own: list[Any]) -> Any:
        if any(isinstance(one, str) for one in own):
            own = [None if one is None else str(one) for one in own]
        try:
            return pa.chunked_array([pa.array(own)])
        except (pa.ArrowException, OverflowError):
            raise UserError(
                f"The labels of {where} are of several kinds, such as lists and numbers. Give all one."
            ) from None

    return _labels(list(map(column, values.values())), list(values), None, where, config)


def with_one_class_list(parts: list[Any]) -> Any:
    """Joins datasets whose lists of classes differ. Each label keeps the name that its own list gives it."""

    def names_in(part: Any, column: str) -> list[str] | None:
        item = getattr(feature := part.features[column], "feature", feature)
        return distinct_names(list(item.names)) if isinstance(item, datasets.ClassLabel) else None

    for column in parts[0].column_names:
        lists = [names_in(part, column) for part in parts]
        if all(names == lists[0] for names in lists):
            continue
        if None in lists:
            raise ValueError(f"only some of the shards name the classes of {column}")
        numbers = {name: n for n, name in enumerate(dict.fromkeys(name for names in lists for name in names or ()))}
        for place, (part, names) in enumerate(zip(parts, lists, strict=True)):
            own, stored = {n: numbers[name] for n, name in enumerate(names or ())}, part.data.column(column)
            feature, labels = datasets.ClassLabel(names=list(numbers)), list[Any]()
            if _is_nested(stored.type):
                labels, feature = [[own[n] for n in tags or ()] for tags in stored.to_pylist()], datasets.List(feature)
            else:
                labels = [own.get(n, -1) for n in stored.to_pylist()]
            parts[place] = part.remove_columns(column).add_column(column, labels, feature=feature)
    return datasets.concatenate_datasets(parts)


def _holds_tags(column: Any, classes: list[str] | None) -> bool:
    """Rows of numbers that are all of one length are one-hot rows, or values."""
    lengths = compute.unique(compute.list_value_length(column)).to_pylist()
    kind = compute.list_flatten(column).type
    return lengths != [1] and bool(classes or "string" in str(kind) or (len(lengths) > 1 and pa.types.is_integer(kind)))


def _flattened(features: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A WebDataset's label may be a field of its JSON, such as json.label."""
    flat: dict[str, Any] = {}
    for name, kind in features.items():
        has_fields = isinstance(kind, dict) and "bytes" not in kind
        flat |= _flattened(kind, f"{prefix}{name}.") if has_fields else {prefix + name: kind}
    return flat


def _holds_samples(dataset: Any, name: str, config: Reading) -> bool:
    if isinstance(dataset.features.get(name), datasets.Image):
        return True
    column = dataset.data.column(name)
    first = None if _is_nested(column.type) else column[0].as_py()
    content = first.get("bytes") if isinstance(first, dict) else first
    return isinstance(content, bytes) and config.formats.is_sample(content)


def _is_nested(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def _as_numpy(column: Any, where: str) -> np.ndarray:
    """Lists within lists become axes. A null number becomes NaN."""
    shape = [len(column)]
    while _is_nested(column.type):
        column = column.cast(getattr(column.type, "storage_type", column.type))
        lengths = compute.unique(compute.list_value_length(column)).to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            raise UserError(f"The lists in {where} differ in length. Store samples encoded, and one label for each.")
        shape.append(lengths[0])
        column = compute.list_flatten(column)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return np.array(column.to_numpy()).reshape(shape)
