"""Requests through obstore, each retried until a deadline, and what each refusal means."""

import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import partial
from typing import Any, BinaryIO, TypeVar

from trainer.errors import RunError, TrainerError, UserError
from trainer.redaction import redacted
from trainer.storage.connections import CHECK, connect
from trainer.storage.remote import FIRST_PAUSE, LONGEST_PAUSE, StoredObject
from trainer.utils import log

T = TypeVar("T")
_CHUNK = 1 << 20
_SECONDS_BETWEEN_WARNINGS = 60
CHECK_THE_URL = "Check the URL, and give it with a fresh password or signature if it needs one. A run stores neither."


class _Transient(Exception):
    pass


class ObjectClient:
    """Its threads survive no fork, so a loader's workers must not use it."""

    def __init__(self, root: str, retry_seconds: float, headers: dict[str, str] | None = None) -> None:
        self.root, self.retry_seconds, self._headers = root, retry_seconds, headers or {}
        self.store, self._warned = connect(root, self._headers), -float("inf")

    def __copy__(self) -> "ObjectClient":
        vars(other := object.__new__(ObjectClient)).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectClient, (self.root, self.retry_seconds, self._headers)

    def locate(self, key: str) -> str:
        return f"{redacted(self.root)}/{key}"

    def attempt(self, action: str, key: str, call: Callable[[], T], cancel: threading.Event | None = None) -> T:
        """FileNotFoundError is left to the caller."""
        from obstore import exceptions

        pause, deadline, where = FIRST_PAUSE, time.monotonic() + self.retry_seconds, self.locate(key)
        while True:
            try:
                return call()
            except (FileNotFoundError, exceptions.NotFoundError):
                raise FileNotFoundError(where) from None
            except (exceptions.BaseError, _Transient) as error:
                reason, refusals = _reason(error), (exceptions.PermissionDeniedError, exceptions.UnauthenticatedError)
                if isinstance(error, refusals) or re.search(
                    r"\b40[0134]\b|redirect without|not supported|is not a directory", reason
                ):
                    fix = CHECK.get(self.root.partition(":")[0], CHECK_THE_URL)
                    raise UserError(f"Cannot {action} {where}: {reason}. {fix}") from None
            if time.monotonic() + pause > deadline:
                raise RunError(
                    f"Cannot {action} {where}: {reason}. Gave up after run.retry_seconds ({self.retry_seconds:g}). "
                    "Check the store, and run again."
                )
            if time.monotonic() > self._warned + _SECONDS_BETWEEN_WARNINGS:
                self._warned = time.monotonic()
                log.warning(f"Cannot {action} {where} ({reason}). Trying again.")
            if (cancel or threading.Event()).wait(pause):
                raise CancelledError
            pause = min(2 * pause, LONGEST_PAUSE)

    def listed(self, folder: str) -> Iterator[StoredObject]:
        """All below it, sorted."""
        found = self.attempt(
            "list",
            folder,
            lambda: [_described(one) for one in self.store.list(folder or None, chunk_size=1000).collect()],
        )
        return iter(sorted(found))

    def has_any(self, folder: str, fits: Callable[[str], Any]) -> bool:
        """Among the first thousand objects below it."""
        first: Any = self.attempt(
            "list", folder, lambda: next(iter(self.store.list(folder or None, chunk_size=1000)), [])
        )
        return any(fits(one["path"]) for one in first)

    def described(self, key: str) -> StoredObject | None:
        try:
            return _described(self.attempt("read", key, partial(self.store.head, key)))._replace(key=key)
        except FileNotFoundError:
            return None

    def read(self, found: StoredObject, start: int, end: int, cancel: threading.Event | None = None) -> bytes:
        def part() -> bytes:
            if len(content := bytes(self._get(found, (start, end)).bytes())) != end - start:
                raise _Transient("the answer is cut short")
            return content

        return self.attempt("fetch", found.key, part, cancel)

    def download(self, found: StoredObject, file: BinaryIO, cancel: threading.Event | None = None) -> None:
        """From the file's position on. A broken transfer goes on where it was, and so has its retries anew."""
        from obstore import exceptions

        def rest() -> None:
            start = file.tell()
            try:
                answer = self._get(found, {"offset": start} if start else None)
            except exceptions.BaseError as error:
                if not (start and "range" in _reason(error).lower()):
                    raise
                file.seek(0)  # the server sends only whole files
                answer = self._get(found, None)
            try:
                for chunk in answer.stream(_CHUNK):
                    if cancel and cancel.is_set():
                        raise CancelledError
                    file.write(chunk)
            except exceptions.BaseError:
                if file.tell() <= furthest:
                    raise
            if file.tell() <= furthest < found.size:
                raise _Transient("the answer is cut short")

        while (furthest := file.tell()) < found.size:
            self.attempt("fetch", found.key, rest, cancel)

    def _get(self, found: StoredObject, part: Any) -> Any:
        try:
            answer = self.store.get(found.key, options={"range": part} if part else None)
        except FileNotFoundError:
            raise self._changed(found, "is gone") from None
        now = _described(answer.meta)
        if now.size != found.size or (found.etag and now.etag != found.etag):
            raise self._changed(found, "has changed")
        return answer

    def _changed(self, found: StoredObject, what: str) -> TrainerError:
        return RunError(
            f"{self.locate(found.key)} {what} since it was listed. Put it back and run again, "
            "or go on with the new data by run.accept_changes=true."
        )


def _described(meta: Any) -> StoredObject:
    return StoredObject(meta["path"], meta["size"], (meta["e_tag"] or "").removeprefix("W/").strip('"'))


def _reason(error: Exception) -> str:
    """The end of the message, without the URL, whose query may be a secret."""
    text = " ".join(str(error).partition("Debug source")[0].split())
    return (
        re.sub(r"^.*?https?://\S+( in \S+,?)?( after .*? -| -)?:? ", "", text).partition(": <")[0][:200].rstrip(".: ")
    )
