"""Opening a file of text, which may be compressed and larger than the memory."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from trainer.data.formats.limits import Unpacking
from trainer.errors import UserError
from trainer.utils import first_line
from trainer.utils.text import encoding_of

MOST_IN_A_ROW = 32 << 20  # characters
COMPRESSED = (".gz", ".bz2", ".zst")
_LOOKED_AT = 4 << 20
_UNDECODED = re.compile("[\0\ud800-\udfff]")


class RowError(Exception):
    """A row cannot be used. The message is the cause and the fix, and whoever knows the row's place adds that."""


def ending_of(path: Path) -> str:
    """Returns the ending that tells the format, such as .jsonl for chats.JSONL.gz."""
    name = Path(path.name.lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSED else name.suffix


def check_decoded(text: str) -> str:
    if _UNDECODED.search(text):
        raise RowError("it has bytes that are not text. Save the file as UTF-8, or set data.encoding")
    return text


@contextmanager
def opened(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Every kind of line end is read as a newline. A byte that cannot be decoded is kept for `check_decoded`."""
    try:
        with _unpacked(path) as raw:
            encoding = encoding or encoding_of(raw.read(_LOOKED_AT))
        with io.TextIOWrapper(_unpacked(path), encoding, errors="surrogateescape") as text:
            yield text
    except (OSError, UnicodeError, LookupError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Check the file, and data.encoding.") from None


def _unpacked(path: Path) -> io.BufferedReader:
    import pyarrow

    if (ending := path.suffix.lower()) not in COMPRESSED:
        return path.open("rb")
    stream = pyarrow.input_stream(str(path), pyarrow.Codec.detect(f"file{ending}").name)
    return io.BufferedReader(Unpacking(stream, str(path), path.stat().st_size))
