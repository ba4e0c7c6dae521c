"""A source's tokens in the node's cache. They are written once, on all cores, and then mapped and read by index."""

import json
import multiprocessing
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from trainer.config.data import DataConfig
from trainer.data.loader import fetched
from trainer.data.records import digest_of
from trainer.errors import UserError
from trainer.storage.cache import entry_folder, hold_if_possible, locked_cache
from trainer.text.encoding import FLAG, Encoded, Encoder
from trainer.text.reading.files import Passage, Row, Source
from trainer.text.reading.forms import example_in, is_known
from trainer.text.reading.streams import RowError, check_decoded
from trainer.utils import ProgressLog, atomic_write, usable_cores

_VERSION = 1
_ROWS_IN_A_CHUNK, _LEAST_CHUNKS_FOR_WORKERS = 128, 4
ROW = np.dtype(
    [
        ("start", "<i8"),
        *((name, "<i4") for name in ("length", "first", "trained", "file", "cells")),
        ("line", "<i8"),
        *((name, "<u8") for name in ("key", "digest")),
        ("is_cut", "?"),
    ]
)


@dataclass
class Facts:
    """What was found while a source was tokenized."""

    rows: int = 0
    tokens: int = 0
    largest_id: int = 0
    left_out: int = 0
    left_out_at: list[tuple[int, int]] = field(default_factory=list)  # the file and line of the first few
    without_system: int = 0
    joint: str = ""  # between the first row's prompt and its answer
    forms: dict[str, int] = field(default_factory=dict)
    cells: list[dict[str, str]] = field(default_factory=list)  # each distinct label, group and fold that a row has


@dataclass(frozen=True)
class TokenCache:
    folder: Path
    facts: Facts
    names: list[str]  # of the source's files, as a row is named by them

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the files for itself."""
        return {name: vars(self)[name] for name in ("folder", "facts", "names")}

    @cached_property
    def rows(self) -> np.ndarray:
        return np.memmap(self.folder / "rows.bin", ROW, "r")

    @cached_property
    def tokens(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", "<u4", "r")

    def name(self, file: int, line: int) -> str:
        return f"{self.names[file]} {line}"


def tokenized(source: Source, kind: str, encoder: Encoder, piece: int, config: DataConfig) -> TokenCache:
    """`piece` is the most tokens in a piece of plain text."""
    columns = config.model_dump(include={"text", "prompt", "response", "labels", "group", "folds", "encoding"})
    folder = entry_folder(config, "tokens", f"{_VERSION} {source.version} {kind} {encoder.identity} {piece} {columns}")
    hold_if_possible(folder)
    if not (facts := _stored(folder)):
        with locked_cache(folder):
            facts = _stored(folder) or _write(folder, source, kind, encoder, piece, config)
    if not facts.rows:
        cause = (
            f"None of the {facts.left_out:,} rows of {source.title} has anything to train. "
            f"Each is empty, has no answer, or has a prompt that fills the {encoder.max_tokens:,} tokens. "
            "Check the rows, and text.max_tokens."
        )
        raise UserError(cause if facts.left_out else f"{source.title} has no rows. Check the file.")
    return TokenCache(folder, facts, source.names)


def _stored(folder: Path) -> Facts | None:
    try:
        facts = Facts(**json.loads((folder / "facts.json").read_bytes()))
        sizes = [(folder / name).stat().st_size for name in ("rows.bin", "tokens.bin")]
    except (OSError, ValueError, TypeError):
        return None
    return facts if sizes == [facts.rows * ROW.itemsize, facts.tokens * 4] else None


def _write(folder: Path, source: Source, kind: str, encoder: Encoder, piece: int, config: DataConfig) -> Facts:
    chunks = _chunks(source.rows(config.encoding, partial(is_known, config=config), kind == "labels"))
    first = list(islice(chunks, _LEAST_CHUNKS_FOR_WORKERS))
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = usable_cores() if can_fork and len(first) == _LEAST_CHUNKS_FOR_WORKERS and usable_cores() > 1 else 0
    work, progress = partial(_encoded, source.names, kind, encoder, config), ProgressLog(f"tokenizing {source.title}")
    (folder / "facts.json").unlink(missing_ok=True)
    with (
        (folder / "tokens.bin").open("wb") as tokens,
        (folder / "rows.bin").open("wb") as rows,
        closing(fetched(work, chain(first, chunks), workers, pin=False, own_code=True)) as results,
    ):
        writer = _Writer(tokens, rows, encoder.start, piece)
        for chunk in results:
            for found in chunk.rows:
                writer.add(*found)
            progress.advance(len(chunk.rows))
    with atomic_write(folder / "facts.json") as draft:
        draft.write_text(json.dumps(asdict(facts := writer.finished())))
    return facts


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk: list[Row] = []
    for row in rows:
        chunk.append(row)
        if len(chunk) == _ROWS_IN_A_CHUNK or (isinstance(row.values, Passage) and not row.values.is_last):
            yield chunk
            chunk = []
    yield chunk


@dataclass
class _Chunk:
    """A loader's worker hands this over as one object, without a look at each row."""

    rows: list[tuple[int, int, str, dict[str, str], Encoded]]


def _encoded(names: list[str], kind: str, encoder: Encoder, config: DataConfig, rows: list[Row]) -> _Chunk:
    found = _Chunk([])
    for file, line, values in rows:
        try:
            if isinstance(values, Passage) and kind == "language_model":
                for text in values.text[values.start : values.end].split("\n"):
                    check_decoded(text)
                    line += 1
                first = line - values.text.count("\n", values.start, values.end) - 1
                found.rows.append((file, first, "plain text", {}, encoder.encode_passage(values)))
            else:
                example = example_in({"text": ""} if isinstance(values, Passage) else values, kind, config)
                found.rows.append(
                    (file, line, example.form, dict(example.cells), encoder.encode(example, kind == "labels"))
                )
        except RowError as error:
            raise UserError(f"{names[file]} {line}: {error}.") from None
    return found


class _Writer:
    def __init__(self, tokens: BinaryIO, rows: BinaryIO, start: list[int], piece: int) -> None:
        """Each piece of plain text begins with `start`."""
        self._tokens, self._rows, self._facts = tokens, rows, Facts()
        self._start, self._room = np.array(start, np.uint32), piece - len(start)
        self._rest = np.zeros(0, np.uint32)  # of a text file, which its next passage will go on from
        self._forms = Counter[str]()
        self._cells: dict[str, int] = defaultdict(lambda: len(self._cells))

    def add(self, file: int, line: int, form: str, cells: dict[str, str], row: Encoded) -> None:
        self._forms[form] += 1
        self._facts.joint = self._facts.joint if self._facts.rows else row.joint
        self._facts.without_system += row.lacks_system
        number, before = self._cells[json.dumps(cells)], self._facts.rows
        for own in self._pieces(row) if row.document else [row] if len(row.tokens) else []:
            tokens, facts = own.tokens.astype("<u4"), self._facts
            trained = np.count_nonzero(tokens[1:] >= FLAG) - (own.first > 0 and tokens[own.first] >= FLAG)
            digest = digest_of(tokens.tobytes())
            entry = (
                facts.tokens,
                len(tokens),
                own.first,
                trained,
                file,
                number,
                line,
                own.key or digest,
                digest,
                own.is_cut,
            )
            self._rows.write(np.array(entry, ROW).tobytes())
            self._tokens.write(tokens.tobytes())
            facts.rows, facts.tokens = facts.rows + 1, facts.tokens + len(tokens)
            facts.largest_id = max(facts.largest_id, int((tokens & ~FLAG).max()))
        if self._facts.rows == before and row.document in ("", "whole"):
            self._facts.left_out += 1
            self._facts.left_out_at = [*self._facts.left_out_at, (file, line)][:5]

    def _pieces(self, row: Encoded) -> Iterator[Encoded]:
        tokens = np.concatenate([self._rest, row.tokens])
        end = len(tokens) - len(tokens) % self._room if row.document == "part" else len(tokens)
        self._rest = tokens[end:]
        for at in range(0, end, self._room):
            if len(piece := np.concatenate([self._start, tokens[at : at + self._room]])) > 1:
                yield row._replace(tokens=piece)

    def finished(self) -> Facts:
        self._facts.forms, self._facts.cells = dict(self._forms), list(map(json.loads, self._cells))
        return self._facts
