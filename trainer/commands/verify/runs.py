"""What the processes of one layout do for `trainer verify`: short runs of the one loop, with no evaluation."""

import json
import logging
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from trainer.backend.base import Backend
from trainer.backend.hardware import peak_memory
from trainer.backend.timing import settled_time
from trainer.backend.torch_flags import torch_flags
from trainer.checkpoint.format import Progress
from trainer.checkpoint.state import gather_ema, load_objects, load_training_state, load_weights
from trainer.checkpoint.store import CheckpointStore
from trainer.commands.verify import compare
from trainer.commands.verify.compare import Difference, State, compare_states, first_difference, rounding_tolerance
from trainer.config import Config, updated
from trainer.config.plan import Plan
from trainer.distributed.world import World, explaining_lost_peers, join
from trainer.engine.control import Control
from trainer.engine.loop import train
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import RunSpec, resolve_run
from trainer.engine.saver import Saver
from trainer.models.state import own_tensors, weights_sha256
from trainer.storage import open_store
from trainer.tracking.reporter import Reporter
from trainer.utils import if_out_of_memory, log

_END, _DIGESTS, _WARM_UP_STEPS = "end.safetensors", "digests.json", 2
# Of the weights' norm. A GPU's kernels may sum in another order each time; a CPU's must repeat exactly.
_DRIFT_ON_A_GPU = 1e-5


@dataclass(frozen=True)
class Reference:
    folder: Path
    tolerance: dict[str, float]


@dataclass(frozen=True)
class LayoutResult:
    precision: str
    images_per_second: float
    peak_bytes: list[int]  # by process
    from_reference: Difference
    after_resume: Difference
    tolerance: dict[str, float]  # empty but for the reference
    adds_up: bool  # False if the reference found a loss that no count fits
    weights_sha256: str


def try_layout(config: Config, folder: Path, reference: Reference | None, resumes: Path) -> LayoutResult | None:
    """Leaves a checkpoint of the last step but one in `folder`, and takes the last step from that in `resumes`."""
    with _joined(config) as world:
        speed, precision = measure_speed(config, world)  # first, while the peak of memory is still its own
        peaks = world.all_gather(peak_memory(world.device))
        exact = _for_comparison(config)
        digests: list[dict[str, str]] = []
        end = _run(exact, world, saves_in=folder, digests=digests)
        if world.is_main:
            save_file(dict(end), folder / _END)
            (folder / _DIGESTS).write_text(json.dumps(digests))
        tolerance, difference, adds_up = {}, None, True
        if reference:
            if world.is_main:
                difference = compare_states(load_file(reference.folder / _END), end, reference.tolerance)
                difference = first_difference(
                    json.loads((reference.folder / _DIGESTS).read_text()), digests, difference
                )
            resumed = _resume(exact, world, resumes)
        else:
            tolerance = _tolerance(exact, world, end)
            difference, resumed = (_repeat(exact, world, end, start) for start in (None, folder))
            adds_up = not config.task.factory or _build(exact, world).examination.adds_up is not False
    return (
        LayoutResult(precision, speed, peaks, difference, resumed, tolerance, adds_up, weights_sha256(end))
        if difference and resumed
        else None
    )


def resume_only(config: Config, resumes: Path) -> Difference | None:
    with _joined(config) as world:
        return _resume(_for_comparison(config), world, resumes)


def measure_speed(config: Config, world: World) -> tuple[float, str]:
    """Samples a second, and the precision that the config comes to."""
    spec = _build(updated(config, {"train.steps": _WARM_UP_STEPS + (config.train.steps or 1)}), world)
    clock = _StepClock(world.device)
    with spec.backend() as backend:
        train(backend, spec.data, spec.task, Progress(), clock, Control(spec.plan))
    seconds = statistics.median(end - start for start, end in pairwise(clock.times[_WARM_UP_STEPS - 1 :]))
    return spec.plan.batch_size / seconds, spec.layout.precision


@contextmanager
def _joined(config: Config) -> Iterator[World]:
    log.setLevel(logging.ERROR)  # each run would repeat the same lines
    advice = "Lower train.micro_batch_size: the comparison runs in fp32."
    with explaining_lost_peers(), torch_flags(config), if_out_of_memory(advice):
        world = join(config.backend)
        yield world
        world.broadcast(None)


def _for_comparison(config: Config) -> Config:
    """In half precision, rounding would hide a small fault."""
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    plain: dict[str, Any] = {f"backend.{key}": "fp32" for key in ("precision", "param_dtype", "reduce_dtype")}
    plain |= {"backend.tf32": False, "backend.compile": False}  # compiled code would not see the noise
    has_images = config.data.source and config.data.modality != "text"
    reading = {"data.workers": 0} | ({"data.resident_mb": 0} if has_images else {})
    return updated(config, ({} if config.backend.exact else plain) | reading)


def _build(config: Config, world: World) -> RunSpec:
    spec = resolve_run(config, UserObjects().with_factory(config), world)
    return replace(spec, data=replace(spec.data, val=None, named_val={}), callbacks=[])


def _repeat(config: Config, world: World, end: State, resumes: Path | None) -> Difference | None:
    """On one layout, there is no rounding to allow for. The noisy runs cannot show what would differ without noise."""
    again = _run(config, world, resumes=resumes)
    is_exact = world.device.type == "cpu" or config.backend.exact
    tolerance = {} if is_exact else dict.fromkeys(end, _DRIFT_ON_A_GPU * compare.total_norm(end))
    return compare_states(end, again, tolerance) if world.is_main else None


def _tolerance(config: Config, world: World, end: State, resumes: Path | None = None) -> dict[str, float]:
    if config.backend.exact:
        return {}
    return rounding_tolerance(end, (_run(config, world, resumes=resumes, sign=sign) for sign in compare.SIGNS))


def _resume(config: Config, world: World, folder: Path) -> Difference | None:
    end = _run(config, world, resumes=folder)
    tolerance = _tolerance(config, world, end, folder)
    return compare_states(load_file(folder / _END), end, tolerance) if world.is_main else None


def _run(
    config: Config,
    world: World,
    resumes: Path | None = None,
    saves_in: Path | None = None,
    sign: int = 0,
    digests: list[dict[str, str]] | None = None,
) -> State:
    """Returns the last step's weights, buffers and average on the first process, and nothing on the others."""
    spec, progress = _build(config, world), Progress()
    checkpoints = CheckpointStore(open_store(str(resumes or saves_in or "."), 0))
    if checkpoint := world.on_main(checkpoints.newest_whole) if resumes else None:
        load_weights(spec.model, checkpoints.store, checkpoint, world)
        progress = checkpoint.progress
    with spec.backend() as backend, ExitStack() as stack:
        if checkpoint:
            load_training_state(backend, checkpoints.store, checkpoint)
            load_objects(spec.stateful, checkpoints.store, checkpoint, world)
        control = Control(spec.plan)
        if saves_in:
            saver = Saver(backend, checkpoints, spec.record, objects=spec.stateful)
            stack.enter_context(saver.writer)
            control = _SavingBeforeTheEnd(spec.plan, saver)
        with compare.noise(sign, world.rank) if sign else nullcontext():
            reporter = _Digests(backend, digests) if config.backend.exact and digests is not None else Reporter()
            train(backend, spec.data, spec.task, progress, reporter, control)
        average = {f"{name} (EMA)": value for name, value in gather_ema(backend).items()}
        with backend.full_model() if backend.is_never_whole else nullcontext() as whole:
            gathered = {name: one.cpu() for name, one in own_tensors(whole).items()} if whole else {}
    borrowed = set(spec.record.borrowed)
    tensors = {name: one for name, one in (gathered or own_tensors(spec.model)).items() if name not in borrowed}
    tensors = tensors | average if world.is_main else {}
    return {name: value.detach().cpu().contiguous().clone() for name, value in tensors.items()}


@dataclass
class _SavingBeforeTheEnd(Control):
    plan: Plan
    saver: Saver

    def should_save(self, progress: Progress) -> bool:
        return progress.step == self.plan.steps - 1

    def save(self, progress: Progress) -> None:
        self.saver.save(progress)


class _Digests(Reporter):
    def __init__(self, backend: Backend, digests: list[dict[str, str]]) -> None:
        super().__init__()
        self._backend, self._digests = backend, digests

    def advance(self, step: int) -> None:
        with self._backend.full_model() as model:
            self._digests.append({name: weights_sha256({name: value}) for name, value in own_tensors(model).items()})


class _StepClock(Reporter):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.times: list[float] = []

    def advance(self, step: int) -> None:
        self.times.append(settled_time(self._device))
