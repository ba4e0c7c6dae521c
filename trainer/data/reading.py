"""What a reader is given: the settings, and what the modality knows of its own files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainer.config import Config
from trainer.config.data import DataConfig
from trainer.data.files import Blobs, FileRecords
from trainer.data.formats.exclusion import Exclusion
from trainer.data.formats.naming import only_one
from trainer.data.records import ArrayRecords, Labels, Records, Split, SplitOpeners
from trainer.data.unreadable import Unreadable
from trainer.errors import UserError
from trainer.storage.objects import ObjectClient, StoredObject

FOLDERS = "folders"  # as data.labels, it makes every folder a class, whatever its name and any table say


class Formats(ABC):
    """How a modality's samples are stored. One object serves one opening of the data.

    Locations, stores, archives, shards, labels and splits are common to all modalities, and ask this for the rest.
    """

    noun = "samples"  # what messages call them
    set_names: Sequence[str] = ()  # of the sets that `open_named` knows
    column_names: Sequence[str] = ()  # the usual ones of the samples' column, in lower case and without punctuation
    extensions: tuple[str, ...] = ()  # of a sample's own file
    settings: Mapping[str, Any] = {}  # take the place of the data keys
    can_stream = True
    stream_class: Any = None  # a subclass of StreamedRecords

    @abstractmethod
    def open_path(self, path: Path, reading: "Reading") -> SplitOpeners:
        """Opens a file or a folder on this machine."""

    def open_files(self, files: Sequence[Path], reading: "Reading") -> SplitOpeners:
        """Opens the files that a pattern matches."""
        return self.open_path(only_one(files), reading)

    def open_named(self, name: str, reading: "Reading") -> SplitOpeners:
        raise NotImplementedError

    def from_dataset(self, dataset: Any, where: str, folder: Path, reading: "Reading") -> Records:
        """Takes a split that Hugging Face's `datasets` has loaded."""
        from trainer.data.formats.arrow_columns import records_from_columns

        return records_from_columns(dataset, where, folder, reading)

    def mixed(self, parts: Sequence[Any], reading: "Reading") -> Records:
        """Joins the training splits of the sources in `data.mix`."""
        raise NotImplementedError

    def companions(self, client: ObjectClient, key: str, local: Path, reading: "Reading") -> list[StoredObject]:
        """Returns the objects in a store that a single file is of no use without. `local` is that file's copy."""
        return []

    def is_sample(self, content: bytes) -> bool:
        """Tells whether a cell of bytes holds a sample."""
        return False

    def from_files(self, blobs: Blobs, labels: Labels) -> FileRecords:
        return FileRecords(blobs, labels)

    def from_array(self, array: np.ndarray, labels: Labels, where: str, reading: "Reading") -> Records:
        return ArrayRecords(array, labels, where)

    def prepare(
        self, split: Split, records: Any, screening: bool | str, reading: "Reading"
    ) -> tuple[Records, list[Unreadable]]:
        """Readies a split that has just been opened, and returns it without the samples that cannot be read."""
        return records, []


class Reading(DataConfig):
    formats: Any
    exclusion: Any
    kind: str = "auto"
    known: tuple[str, ...] = ()  # the classes of training, or of the model, once there are any
    checks: bool = True
    retry_seconds: float = 0
    local_processes: int = 1  # those that share the node's cache
    strict: bool = True  # without it, any number of unreadable samples is listed and left out
    reads_all: bool = False  # the command cannot do with a stream

    @classmethod
    def of(cls, config: Config, formats: Formats, **settings: Any) -> Self:
        """`settings` take the place of the config's."""
        own = {"kind": config.task.label_kind, "checks": config.run.checks, "retry_seconds": config.run.retry_seconds}
        return cls(
            formats=formats,
            exclusion=Exclusion(config.data),
            **config.data.model_dump() | own | dict(formats.settings) | settings,
        )

    def knowing(self, records: Records) -> Self:
        """Training is opened first, and its labels then help to read those of the other splits."""
        return self.model_copy(update={"known": tuple(records.classes), "kind": records.kind})

    @property
    def label_columns(self) -> tuple[str, ...]:
        return () if self.labels in (None, FOLDERS) else (self.labels,) if isinstance(self.labels, str) else self.labels

    @property
    def label_array(self) -> str | None:
        if len(self.label_columns) > 1:
            raise UserError(
                "data.labels names several columns, and this data has arrays. Name one, with a row for each sample."
            )
        return next(iter(self.label_columns), None)
