"""The one client of object stores and web servers: its requests, its retry loop, and what each refusal means."""

import math
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from datetime import timedelta
from http.client import HTTPException
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from trainer.errors import RunError, TrainerError, UserError
from trainer.redaction import redacted
from trainer.storage.connections import CHECK_THE_SETTINGS, SILENT_SECONDS, bucket_region, connect
from trainer.utils import ProgressLog, first_line, log

T = TypeVar("T")
CHECK_THE_URL = "Check the URL, and give it with a fresh password or signature if it needs one. A run stores neither."
# A large object moves in parts. That bounds the memory, and a fault costs one part.
PART = 8 << 20
_MOST_PARTS, _PARTS_AT_ONCE, _LEAST_BYTES_A_SECOND = 10_000, 4, 250_000
_LARGE_DOWNLOADS = threading.Semaphore(4)
_CHUNK, _PAGE = 1 << 20, 1000
_FIRST_PAUSE, _LONGEST_PAUSE, _SECONDS_BETWEEN_WARNINGS = 0.25, 10.0, 60
_EXPIRED = "ExpiredToken|TokenRefreshRequired|InvalidToken"
# Without ListBucket, S3 answers for a missing object as it does for a forbidden one.
_PERMISSIONS = {"list": "ListBucket", "upload": "PutObject", "remove": "DeleteObject"}
_READ_PERMISSIONS = "GetObject and s3:ListBucket"


class StoredObject(NamedTuple):
    key: str
    size: int
    etag: str


class _TransientError(Exception):
    """A fault that obstore did not raise, and that is worth another try."""


class ObjectClient:
    """Reads and writes the objects under one root. Its threads survive no fork, so forked workers must not use it."""

    def __init__(self, root: str, retry_seconds: float, headers: dict[str, str] | None = None) -> None:
        self.root, self.retry_seconds, self._headers = root, retry_seconds, headers or {}
        self.store, self._warned_at = connect(root, self._headers), -math.inf

    def __copy__(self) -> "ObjectClient":
        vars(other := object.__new__(ObjectClient)).update(vars(self))
        return other

    def __reduce__(self) -> tuple[Any, ...]:
        return ObjectClient, (self.root, self.retry_seconds, self._headers)

    def locate(self, key: str) -> str:
        return f"{redacted(self.root)}/{key}"

    def _is_anonymous(self) -> bool:
        return self.root.startswith("s3:") and self.store.config.get("skip_signature") == "true"

    def attempt(self, action: str, key: str, call: Callable[[Any], T], cancel: threading.Event | None = None) -> T:
        """Calls `call` with obstore's store until it succeeds, is refused, is cancelled or runs out of time.

        `action` and `key` name the request in messages. FileNotFoundError is left to the caller.
        """
        from obstore.exceptions import BaseError

        if action in ("upload", "remove") and self._is_anonymous():
            raise UserError(
                f"Cannot {action} {self.locate(key)}: no credentials were found. {CHECK_THE_SETTINGS['s3']}"
            )
        pause, deadline = _FIRST_PAUSE, time.monotonic() + self.retry_seconds
        while not (cancel and cancel.is_set()):
            try:
                return self._reconnecting_once(call)
            except (BaseError, ValueError, _TransientError) as error:
                problem = f"Cannot {action} {self.locate(key)}: {_reason(error)}."
                if refusal := self._refusal(action, problem, error):
                    raise refusal from None
            if time.monotonic() + pause > deadline:
                raise RunError(
                    f"{problem} Gave up after run.retry_seconds ({self.retry_seconds:g}). "
                    "Check the store, and run again."
                )
            if time.monotonic() > self._warned_at + _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                log.warning(f"{problem} Trying again.")
            (cancel or threading.Event()).wait(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)
        raise CancelledError

    def _reconnecting_once(self, call: Callable[[Any], T]) -> T:
        """Follows S3 to the bucket's region, and reads the credentials again, since a tool may have renewed them."""
        from obstore.exceptions import BaseError

        try:
            return call(store := self.store)
        except BaseError as error:
            if not (self.root.startswith("s3:") and re.search(f"^400|redirect without|{_EXPIRED}", _reason(error))):
                raise
        try:
            if self.store is store:  # another thread may have reconnected already
                self.store = connect(self.root, self._headers, bucket_region(store))
        except (OSError, HTTPException) as error:
            raise _TransientError(first_line(error)) from None
        return call(self.store)

    def _refusal(self, action: str, problem: str, error: Exception) -> TrainerError | None:
        """Returns the error to raise if another try would not help."""
        from obstore.exceptions import InvalidPathError, PermissionDeniedError, UnauthenticatedError

        reason, scheme = _reason(error), self.root.partition(":")[0]
        fix = CHECK_THE_SETTINGS.get(scheme, CHECK_THE_URL)
        if isinstance(error, InvalidPathError | ValueError):
            return UserError(f"{problem} A key cannot hold //, /./, /../ or a control character. Rename it.")
        if "InvalidCertificate" in str(error):
            bundle = "AWS_CA_BUNDLE" if scheme == "s3" else "SSL_CERT_FILE"
            return UserError(f"{problem} The server's certificate is not trusted. Name its authority in {bundle}.")
        if scheme == "s3" and re.search(_EXPIRED, reason):
            return RunError(
                f"{problem} The session token has expired or is not valid. "
                "Renew AWS_SESSION_TOKEN or log in again. The same command then goes on."
            )
        if scheme == "s3" and re.fullmatch(r"403 Forbidden( \(AccessDenied\))?", reason):
            if self._is_anonymous():
                return UserError(f"{problem} The bucket is not open to all, and no credentials were found. {fix}")
            needed = _PERMISSIONS.get(action, _READ_PERMISSIONS)
            return UserError(f"{problem} Grant these keys s3:{needed} there, or set AWS_ACCESS_KEY_ID to others.")
        is_final = re.search(r"^40[0134](?!.*RequestTimeout)|redirect without|not supported|is not a directory", reason)
        if is_final or isinstance(error, PermissionDeniedError | UnauthenticatedError):
            return UserError(f"{problem} {fix}")
        return None

    def _resuming(
        self, action: str, key: str, rest: Callable[[Any], Iterator[T]], cancel: threading.Event | None = None
    ) -> Iterator[T]:
        """Yields the items of `rest`, which is called anew after a fault. Each item has the whole deadline."""
        unbroken: list[Iterator[T]] = []

        def next_item(store: Any) -> T | None:
            item = next(items := unbroken.pop() if unbroken else rest(store), None)
            unbroken.append(items)
            return item

        while (item := self.attempt(action, key, next_item, cancel)) is not None:
            yield item

    def _listing(self, folder: str) -> Iterator[StoredObject]:
        def pages(store: Any) -> Iterator[Any]:
            return iter(store.list(folder or None, offset=last_key, chunk_size=_PAGE))

        last_key, work = None, ProgressLog(f"listing {self.locate(folder)}")
        for page in self._resuming("list", folder, pages):
            last_key = page[-1]["path"]
            work.advance(len(page))
            yield from map(_described, page)

    def listed(self, folder: str) -> Iterator[StoredObject]:
        """Yields every object below a folder, sorted by key."""
        return iter(sorted(set(self._listing(folder))))

    def has_any(self, folder: str, fits: Callable[[str], Any]) -> bool:
        """Tells whether `fits` accepts any of the first thousand keys below a folder."""
        return any(fits(found.key) for found in islice(self._listing(folder), _PAGE))

    def children(self, folder: str) -> list[str]:
        """Returns the keys of the objects and folders that are directly in a folder."""
        found = self.attempt("list", folder, lambda store: store.list_with_delimiter(folder or None))
        return [*found["common_prefixes"], *(one["path"] for one in found["objects"])]

    def described(self, key: str) -> StoredObject | None:
        """Returns the size and version of an object, or None if there is none."""
        try:
            return _described(self.attempt("read", key, lambda store: store.head(key)))._replace(key=key)
        except FileNotFoundError:
            return None

    def content(self, key: str, size: int | None = None) -> bytes:
        """Returns the present version of an object, or its first `size` bytes."""

        def first_part(store: Any) -> tuple[StoredObject, bytes]:
            answer = _range_or_whole(store, key, (0, size or PART))
            return _described(answer.meta), bytes(answer.bytes())

        found, first = self.attempt("read", key, first_part)
        return first[:size] if size else b"".join([first, *self.parts(found, len(first))])

    def read(self, found: StoredObject, start: int, end: int, cancel: threading.Event | None = None) -> bytes:
        """Returns a range of the version that `found` describes."""
        return b"".join(self._chunks(found, start, end, cancel))

    def download(self, found: StoredObject, file: BinaryIO, cancel: threading.Event | None = None) -> None:
        """Writes an object to a file through one connection, from the file's position on."""
        file.writelines(self._chunks(found, file.tell(), found.size, cancel))

    def parts(self, found: StoredObject, start: int) -> Iterator[bytes]:
        """Yields an object from `start` on. A large one comes through several connections at once."""

        def part(first: int) -> bytes:
            return self.read(found, first, min(first + PART, found.size))

        if len(starts := range(start, found.size, PART)) < 2:
            yield from map(part, starts)
            return
        with _LARGE_DOWNLOADS, ThreadPoolExecutor(_PARTS_AT_ONCE) as pool:
            for number in range(0, len(starts), _PARTS_AT_ONCE):
                yield from pool.map(part, starts[number : number + _PARTS_AT_ONCE])

    def _chunks(self, found: StoredObject, start: int, end: int, cancel: threading.Event | None) -> Iterator[Any]:
        """Yields a range of one version of an object. A transfer that breaks goes on where it was."""
        position, is_whole = start, (start, end) == (0, found.size)

        def rest(store: Any) -> Iterator[Any]:
            nonlocal position
            try:
                if is_whole:
                    answer = _range_or_whole(store, found.key, (position, end) if position else None)
                else:
                    answer = store.get(found.key, options={"range": (position, end)})
            except FileNotFoundError:
                raise self._changed(found, "is gone") from None
            now, received = _described(answer.meta), answer.range[0]
            if now.size != found.size or (found.etag and now.etag != found.etag):
                raise self._changed(found, "has changed")
            for chunk in answer.stream(_CHUNK):
                if (received := received + len(chunk)) > position:
                    new, position = memoryview(chunk)[position - received :], received
                    yield new
            if position < end:
                raise _TransientError("the answer is cut short")

        return self._resuming("fetch", found.key, rest, cancel) if start < end else iter(())

    def _changed(self, found: StoredObject, what: str) -> TrainerError:
        return RunError(
            f"{self.locate(found.key)} {what} since it was listed. Put it back and run again, "
            "or go on with the new data by run.accept_changes=true."
        )

    def upload(self, key: str, content: bytes | Path) -> None:
        """Writes bytes or a file to an object, all or nothing."""
        size = content.stat().st_size if isinstance(content, Path) else len(content)
        part = max(PART, math.ceil(size / _MOST_PARTS))

        def send(store: Any) -> None:
            store = self._for_large_upload(store, part) if size > _CHUNK else store
            kind = {"Content-Type": "text/html"} if key.endswith(".html") else None
            store.put(key, content, attributes=kind, chunk_size=part, max_concurrency=_PARTS_AT_ONCE)

        try:
            self.attempt("upload", key, send)
        except FileNotFoundError:
            raise UserError(
                f"Cannot upload {self.locate(key)}: the bucket does not exist. Create it, or name another."
            ) from None

    def _for_large_upload(self, store: Any, part: int) -> Any:
        """Returns a store that waits while a part is on a slow line, and that repeats a failed part by itself.

        obstore does not expose single parts, so the retry loop alone could only send the whole file again.
        """
        seconds = max(self.retry_seconds, SILENT_SECONDS + part / _LEAST_BYTES_A_SECOND)
        return type(store)(
            # obstore gives this one setting back under a name that it does not accept.
            config={re.sub("^(?=endpoint_url_s3)", "aws_", name): value for name, value in store.config.items()},
            credential_provider=store.credential_provider,
            client_options=store.client_options | {"read_timeout": timedelta(seconds=seconds)},
            retry_config={"max_retries": 10, "retry_timeout": timedelta(seconds=self.retry_seconds)},
        )


def _range_or_whole(store: Any, key: str, span: tuple[int, int] | None) -> Any:
    """Asks for a range, or else for all: an empty object has no range, and some servers send only whole files."""
    from obstore.exceptions import BaseError

    try:
        return store.get(key, options={"range": span} if span else None)
    except BaseError as error:
        if not (span and "range" in _reason(error).lower()):
            raise
    return store.get(key)


def _described(meta: Any) -> StoredObject:
    return StoredObject(meta["path"], meta["size"], (meta["e_tag"] or "").removeprefix("W/").strip('"'))


def _reason(error: Exception) -> str:
    """Returns the cause in a few words. It leaves out the URL, whose query may be a secret."""
    text = " ".join(str(error).partition("Debug source")[0].split())
    if status := re.search(r"status code: (\d{3} [^:]*)(?:.*<Code>(\w+)</Code>)?", text):
        return f"{status[1]} ({status[2]})" if status[2] else status[1]
    if re.search(r"TimedOut|kind: Timeout", str(error)):
        return "there was no answer in time"
    return (
        re.sub(r"^.*?https?://\S+( in \S+,?)?( after .*? -| -)?:? ", "", text).partition(": <")[0][:200].rstrip(".: ")
    )
