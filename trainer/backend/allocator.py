"""glibc keeps the memory of freed tensors, and gathering weights leaves holes in it that nothing fits again."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_MMAP_THRESHOLD = -3
_RETURNED_FROM = 1 << 20
_GLIBCS_OWN_MOST = 32 << 20  # which its threshold soon rises to, if it is left alone


@contextmanager
def returning_freed_tensors() -> Iterator[None]:
    """It costs page faults. Without it, a CPU process holds more under ZeRO-3 and FSDP than under DDP."""
    if platform.libc_ver()[0] != "glibc" or "MALLOC_MMAP_THRESHOLD_" in os.environ:
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _RETURNED_FROM)
    try:
        yield
    finally:
        libc.mallopt(_M_MMAP_THRESHOLD, _GLIBCS_OWN_MOST)
