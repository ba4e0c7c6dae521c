"""A step cut into its phases, for `trainer profile`. Collectives are made to wait, so that their time stands apart."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainer.backend.base import Backend
from trainer.backend.zero.engine import ZeroBackend
from trainer.utils.patching import replaced

_DEEPSPEED_COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_coalesced", "all_gather_into_tensor", "barrier"),
)
# torch has renamed two of them.
_FSDP_COLLECTIVES = ("all_gather_single", "all_gather_into_tensor", "reduce_scatter_single", "reduce_scatter_tensor")


def settled_time(device: torch.device) -> float:
    """The time once the device has done all that it was given."""
    if device.type != "cpu":
        torch.get_device_module(device).synchronize()
    return time.perf_counter()


class Stopwatch:
    """Each moment counts for the innermost phase alone."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._phases = device, ["other"]
        self._seconds: dict[str, float] = defaultdict(float)
        self._since = settled_time(device)

    def _switch(self) -> None:
        now = settled_time(self._device)
        self._seconds[self._phases[-1]] += now - self._since
        self._since = now

    def timed(self, phase: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def within_phase(*arguments: Any, **options: Any) -> Any:
            self._switch()
            self._phases.append(phase)
            try:
                with torch.profiler.record_function(phase):
                    return function(*arguments, **options)
            finally:
                self._switch()
                self._phases.pop()

        return within_phase

    def lap(self) -> dict[str, float]:
        self._switch()
        seconds, self._seconds = self._seconds, defaultdict(float)
        return seconds


@contextmanager
def timing(backend: Backend, watch: Stopwatch) -> Iterator[None]:
    places: list[tuple[Any, str, str]] = [
        (backend, "forward", "forward"),
        (backend, "backward", "backward"),
        (backend, "update", "optimizer"),
        (backend, "end_step", "optimizer"),
    ]
    if backend.config.backend.exact and backend.world.processes > 1:
        places += [(dist, name, "communication") for name in ("all_to_all_single", "broadcast", "all_gather")]
    elif backend.whole_tensors and backend.world.processes > 1:
        places.append((dist, "all_to_all_single", "communication"))
    if isinstance(backend, ZeroBackend):
        from deepspeed.comm import comm

        places.append((backend.wrapped, "step", "optimizer"))
        if backend.world.processes > 1:
            places += [(comm.cdb, name, "communication") for name in _DEEPSPEED_COLLECTIVES]
    elif backend.layout.strategy == "fsdp" and backend.world.processes > 1:
        places += [(dist, name, "communication") for name in _FSDP_COLLECTIVES if hasattr(dist, name)]
    elif isinstance(backend.wrapped, DistributedDataParallel) and backend.config.backend.reduce_dtype == "fp32":
        average = watch.timed("communication", _average)
        backend.wrapped.register_comm_hook(None, lambda _state, bucket: average(bucket.buffer()))
    with ExitStack() as stack:
        for owner, name, phase in places:
            function = getattr(owner, name)
            timed = watch.timed(phase, _waiting(function) if phase == "communication" else function)
            stack.enter_context(replaced(owner, name, timed))
        yield


def _average(gradients: torch.Tensor) -> torch.futures.Future[torch.Tensor]:
    work = dist.all_reduce(gradients.div_(dist.get_world_size()), async_op=True)
    work.wait()
    return work.get_future().then(lambda done: done.value()[0])


def _waiting(collective: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any, **options: Any) -> Any:
        if isinstance(work := collective(*arguments, **options), dist.Work):
            work.wait()
        return work

    return call
