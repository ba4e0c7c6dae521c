"""Loaders turn requests into batches on the device, and fetch them ahead of the loop."""

import math
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from trainer.config.plan import MicroBatch, Plan
from trainer.data.sampler import Request
from trainer.data.shared_memory import packed, unpacked
from trainer.errors import TrainerError
from trainer.utils import ProgressLog, usable_cores
from trainer.utils.signals import ignore_stop_signals
from trainer.utils.trees import moved

T = TypeVar("T")
_CHUNK, _LEAST_CHUNKS_A_WORKER = 64, 2


@dataclass(frozen=True)
class Batch:
    inputs: Any
    targets: Any
    before_copy: "Batch | None" = None
    replaced: Sequence[int] = ()  # the rows in which another sample stands in for an unreadable one
    indices: np.ndarray | None = None  # of its samples in the training set. The loop fills them in

    @property
    def on_host(self) -> "Batch":
        """Returns the batch as it was on the host, if a loader kept that, so that counting waits for no device."""
        return self.before_copy or self

    def rows(self, rows: range) -> "Batch":
        """Returns some of its samples. Each tensor in it must have a row for each sample."""
        own = tree_map_only(torch.Tensor, lambda tensor: tensor[rows.start : rows.stop], tuple(self))
        indices = None if self.indices is None else self.indices[rows.start : rows.stop]
        return Batch(own[0], own[1], self.before_copy and self.before_copy.rows(rows), indices=indices)

    def part_for(self, micro_batch: MicroBatch, plan: Plan) -> "Batch":
        """Returns a process's own rows, if it has loaded all of a micro-batch that it shares."""
        return self.rows(micro_batch.rows) if micro_batch.rows and plan.sharing and plan.sharing.loads_whole else self

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.targets))


class Loader(Protocol):
    def __len__(self) -> int: ...

    def batches(self, requests: Iterable[Request], prefetch: bool = True) -> Generator[Batch, None, None]:
        """Yields one batch on the device for each request, in order. Close the generator to end its workers."""

    def fingerprint(self) -> str:
        """Changes when the samples do, and not when they are moved."""


class RecordLoader(Loader, Protocol):
    unreadable: dict[str, str]  # the names of the samples that this process could not read, with the reasons


def to_device(tree: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return tree
    if device.type != "cuda":
        return moved(tree, device)
    # A copy from pageable memory may make the host wait for the GPU.
    return moved(tree, device, lambda one: (one if one.is_cuda else one.pin_memory()).to(device, non_blocking=True))


def on_device(items: Iterable[T], device: torch.device) -> Iterator[T]:
    """On CUDA the copy has a stream of its own, and so overlaps the kernels that the host has queued before it."""
    if device.type != "cuda":
        yield from (to_device(item, device) for item in items)
        return
    side = torch.cuda.Stream(device)
    for item in items:
        main = torch.cuda.current_stream(device)
        item = moved(item, device, partial(_copied_aside, side=side, main=main))
        main.wait_stream(side)
        yield item


def _copied_aside(tensor: torch.Tensor, side: torch.cuda.Stream, main: torch.cuda.Stream) -> torch.Tensor:
    with torch.cuda.stream(side):
        copied = to_device(tensor, side.device)
    if copied.layout == torch.strided:
        copied.record_stream(main)  # or the next copy could take its memory while the model still reads it
    return copied


def default_workers(cores: int, device: torch.device) -> int:
    """On a CPU the workers take cores from the model, so they get few."""
    return cores // 4 if device.type == "cpu" else min(cores - 1, 12)


class _Fetcher(Dataset):
    def __init__(self, fetch: Callable[[Any], Any]) -> None:
        self.fetch = fetch

    def __getitem__(self, request: Any) -> Any:
        try:
            return packed(self.fetch(request))
        except TrainerError as error:
            return error  # raised in a worker, it would come back with a traceback in its message


def _unchanged(item: Any) -> Any:
    return item


def _leave_signals_to_the_parent(_worker: int) -> None:
    # A scheduler signals every process of a job, and the step that is under way still needs its batches.
    ignore_stop_signals()
    threading.Thread(target=_end_with_the_parent, args=(os.getppid(),), daemon=True).start()


def _end_with_the_parent(parent: int) -> None:
    """PyTorch looks only between two batches, which a stalled worker never reaches."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def fetched(
    fetch: Callable[[Any], Any], requests: Iterable[Any], workers: int, pin: bool, own_code: bool = False
) -> Generator[Any, None, None]:
    """`fetch` of each request, in order. One loader spans the whole run, so it never drains between epochs."""
    if workers == 0:
        yield from map(fetch, requests)
        return
    loader = DataLoader(
        _Fetcher(fetch),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin,
        # Forked workers share the listing, which others would each be sent. A user's dataset keeps Python's choice.
        multiprocessing_context="fork" if own_code and sys.platform == "linux" else None,
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator(),  # or the loader would draw from the model's generator
    )
    items: Any = iter(loader)
    try:
        for item in items:
            if isinstance(item, TrainerError):
                raise item
            yield unpacked(item)
    finally:
        items._shutdown_workers()
        for worker in items._workers:  # a stalled one is still there, as it ignores SIGTERM
            worker.kill()


def in_chunks(what: str, work: Callable[[np.ndarray], T], indices: np.ndarray) -> Iterator[tuple[np.ndarray, T]]:
    """Each chunk of the indices with what `work` makes of it, in order, on all cores. `what` is for the log."""
    chunks = np.array_split(indices, math.ceil(len(indices) / _CHUNK)) if len(indices) else []
    can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
    workers = min(usable_cores(), len(chunks) // _LEAST_CHUNKS_A_WORKER) if can_fork else 0
    progress = ProgressLog(what, len(indices))
    with closing(fetched(work, chunks, workers if workers > 1 else 0, pin=False, own_code=True)) as results:
        for chunk, result in zip(chunks, results, strict=True):
            yield chunk, result
            progress.advance(len(chunk))
