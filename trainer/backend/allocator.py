"""What glibc does with the memory of freed tensors. A user's own MALLOC_ settings are left alone."""

import ctypes
import os
import platform
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

import psutil
from torch import nn

from trainer.backend.sharded_init import is_large
from trainer.config.schema import BackendConfig

_BYTES_THAT_ZERO_IS_CHOSEN_FOR = 256 << 20  # of weights. Keeping would give up most of what ZeRO-2 saves
_LEAST_SLACK, _LEAST_RETURNED_OF_A_LARGE_MODEL = 16 << 20, 128 << 10
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4
# The thresholds are those that glibc soon rises to by itself.
_AFTERWARDS = {_TRIM_THRESHOLD: 64 << 20, _MMAP_THRESHOLD: 32 << 20, _MMAP_MAX: 65_536}


def allocator_for(config: BackendConfig, model: nn.Module) -> AbstractContextManager[None]:
    is_very_large = is_large(model, _BYTES_THAT_ZERO_IS_CHOSEN_FOR)
    if is_very_large and config.shards_weights:
        return returning_freed_tensors(_LEAST_RETURNED_OF_A_LARGE_MODEL)
    large_zero = is_very_large and config.strategy.startswith("zero")
    if large_zero or config.activation_checkpointing or (config.shards_weights and is_large(model)):
        return returning_freed_tensors()
    return keeping_freed_tensors()


def leaving_no_holes() -> AbstractContextManager[None]:
    """Spans the set-up of a large model. Training would fill its holes in the heap, and never free them."""
    return returning_freed_tensors(_LEAST_RETURNED_OF_A_LARGE_MODEL)


def keeping_freed_tensors() -> AbstractContextManager[None]:
    """Otherwise each step's large tensors are new pages, which the kernel has to clear and map one by one."""
    return _tuned({_MMAP_MAX: 0, _TRIM_THRESHOLD: -1})


def returning_freed_tensors(least_bytes: int = 1 << 20) -> AbstractContextManager[None]:
    """It costs page faults. But gathered weights and recomputed activations leave holes in the heap."""
    return _tuned({_MMAP_THRESHOLD: least_bytes})


class HeapTrimmer:
    """Gives the heap's holes back to the system when a loop takes more memory than its first rounds did.

    Before glibc 2.38, an aligned block may not fit the hole that one of its own size has left. A loop that frees
    tensors of one size then takes new memory for many of them.
    """

    def __init__(self) -> None:
        self._libc, self._process = _glibc(), psutil.Process()
        self._limit, self._rounds = 0, 0

    def after_round(self) -> None:
        if not self._libc:
            return
        resident, self._rounds = self._process.memory_info().rss, self._rounds + 1
        if self._rounds == 1:  # what one round needs, and all that is live
            self._limit = max(self._limit, resident + max(_LEAST_SLACK, resident // 32))
        elif resident > self._limit:
            self._libc.malloc_trim(0)
            self._rounds = 0


def _glibc() -> ctypes.CDLL | None:
    own = any(name.startswith("MALLOC_") and name.endswith("_") for name in os.environ)
    own |= any(f"glibc.malloc.{name}" in os.environ.get("GLIBC_TUNABLES", "") for name in ("mmap_", "trim_"))
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" and not own else None


@contextmanager
def _tuned(settings: Mapping[int, int]) -> Iterator[None]:
    if not (libc := _glibc()):
        yield
        return
    libc.malloc_trim(0)  # what the passes before step 1 have left
    for option, value in settings.items():
        libc.mallopt(option, value)
    try:
        yield
    finally:
        for option, value in _AFTERWARDS.items():
            libc.mallopt(option, value)
        libc.malloc_trim(0)
