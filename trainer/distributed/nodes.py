"""Long work that one process does for all, or for all that share its files."""

import socket
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch.distributed as dist

from trainer.distributed.world import World
from trainer.errors import Stopped, TrainerError
from trainer.utils.resources import namespace_id

T = TypeVar("T")
_SECONDS_BETWEEN_CALLS = 0.25


def on_each_node(world: World, work: Callable[[], T]) -> T:
    """Gives every process the result of its node's first one. An error on any node is raised on all."""
    if world.processes == 1:
        return work()
    # Equal for processes to which a path means the same file.
    nodes = world.all_gather((socket.gethostname(), str(Path.cwd()), namespace_id("mnt")))
    first, *others = [rank for rank, node in enumerate(nodes) if node == nodes[world.rank]]
    result, failure = _attempt(world, work, world.rank == first)
    for rank, failed in enumerate(world.all_gather(failure)):
        if isinstance(failed, TrainerError) and rank:
            raise _on_node(failed, f"On {nodes[rank][0]} (process {rank})")
        if failed:
            raise failed
    box: list[Any] = [result]
    if world.rank != first:
        dist.recv_object_list(box, src=first, group=world.host_group)
    else:
        for rank in others:
            dist.send_object_list(box, dst=rank, group=world.host_group)
    return box[0]


def run_long_on_main(world: World, work: Callable[[], T]) -> T | None:
    """Runs work that may outlast the timeout. Its result stays with the first process, and its error reaches all."""
    result, failure = _attempt(world, work, world.is_main)
    if failure := world.broadcast(failure):
        raise failure
    return result


def _on_node(error: TrainerError, where: str) -> TrainerError:
    kind = next(kind for kind in type(error).__mro__ if kind.__module__ == TrainerError.__module__)
    return kind(f"{where}: {error}")


def _attempt(world: World, work: Callable[[], T], here: bool) -> tuple[T | None, TrainerError | Stopped | None]:
    """A download may outlast backend.timeout_seconds, so the processes wait in many short collectives."""
    done = threading.Event()

    def keep_calling() -> None:
        while not all(world.all_gather(done.wait(_SECONDS_BETWEEN_CALLS))):
            pass

    pool = ThreadPoolExecutor(1)
    calling = pool.submit(keep_calling)
    result, failure = None, None
    try:
        result = work() if here else None
    except (TrainerError, Stopped) as error:
        failure = error
    finally:
        done.set()
        pool.shutdown(wait=False)
    calling.result()
    return result, failure
