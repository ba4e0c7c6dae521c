"""A labelled set of images, whatever it is stored as."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import xxhash
from PIL import Image

from trainer.config.schema import DataConfig
from trainer.data.sampler import Request
from trainer.data.targets import Kind, kind_of, label_text
from trainer.errors import UserError
from trainer.utils import ProgressLog
from trainer.utils.seeding import Stream, derive, uniforms
from trainer.vision.decode import Box, Decoding, UnreadableError, part_of
from trainer.vision.jpeg_region import Jpeg

Split: TypeAlias = Literal["train", "val", "test"]

_THUMBNAIL_SIDE, _IMAGES_IN_A_BLOCK = 128, 256
MOST_REPLACEMENTS = 64


class Labels(NamedTuple):
    values: np.ndarray
    classes: list[str]
    declared: bool = False  # the source lists its classes itself, so their order is its own
    separator: str = " "  # between the tags of a cell
    columns: Mapping[str, np.ndarray] | None = None  # each image's group, fold and likely groups, as text
    column: str = ""  # the name of the column that the labels are from, if they are from one


def digest_of(content: bytes | memoryview) -> int:
    return xxhash.xxh3_64_intdigest(content)


class Source(ABC):
    classes: list[str]
    labels: np.ndarray  # int64 indices into `classes`; or a column for each of them, as `kind_of` says
    classes_declared = False
    columns: Mapping[str, np.ndarray] = {}
    separator = " "
    label_column = ""
    decoding: Decoding | None = None  # None for arrays
    is_streamed = False  # its `labels` are placeholders, and the true ones come with `supplied`
    is_lazy = False  # it was not screened, and an unreadable image is replaced when it is met
    dtype: np.dtype = np.dtype(np.uint8)  # or float32, for values that are not 8-bit pixels

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def kind(self) -> Kind:
        return kind_of(self.labels)

    def decode_with(self, decoding: Decoding) -> None:  # noqa: B027 (arrays need none)
        """Before any image is read."""

    def label_with(self, labels: Labels) -> None:
        self.labels, self.classes, self.classes_declared, self.separator, columns, self.label_column = labels
        self.columns = columns or self.columns

    @abstractmethod
    def image(self, index: int) -> np.ndarray:
        """Height x width x channels. It may be a read-only view."""

    @abstractmethod
    def shape(self, index: int) -> tuple[int, ...]:
        """The shape of `image(index)` before any shrinking, without decoding it."""

    @abstractmethod
    def name(self, index: int) -> str:
        """Where a person finds the image."""

    @abstractmethod
    def content(self) -> bytes | memoryview:
        """What the fingerprint knows of the pixels."""

    def part(self, index: int, box_of: Callable[[int, int], Box], may_keep: bool) -> np.ndarray:
        """Of `image(index)`. `box_of` takes its height and width. `may_keep` lets a pack take the image."""
        return part_of(self.image(index), box_of)

    def plain_jpeg(self, index: int) -> tuple[bytes, Jpeg] | None:
        """The file, where a device's decoder can take it."""
        return None

    def sample(self) -> "Source":
        """What the automatic settings are judged from: the images that can be read without a wait."""
        return self

    def replacements(self, index: int) -> Iterator[int]:
        """The images that stand in for an unreadable one, in order of preference. They follow from its index alone."""
        draws = uniforms(derive(0, Stream.REPLACEMENT), np.array([index]), MOST_REPLACEMENTS)
        return iter((draws[0] * len(self)).astype(np.int64).tolist())

    def supplied(self, requests: Iterable[Request], prefetch: bool) -> Generator["Source | None", None, None]:
        """For each request, a source of just its images, where a worker could not get at them."""
        yield from (None for _ in requests)

    def left_out_beside(self, indices: np.ndarray) -> list[tuple[str, str]]:
        """Images that have no index, and that reading these has shown. Each is a name and a reason."""
        return []

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        """Many images as one array, where the source holds them so."""
        return None

    @property
    def is_packed(self) -> bool:
        return False

    def unshrunk(self) -> "Source":
        return self

    def most_channels(self, indices: np.ndarray) -> int:
        return self.shape(indices[0])[2]

    def take(self, indices: np.ndarray) -> "Source":
        return Subset(self, indices)

    def divided(self, held: np.ndarray) -> tuple["Source", "Source"]:
        """Returns the images that `held` does not mark, and those that it does."""
        return Subset(self, np.flatnonzero(~held)), Subset(self.unshrunk(), np.flatnonzero(held))

    def listed(self, config: DataConfig) -> "Source":
        """Returns a source that knows each image's label and digest. A stream is read once for that."""
        return self

    def in_source(self, marks: np.ndarray) -> np.ndarray:
        """Turns marks on the images of a listed source into marks on those of the source that it lists."""
        return marks

    def stored_as(self, index: int) -> str:
        return self.dtype.name

    def thumbnail(self, index: int) -> Image.Image | None:
        """None if the file has gone."""
        try:
            pixels = self.image(index)
        except UnreadableError:
            return None
        if pixels.dtype != np.uint8:  # float data has no black and white of its own
            pixels = np.nan_to_num(pixels)
            pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
        image = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]))
        if (factor := _THUMBNAIL_SIDE // max(image.size)) > 1:  # before JPEG's blocks could blur the few pixels
            image = image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        return image

    def digests(self, indices: np.ndarray) -> np.ndarray:
        """A uint64 for each image, by its content. Runs store them, to know their images wherever those move."""
        runs = np.array_split(indices, len(indices) // _IMAGES_IN_A_BLOCK + 1) if len(indices) else ()
        blocks = (self.block(run) for run in runs)
        return np.array([digest_of(image.tobytes()) for block in blocks if block is not None for image in block], "u8")

    def pixel_digests(self) -> np.ndarray | None:
        """Returns a digest of each image's pixels. None for files that have not been decoded."""
        work, digests = ProgressLog("looking for copies", len(self)), []
        for indices in np.array_split(np.arange(len(self)), len(self) // _IMAGES_IN_A_BLOCK + 1):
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
        return label_text(self.labels[index], self.classes)

    def counts(self) -> np.ndarray:
        """The images that have each class."""
        if self.kind == "multiclass":
            return np.bincount(self.labels, minlength=len(self.classes))
        return self.labels.sum(0, np.int64) if self.kind == "multilabel" else np.full(len(self.classes), len(self))

    @cached_property
    def fingerprint(self) -> str:
        """Runs store this, so a change in how it is made would refuse their resume."""
        digest = hashlib.sha256("\0".join(self.classes).encode(errors="surrogateescape"))
        digest.update(
            self.labels.astype("<i8" if self.labels.ndim == 1 else self.labels.dtype.newbyteorder("<")).tobytes()
        )
        digest.update(self.content())
        return digest.hexdigest()[:16]


class ArraySource(Source):
    """Images in memory."""

    def __init__(self, images: np.ndarray, labels: Labels, origin: str) -> None:
        self.images, self.origin, self.dtype = images, origin, images.dtype
        self.label_with(labels)

    def image(self, index: int) -> np.ndarray:
        return self.images[index]

    def shape(self, index: int) -> tuple[int, ...]:
        return self.images.shape[1:]

    def name(self, index: int) -> str:
        return f"{self.origin}[{index}]"

    def block(self, indices: np.ndarray) -> np.ndarray:
        return self.images[indices]

    def content(self) -> memoryview:
        return np.ascontiguousarray(self.images).data.cast("B")


class Subset(Source):
    def __init__(self, whole: Source, indices: np.ndarray) -> None:
        self.whole, self.indices = whole, indices
        self.labels, self.classes, self.dtype = whole.labels[indices], whole.classes, whole.dtype
        self.columns = {name: values[indices] for name, values in whole.columns.items()}
        self.separator, self.label_column, self.decoding = whole.separator, whole.label_column, whole.decoding
        self.is_lazy = whole.is_lazy

    def image(self, index: int) -> np.ndarray:
        return self.whole.image(self.indices[index])

    def part(self, index: int, box_of: Callable[[int, int], Box], may_keep: bool) -> np.ndarray:
        return self.whole.part(self.indices[index], box_of, may_keep)

    def plain_jpeg(self, index: int) -> tuple[bytes, Jpeg] | None:
        return self.whole.plain_jpeg(self.indices[index])

    def shape(self, index: int) -> tuple[int, ...]:
        return self.whole.shape(self.indices[index])

    def name(self, index: int) -> str:
        return self.whole.name(self.indices[index])

    def block(self, indices: np.ndarray) -> np.ndarray | None:
        return self.whole.block(self.indices[indices])

    @property
    def is_packed(self) -> bool:
        return self.whole.is_packed

    def digests(self, indices: np.ndarray) -> np.ndarray:
        return self.whole.digests(self.indices[indices])

    def pixel_digests(self) -> np.ndarray | None:
        return None if (digests := self.whole.pixel_digests()) is None else digests[self.indices]

    def most_channels(self, indices: np.ndarray) -> int:
        return self.whole.most_channels(self.indices[indices])

    def stored_as(self, index: int) -> str:
        return self.whole.stored_as(self.indices[index])

    def content(self) -> bytes:
        return self.whole.fingerprint.encode() + self.indices.astype("<i8").tobytes()


class UnlabelledError(UserError):
    """A split has images and no labels. That is usual for a test split, which is then passed over."""


# The splits at one location, each opened only if it is needed. Data with no named splits counts as `train`.
SplitOpeners: TypeAlias = dict[Split, Callable[[], Source]]


def evenly_spaced(samples: int, most: int) -> np.ndarray:
    count = min(samples, most)
    return np.arange(count) * samples // count
