"""Threads for the images of one batch. Decoding and resizing let go of Python's lock."""

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")

# Smaller images are all Python, and threads would only take turns.
LEAST_VALUES_FOR_THREADS = 1 << 13
_MOST_THREADS = 16  # likewise
_OMP_PAUSE_SOFT = 1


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
            _rest_openmp()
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


def _rest_openmp() -> None:
    """After the model's last operation, its threads spin for milliseconds on the cores that ours need."""
    # A forked process that keeps to one thread may have inherited a record of others, and would wait for them.
    if torch.get_num_threads() > 1 and (pause := _openmp_pause()):
        pause(_OMP_PAUSE_SOFT)


@cache
def _openmp_pause() -> Callable[[int], int] | None:
    """Finds OpenMP 5's pause. It keeps the settings, and the next operation starts the threads again."""
    return getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)


ALONE = Threads(1)
