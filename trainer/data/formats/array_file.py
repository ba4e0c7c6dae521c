"""A file of named arrays, whose rows are read when they are asked for."""

import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.utils import first_line


@dataclass(frozen=True)
class Variable:
    path: Path
    name: str
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"


_library = threading.RLock()  # netCDF-C is not thread-safe
_open_files: "weakref.WeakSet[ArrayFile]" = weakref.WeakSet()


class ArrayFile(ABC):
    """Opens itself when it is read, because a handle survives neither a fork nor a pickle."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute, self._handle = path, path.absolute(), None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_handle": None}

    @abstractmethod
    def open(self, path: Path) -> Any: ...

    @abstractmethod
    def variables(self) -> list[Variable]: ...

    @abstractmethod
    def rows(self, name: str, rows: slice | int) -> np.ndarray: ...

    @abstractmethod
    def axis_names(self, name: str) -> Sequence[str]: ...

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with _library:
            try:
                if self._handle is None:
                    self._handle = self.open(self._absolute)
                    _open_files.add(self)
                yield self._handle
            except (OSError, RuntimeError, UnicodeError) as error:
                raise UserError(
                    f"{self.path} is cut short, damaged or being written ({first_line(error)}). Fetch it again."
                ) from None

    def close(self) -> None:
        with _library:
            if self._handle is not None:
                self._handle, handle = None, self._handle
                handle.close()

    __del__ = close


def _before_fork() -> None:
    # HDF5 would hand a child that opens the file again its parent's descriptor.
    _library.acquire()
    for file in list(_open_files):
        file.close()


os.register_at_fork(before=_before_fork, after_in_parent=_library.release, after_in_child=_library._at_fork_reinit)  # type: ignore[attr-defined]
