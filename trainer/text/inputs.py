"""What `predict` is given: texts as they are typed, or files of them."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from trainer.config.data import DataConfig
from trainer.errors import UserError
from trainer.text.reading.files import ENDINGS, PLAIN, Source, check_ending, files_in
from trainer.text.reading.forms import is_known
from trainer.text.reading.streams import RowError, ending_of, opened

T = TypeVar("T")


def is_a_file(given: Any) -> bool:
    """A word that ends as a file does is taken for one, so that a mistyped name is not answered as a prompt."""
    if not isinstance(given, str):
        return isinstance(given, os.PathLike)
    if given.split() == [given] and ending_of(Path(given)) in filter(None, ENDINGS):
        return True
    is_a_path = not {"/", "."}.isdisjoint(given) and bool(given.strip("./"))
    return is_a_path and os.path.exists(os.path.expanduser(given))  # noqa: PTH110, PTH111 (long text is no error)


def inputs_in(given: Any, read: Callable[[Any, DataConfig], T], config: DataConfig) -> Iterator[T]:
    """Yields what `read` makes of each text or row. A text file has one on each line."""
    items: Any = [given] if isinstance(given, str | os.PathLike | dict | tuple) else given
    for number, item in enumerate(items, 1):
        own = _rows_of(Path(item).expanduser(), config) if is_a_file(item) else [(f"Text {number}", item)]
        for place, row in own:
            try:
                yield (
                    read(row, config) if isinstance(row, dict) and is_a_file(item) else read(_as_row(row), DataConfig())
                )
            except RowError as error:
                raise UserError(f"{place}: {error}.") from None


def _as_row(item: Any) -> Any:
    return dict(zip(("text1", "text2"), item, strict=False)) if isinstance(item, tuple) else item


def _rows_of(path: Path, config: DataConfig) -> Iterator[tuple[str, Any]]:
    if not path.exists():
        raise UserError(f"{path} does not exist. Name a file of texts, or give a text in quotes.")
    for file in files_in(path) if path.is_dir() else [check_ending(path)]:
        if ending_of(file) in PLAIN:
            with opened(file, config.encoding) as lines:
                yield from ((f"{file}, line {at}", line.strip()) for at, line in enumerate(lines, 1) if line.strip())
        else:
            source = Source([file])
            rows = source.rows(config.encoding, partial(is_known, config=config), False)
            yield from ((f"{source.names[0]} {row.line}", row.values) for row in rows)
