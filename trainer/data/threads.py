"""Threads for the images of one batch. Decoding and resizing let go of Python's lock."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from trainer.utils.openmp import rest_threads

T = TypeVar("T")

# Smaller images are all Python, and threads would only take turns.
LEAST_VALUES_FOR_THREADS = 1 << 13
_MOST_THREADS = 16  # likewise


class Threads:
    """The calling thread is one of them. A future for each image would cost a tenth of the image's time."""

    def __init__(self, count: int) -> None:
        self._helpers = min(count, _MOST_THREADS) - 1
        self._pool = ThreadPoolExecutor(self._helpers) if self._helpers else None

    def map(self, work: Callable[[int], T], count: int) -> list[T]:
        """Returns the results for the numbers below `count`, in order."""
        numbers = iter(range(count))
        results: list[Any] = [None] * count

        def drain() -> None:
            for number in numbers:
                results[number] = work(number)

        if self._pool:
            rest_threads()  # or they would spin on the cores that ours need
        helping = [self._pool.submit(drain) for _ in range(min(self._helpers, count - 1))] if self._pool else []
        try:
            drain()
        finally:
            wait(helping)
        for future in helping:
            future.result()
        return results

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


ALONE = Threads(1)
