"""The images and the labels among the columns of a Hugging Face dataset. Its own decoder is never used."""

import json
import os
from pathlib import Path
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
from pyarrow import compute

from trainer.errors import UserError
from trainer.utils import some_of
from trainer.vision.decode import SIGNATURE, Encoded
from trainer.vision.encoded import Blobs, EncodedSource, stamp_of
from trainer.vision.formats.arrays import as_images
from trainer.vision.formats.naming import IMAGE_NAMES, LABEL_NAMES, named_as, usual
from trainer.vision.formats.reading import Reading
from trainer.vision.groups import columns_beside
from trainer.vision.labels import distinct_names, labels_from_array
from trainer.vision.source import ArraySource, Labels, Source, UnlabelledError
from trainer.vision.tags import labels_from_tags

_PATH_NAMES = ("path", "filepath", "file", "filename", "imagepath")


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


def source_from_columns(dataset: Any, where: str, folder: Path, config: Reading) -> Source:
    if not len(dataset):
        raise UserError(f"{where} holds no images. Write or fetch the set again.")
    features = _flattened(dataset.features)
    images = _image_column(dataset, features, where, config)
    others = {name: kind for name, kind in features.items() if name != images}
    named = [name for key, name in columns_beside(list(others), config).items() if key in config.other_columns]
    chosen = _label_columns({name: kind for name, kind in others.items() if name not in named}, where, config)
    flat = [name for name in others if name not in chosen and not _is_nested(_column(dataset, name).type)]
    beside = columns_beside(flat, config)
    labels = _labels([_column(dataset, name) for name in chosen], chosen, features[chosen[0]], where, config)
    labels = labels._replace(
        columns={k: _as_numpy(_column(dataset, name), where).astype(str) for k, name in beside.items()}
    )
    if _is_nested(dataset.data.column(images).type):
        pixels = _as_numpy(dataset.data.column(images), f"{where}:{images}")
        return ArraySource(as_images(pixels, labels.values.shape, where, config), labels, where)
    return EncodedSource(_Cells(dataset, images, where, folder), labels)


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


def _image_column(dataset: Any, features: dict[str, Any], where: str, config: Reading) -> str:
    names = dataset.column_names
    if config.images:
        return named_as(config.images, names, "data.images", where)
    holding = [name for name in names if _holds_images(features.get(name), dataset.data.column(name))]
    if len(holding) == 1:
        return holding[0]
    if found := usual(holding or names, (*IMAGE_NAMES, *_PATH_NAMES), "data.images", where):
        return found
    raise UserError(f"Which column of {where} has the images? Set data.images to one of {some_of(names, 12)}.")


def _holds_images(feature: Any, column: Any) -> bool:
    if isinstance(feature, datasets.Image):
        return True
    first = None if _is_nested(column.type) else column[0].as_py()
    content = first.get("bytes") if isinstance(first, dict) else first
    return isinstance(content, bytes) and SIGNATURE.match(content) is not None


def _label_columns(features: dict[str, Any], where: str, config: Reading) -> list[str]:
    own = [name for name in features if not name.startswith("__")]
    if config.label_columns and own:
        return [named_as(name, own, "data.labels", where) for name in config.label_columns]
    declared = [name for name in own if isinstance(features[name], datasets.ClassLabel)]
    if len(declared) == 1:
        return declared
    by_field = {name.rpartition(".")[2]: name for name in reversed(declared or own)}
    if found := usual(by_field, LABEL_NAMES, "data.labels", where):
        return [by_field[found]]
    kind = UserError if declared else UnlabelledError
    advice = f"Set data.labels to one of {some_of(own, 12)}." if own else "Add one. Unpack a tar of class folders."
    raise kind(f"{where} has no column known as labels. {advice}")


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
            raise UserError(f"The lists in {where} differ in length. Store images encoded, and one label for each.")
        shape.append(lengths[0])
        column = compute.list_flatten(column)
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    return np.array(column.to_numpy()).reshape(shape)
