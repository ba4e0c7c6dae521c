"""Keeps the cache within its limit, by removing what was least recently used and is not in use."""

import fcntl
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.config.data import DataConfig
from trainer.storage.cache import (
    EVICTED,
    IN_USE,
    KINDS,
    LOCK,
    SHARDS,
    SIZE,
    cache_folder,
    flocked,
    is_entry,
    written_in,
)
from trainer.utils import log

_MOST_FILES_COUNTED_AGAIN = 1000
_IF_FREE = fcntl.LOCK_EX | fcntl.LOCK_NB


@dataclass(frozen=True)
class Entry:
    path: Path
    bytes: int
    used: float  # Unix seconds

    @property
    def is_in_use(self) -> bool:
        try:
            if (self.path / IN_USE).exists():
                with flocked(self.path / IN_USE, _IF_FREE):
                    return False
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    def remove(self) -> bool:
        """Removes what the cache wrote into the entry, unless a run is using it. Tells whether it did."""
        with suppress(OSError), flocked(self.path / IN_USE, _IF_FREE):
            for path in sorted(written_in(self.path), reverse=True):  # what a kill left half removed goes first
                _remove(path)
            for marker in (SIZE, LOCK, IN_USE):
                (self.path / marker).unlink(missing_ok=True)
            with suppress(OSError):  # someone else's file is in it
                self.path.rmdir()
            return True
        return False


def _remove(path: Path) -> None:
    if path.is_dir():  # it is renamed first, so that a kill leaves no half of it to be used
        shutil.rmtree(path.rename(path.with_name(path.name.removesuffix(EVICTED) + EVICTED)))
    else:
        path.unlink(missing_ok=True)


def entries(root: Path) -> list[Entry]:
    """Returns the cache's entries, with the least recently used first."""
    found = []
    for folder in (path for kind in KINDS for path in root.glob(f"{kind}/*")):
        with suppress(OSError):  # another run has just removed it
            if is_entry(folder):
                used = (folder / IN_USE if (folder / IN_USE).exists() else folder).stat().st_mtime
                found.append(Entry(folder, _bytes_in(folder), used))
    return sorted(found, key=lambda entry: entry.used)


def _bytes_in(folder: Path) -> int:
    with suppress(OSError, ValueError):
        return int((folder / SIZE).read_text())
    written = written_in(folder)
    sizes = [path.stat().st_size for path in written if path.is_file()]
    sizes += [os.lstat(f"{at}/{name}").st_size for path in written for at, _, names in os.walk(path) for name in names]
    is_settled = folder.parent.name != SHARDS and not Entry(folder, 0, 0).is_in_use
    if len(sizes) > _MOST_FILES_COUNTED_AGAIN and is_settled:
        with suppress(OSError):
            (folder / SIZE).write_text(str(sum(sizes)))
    return sum(sizes)


def free_bytes(config: DataConfig) -> int:
    root = cache_folder(config)
    return shutil.disk_usage(next(folder for folder in (root, *root.parents) if folder.exists())).free


def cache_limit(config: DataConfig, found: list[Entry]) -> int:
    """Returns the limit in bytes. On auto it is half of what would be free without the entries in `found`."""
    if config.cache_mb != "auto":
        return int(config.cache_mb * 2**20)
    return (free_bytes(config) + sum(entry.bytes for entry in found)) // 2


def make_room(config: DataConfig, wanted: int = 0, without: str = "") -> int:
    """Evicts until `wanted` more bytes fit the limit, if it can. Returns the room that is then left.

    Entries of the kind that `without` names are neither counted nor removed.
    """
    limit = cache_limit(config, found := entries(cache_folder(config)))
    found = [entry for entry in found if entry.path.parent.name != without]
    room, freed = limit - sum(entry.bytes for entry in found), 0
    for entry in found:
        if room + freed < min(wanted, limit) and entry.remove():
            freed += entry.bytes
    if freed:
        log.info(
            f"Removed {freed / 2**20:,.0f} MB from the cache, to keep within data.cache_mb ({limit / 2**20:,.0f})."
        )
    return room + freed
