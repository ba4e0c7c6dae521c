"""A folder in S3, Google Cloud Storage or Azure Blob Storage."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from copy import copy
from pathlib import Path
from typing import Self

from trainer.errors import RunError
from trainer.storage.base import Store
from trainer.storage.connections import split_url
from trainer.storage.objects import ObjectClient, StoredObject

__all__ = ["RemoteStore", "StoredObject"]


class RemoteStore(Store):
    def __init__(self, url: str, retry_seconds: float) -> None:
        root, self._prefix = split_url(url)
        self.location, self._client = url.rstrip("/"), ObjectClient(root, retry_seconds)
        # An object cannot be appended to, so a growing file is kept here and sent whole.
        self._growing: dict[str, bytearray] = {}
        self._guard = threading.Lock()

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{name}".strip("/")

    def without_retries(self) -> Self:
        impatient = copy(self)
        impatient.stop_retrying()
        return impatient

    def stop_retrying(self) -> None:
        self._client = copy(self._client)
        self._client.retry_seconds = 0

    def read(self, name: str, size: int | None = None) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._client.content(self._key(name), size)
        return None

    def entries(self, folder: str = "") -> list[str]:
        key = self._key(folder)
        return sorted({child.rpartition("/")[2] for child in self._client.children(key) if child != key})

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._client.attempt("remove", key := self._key(name), lambda store: store.delete(key))

    def write(self, name: str, content: bytes) -> None:
        self._client.upload(self._key(name), content)
        with self._guard:
            self._growing.pop(name, None)

    @contextmanager
    def drafting(self, name: str) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="trainer-") as folder:
            draft = Path(folder) / "draft"
            try:
                yield draft
            except OSError as error:
                raise RunError(
                    f"Cannot prepare {name} in {folder}: {error.strerror}. Free some space, or set TMPDIR."
                ) from None
            self._client.upload(self._key(name), draft)

    def append(self, name: str, content: bytes) -> None:
        with self._guard:
            if name not in self._growing:
                self._growing[name] = bytearray(self.read(name) or b"")
            self._growing[name] += content

    def flush(self, name: str) -> None:
        with self._guard:
            content = bytes(self._growing.get(name, b""))
        if content:
            self._client.upload(self._key(name), content)
