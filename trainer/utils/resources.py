"""What this machine gives to the process, and what to say when its memory runs out."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.errors import RunError, is_out_of_memory


def usable_memory() -> int:
    """Returns the machine's bytes, or a container's limit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    try:
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):  # no cgroup v2, or the limit is "max"
        return memory


def usable_cores() -> int:
    """Counts the cores that the process may use, after CPU affinity and a container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return max(1, min(cores, int(quota) // int(period)))
    except (OSError, ValueError):  # no cgroup v2, or the quota is "max"
        return cores


def boot_id() -> str | None:
    """Returns linux's name for this start of the machine."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    return None


def namespace_id(kind: str) -> str | None:
    """Two processes get the same id only if they share this Linux namespace. Containers may share a host name."""
    with suppress(OSError):
        return (boot_id() or "").strip() + str(Path("/proc/self/ns", kind).readlink())
    return None


@contextmanager
def if_out_of_memory(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # PyTorch raises this from a signal handler, so at any line.
        if str(error).startswith("DataLoader worker (pid"):
            raise RunError(
                f"{str(error).partition('. ')[0].strip()}. If memory ran out, lower data.workers. "
                "If the dataset crashed, data.workers=0 shows where."
            ) from error
        if not is_out_of_memory(error):
            raise
        raise RunError(f"Out of memory. {advice}") from error
