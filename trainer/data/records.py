"""Labelled samples of any kind, which are read by their index."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from copy import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
import xxhash

from trainer.config.data import DataConfig
from trainer.data.sampler import Request
from trainer.data.targets import Kind, kind_of, label_text
from trainer.errors import UserError
from trainer.utils import ProgressLog
from trainer.utils.seeding import Stream, derive, uniforms

if TYPE_CHECKING:
    from PIL import Image

_ROWS_IN_A_BLOCK, MOST_REPLACEMENTS = 256, 64
Split: TypeAlias = Literal["train", "val", "test"]


class Labels(NamedTuple):
    values: np.ndarray
    classes: list[str]
    declared: bool = False  # the source lists its classes itself, so their order is its own
    separator: str = " "  # between the tags of a cell
    columns: Mapping[str, np.ndarray] | None = None  # each sample's group, fold and likely groups, as text
    column: str = ""  # the name of the column that the labels are from, if they are from one


def digest_of(content: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(content)


class Records(ABC):
    """Has a length, a row for each index, and a digest of each row. Splits, hold-outs and folds need no more."""

    classes: list[str]
    labels: np.ndarray  # int64 indices into `classes`; or a column for each of them, as `kind_of` says
    columns: Mapping[str, np.ndarray] = {}
    classes_declared, separator, label_column = False, " ", ""
    dtype: np.dtype = np.dtype(np.uint8)  # of a row's values, once it is decoded
    keeps_order = False  # it is not to be sorted by class
    is_streamed = False  # its `labels` are placeholders, and the true ones come with `supplied`
    is_lazy = False  # it was not screened, and an unreadable sample is replaced when it is met
    knows_digests = False  # `digests` reads no row
    _part_of: "tuple[Records, np.ndarray] | None" = None

    def __init__(self, labels: Labels) -> None:
        self.places = np.arange(len(labels.values))  # where each row is stored, which a subset shares with its whole
        self.label_with(labels)

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def row(self, index: int) -> Any:
        """Returns a sample as it is stored: an array, the content of a file, or a path."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Tells where a person finds the sample."""

    @abstractmethod
    def content(self) -> bytes | memoryview:
        """Returns what the fingerprint knows of the rows."""

    @cached_property
    def fingerprint(self) -> str:
        """Runs store this, so a change in how it is made would refuse their resume."""
        digest = hashlib.sha256("\0".join(self.classes).encode(errors="surrogateescape"))
        stored_as = "<i8" if self.labels.ndim == 1 else self.labels.dtype.newbyteorder("<")
        digest.update(self.labels.astype(stored_as).tobytes())
        if self._part_of:
            digest.update(self._part_of[0].fingerprint.encode() + self._part_of[1].astype("<i8").tobytes())
        else:
            digest.update(self.content())
        return digest.hexdigest()[:16]

    @property
    def kind(self) -> Kind:
        return kind_of(self.labels)

    @property
    def has_labels(self) -> bool:
        """Records without labels, such as a language model's, have no classes, and zeros for their labels."""
        return bool(self.classes)

    def label_with(self, labels: Labels) -> None:
        self.labels, self.classes, self.classes_declared, self.separator, columns, self.label_column = labels
        self.columns = columns or self.columns

    def subset(self, indices: np.ndarray) -> Self:
        part = copy(self)
        vars(part).pop("fingerprint", None)
        part.places, part.labels, part._part_of = self.places[indices], self.labels[indices], (self, indices)
        part.columns = {name: values[indices] for name, values in self.columns.items()}
        return part

    def take(self, indices: np.ndarray) -> Self:
        """Returns these rows as a set of their own, to sort them or to leave out some."""
        return self.subset(indices)

    def divided(self, held: np.ndarray) -> tuple[Self, Self]:
        """Returns the samples that `held` does not mark, and those that it does."""
        return self.subset(np.flatnonzero(~held)), self.subset(np.flatnonzero(held))

    def listed(self, config: DataConfig) -> "Records":
        """Returns records that know each sample's label and digest. A stream is read once for that."""
        return self

    def sample(self) -> "Records":
        """Returns the rows that can be read without a wait, from which the automatic settings are judged."""
        return self

    def thumbnail(self, index: int) -> "Image.Image | None":
        """Returns a picture of the sample for the report, if it has one."""
        return None

    def excerpt(self, index: int) -> str:
        """Returns the start of the sample for the report, if it is a text."""
        return ""

    def replacements(self, index: int) -> Iterator[int]:
        """Yields the samples that stand in for an unreadable one, best first. They follow from its index alone."""
        draws = uniforms(derive(0, Stream.REPLACEMENT), np.array([index]), MOST_REPLACEMENTS)
        return iter((draws[0] * len(self)).astype(np.int64).tolist())

    def supplied(self, requests: Iterable[Request], prefetch: bool) -> Generator["Records | None", None, None]:
        """Yields records of just the rows of each request, where a worker could not get at them itself."""
        yield from (None for _ in requests)

    def left_out_beside(self, indices: np.ndarray) -> list[tuple[str, str]]:
        """Returns a name and a reason for each sample that has no index, and that reading these has shown."""
        return []

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        """Returns many rows as one array, where they are stored so."""
        return None

    def in_source(self, marks: np.ndarray) -> np.ndarray:
        """Turns marks on the rows of listed records into marks on those of the records that they list."""
        return marks

    def digests(self, indices: np.ndarray) -> np.ndarray:
        """Returns a uint64 for each row, by its content. Runs store them, to know their samples wherever those move."""
        runs = np.array_split(indices, len(indices) // _ROWS_IN_A_BLOCK + 1) if len(indices) else ()
        blocks = (self.block(run) for run in runs)
        return np.array([digest_of(row.tobytes()) for block in blocks if block is not None for row in block], "u8")

    def decoded_digests(self) -> np.ndarray | None:
        """Returns a digest of each row's values, or None for files that have not been decoded."""
        work, digests = ProgressLog("looking for copies", len(self)), []
        for indices in np.array_split(np.arange(len(self)), len(self) // _ROWS_IN_A_BLOCK + 1):
            digests.append(self.digests(indices))
            work.advance(len(indices))
        return np.concatenate(digests)

    def renumber(self, classes: list[str], numbers: Mapping[str, int]) -> None:
        """Takes on other classes. Labels follow their names, so that a missing class shifts none."""
        places = np.array([numbers.get(name, -1) for name in self.classes], np.int64)
        if self.labels.ndim == 1:
            self.labels = places[self.labels]
        else:
            before, self.labels = self.labels, np.zeros((len(self), len(classes)), self.labels.dtype)
            for column in np.flatnonzero(places >= 0):
                own = self.labels[:, places[column]]  # two tags may become one
                own[:] = own | before[:, column] if before.dtype.kind == "u" else before[:, column]
        self.classes = classes

    def label_text(self, index: int) -> str:
        return label_text(self.labels[index], self.classes) if self.has_labels else "no label"

    def counts(self) -> np.ndarray:
        """Counts the samples that have each class."""
        if self.kind == "multiclass":
            return np.bincount(self.labels, minlength=len(self.classes))[: len(self.classes)]
        return self.labels.sum(0, np.int64) if self.kind == "multilabel" else np.full(len(self.classes), len(self))


class ArrayRecords(Records):
    """The rows of an array in memory."""

    def __init__(self, array: np.ndarray, labels: Labels, origin: str) -> None:
        super().__init__(labels)
        self.array, self.origin, self.dtype = array, origin, array.dtype

    def row(self, index: int) -> np.ndarray:
        return self.array[self.places[index]]

    def name(self, index: int) -> str:
        return f"{self.origin}[{self.places[index]}]"

    def block(self, indices: np.ndarray) -> np.ndarray:
        return self.array[self.places[indices]]

    def content(self) -> memoryview:
        return np.ascontiguousarray(self.array).data.cast("B")


class UnlabelledError(UserError):
    """A split has samples and no labels. That is usual for a test split, which is then passed over."""


# The splits at one location, each opened only if it is needed. Data with no named splits counts as `train`.
SplitOpeners: TypeAlias = dict[Split, Callable[[], Records]]


def evenly_spaced(samples: int, most: int) -> np.ndarray:
    count = min(samples, most)
    return np.arange(count) * samples // count
