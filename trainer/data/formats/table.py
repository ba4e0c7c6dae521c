"""Finding the header and the rows in a table of samples, as people and spreadsheets save it."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

from trainer.data.formats.naming import LABEL_NAMES, named_as, plain, usual
from trainer.data.reading import Reading
from trainer.errors import UserError
from trainer.utils import first_line, some_of
from trainer.utils.text import decode_text

Row: TypeAlias = tuple[int, list[str]]  # with its line

JSON_LINES = (".jsonl", ".ndjson")
_DELIMITERS = ",;\t| "
_MOST_ROWS_ABOVE, _LOOKED_AT = 50, 1 << 16  # rows before the first path; characters
_PATH_NAMES = (
    *("path", "filepath", "file", "filename", "image", "imagepath", "imagefile", "imagename"),
    *("img", "imgpath", "fname", "paths", "filepaths", "files", "filenames", "images"),
)
_ID_NAMES = ("imageid", "imgid", "id", "idcode", "fileid", "photoid", "name")


class NoListError(UserError):
    """The file is no list of samples at all, rather than a faulty one."""


@dataclass(frozen=True)
class Table:
    path: Path
    delimiter: str
    header: list[str] | None
    start: list[Row]  # the first rows
    images: int  # the column that names them
    read_rows: Callable[[], Iterator[Row]]

    @property
    def width(self) -> int:
        return len(self.header or self.start[0][1])

    @cached_property
    def rows(self) -> list[Row]:
        """Each has as many cells as the header."""
        rows, width = list(self.read_rows()), self.width
        for line, cells in rows:
            if len(cells) != width:
                if any(cells[width:]):
                    fix = f"Put text with {self.delimiter!r} in double quotes"
                    raise self.fault(line, f"it has {len(cells)} cells, not {width}. {fix}")
                cells[:] = (cells + [""] * width)[:width]
        return rows

    def column(self, number: int) -> list[str]:
        cells = [cells[number] for _, cells in self.rows]
        if "\n" in (joined := "".join(cells)) or "\r" in joined:
            line = next(row[0] for row, cell in zip(self.rows, cells, strict=True) if "\n" in cell or "\r" in cell)
            raise self.fault(line, "a cell runs over several lines. Close its quotation mark")
        return cells

    def fault(self, line: int, text: str) -> UserError:
        return UserError(f"{self.path}, line {line}: {text}.")


def column_at(name: str, header: list[str] | None, width: int, path: Path) -> int | None:
    """Returns the column that a number stands for, counted from 1, unless the header has it as a name."""
    if not (name.isascii() and name.isdigit()) or name in (header or ()):
        return None
    if not 1 <= int(name) <= width:
        raise UserError(f"{path} has no column {name}. Give a name, or a number from 1 to {width}.")
    return int(name) - 1


def read_text(path: Path, config: Reading) -> str:
    try:
        raw = path.read_bytes()
        return raw.decode(config.encoding).lstrip("\ufeff") if config.encoding else decode_text(raw)
    except (UnicodeError, LookupError) as error:
        raise NoListError(
            f"Cannot read {path} as text ({first_line(error)}). Save it as UTF-8, or set data.encoding."
        ) from None


def read_table(path: Path, config: Reading, is_an_id: Callable[[str], bool] | None = None) -> Table:
    """`is_an_id` says whether some sample is so named. It is asked only if no cell is plainly a path."""

    def is_a_path(cell: str) -> bool:
        try:
            is_named = (
                cell.lower().endswith(config.formats.extensions) or (path.parent / cell.replace("\\", "/")).is_file()
            )
        except (OSError, ValueError):
            return False
        return is_named and cell != path.name

    text = read_text(path, config)
    find = _json_lines if path.suffix.lower() in JSON_LINES else _delimited
    for names_sample in filter(None, (is_a_path, is_an_id)):
        if table := find(text, path, config, names_sample):
            return table
    raise NoListError(
        f"{path} lists no {config.formats.noun}. It needs a column of paths and one of labels, under a header such as "
        "`path,label`. If it has ids, set data.image_dir to the folder of their files."
    )


def _json_lines(text: str, path: Path, config: Reading, names_sample: Callable[[str], bool]) -> Table | None:
    objects = []
    for line, content in enumerate(text.split("\n"), 1):
        try:
            objects += [(line, dict(json.loads(content).items()))] if content.strip() else []
        except (ValueError, AttributeError):
            kind = UserError if objects else NoListError
            raise kind(f"{path}, line {line}: it is not a JSON object. Write one on each line.") from None
    header = list(dict.fromkeys(key for _, own in objects for key in own))
    rows = [(line, [_as_cell(own.get(key)) for key in header]) for line, own in objects]
    if not any(names_sample(cell) for _, cells in rows[:_MOST_ROWS_ABOVE] for cell in cells):
        return None
    start = rows[:_MOST_ROWS_ABOVE]
    return Table(path, ",", header, start, _sample_column(header, start, path, config, names_sample), rows.__iter__)


def _as_cell(value: Any) -> str:
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _cells(text: str, delimiter: str, table: Path | None, start: int = 1) -> Iterator[Row]:
    """Yields the rows that are not blank, with their lines. With no `table` to name, a fault ends them quietly."""
    lines = islice(io.StringIO(text, newline=""), start - 1, None)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), start
    try:
        for cells in reader:
            if any(cells := [cell.strip().strip("\0\u200b\ufeff") for cell in cells]):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        if table:
            raise UserError(f"{table}, line {line}: {error}. Look for a quotation mark that is not closed.") from None


def _is_remark(extensions: tuple[str, ...], cells: list[str]) -> bool:
    return cells[0].startswith(("#", "```")) and not any(cell.lower().endswith(extensions) for cell in cells)


def _delimited(text: str, path: Path, config: Reading, names_sample: Callable[[str], bool]) -> Table | None:
    """The first cell that names a sample marks the rows. A row above it may be their header."""

    is_remark = partial(_is_remark, config.formats.extensions)

    def has_sample(cells: list[str]) -> bool:
        return any(map(names_sample, cells))

    def table(delimiter: str, header: list[str] | None, rows: list[Row]) -> Table:
        def read_rows() -> Iterator[Row]:
            found = _cells(text, delimiter, path, rows[0][0])
            return (row for row in found if row[1] != header and not is_remark(row[1]))

        start = [row for row in rows if not is_remark(row[1])] or rows
        return Table(
            path, delimiter, header, start, _sample_column(header, start, path, config, names_sample), read_rows
        )

    wanted = (plain(config.images),) if config.images and not config.images.isdigit() else _PATH_NAMES
    tries = {one: list(islice(_cells(text[:_LOOKED_AT], one, None), _MOST_ROWS_ABOVE)) for one in _DELIMITERS}
    # Names and labels may hold the other delimiters, so the one that sets the most paths apart is tried first.
    tries = dict(sorted(tries.items(), key=lambda item: -sum(len(c) > 1 and has_sample(c) for _, c in item[1])))
    for delimiter, rows in tries.items():
        for number, (_, cells) in enumerate(rows[:-1] if delimiter != " " else ()):
            if len(cells) < 2 or is_remark(cells):
                continue
            below = next((row for row in rows[number + 1 :] if not is_remark(row[1])), rows[-1])
            names = set(map(plain, cells))
            if has_sample(cells):
                break
            # A title can have such a word too, but has no sample below it.
            is_by_id = names.intersection(_ID_NAMES) and len(below[1]) == len(cells) and not config.images
            if (names.intersection(wanted) and has_sample(below[1])) or (
                (is_by_id or names.intersection(wanted))
                and all(cells[1:])
                and any(has_sample(c) for _, c in rows[number:])
                and not names.isdisjoint(LABEL_NAMES)
            ):
                return table(delimiter, cells, rows[number + 1 :])
    for least in (2, 1):
        for delimiter, rows in tries.items():
            for number, (_, cells) in enumerate(rows):
                if len(cells) >= least and has_sample(cells) and not is_remark(cells):
                    column = next(place for place, cell in enumerate(cells) if names_sample(cell))
                    at = _header_above(rows, number, column) if delimiter != " " or len(cells) == 2 else None
                    return (
                        table(delimiter, None, rows[number:])
                        if at is None
                        else table(delimiter, rows[at][1], rows[at + 1 :])
                    )
    return None


def _header_above(rows: list[Row], first: int, column: int) -> int | None:
    """Takes the nearest row, unless one further up has a usual name there, as the first samples may be missing."""
    fitting = []
    for number in reversed(range(first)):
        if len(cells := rows[number][1]) != len(rows[first][1]) or not (
            cells[column] or (column == 0 and all(cells[1:]))
        ):
            break
        fitting.append(number)
    named = [number for number in fitting if plain(rows[number][1][column]) in (*_PATH_NAMES, *_ID_NAMES)]
    return next(iter(named or fitting), None)


def _sample_column(
    header: list[str] | None, rows: list[Row], path: Path, config: Reading, names_sample: Callable[[str], bool]
) -> int:
    """Returns the column that names the most samples. A label may be some file's name by chance."""
    width = len(header or rows[0][1])
    if (named := column_at(config.images or "", header, width, path)) is not None:
        return named
    counts = [sum(map(names_sample, {cells[at] for _, cells in rows if at < len(cells)})) for at in range(width)]
    if header is None:
        return counts.index(max(counts))
    where, names = str(path), [name for name in header if name]
    if config.images:
        return header.index(named_as(config.images, names, "data.images", where))
    counts = [
        count * (plain(name) not in ("", "unnamed0", "index")) for name, count in zip(header, counts, strict=True)
    ]
    holding = [name for name, count in zip(header, counts, strict=True) if count and 2 * count > max(counts)]
    if len(holding) == 1:
        return header.index(holding[0])
    for known in (_PATH_NAMES, _ID_NAMES):
        if found := usual(holding or names, known, "data.images", where):
            return header.index(found)
    if not header[0] and not holding:
        return 0
    raise UserError(f"Which column of {path} has the paths? Set data.images to one of {some_of(names, 12)}.")
