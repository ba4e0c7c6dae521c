"""Threads for the images of one batch. Decoding and resizing let go of Python's lock."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

# Smaller images are all Python, and threads would only take turns.
LEAST_VALUES_FOR_THREADS = 1 << 13
_MOST_THREADS = 16  # likewise


class Threads:
    """The calling thread is one of them. A future for each image would cost a tenth of the image's time."""

    def __init__(self, count: int) -> None:
        self._helpers = min(count, _MOST_THREADS) - 1
        self._pool = ThreadPoolExecutor(self._helpers) if self._helpers else None

    def each(self, work: Callable[[int], None], count: int) -> None:
        numbers = iter(range(count))

        def take_turns() -> None:
            for number in numbers:
                work(number)

        helping = [self._pool.submit(take_turns) for _ in range(min(self._helpers, count - 1))] if self._pool else []
        try:
            take_turns()
        finally:
            wait(helping)
        for future in helping:
            future.result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()


ALONE = Threads(1)
