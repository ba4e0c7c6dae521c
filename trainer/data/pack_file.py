"""The pack's file, which many processes fill and read at once. CONTRIBUTING.md has its format.

A record is appended whole before the index points at it, so a killed writer leaves nothing half done. The disk may
take those writes in another order. A draft therefore counts only until the machine restarts, and the pack gets its
final name once it is complete and flushed.
"""

import fcntl
import mmap
import os
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import xxhash

from trainer.storage.cache import short_hash
from trainer.utils import atomic_write, log
from trainer.utils.resources import boot_id

VERSION = 2
_MAGIC = b"PTRPACK\0"
_HEAD = struct.Struct("<8sQQ")  # the magic, the version and the number of rows
_ENTRY = struct.Struct("<Q")  # twice a record's offset, plus 1 if it is decoded; 0 for none
_RECORD = struct.Struct("<QQIII")  # the row, the bytes that follow, and the height, width and channels if decoded
_CHECKSUM = struct.Struct("<Q")  # after the content, from version 2: XXH3 of the record
_SECONDS_UNTIL_ABANDONED = 7 * 86400  # another machine may be using its own draft in a shared folder


class PackFile:
    def __init__(self, path: Path, rows: int) -> None:
        self.path, self.rows = path, rows
        self.draft = path.with_name(f"{path.stem}.{_boot()}.draft")
        self.is_open_to_more = False
        self._mapped: mmap.mmap | None = None
        self._checked = np.zeros(rows, bool)  # a process checks another's record when it first reads it
        self._asked_for = np.zeros(rows, bool)
        self._is_damaged = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mapped": None}

    def open(self) -> None:
        """Makes a draft if there is no sound pack. Call it under the folder's lock."""
        for draft in self.path.parent.glob(f"{self.path.stem}.*.draft"):
            with suppress(FileNotFoundError):
                if draft != self.draft and time.time() - draft.stat().st_mtime > _SECONDS_UNTIL_ABANDONED:
                    draft.unlink()
        for path in (self.path, self.draft):
            if path.exists() and not self._is_sound():
                log.warning(f"The pack {path} is damaged, and is made again.")
                path.unlink(missing_ok=True)
            if path.exists():
                break
        else:
            with atomic_write(self.draft) as empty:
                empty.write_bytes(_HEAD.pack(_MAGIC, VERSION, self.rows) + bytes(_ENTRY.size * self.rows))
        self._map()
        self.is_open_to_more = not self.path.exists()

    def _is_sound(self) -> bool:
        mapped = self._map()
        if mapped is None or mapped[: _HEAD.size] not in [_HEAD.pack(_MAGIC, v, self.rows) for v in (1, VERSION)]:
            return False
        entries = self.entries()
        return not entries.any() or self._find(int(entries.argmax())) is not None

    def _map(self) -> mmap.mmap | None:
        """Arrays that view the earlier mapping keep it alive."""
        for path in (self.path, self.draft, self.path):  # it may be sealed in between
            with suppress(FileNotFoundError), path.open("rb") as file:
                if os.fstat(file.fileno()).st_size < _HEAD.size + _ENTRY.size * self.rows:
                    return None
                self._mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                return self._mapped
        return None

    def entries(self) -> np.ndarray:
        """Returns each row's entry: 0 if the image is not held, odd if it is decoded, and even if it is encoded."""
        if (mapped := self._mapped or self._map()) is None:
            return np.zeros(self.rows, np.uint64)
        return np.frombuffer(mapped, "<u8", self.rows, _HEAD.size)

    def size(self) -> int:
        mapped = self._mapped or self._map()
        return mapped.size() if mapped else 0

    def read_ahead(self, rows: np.ndarray) -> None:
        """Asks the disk for all rows that this process has not met, where page faults would wait for each in turn."""
        rows = rows[(self.entries()[rows] > 0) & ~self._asked_for[rows]]
        if not len(rows) or not (mapped := self._mapped):
            return
        self._asked_for[rows] = True
        mapped = (self._map() or mapped) if mapped.size() > len(mapped) else mapped
        starts = [start for start in (self.entries()[rows] // 2).tolist() if start + _RECORD.size <= len(mapped)]
        for start in starts:
            _ask_for(mapped, start, _RECORD.size)
        for start in starts:
            _ask_for(mapped, start, _RECORD.size + _RECORD.unpack_from(mapped, start)[1] + _CHECKSUM.size)

    def get(self, row: int) -> np.ndarray | bytes | None:
        """Pixels, as a read-only view of the file, or an encoded image. None if it is not held, or is damaged."""
        held = self._find(row)
        if held is None and self.entries()[row] and not (self.is_open_to_more or self._is_damaged):
            self._is_damaged = True
            log.warning(
                f"The pack {self.path} is damaged. Its source is read instead, and the next start makes it again."
            )
            with suppress(OSError):
                self.path.unlink()
        return held

    def _find(self, row: int) -> np.ndarray | bytes | None:
        if (mapped := self._mapped or self._map()) is None:
            return None
        try:
            return _record(mapped, row, self._checked)
        except (EOFError, OverflowError, struct.error):  # it was appended after the file was mapped
            with suppress(EOFError, OverflowError, struct.error):
                return _record(self._map() or mapped, row, self._checked)
        return None

    def put(self, row: int, image: np.ndarray | bytes) -> None:
        if not self.is_open_to_more:
            return
        try:
            descriptor = os.open(self.draft, os.O_WRONLY | os.O_APPEND)
            try:
                _append(descriptor, row, image)
                self._checked[row] = True
            finally:
                os.close(descriptor)
        except OSError as error:
            self.is_open_to_more = False
            if not isinstance(error, FileNotFoundError):  # as it is once another process has sealed it
                log.warning(
                    f"Cannot add to the pack {self.draft}: {error.strerror}. The other images are read from their "
                    "source. Set data.cache_dir to a folder with room, or data.pack=false."
                )

    def seal(self) -> None:
        self.is_open_to_more = False
        try:
            with self.draft.open("rb") as file:
                os.fsync(file.fileno())
            self.draft.replace(self.path)
        except FileNotFoundError:
            pass  # another process was first
        except OSError as error:
            log.warning(f"Cannot finish the pack {self.path}: {error.strerror}. The next start tries again.")


def _ask_for(mapped: mmap.mmap, start: int, length: int) -> None:
    before = start % mmap.PAGESIZE
    mapped.madvise(mmap.MADV_WILLNEED, start - before, min(before + length, len(mapped)))


def _record(mapped: mmap.mmap, row: int, checked: np.ndarray) -> np.ndarray | bytes | None:
    (entry,) = _ENTRY.unpack_from(mapped, _HEAD.size + _ENTRY.size * row)
    if not entry:
        return None
    stored_row, length, *shape = _RECORD.unpack_from(mapped, entry // 2)
    start = entry // 2 + _RECORD.size
    if stored_row != row:  # the entry was read while it was being written
        return None
    if start + length > len(mapped):
        raise EOFError
    if not checked[row] and _HEAD.unpack_from(mapped)[1] > 1:
        record = np.frombuffer(mapped, np.uint8, start + length - entry // 2, entry // 2)
        if _CHECKSUM.unpack_from(mapped, start + length)[0] != xxhash.xxh3_64_intdigest(record.data):
            return None
        checked[row] = True
    if entry % 2 != all(shape):
        return None
    return np.ndarray(shape, np.uint8, mapped, start) if entry % 2 else mapped[start : start + length]


def _append(descriptor: int, row: int, image: np.ndarray | bytes) -> None:
    content = memoryview(image) if isinstance(image, bytes) else np.ascontiguousarray(image).data.cast("B")
    head = _RECORD.pack(row, len(content), *((0, 0, 0) if isinstance(image, bytes) else image.shape))
    (checksum := xxhash.xxh3_64(head)).update(content)
    parts: list[Any] = [head, content, _CHECKSUM.pack(checksum.intdigest())]
    # In append mode the kernel gives each write a place of its own, so writers need no lock.
    if (written := os.writev(descriptor, parts)) < sum(map(len, parts)):
        raise OSError(0, "the disk is full")
    entry = 2 * (os.lseek(descriptor, 0, os.SEEK_CUR) - written) + (not isinstance(image, bytes))
    fcntl.fcntl(descriptor, fcntl.F_SETFL, 0)  # or Linux would append this too
    os.pwrite(descriptor, _ENTRY.pack(entry), _HEAD.size + _ENTRY.size * row)


def _boot() -> str:
    return short_hash(boot_id() or str(psutil.boot_time()))
