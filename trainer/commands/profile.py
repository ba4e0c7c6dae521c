"""`trainer profile`: the one loop, run for a few steps with clocks on it. Nothing of a run is written."""

import mmap
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.backend.timing import Stopwatch, settled_time, timing
from trainer.backend.torch_flags import torch_flags
from trainer.checkpoint.format import Progress
from trainer.config import Config, updated
from trainer.data import Batch, Request
from trainer.distributed.world import explaining_lost_peers, join
from trainer.engine.announce import announce
from trainer.engine.control import Control
from trainer.engine.loop import train
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import RunSpec, resolve_run
from trainer.tracking.reporter import Reporter
from trainer.utils import if_out_of_memory, writing_output

PHASES = ("data", "forward", "backward", "optimizer", "communication", "other")
_TRACED_STEPS = 3


def profile(config: Config, warmup: int, steps: int, trace: Path | None) -> dict[str, Any]:
    """The phases, the modules and the trace each get steps of their own, so that none slows another."""
    total = warmup + 2 * steps + (_TRACED_STEPS if trace else 0)
    config = updated(config, {"train.epochs": None, "train.steps": total, "log.every_steps": total})
    with explaining_lost_peers(), torch_flags(config):
        world = join(config.backend)
        spec = resolve_run(config, UserObjects().with_factory(config), world)
        announce(spec, saving=False)
        if trace:
            world.on_main(partial(_check_writable, trace))
        watch = Stopwatch(world.device)
        data = replace(spec.data, val=None, named_val={})
        vars(data.train)["batches"] = partial(_timed_batches, watch, data.train.batches)
        vars(spec.task)["losses"] = watch.timed("forward", spec.task.losses)
        with (
            if_out_of_memory(f"Lower train.micro_batch_size (now {spec.plan.micro_batch_size})."),
            spec.backend() as backend,
            timing(backend, watch),
            closing(_Profiler(spec, watch, warmup, steps, trace if world.is_main else None)) as observer,
        ):
            train(backend, data, spec.task, Progress(), observer, Control(spec.plan))
    return observer.results()


def _check_writable(path: Path) -> None:
    with writing_output(path, _is_a_trace, "--trace"):
        path.touch()


def _is_a_trace(path: Path) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return all(re.search(rb'"user_annotation",\s*"name": "%s"' % name, content) for name in (b"data", b"optimizer"))


def _timed_batches(watch: Stopwatch, batches: Callable[..., Any], requests: Iterable[Request]) -> Iterator[Batch]:
    with closing(batches(requests)) as untimed:
        yield from iter(partial(watch.timed("data", next), untimed, None), None)


class _Profiler(Reporter):
    """The loop tells it of each finished step."""

    def __init__(self, spec: RunSpec, watch: Stopwatch, warmup: int, steps: int, trace: Path | None) -> None:
        super().__init__()
        self._spec, self._watch, self._warmup, self._steps, self._trace = spec, watch, warmup, steps, trace
        self._laps: list[dict[str, float]] = []
        self._calls: dict[str, list[float]] = defaultdict(list)
        self._watching = ExitStack()

    def advance(self, step: int) -> None:
        lap, measured = self._watch.lap(), step - self._warmup
        if 0 < measured <= self._steps:
            self._laps.append(lap)
        if measured == self._steps:
            if self._spec.config.backend.compile:  # compiled code does not call the hooks
                self._watching.enter_context(torch.compiler.set_stance("force_eager"))
            self._time_modules(self._spec.model)
        elif measured == 2 * self._steps:
            self._watching.close()
            if self._trace:
                recording = torch.profiler.profile(record_shapes=True, acc_events=True)
                self._watching.callback(lambda: recording.export_chrome_trace(str(self._trace)))
                self._watching.enter_context(recording)

    def close(self) -> None:
        self._watching.close()

    def _time_modules(self, module: nn.Module) -> None:
        """A module with a `profile_name` counts as one. Otherwise the innermost ones do, by their type."""
        name, inner = getattr(module, "profile_name", None), list(module.children())
        if inner and not name:
            for child in inner:
                self._time_modules(child)
            return
        now: Callable[[], float] = partial(settled_time, self._spec.world.device)
        calls, began = self._calls[name or type(module).__name__], []
        self._watching.enter_context(module.register_forward_pre_hook(lambda *_: began.append(now())))
        self._watching.enter_context(
            module.register_forward_hook(lambda *_: calls.append(now() - began.pop()), prepend=True)
        )

    def results(self) -> dict[str, Any]:
        spec, step = self._spec, _spread([sum(lap.values()) for lap in self._laps])
        modules = sorted(self._calls.items(), key=lambda item: -sum(item[1]))
        return {
            "strategy": spec.layout.strategy,
            "processes": spec.world.processes,
            "precision": spec.layout.precision,
            "device": spec.world.device.type,
            "images_per_second": 1000 * spec.plan.batch_size / step["mean_ms"],
            "step": step,
            "phases": {phase: _spread([lap[phase] for lap in self._laps]) for phase in PHASES},
            "modules": {name: _spread(calls) for name, calls in modules if calls},
        }


def _spread(seconds: list[float]) -> dict[str, Any]:
    times = [1000 * value for value in seconds]
    return {
        "mean_ms": statistics.fmean(times),
        "calls": len(times),
        "std_ms": statistics.pstdev(times),
        "min_ms": min(times),
        "max_ms": max(times),
    }
