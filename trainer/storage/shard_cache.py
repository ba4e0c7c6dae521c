"""Keeps the shards that a node has fetched, within a limit that all its processes share.

A file is locked exclusively while it is written, and shared while it is needed. That only guides eviction: a reader
that finds its file emptied fetches it again. So no process ever waits for another to let go, and none can deadlock.
"""

import fcntl
import os
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from trainer.errors import RunError
from trainer.storage.cache import LOCK, SHARDS, flocked, hold, is_at, short_hash, unlock, written_in
from trainer.utils import first_line
from trainer.utils.resources import boot_id

_SECONDS_BETWEEN_LOOKS = 0.01
_SLACK = 1 / 64  # eviction frees this share of the limit more than it must

_holding = threading.Lock()

# A writer gets the file, and a function that it must call first if the shard turns out to have another size.
Write: TypeAlias = Callable[[BinaryIO, Callable[[int], None]], None]


class NoRoomError(Exception):
    """All that the cache holds is still needed."""


class ShardCache:
    def __init__(self, folder: Path, limit: int) -> None:
        self.folder, self.limit = folder, limit

    def opened(self, name: str, size: int, write: Write, is_urgent: bool, cancel: threading.Event) -> int:
        """Returns a descriptor of the shard `name`, to `unlock` later. If it is missing, `write` fills `size` bytes.

        Only an urgent shard takes the place of shards that are still needed. `cancel` ends the wait for room.
        """
        # Nothing is flushed to the disk, so what an earlier boot wrote is not trusted.
        path = self.folder / f"{short_hash(f'{boot_id()} {name}')}.tar"
        try:
            with _holding:
                hold(self.folder)
            while (descriptor := _try_to_lock(path, fcntl.LOCK_SH)) is None or not os.fstat(descriptor).st_size:
                if descriptor is not None:
                    unlock(descriptor)
                if (descriptor := self._fetched(path, size, write, is_urgent, cancel)) is not None:
                    break
                if cancel.wait(_SECONDS_BETWEEN_LOOKS):
                    raise CancelledError
            os.utime(descriptor)
        except OSError as error:
            raise RunError(
                f"Cannot write the cache {self.folder}: {first_line(error)}. Lower data.cache_mb, "
                "or set data.cache_dir."
            ) from None
        return descriptor

    def _fetched(self, path: Path, size: int, write: Write, is_urgent: bool, cancel: threading.Event) -> int | None:
        """Writes the shard and returns its descriptor, or None while others are writing it or take all the room."""
        draft = path.with_suffix(".draft")
        with flocked(self.folder / LOCK):
            if path.exists() or (draft.exists() and not _evict_if_unused(draft)) or not self._reserve(size, is_urgent):
                return None
            descriptor = os.open(draft, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.ftruncate(descriptor, size)

        def resize(needed: int) -> None:
            os.ftruncate(descriptor, 0)  # so that two which both grow cannot wait for each other
            while True:
                with flocked(self.folder / LOCK):
                    if self._reserve(needed, is_urgent):
                        return os.ftruncate(descriptor, needed)
                if cancel.wait(_SECONDS_BETWEEN_LOOKS):
                    raise CancelledError

        try:
            with open(descriptor, "wb", closefd=False) as file:
                write(file, resize)
            with flocked(self.folder / LOCK):
                draft.replace(path)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        except BaseException:
            draft.unlink(missing_ok=True)
            unlock(descriptor)
            raise
        return descriptor

    def _reserve(self, size: int, is_urgent: bool) -> bool:
        """Tells whether `size` bytes could be added to the total, which is kept in a file to spare most scans."""
        if size > self.limit:
            raise RunError(
                f"A shard takes {size / 2**20:,.1f} MB, and the cache has room for less. Raise data.cache_mb."
            )
        total, used = self.folder / ".used", self.limit  # the stored total is never too low
        with suppress(OSError, ValueError):
            used = int(total.read_text())
        if used + size > self.limit:
            used = self._evict(size, is_urgent)
        fits = used + size <= self.limit
        total.write_text(str(used + size * fits))
        if not (fits or is_urgent):
            raise NoRoomError
        return fits

    def _evict(self, size: int, is_urgent: bool) -> int:
        """Removes shards until `size` more bytes fit, if it can. Returns the bytes that are then in use."""
        files = {}
        for path in filter(lambda path: path.suffix, written_in(self.folder, SHARDS)):
            with suppress(FileNotFoundError):
                files[path] = path.stat()
        oldest_first = sorted(files, key=lambda path: files[path].st_mtime_ns)
        used = sum(one.st_size for one in files.values())
        slack = self.limit * _SLACK if len(files) * _SLACK > 2 else 0
        for path in oldest_first:
            if used + size + slack > self.limit and _evict_if_unused(path):
                used -= files.pop(path).st_size
        # Of those still needed, the one that was fetched last is likely needed last.
        for path in reversed(oldest_first) if is_urgent else ():
            if used + size > self.limit and path in files and path.suffix == ".tar":
                _remove(path)
                used -= files[path].st_size
        return used


def _try_to_lock(path: Path, kind: int) -> int | None:
    with suppress(FileNotFoundError):
        descriptor = os.open(path, os.O_RDONLY)
        with suppress(BlockingIOError):
            fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
            if is_at(descriptor, path):
                return descriptor
        unlock(descriptor)
    return None


def _evict_if_unused(path: Path) -> bool:
    if (descriptor := _try_to_lock(path, fcntl.LOCK_EX)) is None:
        return False
    _remove(path)
    unlock(descriptor)
    return True


def _remove(path: Path) -> None:
    """Removes and empties a file, because whoever has it open would keep its room on the disk."""
    with path.open("r+b") as file:
        path.unlink()
        file.truncate()
