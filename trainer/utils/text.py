"""Text as people and their systems save it."""

import json
import os
import unicodedata
from collections.abc import Sequence
from typing import TypeVar

from bs4 import UnicodeDammit

S = TypeVar("S", str, list[str])


def decode_text(raw: bytes) -> str:
    """Reads UTF-8, UTF-16 or Windows-1252, and raises UnicodeError where the library would have to guess."""
    text = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252"])
    if text.unicode_markup and not str(text.original_encoding).startswith(("utf", "windows-1252")):
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252")
    return text.unicode_markup or ""


def encoding_of(start: bytes) -> str:
    """Names the encoding of a file that is too large to decode at once, from its first lines."""
    declared = json.detect_encoding(start)
    # It is cut at the end of a character in UTF-8 and UTF-16 alike.
    whole = start[: (max(start.rfind(b"\n"), start.rfind(b" ")) + 1) & ~1]
    found = UnicodeDammit(whole, user_encodings=[declared, "windows-1252"]).original_encoding
    # Where UTF-8 has a damaged byte, Windows-1252 would garble all its other letters in silence.
    return found if found == "windows-1252" and start.decode(errors="ignore").isascii() else declared


def composed(text: str) -> str:
    """macOS stores é as e and an accent, and a class must have one name on every system."""
    return unicodedata.normalize("NFC", text)


def folded(name: str) -> str:
    return composed(name).casefold()


def shared_start(sequences: Sequence[S]) -> S:
    """Returns the longest start that some texts, or some lists of them, have in common."""
    return os.path.commonprefix(sequences)  # type: ignore[return-value] # noqa: RUF071
