"""Lets one live run use a folder at a time. The lock never outlives its process for long, however that ended."""

import errno
import fcntl
import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.errors import RunError, TrainerError, UserError
from trainer.storage.base import Store
from trainer.storage.local import LocalStore
from trainer.utils import log
from trainer.utils.resources import namespace_id

_LOCK, _LEASE = ".lock", ".lease"
_RENEWALS_A_LEASE = 6
_SETTLE_SECONDS = 0.5


@contextmanager
def locked(store: Store, lease_seconds: float) -> Iterator[Callable[[], None]]:
    """Locks the folder, and yields a function that raises if another run has taken it over."""
    with ExitStack() as stack:
        if isinstance(store, LocalStore) and _lock_file(store, stack):
            yield lambda: None
        else:
            lease = _Lease(store, lease_seconds)
            stack.callback(lease.release)
            yield lease.check


def _in_use(store: Store, holder: str = "") -> UserError:
    return UserError(f"Another run{holder} is using {store.location}. Stop it, or set run.dir to another folder.")


def _lock_file(store: LocalStore, stack: ExitStack) -> bool:
    """Takes a file lock until `stack` closes. Returns False on a file system that has no locks."""
    assert store.local_path
    with store.explaining("write", _LOCK):
        store.local_path.mkdir(parents=True, exist_ok=True)
        file = stack.enter_context((store.local_path / _LOCK).open("ab"))
    try:
        # Forked loader workers would share an flock, and keep it after this process was killed.
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            raise _in_use(store) from None
        return False
    return True


class _Lease:
    """A lease is a file that its holder keeps rewriting. Others watch it for change, so no two clocks need agree."""

    def __init__(self, store: Store, seconds: float) -> None:
        self._store, self._seconds = store, seconds
        process = {"host": socket.gethostname(), "pid": os.getpid(), "space": namespace_id("pid")}
        self._identity = {"token": secrets.token_hex(8), **process}
        self._wait_until_free()
        self._renew(store)
        time.sleep(_SETTLE_SECONDS)  # of two runs that start together, the later write wins
        if not self._is_held(store):
            raise _in_use(store)
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)
        self._thread.start()

    def check(self) -> None:
        if not self._is_held(self._store):
            raise RunError(f"Another run has taken over {self._store.location}, so this one stops without saving.")

    def release(self) -> None:
        self._released.set()
        self._thread.join()
        store = self._store.without_retries()
        with suppress(TrainerError):  # it then runs out by itself
            if self._is_held(store):
                store.remove(_LEASE)

    def _wait_until_free(self) -> None:
        holder = _holder(self._store)
        if not holder or _has_ended(holder):
            return
        log.info(
            f"Waiting up to {self._seconds:g} s to see whether the run that holds {self._store.location} is alive."
        )
        deadline = time.monotonic() + self._seconds
        while time.monotonic() < deadline:
            time.sleep(min(1, self._seconds / _RENEWALS_A_LEASE))
            if not (now := _holder(self._store)):
                return
            if now != holder:
                raise _in_use(self._store, f" (process {now.get('pid')} on {now.get('host')})")

    def _keep_renewing(self) -> None:
        store = self._store.without_retries()
        while not self._released.wait(self._seconds / _RENEWALS_A_LEASE):
            with suppress(TrainerError):  # a fault that lasts is reported by the next save
                if not self._is_held(store):
                    return
                self._renew(store)

    def _renew(self, store: Store) -> None:
        store.write(_LEASE, json.dumps(self._identity | {"renewed": time.time()}).encode())

    def _is_held(self, store: Store) -> bool:
        return _holder(store).get("token") == self._identity["token"]


def _holder(store: Store) -> dict[str, Any]:
    with suppress(ValueError):
        return json.loads(store.read(_LEASE) or b"{}")
    return {}


def _has_ended(holder: dict[str, Any]) -> bool:
    space = namespace_id("pid")
    return space is not None and holder.get("space") == space and not Path(f"/proc/{holder.get('pid')}").exists()
