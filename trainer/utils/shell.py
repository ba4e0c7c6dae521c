"""Commands that are printed for a person to paste."""

import os
import shlex


def shell_word(word: str) -> str:
    """Quotes a word for the shell. A character that cannot be printed is written as its bytes, as in $'\\x1b'."""
    if word.isprintable():
        return shlex.quote(word)
    kept = (chr(byte) if 32 <= byte < 127 and byte not in b"'\\" else f"\\x{byte:02x}" for byte in os.fsencode(word))
    return f"$'{''.join(kept)}'"


def trainer_command(*words: str) -> str:
    return " ".join(["trainer", *map(shell_word, words)])


def path_argument(path: str) -> str:
    """Keeps a command from taking the path for an option."""
    return f"./{path}" if path.startswith("-") else path
