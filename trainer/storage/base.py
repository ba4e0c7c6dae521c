"""The interface to the folder in which a run is kept."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from pathlib import Path


class Store(ABC):
    """A folder of files, whose names are relative to it and use forward slashes. A fault raises a TrainerError."""

    location: str
    local_path: Path | None = None

    def locate(self, name: str) -> str:
        return f"{self.location.rstrip('/')}/{name}"

    @abstractmethod
    def read(self, name: str, size: int | None = None) -> bytes | None:
        """Returns a file's content, or its first `size` bytes. Returns None if there is no such file."""

    @abstractmethod
    def entries(self, folder: str = "") -> list[str]:
        """Returns the sorted names of the files and folders directly in `folder`, or none if it does not exist."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Writes a file durably, and all or nothing."""

    @abstractmethod
    def drafting(self, name: str) -> AbstractContextManager[Path]:
        """Writes a file that is too large for memory, as `write` does. The block fills the path that it is given."""

    @abstractmethod
    def append(self, name: str, content: bytes) -> None:
        """Adds to a file. Only `flush` makes that durable."""

    @abstractmethod
    def flush(self, name: str) -> None:
        """Makes durable what has been appended to a file."""

    @abstractmethod
    def remove(self, name: str) -> None:
        """Removes a file or an empty folder, if it exists."""

    def without_retries(self) -> "Store":
        """Returns the same folder for work that should fail at once."""
        return self

    def stop_retrying(self) -> None:  # noqa: B027 (a disk has no retries)
        """Makes later requests fail at once, so that a run that has failed ends soon."""
