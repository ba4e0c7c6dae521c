"""Importing torch makes about a million objects that live to the end. Looking for garbage among them takes seconds."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_others_freeze = False  # remembered, because counting what they froze walks through all of it


@contextmanager
def without_collecting() -> Iterator[None]:
    global _others_freeze
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        _others_freeze = _others_freeze or bool(gc.get_freeze_count())
        if not _others_freeze:  # into the oldest generation, or the next collections would visit them all
            gc.freeze()
            gc.unfreeze()
        if was_on:
            gc.enable()


def exit_without_collecting() -> None:
    """Call this only in a process that is the trainer's own."""
    atexit.register(gc.freeze)
