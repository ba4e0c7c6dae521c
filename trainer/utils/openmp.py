"""OpenMP's threads spin for milliseconds while they wait. That pays on free cores, and is ruinous on shared ones."""

import ctypes
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import psutil
import torch

_PAUSE_SOFT = 1
_SECONDS_BETWEEN_LOOKS, _MOST_OVERLOAD = 0.2, 0.4  # the latter in cores
_cores_are_shared = threading.Event()


@cache
def _function(name: str) -> Any:
    """Finds a function of the OpenMP that torch has loaded."""
    return getattr(ctypes.CDLL(None), name, None)


def rest_threads() -> None:
    """Ends the spinning after the model's last operation. The next one starts the threads again."""
    # A forked process that keeps to one thread may have inherited a record of others, and would wait for them.
    if torch.get_num_threads() > 1 and (pause := _function("omp_pause_resource_all")):
        pause(_PAUSE_SOFT)


@contextmanager
def giving_way() -> Iterator[None]:
    """The threads spin only briefly while other work needs their cores. Their number stays, and so do the results."""
    is_set = {"OMP_WAIT_POLICY", "GOMP_SPINCOUNT"} & os.environ.keys()
    if is_set or not (hasattr(os, "sched_getaffinity") and _function("GOMP_parallel")):
        yield
        return
    with _in_a_thread(_watch):
        yield


@contextmanager
def threads_apart() -> Iterator[None]:
    """Keeps two threads off each other's core while other work needs the cores, for a block that starts no thread.

    This is for kernels whose threads never sleep while they wait, as on one core each wait takes a whole time slice.
    A larger team is left alone, because GNU OpenMP restarts its threads, which would inherit the first one's core.
    """
    with ExitStack() as stack:
        if _cores_are_shared.is_set() and torch.get_num_threads() == 2:
            cores, own = os.sched_getaffinity(0), {_function("sched_getcpu")()}
            # Threads that the user has bound stay where they are.
            if cores - own and (other := _second_thread()) and os.sched_getaffinity(other) == cores:
                for thread, allowed in ((0, own), (other, cores - own)):
                    stack.callback(os.sched_setaffinity, thread, cores)
                    os.sched_setaffinity(thread, allowed)
        yield


def _second_thread() -> int | None:
    team: set[int] = set()
    _function("GOMP_parallel")(ctypes.CFUNCTYPE(None)(lambda: team.add(threading.get_native_id())), None, 2, 0)
    return next(iter(team - {threading.get_native_id()}), None)


@contextmanager
def _in_a_thread(work: Callable[[threading.Event], None]) -> Iterator[None]:
    thread = threading.Thread(target=work, args=[ended := threading.Event()], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def _watch(ended: threading.Event) -> None:
    cores, idle_team = os.sched_getaffinity(0), ExitStack()
    last = time.monotonic(), _seconds_of_others(cores)
    with idle_team:
        while not ended.wait(_SECONDS_BETWEEN_LOOKS):
            now, threads = (time.monotonic(), _seconds_of_others(cores)), torch.get_num_threads()
            others = (now[1] - last[1]) / (now[0] - last[0])
            is_shared = threads > 1 and others + threads > len(cores) + _MOST_OVERLOAD
            if is_shared and not _cores_are_shared.is_set():
                idle_team.enter_context(_in_a_thread(_keep_an_idle_team))
                idle_team.callback(_cores_are_shared.clear)
                _cores_are_shared.set()
            elif not is_shared:
                idle_team.close()
            last = now


def _seconds_of_others(cores: set[int]) -> float:
    times = (one for core, one in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(one.user + one.nice + one.system for one in times) - time.process_time()


def _keep_an_idle_team(ended: threading.Event) -> None:
    """GNU OpenMP reads its settings only as it loads. But it spins briefly while it has more threads than cores.

    A team lives as long as the thread that started it.
    """
    nothing = ctypes.cast(_function("getpid"), ctypes.c_void_p)
    _function("GOMP_parallel")(nothing, None, len(os.sched_getaffinity(0)) + 1, 0)
    ended.wait()
