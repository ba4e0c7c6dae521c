"""Finding the images and the labels among the named arrays of .npz, NetCDF and HDF5 files."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trainer.data.formats.array_file import ArrayFile, Variable
from trainer.data.formats.naming import LABEL_NAMES, named_as, only_one, plain, split_in, usual, words_of
from trainer.data.formats.npz import npz_variables
from trainer.data.labels.parsing import as_text, labels_from_array
from trainer.data.reading import Reading
from trainer.data.records import Records, Split, SplitOpeners, UnlabelledError, evenly_spaced
from trainer.errors import UserError
from trainer.utils import some_of
from trainer.vision.formats.arrays import (
    IMAGE_NAMES,
    check_shapes,
    choose_dtype,
    converted,
    has_channels_first,
    source_in_memory,
    with_channels_last,
)
from trainer.vision.source import Source

_SAMPLED_IMAGES, _SAMPLED_VALUES = 256, 1 << 23
# One read of a run of images beats a read for each, while no more than this many are read for one that is wanted.
_MOST_READ_FOR_ONE = 2
_CLASS_LISTS = ("classes", "classnames", "labelnames")


# Takes the images, the labels and the class names.
Build = Callable[[Variable, Variable, list[str] | None], Records]


def open_variables(variables: Sequence[Variable], root: Path | None, config: Reading, build: Build) -> SplitOpeners:
    """A variable's split is in its own name, or else in its file's."""
    several = root is not None and len({variable.path for variable in variables}) > 1
    groups: dict[Split | None, list[Variable]] = defaultdict(list)
    for variable in variables:
        in_path = split_in(variable.path.relative_to(root).as_posix()) if root and several else None
        groups[split_in(variable.name) or in_path].append(variable)
    shared = groups.pop(None, [])
    with_images = {split: own for split, own in groups.items() if split and _stacks(own)}
    if "train" not in with_images and (_stacks(shared) or not with_images):
        with_images["train"] = shared
    return {split: partial(_open, own, shared, config, build) for split, own in with_images.items()}


def _stacks(variables: Sequence[Variable]) -> list[Variable]:
    return [variable for variable in variables if len(variable.shape) >= 3 and set(variable.shape[1:]) != {1}]


def _last_word(path: Path) -> str:
    return next((word for word in reversed(words_of(path.stem)) if not split_in(word)), path.stem)


def _open(own: list[Variable], shared: list[Variable], config: Reading, build: Build) -> Records:
    if not own:
        raise UserError("The file holds no arrays. Write images and labels into it.")
    # In a pair of files, such as x.h5 and y.h5, both arrays may have one name. The file's then tells them apart.
    is_reused = len({variable.name for variable in own}) < len(own)
    is_pair = is_reused and len({variable.name for variable in _stacks(own)}) == len(_stacks(own)) < len(own)
    by_name = {_last_word(v.path) if is_pair and v not in _stacks(own) else v.name: v for v in own}
    where = str(own[0].path)
    listed = some_of((f"{variable.name} {variable.shape}" for variable in own), 12)
    stacks = [variable.name for variable in _stacks(own)]
    if config.images:
        images: str | None = named_as(config.images, by_name, "data.images", where)
    else:
        images = usual(dict.fromkeys(stacks or by_name), IMAGE_NAMES, "data.images", where)
        images = images or (stacks[0] if len(set(stacks)) == 1 else None)
    if images is None:
        raise UserError(f"Which array of {where} is the images? Set data.images to one of {listed}.")
    only_one(
        [variable.path for variable in own if variable.name == images and (variable in _stacks(own) or not is_pair)]
    )
    others = [name for name in by_name if name != images]
    named = named_as(config.label_array, others, "data.labels", where) if config.label_array and others else None
    labels = named or usual(others, LABEL_NAMES, "data.labels", where)
    if labels is None:
        raise UnlabelledError(f"{where} has no array known as labels. Set data.labels to one of {listed}.")
    lists = [variable for variable in (*own, *shared) if plain(variable.name) in _CLASS_LISTS]
    names = lists[0].read() if lists and lists[0] is not by_name[labels] else None
    is_text = names is not None and names.ndim == 1 and names.dtype.kind in "SUO"
    source = build(by_name[images], by_name[labels], [as_text(name) for name in names] if is_text else None)  # type: ignore[union-attr]
    beside = {plain(name): variable for name, variable in by_name.items() if variable.shape == (len(source),)}
    source.columns = {
        key: beside[plain(name)].read().astype(str)
        for key, name in config.other_columns.items()
        if plain(name) in beside
    }
    return source


class _FileSource(Source):
    def __init__(
        self, file: ArrayFile, images: Variable, labels: Variable, names: list[str] | None, config: Reading
    ) -> None:
        self._file, self._name, self._where, self._config = file, images.name, str(images), config
        check_shapes(images.shape, labels.shape, self._where)
        super().__init__(labels_from_array(labels.read(), self._where, names, config.kind))
        axes = file.axis_names(images.name)
        self._channels_first = has_channels_first(images.shape, axes, self._where, config)
        most = max(1, min(_SAMPLED_IMAGES, _SAMPLED_VALUES // math.prod(images.shape[1:])))
        self._sampled = evenly_spaced(len(self), most)
        sample = self._stored(self._sampled)
        self._shape, self.dtype = sample.shape[1:], choose_dtype(sample, self._where, config)

    def _stored(self, indices: np.ndarray) -> np.ndarray:
        wanted, places = np.unique(indices, return_inverse=True)
        first, end = int(wanted[0]), int(wanted[-1]) + 1
        if end - first <= _MOST_READ_FOR_ONE * len(wanted):
            images = self._file.rows(self._name, slice(first, end))[indices - first]
        else:
            # Given a list, netCDF4 turns evenly spaced rows into a strided read, which goes value by value.
            images = np.stack([self._file.rows(self._name, row) for row in wanted.tolist()])[places]
        return with_channels_last(images, self._channels_first)

    def block(self, indices: np.ndarray) -> np.ndarray:
        places = self.places[indices]
        return converted(self._stored(places), self.dtype, places, self._where, self._config)

    def row(self, index: int) -> np.ndarray:
        return self.block(np.array([index]))[0]

    def shape(self, index: int) -> tuple[int, ...]:
        return self._shape

    def name(self, index: int) -> str:
        return f"{self._where}[{self.places[index]}]"

    def content(self) -> bytes:
        return self.block(self._sampled).tobytes()


def open_array_files(
    kind: Callable[[Path], ArrayFile], paths: Sequence[Path], root: Path | None, config: Reading
) -> SplitOpeners:
    by_path = {path: kind(path) for path in paths}

    def build(images: Variable, labels: Variable, names: list[str] | None) -> Records:
        return _FileSource(by_path[images.path], images, labels, names, config)

    return open_variables([variable for file in by_path.values() for variable in file.variables()], root, config, build)


def open_npz(files: Sequence[Path], root: Path | None, config: Reading) -> SplitOpeners:
    def build(images: Variable, labels: Variable, names: list[str] | None) -> Records:
        return source_in_memory(images.read(), labels.read(), str(images), config, names)

    return open_variables([variable for path in files for variable in npz_variables(path)], root, config, build)
