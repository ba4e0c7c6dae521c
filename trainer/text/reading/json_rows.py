"""The rows of a JSON file, one at a time: a list of them, or one after the other on any number of lines."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from trainer.errors import UserError
from trainer.text.reading.streams import MOST_IN_A_ROW

_BLOCK = 1 << 18
_BETWEEN = re.compile(r"[\s,\ufeff\x1a]*")
# A list that begins with a turn is one conversation, and not the list of all rows.
_LIST_OF_ROWS = re.compile(r'\[(?!\s*\{\s*"(?:role|from|content"\s*:\s*"(?:[^"\\]|\\.)*"\s*,\s*"role)")')
_AROUND_ROWS = ("data", "rows", "instances", "examples", "items", "records", "train")


def json_rows(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Yields each row with the line on which it begins."""
    decoder, text, at, line, in_list = json.JSONDecoder(), "", 0, 1, False
    while True:
        if len(text) - at < _BLOCK:
            text, at = text[at:] + file.read(_BLOCK), 0
        gap = _BETWEEN.match(text, at)
        assert gap
        line, at = line + text.count("\n", at, gap.end()), gap.end()
        if at == len(text):
            if gap[0]:
                continue
            break
        if text[at] == "]" if in_list else _LIST_OF_ROWS.match(text, at):
            at, in_list = at + 1, not in_list
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            # The row may only be longer than what has been read.
            if len(text) - at <= MOST_IN_A_ROW and (more := file.read(len(text) - at)):
                text, at = text[at:] + more, 0
                continue
            raise UserError(
                f"{path}, line {line}: the row that begins here is not valid JSON ({getattr(error, 'msg', error)}), or "
                f"has over {MOST_IN_A_ROW >> 20} million characters. Correct or remove it."
            ) from None
        yield from ((line, row) for row in _unwrapped(value))
        line, at = line + text.count("\n", at, end), end
    if in_list:
        raise UserError(f"{path}, line {line}: the file ends within its list, so it is cut short. Fetch it again.")


def _unwrapped(value: Any) -> list[Any]:
    for name in _AROUND_ROWS if isinstance(value, dict) else ():
        rows = value.get(name)
        if isinstance(rows, list) and rows and isinstance(rows[0], dict) and not rows[0].keys() & {"role", "from"}:
            return rows
    return [value]
