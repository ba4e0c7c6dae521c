"""The rows of any source of text, in order and one at a time."""

import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from trainer.data.formats.exclusion import is_left_out
from trainer.data.formats.hugging_face import check_parquet
from trainer.data.formats.naming import is_clutter, plain, split_in, title_of
from trainer.errors import UserError
from trainer.text.reading.csv_rows import csv_rows
from trainer.text.reading.json_rows import json_rows
from trainer.text.reading.streams import ending_of, opened
from trainer.utils import first_line, some_of

JSON, TABLES, PLAIN = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".txt", ".text", ".md", ".rst", "")
ENDINGS = (*JSON, *TABLES, ".parquet", *PLAIN)
_ABOUT_THE_DATA = ("readme", "license", "licence", "notice", "citation", "datasetinfo", "datasetinfos")
_PASSAGE, _CONTEXT = 1 << 16, 1 << 10  # characters
_ROWS_AT_A_TIME = 256


class Passage(NamedTuple):
    """A part of a text file. It comes with the text around it, so that its tokens are those of the whole file."""

    text: str
    start: int
    end: int
    is_last: bool


class Row(NamedTuple):
    file: int  # its place among the source's names
    line: int
    values: Any  # a dict by column, or a Passage


@dataclass(frozen=True)
class Source:
    """The files of one split, or a split that `datasets` has loaded."""

    files: Sequence[Path]
    dataset: Any = None
    where: str = ""

    @property
    def title(self) -> str:
        return self.where or title_of(self.files)

    @property
    def names(self) -> list[str]:
        """Each says how a row of one file is named, up to its number."""
        if self.dataset is not None:
            return [f"{self.where}, row"]
        return [f"{path}, {'row' if ending_of(path) == '.parquet' else 'line'}" for path in self.files]

    @property
    def version(self) -> str:
        """Changes when a file does."""
        files = self.files or [Path(one["filename"]) for one in self.dataset.cache_files]
        stats = [
            (str(path.resolve()), (stat := path.stat()).st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path in files
        ]
        return f"{stats} {getattr(self.dataset, '_fingerprint', '')}"

    def rows(
        self, encoding: str | None, is_known: Callable[[str], bool], has_labels: bool
    ) -> Generator[Row, None, None]:
        """`is_known` tells the names of columns. With `has_labels`, a text file is a sample of its folder's class."""
        if self.dataset is not None:
            yield from (Row(0, *one) for one in _arrow_rows(self.dataset.with_format("arrow").iter(_ROWS_AT_A_TIME)))
        are_samples = has_labels and len({path.parent for path in self.files}) > 1
        for number, path in enumerate(self.files):
            if (ending := ending_of(path)) == ".parquet":
                yield from (Row(number, *one) for one in _parquet_rows(path))
                continue
            with opened(path, encoding) as file:
                rows: Iterable[tuple[int, Any]]
                if ending in JSON:
                    rows = json_rows(file, path)
                elif ending in PLAIN and are_samples:
                    rows = [(1, {"text": file.read(), "label": path.parent.name})]
                else:
                    rows = _passages(file) if ending in PLAIN and not has_labels else csv_rows(file, path, is_known)
                yield from (Row(number, *one) for one in rows)


def check_ending(path: Path) -> Path:
    if ending_of(path) not in ENDINGS:
        raise UserError(
            f"{path} is not a kind of file that text is read from. Unpack it, or save it as JSON, JSONL, CSV, TSV, "
            "Parquet or .txt."
        )
    return path


def files_in(folder: Path) -> list[Path]:
    """Lists the files of data below a folder. A file that would not be read is refused, as it may be data."""
    found = []
    for root, folders, names in os.walk(folder, followlinks=True, onerror=_raise):
        folders[:] = sorted(one for one in folders if not (is_clutter(one) or is_left_out(f"{root}/{one}", True)))
        kept = (name for name in sorted(names) if not (is_clutter(name) or is_left_out(f"{root}/{name}", False)))
        found += [Path(root, name) for name in kept if plain(name.partition(".")[0]) not in _ABOUT_THE_DATA]
    with_rows = [path for path in found if ending_of(path) in ENDINGS and ending_of(path) not in PLAIN]
    texts = [path for path in found if ending_of(path) in PLAIN and ending_of(path)]
    if with_rows and (len(texts) > len(with_rows) or any(split_in(path.name) for path in texts)):
        raise UserError(
            f"{folder} has both text files and files of rows, such as {texts[0].name} and {with_rows[0].name}. "
            "Name one kind by a pattern, or leave the other out with data.exclude."
        )
    if not (chosen := with_rows or texts):
        raise UserError(f"{folder} has no JSON, JSONL, CSV, TSV, Parquet or text file. Check the path.")
    if others := sorted(set(found).difference(chosen)):
        raise UserError(
            f"{folder} also has {some_of(path.name for path in others)}, which would not be read. "
            "Convert what is data to the same kind of file, and leave the rest out with data.exclude."
        )
    return chosen


def _raise(error: OSError) -> None:
    raise error


def _passages(file: TextIO) -> Iterator[tuple[int, Passage]]:
    before, own, line = "", file.read(_PASSAGE).lstrip("\ufeff"), 1
    while own:
        after = file.read(_PASSAGE)
        yield line, Passage(before + own + after[:_CONTEXT], len(before), len(before) + len(own), not after)
        before, own, line = own[-_CONTEXT:], after, line + own.count("\n")


def _parquet_rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    import pyarrow
    from pyarrow import parquet

    check_parquet(path)
    try:
        with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            yield from _arrow_rows(file.iter_batches(_ROWS_AT_A_TIME, use_threads=False))
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Fetch it again.") from None


def _arrow_rows(batches: Iterable[Any]) -> Iterator[tuple[int, dict[str, Any]]]:
    return enumerate(chain.from_iterable(map(_without_gaps, batch.to_pylist()) for batch in batches), 1)


def _without_gaps(value: Any) -> Any:
    """Arrow gives each row every field that any row has, which would end up in a tool call's arguments."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if not is_missing(item)}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))
