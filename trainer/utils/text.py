"""Text as people and their systems save it."""

import json
import unicodedata

from bs4 import UnicodeDammit


def decode_text(raw: bytes) -> str:
    """Reads UTF-8, UTF-16 or Windows-1252, and raises UnicodeError where the library would have to guess."""
    text = UnicodeDammit(raw, user_encodings=[json.detect_encoding(raw), "windows-1252"])
    if text.unicode_markup and not str(text.original_encoding).startswith(("utf", "windows-1252")):
        raise UnicodeError("it is not UTF-8, UTF-16 or Windows-1252")
    return text.unicode_markup or ""


def composed(text: str) -> str:
    """macOS stores é as e and an accent, and a class must have one name on every system."""
    return unicodedata.normalize("NFC", text)


def folded(name: str) -> str:
    return composed(name).casefold()
