"""The rows of a table, one at a time, as people and spreadsheets save it."""

import csv
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple, TextIO

from trainer.errors import UserError
from trainer.text.reading.streams import MOST_IN_A_ROW

_DELIMITERS = ",\t;|"
_LOOKED_AT, _MOST_ROWS_ABOVE = 1 << 16, 50  # characters; rows


class _Header(NamedTuple):
    """The likeliest header is the largest."""

    is_full_width: bool
    known: int
    width: int
    is_named: bool
    line: int  # negative, as the first of equals wins
    cells: list[str]
    delimiter: str


def csv_rows(file: TextIO, path: Path, is_known: Callable[[str], bool]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each row with its line. If `is_known` takes numbers for names, the table needs no header."""
    csv.field_size_limit(MOST_IN_A_ROW)
    start = (file.read(_LOOKED_AT) + file.readline(MOST_IN_A_ROW)).lstrip("\ufeff")
    if not (candidates := [one for delimiter in _DELIMITERS for one in _candidates(start, delimiter, is_known)]):
        return
    header = max(candidates, key=lambda one: (one.known > 0 and one.is_full_width, one[:5]))
    is_numbered = any(is_known(str(number)) for number in range(1, header.width + 1))
    if is_numbered:  # a label such as "question" further down is then no header
        header = max(candidates, key=lambda one: (one.is_full_width, one.width, one.is_named, one.line))
    names, first = [cell.strip() for cell in header.cells], -header.line
    if is_numbered and not header.known:
        names, first = [str(number) for number in range(1, len(names) + 1)], first - 1
    if twice := [name for name in names if name and names.count(name) > 1 and is_known(name)]:
        raise UserError(f"{path}, line {first}: there are two columns {twice[0]}. Rename one.")
    # A space that begins an answer is a part of it, unless the header shows that all cells are padded.
    is_padded = names != header.cells and header.known > 0
    lines = islice(chain(io.StringIO(start), file), -header.line - 1, None)
    for line, cells in _cells(lines, header.delimiter, -header.line, is_padded, path):
        cells = [cell.strip() for cell in cells] if is_padded else cells
        if line <= first or cells == names:
            continue
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            raise UserError(
                f"{path}, line {line}: it has {len(cells)} cells, and the header has {len(names)}. Put text with "
                f"{header.delimiter!r} in double quotes, or remove the row."
            )
        yield line, {name: cell for name, cell in zip(names, cells, strict=False) if name}


def _candidates(start: str, delimiter: str, is_known: Callable[[str], bool]) -> list[_Header]:
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):
        rows.extend(islice(_cells(io.StringIO(start), delimiter, 1, False, None), _MOST_ROWS_ABOVE))
    usual = mode(len(cells) for _, cells in reversed(rows)) if rows else 0
    return [
        _Header(
            len(cells) == usual,
            sum(is_known(cell) for cell in cells if any(map(str.isalpha, cell))),
            len(cells),
            all(cells[1:]),
            -line,
            [cell.replace('"', "") for cell in cells],
            delimiter,
        )
        for line, cells in rows
    ]


def _cells(
    lines: Iterable[str], delimiter: str, start: int, is_padded: bool, path: Path | None
) -> Iterator[tuple[int, list[str]]]:
    """Yields the rows that are not blank. With a `path`, a stray quotation mark is refused."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=bool(path) and not is_padded)
    line = start
    try:
        for cells in reader:
            if any(cell.strip(" \t\xa0\x1a\ufeff") for cell in cells):
                yield line, cells
            line = start + reader.line_num
    except csv.Error as error:
        if not path:
            raise
        raise UserError(
            f"{path}, line {line}: {error}. Close the cell's quotation marks, and write those within it twice."
        ) from None
