"""The node's cache holds downloads, copies from object stores, tokens, and what is known of each image.

`data.cache_dir` may hold other people's files, under any name. So the cache writes only into entries, which are
folders named KIND/HASH with a marker inside, and it removes only what `written_in` finds there.
"""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trainer.config.data import DataConfig
from trainer.errors import UserError
from trainer.utils import ProgressLog, first_line

IN_USE, LOCK, SIZE = ".in_use", ".lock", ".size"
SHARDS, EVICTED = "shards", ".evicted"
_HASH = "[0-9a-f]{16}"
# What the cache writes into each kind of entry. A folder's name ends in a slash here.
_WRITTEN = {
    "packs": rf"\.?{_HASH}-{_HASH}-v\d+(\.pack|\.{_HASH}(\.draft)+)",
    "screened": rf"(draft|v\d+-({_HASH}|pillow-[\d.]+))\.npy",
    "indexes": r"\.?v\d+\.(json|npz)(\.draft)?",
    "unpacked": rf"({_HASH}|draft)(\.evicted)?/",
    "s3": r"\.fetched\.jsonl|\.draft-[0-9a-f]{32}|.+/",
    "arrow": r".+\.lock|.+/",
    "tokens": r"(tokens|rows)\.bin|\.?facts\.json(\.draft)?",
    "models": r"(model|draft)(\.evicted)?/",
    SHARDS: rf"{_HASH}\.(tar|draft)|\.used",
}
KINDS = tuple(_WRITTEN)
_NEVER_EVICTED = ("downloads", "nasbench101")  # users put files of their own into the first
_held: dict[Path, int] = {}


class CacheError(UserError):
    """The cache cannot be written."""


def cache_folder(config: DataConfig) -> Path:
    if config.cache_dir:
        return Path(config.cache_dir).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "portable-trainer"


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()[:16]


def entry_folder(config: DataConfig, kind: str, key: str = "") -> Path:
    """Returns the folder of the entry that `key` names. `hold` and `locked_cache` make it."""
    assert kind in KINDS
    return cache_folder(config) / kind / short_hash(key)


def is_entry(folder: Path) -> bool:
    is_named = folder.parent.name in KINDS and re.fullmatch(rf"{_HASH}(\.evicted\d+)?", folder.name)
    return bool(is_named) and not folder.is_symlink() and any((folder / name).is_file() for name in (IN_USE, LOCK))


def written_in(entry: Path, kind: str | None = None) -> list[Path]:
    """Returns the files and folders that the cache has written into an entry, without its markers."""
    pattern = re.compile(_WRITTEN[kind or entry.parent.name])
    with os.scandir(entry) as found:
        return [Path(one) for one in found if not one.is_symlink() and pattern.fullmatch(one.name + "/" * one.is_dir())]


def is_cache(path: str, root: str) -> bool:
    """Tells whether a folder holds nothing but cached files, so that a source around it does not read them as data.

    `root` is the absolute path of the cache's own folder.
    """
    parent, _, name = path.rpartition("/")
    kind = parent.rpartition("/")[2]
    if kind in KINDS:
        return is_entry(Path(path))
    if (kind in _NEVER_EVICTED or name in _NEVER_EVICTED) and Path(path, IN_USE).is_file():
        return True
    if name not in (*KINDS, *_NEVER_EVICTED) and os.path.abspath(path) != root:  # noqa: PTH100
        return False
    with suppress(OSError), os.scandir(path) as found:
        return all(one.is_dir() and is_cache(one.path, root) for one in found)
    return False


def hold(folder: Path) -> None:
    """Marks an entry as used now, and keeps it from eviction until `release_all` or the process's end."""
    path = folder / IN_USE
    while not (path in _held and is_at(_held[path], path)):  # it may be evicted while this waits
        if stale := _held.pop(path, None):
            os.close(stale)
        folder.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            _held[path] = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
            fcntl.flock(_held[path], fcntl.LOCK_SH)
    with suppress(PermissionError):  # another user made the marker
        os.utime(path)


def hold_if_possible(folder: Path) -> None:
    """Holds an entry that is only read. A read-only cache cannot be evicted from, so a failure does no harm."""
    with suppress(OSError):
        if folder.is_dir():
            hold(folder)


def release_all() -> None:
    """Lets every entry that this process holds be evicted."""
    while _held:
        unlock(_held.popitem()[1])


def unlock(descriptor: int) -> None:
    """Unlocks and closes a file. Closing alone would leave the lock with a forked worker."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


@contextmanager
def flocked(path: Path, kind: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Locks a marker file, which it creates if need be. With LOCK_NB in `kind` it may raise BlockingIOError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, kind)
        yield
    finally:
        unlock(descriptor)


def is_at(descriptor: int, path: Path) -> bool:
    """Tells whether an open file is still the one at `path`."""
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False


@contextmanager
def locked_cache(folder: Path) -> Iterator[None]:
    """Spans the writing of one part of the cache. Other runs wait, and then find the work done."""
    try:
        hold(folder)
        (folder / SIZE).unlink(missing_ok=True)
        lock, waiting = FileLock(folder / LOCK), ProgressLog(f"waiting for another run to fill {folder}")
        while not lock.is_locked:
            try:
                lock.acquire(timeout=1)
            except Timeout:
                waiting.advance()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise CacheError(
            f"Cannot write the cache {folder}: {first_line(error)}. Set data.cache_dir to a folder with room."
        ) from None
