"""Going through the layouts. Each gets new processes, so that its memory and its faults are its own."""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.backend.environment import describe
from trainer.commands.verify.compare import Difference
from trainer.commands.verify.runs import LayoutResult, Reference, resume_only, try_layout
from trainer.config import Config, updated
from trainer.config.plan import LEAST_FOR_BATCHNORM, exact_micro_batch, for_steps, largest_micro_batch
from trainer.config.schema import BackendConfig
from trainer.distributed.device import choose_device
from trainer.distributed.launch.nested import spawn_nested
from trainer.distributed.launch.placement import placement
from trainer.distributed.launch.spawn import spawn
from trainer.distributed.nodes import run_long_on_main
from trainer.distributed.world import World, explaining_lost_peers, join
from trainer.errors import RunError, UserError
from trainer.utils import log, some_of

SINGLE = "single"


def verify(config: Config, strategies: Sequence[str], steps: int) -> dict[str, Any]:
    """Every process that a launcher has started must call this."""
    device = choose_device(config.backend, placement())
    processes = _count(config.backend, device)
    config = _shortened(config, steps, processes)
    usable = describe(device, try_deepspeed=False)["backends"]
    rows = []
    with explaining_lost_peers(), ExitStack() as stack:
        # These processes only start others, and so keep off the GPUs.
        world = join(BackendConfig(device="cpu", timeout_seconds=config.backend.timeout_seconds))
        own = stack.enter_context(tempfile.TemporaryDirectory(prefix="trainer-verify-")) if world.is_main else ""
        session = _Verifier(config, world, processes, Path(world.broadcast(own)))
        for strategy in (SINGLE, *strategies):
            if usable[strategy] == "yes":
                rows.append(session.visit(strategy))
            else:
                rows.append(session.row(strategy, "unavailable", usable[strategy].removeprefix("no: ")))
        session.close_the_ring(rows)
        stack.close()
        world.broadcast(None)  # a launcher ends the rest once one process exits
    return {
        "steps": steps,
        "micro_batch_size": config.train.micro_batch_size,
        "device": device.type,
        "exact": config.backend.exact,
        "layouts": rows,
        **_recommendations(rows),
    }


def _count(config: BackendConfig, device: torch.device) -> int:
    if (place := placement()).launched:
        return place.processes
    if config.processes != "auto":
        return config.processes
    return {"cuda": torch.cuda.device_count(), "cpu": 2}.get(device.type, 1)


def _shortened(config: Config, steps: int, processes: int) -> Config:
    """The learning rate rises to its peak within these steps: at the start of a long warm-up, no fault would show."""
    if (micro := config.train.micro_batch_size) == "auto":
        if config.train.batch_tokens:
            micro = 1
        elif (batch := config.train.batch_size) == "auto":
            micro = LEAST_FOR_BATCHNORM
        else:
            micro = exact_micro_batch(batch) if config.backend.exact else largest_micro_batch(batch, processes)
    changes = {"schedule": {"name": "constant", "warmup_steps": steps}, "checkpoint": {"best": None}}
    layout = {"train.micro_batch_size": micro, "backend.sync_batchnorm": False, "backend.processes": "auto"}
    return updated(config, for_steps(steps) | changes | layout)


class _Verifier:
    """The first layout that fits in memory is the reference. Each resumes the checkpoint of the one before."""

    def __init__(self, config: Config, world: World, processes: int, folder: Path) -> None:
        self._config, self._world, self._processes, self._folder = config, world, processes, folder
        self._reference: Reference | None = None
        self._finished: list[str] = []

    def row(self, strategy: str, verdict: str, reason: str | None = None) -> dict[str, Any]:
        processes = 1 if strategy == SINGLE else self._processes
        return {"strategy": strategy, "processes": processes, "verdict": verdict, "reason": reason}

    def visit(self, strategy: str) -> dict[str, Any]:
        log.info(f"Trying {strategy}.")
        before = self._finished[-1] if self._finished else strategy
        work = partial(
            try_layout, folder=self._folder / strategy, reference=self._reference, resumes=self._folder / before
        )
        try:
            found: LayoutResult = self._on(strategy, work)
        except UserError as error:
            if strategy == SINGLE:
                raise
            return self.row(strategy, "refused", str(error))
        except RunError as error:
            too_large = "out of memory" in str(error).lower()
            if strategy == SINGLE and not too_large:
                raise
            return self.row(strategy, "too large" if too_large else "failed", str(error))
        self._reference = self._reference or Reference(self._folder / strategy, found.tolerance)
        self._finished.append(strategy)
        row = self.row(strategy, "same") | {
            "precision": found.precision,
            "images_per_second": found.images_per_second,
            "peak_memory_bytes": found.peak_bytes,
            "reference": self._finished[0],
            "difference": found.from_reference.largest,
            "weights_sha256": found.weights_sha256,
            "resumes": [],
        }
        if not found.adds_up:
            cause = "the step depends on the micro-batch, since no count fits the loss. Use step= and batch_loss="
            row["verdict"], row["reason"] = "mismatch", cause
        repeated = strategy == self._finished[0]
        _judge(row, found.from_reference, "a second run" if repeated else f"{self._finished[0]}'s run")
        _note_resume(row, before, found.after_resume)
        return row

    def close_the_ring(self, rows: list[dict[str, Any]]) -> None:
        """No other layout has read the last one's checkpoint yet."""
        if len(self._finished) > 1:
            first, *_, last = self._finished
            log.info(f"Resuming {last} on {first}.")
            difference = self._on(first, partial(resume_only, resumes=self._folder / last))
            _note_resume(next(row for row in rows if row["strategy"] == first), last, difference)

    def _on(self, strategy: str, work: Callable[[Config], Any]) -> Any:
        backend = self._config.backend.model_dump() | {"strategy": "auto" if strategy == SINGLE else strategy}
        foreign = BackendConfig.foreign_to(None if strategy == SINGLE else strategy)
        backend |= {key: BackendConfig.model_fields[key].default for key in foreign}
        if strategy in (SINGLE, "ddp"):
            backend["param_dtype"] = "fp32"
        elif self._config.backend.uses_cuda_graphs:
            backend["compile"] = True
        task = partial(work, updated(self._config, {"backend": backend}))
        if self._world.processes == 1:
            return spawn(task, 1 if strategy == SINGLE else self._processes)
        if strategy == SINGLE:
            return self._world.broadcast(run_long_on_main(self._world, lambda: spawn(task, 1)))
        return spawn_nested(task, self._world)


def _note_resume(row: dict[str, Any], writer: str, difference: Difference) -> None:
    row["resumes"].append({"from": writer, "difference": difference.largest, "verdict": difference.verdict})
    _judge(row, difference, f"{writer}'s unbroken run, after a resume,")


def _judge(row: dict[str, Any], difference: Difference, other: str) -> None:
    order = ("same", "rounding", "mismatch")
    if difference.step and not row["reason"]:
        row["reason"] = (
            f"it differs from {other} first after step {difference.step}, in {some_of(difference.beyond_rounding, 3)}"
        )
    if difference.beyond_rounding and not row["reason"]:
        row["reason"] = (
            f"it differs from {other} by more than rounding explains, most of all in {difference.beyond_rounding[0]}"
        )
    row["verdict"] = max(row["verdict"], difference.verdict, key=order.index)


def _recommendations(rows: list[dict[str, Any]]) -> dict[str, Any]:
    sound = [row for row in rows if row["verdict"] in ("same", "rounding")]
    compared = any(row["strategy"] != SINGLE for row in sound)
    if not compared or any(row["verdict"] in ("mismatch", "failed") for row in rows):
        return {"passed": False, "fastest": None, "smallest": None}
    fastest = max(sound, key=lambda row: row["images_per_second"])
    smallest = min(sound, key=lambda row: max(row["peak_memory_bytes"]))
    return {"passed": True, "fastest": fastest["strategy"], "smallest": smallest["strategy"]}
