"""A folder on a disk."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import RunError, UserError
from trainer.storage.base import Store
from trainer.utils import atomic_write

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_WRONG_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ENOENT)


class LocalStore(Store):
    def __init__(self, path: Path) -> None:
        self.location = str(path)
        self.local_path = self._path = path.absolute()

    @contextmanager
    def explaining(self, action: str, name: str) -> Iterator[None]:
        """Turns an OSError of the block into a message that names the file and the fix."""
        try:
            yield
        except OSError as error:
            problem = f"Cannot {action} {self.locate(name)}: {error.strerror or error}."
            if error.errno in _WRONG_PLACE:
                raise UserError(f"{problem} Check the path and its permissions.") from None
            raise RunError(
                f"{problem} Free some space, and run again." if error.errno in _NO_ROOM else problem
            ) from None

    def read(self, name: str, size: int | None = None) -> bytes | None:
        absent = suppress(FileNotFoundError, NotADirectoryError, IsADirectoryError)
        with self.explaining("read", name), absent, (self._path / name).open("rb") as file:
            return file.read(size)
        return None

    def entries(self, folder: str = "") -> list[str]:
        with self.explaining("list", folder), suppress(FileNotFoundError, NotADirectoryError):
            return sorted(path.name for path in (self._path / folder).iterdir())
        return []

    def write(self, name: str, content: bytes) -> None:
        with self.drafting(name) as draft:
            draft.write_bytes(content)

    @contextmanager
    def drafting(self, name: str) -> Iterator[Path]:
        path = self._path / name
        with self.explaining("write", name):
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as draft:
                yield draft
                _sync(draft)
            # After a power cut a file exists only if its folders' entries reached the disk too.
            for folder in Path(name).parents:
                with suppress(OSError):  # some network file systems cannot sync a folder
                    _sync(self._path / folder)

    def append(self, name: str, content: bytes) -> None:
        with self.explaining("write", name), (self._path / name).open("ab") as file:
            file.write(content)

    def flush(self, name: str) -> None:
        with self.explaining("write", name):
            _sync(self._path / name)

    def remove(self, name: str) -> None:
        path = self._path / name
        with self.explaining("remove", name):
            if not path.is_dir():
                path.unlink(missing_ok=True)
            elif not any(path.iterdir()):
                path.rmdir()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
