"""Fetching the shards of the coming requests in the background, in the order of their use."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from trainer.data.formats.webdataset import EvictedError
from trainer.data.stream.shards import OpenShard, Shard, ShardReader
from trainer.errors import TrainerError
from trainer.storage.shard_cache import NoRoomError
from trainer.utils import log

T = TypeVar("T")
_REQUESTS_AHEAD, _FETCHES_AT_ONCE, _LEAST_AHEAD = 1024, 8, 4
_TOLERATED_EVICTIONS = 8


class Prefetcher:
    """It holds those shards that are needed soonest, as far as this process's share of the cache goes."""

    def __init__(self, reader: ShardReader, shards: Sequence[Shard], lanes: int, is_ahead: bool) -> None:
        self._reader, self._shards, self._most = reader, shards, max(2 * lanes, _LEAST_AHEAD) if is_ahead else 0
        largest = max(shard.bytes for shard in shards)
        # One shard's room is left for validation, which would otherwise evict what training has fetched.
        spare = largest if reader.cache.limit >= (lanes + 2) * largest else 0
        self._budget = (reader.cache.limit - spare) // reader.config.local_processes
        self._held: dict[int, Future[OpenShard]] = {}
        self._uses: dict[int, deque[int]] = {}  # the numbers of the coming requests that need each shard
        self._pool, self._cancel, self._evictions = ThreadPoolExecutor(_FETCHES_AT_ONCE), threading.Event(), 0

    def following(self, requests: Iterable[T], shards_of: Callable[[T], list[int]]) -> Iterator[T]:
        """Gives the requests back. While one is out, its shards can be read."""
        window, coming = deque[tuple[T, list[int]]](), enumerate(requests)
        is_stale = is_first = True
        while True:
            while len(window) < (_REQUESTS_AHEAD if self._most else 1) and (item := next(coming, None)):
                window.append((item[1], needed := shards_of(item[1])))
                for shard in needed:
                    is_stale |= shard not in self._uses
                    self._uses.setdefault(shard, deque()).append(item[0])
            if not window:
                return
            request, needed = window.popleft()
            if is_stale or not self._held.keys() >= set(needed):
                # The first step does not share the link and the cores with shards that it has no use for.
                self._plan(min(len(needed), self._most) if is_first else self._most)
            yield request
            is_stale, is_first = is_first, False
            for shard in needed:
                now = self._uses[shard].popleft()
                if not self._uses[shard]:
                    del self._uses[shard]
                is_stale |= shard not in self._uses or self._uses[shard][0] > now + _REQUESTS_AHEAD // 16

    def _plan(self, most: int) -> None:
        soonest, room, kept = sorted(self._uses, key=lambda shard: self._uses[shard][0]), self._budget, []
        for shard in soonest[:most]:
            if (room := room - self._shards[shard].bytes) >= 0:
                kept.append(shard)
        for shard in [shard for shard, future in self._held.items() if shard not in kept or _has_failed(future)]:
            self._release(shard)
        for shard in kept:
            if shard not in self._held:
                self._held[shard] = self._pool.submit(self._reader.open, self._shards[shard], False, self._cancel)

    def reading(self, number: int, read: Callable[[OpenShard], T]) -> T:
        if future := self._held.get(number):
            try:
                return read(future.result())
            except NoRoomError:
                pass
            except EvictedError:
                self._note_eviction()
            self._release(number)
        while True:
            opened = self._reader.open(self._shards[number], True, self._cancel)
            (future := Future[OpenShard]()).set_result(opened)
            self._held[number] = future
            try:
                return read(opened)
            except EvictedError:
                self._release(number)

    def _note_eviction(self) -> None:
        self._evictions += 1
        if self._evictions == _TOLERATED_EVICTIONS:
            log.warning("Shards are evicted while they are in use, and fetched again. Raise data.cache_mb.")

    def _release(self, number: int) -> None:
        if not (future := self._held.pop(number)).cancel():
            future.add_done_callback(_close)

    def close(self) -> None:
        self._cancel.set()
        for number in list(self._held):
            self._release(number)
        self._pool.shutdown(wait=False, cancel_futures=True)


def _has_failed(future: "Future[OpenShard]") -> bool:
    """The fault is met again if it lasts until the shard is needed."""
    return future.done() and future.exception() is not None


def _close(future: "Future[OpenShard]") -> None:
    with suppress(TrainerError, NoRoomError, CancelledError):
        future.result().close()
