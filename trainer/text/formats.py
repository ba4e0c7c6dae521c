"""Opening a source of text as records."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from trainer.config.text import GENERATING
from trainer.data.formats import hugging_face
from trainer.data.formats.naming import files_by_split
from trainer.data.reading import Formats, Reading
from trainer.data.records import Records, SplitOpeners
from trainer.errors import UserError
from trainer.text.encoding import Encoder
from trainer.text.reading.files import Passage, Source, check_ending, files_in
from trainer.text.reading.forms import is_known, kind_shown
from trainer.text.reading.streams import RowError, ending_of
from trainer.text.records import TokenRecords
from trainer.text.token_cache import tokenized


class TextFormats(Formats):
    noun, can_stream = "rows", False

    def __init__(self, kind: str, make_encoder: Callable[[], tuple[Encoder, int]]) -> None:
        """`make_encoder` also gives the length of a piece. It is called once the source is known to exist."""
        self._kind = kind if kind in ("auto", *GENERATING) else "labels"
        self._make_encoder, self.settings = make_encoder, {"stream": False}

    @cached_property
    def _encoding(self) -> tuple[Encoder, int]:
        return self._make_encoder()

    def open_path(self, path: Path, reading: Reading) -> SplitOpeners:
        if path.is_dir() and hugging_face.is_saved(path):
            return hugging_face.open_saved(path, reading)
        return self._opened(files_in(path), path, reading) if path.is_dir() else self.open_files([path], reading)

    def open_files(self, files: Sequence[Path], reading: Reading) -> SplitOpeners:
        return self._opened(list(map(check_ending, files)), None, reading)

    def _opened(self, files: list[Path], root: Path | None, reading: Reading) -> SplitOpeners:
        return {split: partial(self._of_files, own, reading) for split, own in files_by_split(files, root).items()}

    def _of_files(self, files: list[Path], reading: Reading) -> Records:
        tables = [path for path in files if ending_of(path) == ".parquet"]
        listed = [hugging_face.class_lists(path) for path in tables]
        if any(one != listed[0] for one in listed):
            raise UserError(f"{tables[0]} and the files beside it list other classes. Save them as one set.")
        return self._records(Source(files), listed[0] if listed else {}, reading)

    def from_dataset(self, dataset: Any, where: str, folder: Path, reading: Reading) -> Records:
        return self._records(
            Source([], dataset, where), hugging_face.declared_classes(dataset.features.arrow_schema), reading
        )

    def mixed(self, parts: Sequence[TokenRecords], reading: Reading) -> Records:
        if any(one.declared != parts[0].declared for one in parts):
            raise UserError("The sources of data.mix list other classes. Give each row its class by name.")
        return TokenRecords(
            [one.caches[0] for one in parts], self._kind, parts[0].tokenizer, reading, parts[0].declared
        )

    def _records(self, source: Source, declared: Mapping[str, list[str]], reading: Reading) -> TokenRecords:
        if self._kind == "auto":
            self._kind = _kind_of(source, reading)
        encoder, piece = self._encoding
        cache = tokenized(source, self._kind, encoder, piece, reading)
        column = next(iter(cache.facts.forms)).rpartition(" labels in ")[2]
        return TokenRecords([cache], self._kind, encoder.tokenizer, reading, declared.get(column))


def _kind_of(source: Source, reading: Reading) -> str:
    with closing(source.rows(reading.encoding, partial(is_known, config=reading), False)) as rows:
        first = next(rows, None)
    try:
        return "language_model" if not first or isinstance(first.values, Passage) else kind_shown(first.values, reading)
    except RowError:  # tokenizing meets it again, and names its place
        return "language_model"
