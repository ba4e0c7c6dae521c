"""Messages for people. They go to stderr, because stdout is for results."""

import logging
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from trainer.redaction import redacted


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno == logging.WARNING else ""
        # Looked up on each call: the live display replaces sys.stderr to keep messages above its bar.
        with suppress(OSError):  # a closed terminal or a full log must not keep a run from saving
            print(prefix + printable(record.getMessage()), file=sys.stderr, flush=True)


def _redact(record: logging.LogRecord) -> bool:
    record.msg = redacted(record.msg)
    return True


log = logging.getLogger("trainer")
log.addFilter(_redact)
log.addHandler(_Stderr())
log.setLevel(logging.INFO)
log.propagate = False


@contextmanager
def without_warnings() -> Iterator[None]:
    """Spans work that is done twice, and warns the other time."""

    def is_no_warning(record: logging.LogRecord) -> bool:
        return record.levelno != logging.WARNING

    log.addFilter(is_no_warning)
    try:
        yield
    finally:
        log.removeFilter(is_no_warning)


def some_of(names: Iterable[object], most: int = 5) -> str:
    """Lists the first few items, short enough for a message."""
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def printable(text: str) -> str:
    """Names are the user's text, and a control character in one would command the terminal."""
    return re.sub(r"[^ -~\n]", lambda c: c[0] if c[0].isprintable() else c[0].encode("unicode_escape").decode(), text)


def first_line(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
