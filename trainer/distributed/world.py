"""This process's device and its peers."""

import atexit
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from trainer.config.schema import BackendConfig
from trainer.distributed.device import check_one_gpu_each, choose_device, warn_of_unused_gpus
from trainer.distributed.launch.placement import Placement, placement
from trainer.distributed.rendezvous import rendezvous
from trainer.errors import PeerLostError, TrainerError, UserError
from trainer.utils import log, usable_cores
from trainer.utils.quiet import STDOUT, silenced

T = TypeVar("T")
_NO_PEER = re.compile(
    r"gloo.*(closed by peer|reset by peer|Broken pipe|Timed out|closed)|Application timeout caused pair"
    r"|ncclRemoteError|remote process exited|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout",
    re.DOTALL,
)
_SECONDS_FOR_ENDING = 15  # a process closes its logs, and its launcher has to notice and exit too
_failed = threading.Event()  # the last run in this process has, and its peers may be waiting for it


@dataclass(frozen=True)
class World:
    rank: int
    processes: int
    local_rank: int
    cores: int  # this process's share of the machine
    device: torch.device
    host_group: Any  # for small values on the host, which then do not wait for the GPU's queue
    background_group: Any

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def for_background(self) -> "World":
        """Returns a world for one other thread, whose collectives must not mix with those of the loop."""
        return replace(self, host_group=self.background_group)

    def on_main(self, work: Callable[[], T]) -> T:
        """Has the first process do the work, and gives every process its result or its error."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except TrainerError as error:
                outcome = error
        if isinstance(outcome := self.broadcast(outcome), TrainerError):
            raise outcome
        return outcome

    def read_on_main(self, read: Callable[[], bytes]) -> bytearray:
        """Is `on_main` for a large file, of which pickling would make several copies."""
        own: list[bytearray] = []

        def measured() -> int:
            own.append(bytearray(read()))
            return len(own[0])

        size = self.on_main(measured)
        content = own.pop() if own else bytearray(size)
        if self.processes > 1 and size:
            dist.broadcast(torch.frombuffer(content, dtype=torch.uint8), src=0, group=self.host_group)
        return content

    def all_reduce(self, values: torch.Tensor) -> torch.Tensor:
        """Returns the sum over the processes, in float64 on the host."""
        total = values.cpu().to(torch.float64, copy=True)
        if self.processes > 1:
            dist.all_reduce(total, group=self.host_group)
        return total

    def all_reduce_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """Sums in place. The host does not wait for it."""
        if self.processes > 1:
            dist.all_reduce(values)
        return values

    def largest_on_device(self, values: torch.Tensor) -> torch.Tensor:
        """Is `all_reduce_on_device`, for the largest of each value."""
        if self.processes > 1:
            dist.all_reduce(values, dist.ReduceOp.MAX)
        return values

    def broadcast(self, value: T) -> T:
        box = [value]
        if self.processes > 1:
            dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        values = [value] * self.processes
        if self.processes > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values


def join(config: BackendConfig) -> World:
    place = placement()
    if place.rank:
        log.setLevel(logging.ERROR)  # the first process speaks for all
    device = choose_device(config, place)
    warn_of_unused_gpus(config, place, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
    cores = _share_of_cores(place)
    if place.processes > 1 and "OMP_NUM_THREADS" not in os.environ and config.threads == "auto" and not config.exact:
        torch.set_num_threads(cores)
    with silenced(STDOUT):  # in torch 2.9, gloo announces each group there
        if place.processes > 1 or config.strategy != "auto":
            _start_process_group(place, device, config)
        groups = _host_groups(dist.group.WORLD, longest_wait(config)) if place.processes > 1 else (None, None)
    world = World(place.rank, place.processes, place.local_rank, cores, device, *groups)
    if device.type == "cuda":
        check_one_gpu_each(world.all_gather(str(torch.cuda.get_device_properties(device).uuid)))
    return world


@contextmanager
def explaining_lost_peers() -> Iterator[None]:
    """Turns PyTorch's errors for a lost process into a message that says what to do."""
    _failed.set()
    try:
        yield
        _failed.clear()
    except RuntimeError as error:
        if not (isinstance(error, dist.DistNetworkError) or _NO_PEER.search(str(error))):
            raise
        raise PeerLostError(
            "Another process of this run has ended, or has not answered in time (backend.timeout_seconds). "
            "Its own output has the cause. The same command resumes the run."
        ) from error


def longest_wait(config: BackendConfig) -> timedelta:
    """Returns how long a collective may wait, which leaves time to end the job within the timeout."""
    return _wait(max(config.timeout_seconds - _SECONDS_FOR_ENDING, config.timeout_seconds / 2))


def _wait(seconds: float) -> timedelta:
    return timedelta(seconds=min(seconds, 1e9))  # a larger one overflows, and means for ever too


def alone() -> World:
    """Returns the world of a command that one process carries out on the CPU, whatever has started it."""
    return World(0, 1, 0, usable_cores(), torch.device("cpu"), None, None)


def _share_of_cores(place: Placement) -> int:
    """mpirun and srun may have bound each process to cores of its own."""
    cores = usable_cores()
    bound = place.launcher in ("mpirun", "srun") and cores * place.local_processes <= (os.cpu_count() or 1)
    return cores if bound else max(1, cores // place.local_processes)


def default_processes(config: BackendConfig) -> int:
    """With a strategy named and no launcher, each GPU gets a process."""
    return max(1, torch.cuda.device_count()) if config.device in ("auto", "cuda") else 1


def _start_process_group(place: Placement, device: torch.device, config: BackendConfig) -> None:
    """Accelerate, left to itself, would run CPU processes side by side without joining them.

    The group lives until the interpreter ends: DeepSpeed keeps it in module state, and `fit` may be called again.
    """
    if dist.is_initialized():
        if dist.get_world_size() != place.processes:
            raise UserError(
                f"A process group of {dist.get_world_size()} exists, but WORLD_SIZE says {place.processes}. "
                "Set RANK, LOCAL_RANK and WORLD_SIZE in each process, as torchrun does."
            )
        return
    meeting, timeout = rendezvous(place, _wait(config.timeout_seconds)), longest_wait(config)
    transport = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(transport, rank=place.rank, world_size=place.processes, timeout=timeout, **meeting)
    atexit.register(_leave)


@cache
def _host_groups(_default_group: Any, timeout: timedelta) -> tuple[Any, Any]:
    return dist.new_group(backend="gloo", timeout=timeout), dist.new_group(backend="gloo", timeout=timeout)


def _leave() -> None:
    if dist.is_initialized():
        if not (_failed.is_set() or hasattr(sys, "last_value")):
            dist.destroy_process_group()
        elif dist.get_backend() == "nccl":  # its teardown would wait for peers that are still inside a collective
            dist.distributed_c10d._abort_process_group()
    # A gloo thread may still need the GIL to free its last tensor. Once Python is finalising, that aborts the process.
    time.sleep(0.2)
