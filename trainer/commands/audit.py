"""`trainer audit`: the steps between a run's checkpoints, computed again and compared. It writes nothing to the run."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer.backend.base import Backend
from trainer.backend.digests import differing_names
from trainer.backend.shards import Key, ShardCopies
from trainer.backend.torch_flags import torch_flags
from trainer.checkpoint.format import EMA, MODEL, OPTIMIZER, Manifest, Progress
from trainer.checkpoint.ownership import MANIFEST, SUMMARY, WEIGHTS
from trainer.checkpoint.resume import changed_numerics, differences
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.sources import read_weights
from trainer.checkpoint.state import copy_state, load_objects, load_training_state, load_weights, stored_tensors
from trainer.checkpoint.store import CheckpointStore, folder_of
from trainer.commands.audit_settings import settings_of
from trainer.commands.verify.compare import MARGIN, ROUNDING, SIGNS, difference, noise
from trainer.config import Config, updated
from trainer.config.schema import BackendConfig
from trainer.distributed.world import World, alone, explaining_lost_peers, join
from trainer.engine.control import Control
from trainer.engine.loop import train
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import RunSpec, resolve_run
from trainer.errors import NotFiniteError, UserError
from trainer.models.placeholders import values_of
from trainer.storage import Store, open_store
from trainer.tracking.reporter import DIGEST, Reporter
from trainer.utils import log, some_of
from trainer.utils.seeding import globals_restored

_SECTIONS = (MODEL, OPTIMIZER, EMA)
_MOST_DOUBT = 0.1  # of how far the steps have moved the weights. If rounding can do more, a fault would pass for it


def audit(config: Config, location: str, given: Collection[str], first_step: int) -> dict[str, Any]:
    """Returns the verdict, with that of each stretch between two checkpoints. Every process must call this."""
    store = open_store(location, config.run.retry_seconds)
    with explaining_lost_peers(), globals_restored(), torch_flags(config):
        world = join(config.backend)
        manifests, digests = world.on_main(partial(_read, store))
        starts: list[Manifest | None] = [None, *manifests]
        stretches = [
            _Stretch(config, given, world, store, *ends, digests) for ends in zip(starts, manifests, strict=False)
        ]
        if not (stretches := [one for one in stretches if one.first >= first_step]):
            steps = some_of([0, *(one.progress.step for one in manifests[:-1])], 12)
            raise UserError(f"No stretch of the run begins at step {first_step} or later. Give --from one of {steps}.")
        found = []
        for stretch in stretches:
            log.info(f"Computing steps {stretch.first + 1:,} to {stretch.last:,} again.")
            found.append({"from": stretch.first, "to": stretch.last} | stretch.compared())
            if found[-1]["verdict"] == "differs":
                break
        else:
            found += world.on_main(partial(_of_the_final_weights, store, manifests[-1]))
        world.broadcast(None)  # a launcher ends the rest once one process exits
    verdicts = {one["verdict"] for one in found}
    verdict = next(one for one in ("differs", "unknown", "rounding", "same") if one in verdicts)
    return {"verdict": verdict, "stretches": found}


def _read(store: Store) -> tuple[list[Manifest], dict[int, str]]:
    if not (steps := CheckpointStore(store).complete_steps()):
        raise UserError(f"{store.location} has no checkpoint, so there is nothing to compare with.")
    digests = {row["step"]: row[DIGEST] for row in RunFolder(store).read_metrics() if DIGEST in row}
    return [Manifest.read(store, f"{folder_of(step)}/{MANIFEST}") for step in steps], digests


def _of_the_final_weights(store: Store, last: Manifest) -> list[dict[str, Any]]:
    if not {SUMMARY, WEIGHTS} <= set(store.entries()):
        return []
    final, step = read_weights(store.location, 0).tensors, last.progress.step
    for name, value in stored_tensors(store, last, MODEL, alone()):
        if name in final and difference(values_of(final[name]), value).any():
            cause = f"{WEIGHTS} has other values in {name} than the last checkpoint."
            return [{"from": step, "to": step, "verdict": "differs", "step": step, "tensor": name, "cause": cause}]
    return []


class _Replay(Control, Reporter):
    """Ends at a checkpoint's step, or at the first logged step whose digest is not the stored one."""

    def __init__(self, backend: Backend, last: int, digests: Mapping[int, str]) -> None:
        Control.__init__(self, backend.plan)
        Reporter.__init__(self)
        self._backend, self._last, self._digests = backend, last, digests
        self.agreed: int | None = None
        self.parted: tuple[int, list[str]] | None = None

    def should_stop(self, progress: Progress) -> bool:
        return progress.step >= self._last or self.parted is not None

    def on_eval(self, progress: Progress, row: dict[str, Any]) -> None:
        self._backend.scheduler.on_eval(row)

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        if DIGEST in metrics and step in self._digests:
            if metrics[DIGEST] == self._digests[step]:
                self.agreed = step
            else:
                self.parted = step, differing_names(self._backend, metrics[DIGEST], self._digests[step])


@dataclass
class _Stretch:
    config: Config
    given: Collection[str]  # the keys that the user has set
    world: World
    store: Store
    start: Manifest | None  # None for the run's beginning
    end: Manifest
    digests: Mapping[int, str]

    def __post_init__(self) -> None:
        self.first, self.last = self.start.progress.step if self.start else 0, self.end.progress.step
        self._doubts: list[str] = []  # why a difference would prove nothing
        self._changes: list[str] = []  # in the data or the code, which would explain one

    def compared(self) -> dict[str, Any]:
        if (changed := self.end.progress.changed_at) > self.first:
            cause = (
                f"The run went on from step {changed:,} with another length or other settings. Add --from {changed}."
            )
            return {"verdict": "unknown", "cause": cause}
        try:
            found = self._compared()
        except NotFiniteError as error:
            found = {"verdict": "differs", "cause": f"The steps fail when they are computed again: {error}"}
        if found["verdict"] == "differs" and self._changes:
            found["cause"] += f" Since the run was made, this has changed: {'; '.join(self._changes)}."
        elif found["verdict"] == "differs" and self._doubts:
            cause = f"That proves nothing, because the bits depend on what has changed here: {self._doubts[0]}."
            found |= {"verdict": "unknown", "cause": f"{found['cause']} {cause}"}
        return found

    def _compared(self) -> dict[str, Any]:
        own, replay, before = self._replayed()
        since = f"Step {replay.agreed or self.first:,} was still the same."
        if replay.parted:
            step, names = replay.parted
            cause = f"Step {step:,} is the first logged step with other bits, in {some_of(names, 3)}. {since}"
            return {"verdict": "differs", "step": step, "tensor": next(iter(names), None), "cause": cause}
        gaps, allowed = self._distances(own, self._stored()), dict[Key, float]()
        if not any(gaps.values()):
            return {"verdict": "same"}
        if not self.config.backend.exact:
            allowed = self._reach_of_rounding(own)
        if beyond := sorted((key for key in gaps if gaps[key] > allowed.get(key, 0)), key=lambda key: key[0] != MODEL):
            names = [name if section == MODEL else f"the {section}'s {name}" for section, name in beyond]
            what = "differs by more than rounding" if allowed else "has other bits"
            cause = f"The checkpoint of step {self.last:,} {what}, in {some_of(names, 3)}."
            return {"verdict": "differs", "step": self.last, "tensor": names[0], "cause": cause}
        weights = [key for key in gaps if key[0] == MODEL]
        moved = self._summed({key: _squared(own[key].values, before[key].values) for key in before})
        if math.hypot(*(allowed[key] for key in weights)) > _MOST_DOUBT * math.hypot(*moved.values()):
            cause = "Over these steps, rounding grows as large as a fault. Audit on the run's own layout and machine."
            return {"verdict": "unknown", "cause": cause}
        return {"verdict": "rounding"}

    def _replayed(self, sign: int = 0) -> tuple[ShardCopies, _Replay, ShardCopies]:
        """Returns this process's shards after the steps, what was seen on the way, and its weights before them."""
        spec, start = self._resolved(is_noisy=bool(sign)), self.start
        progress = deepcopy(start.progress) if start else Progress()
        if start:
            load_weights(spec.model, self.store, start, self.world)
        with spec.backend() as backend:
            if start:
                load_training_state(backend, self.store, start)
                load_objects(spec.stateful, self.store, start, self.world)
            left_out, replay = spec.record.borrowed, _Replay(backend, self.last, self.digests)
            before = {} if self.config.backend.exact or sign else copy_state(backend, left_out=left_out)
            before = {key: shard for key, shard in before.items() if key[0] == MODEL}
            with noise(sign, self.world.rank, _rounds_to_half(spec.config.backend)) if sign else nullcontext():
                train(backend, spec.data, spec.task, progress, replay, replay)
            after = {key: one for key, one in copy_state(backend, left_out=left_out).items() if key[0] in _SECTIONS}
        return after, replay, before

    def _resolved(self, is_noisy: bool) -> RunSpec:
        """Compiled code would not see the noise."""
        record, config = self.end.run, self.config
        config = updated(config, settings_of(record, but=self.given) | ({"backend.compile": False} if is_noisy else {}))
        objects = replace(UserObjects().with_factory(config), callbacks=None)
        spec = resolve_run(config, objects, self.world, record if self.start else None)
        # The callbacks are left out, as they may write into the run.
        self._changes = differences(record.model_copy(update={"objects": spec.record.objects}), spec.record, "auto")
        self._doubts = (
            [changed]
            if record.numerics and (changed := changed_numerics(record.numerics, spec.record.numerics))
            else []
        )
        if getattr(spec.optimization.scheduler, "follows_the_step", True):
            return replace(spec, data=replace(spec.data, val=None, named_val={}))
        return spec

    def _stored(self) -> Iterator[tuple[Key, Tensor]]:
        for section in _SECTIONS:
            yield from (
                ((section, name), one) for name, one in stored_tensors(self.store, self.end, section, self.world)
            )

    def _distances(self, own: ShardCopies, whole: Iterator[tuple[Key, Tensor]]) -> dict[Key, float]:
        squares = {}
        for key, value in whole:
            if shard := own.get(key):
                squares[key] = _squared(shard.values, value.flatten()[shard.start :][: len(shard.values)])
        return self._summed(squares)

    def _reach_of_rounding(self, own: ShardCopies) -> dict[Key, float]:
        """Returns how far each tensor may be from `own`, by two more runs with a little noise on every module."""
        sizes = self._summed(
            {key: _squared(one.values.nan_to_num(0, 0, 0), torch.zeros_like(one.values)) for key, one in own.items()}
        )
        allowed = {key: 2 * ROUNDING * size for key, size in sizes.items()}
        for other in (self._replayed(sign)[0] for sign in SIGNS):
            gaps = self._summed({key: _squared(one.values, other[key].values) for key, one in own.items()})
            allowed = {key: max(far, MARGIN * gaps[key]) for key, far in allowed.items()}
        return allowed

    def _summed(self, squares: Mapping[Key, float]) -> dict[Key, float]:
        """Returns each tensor's distance, from the squared distances of the processes' shards."""
        totals: dict[Key, float] = defaultdict(float)
        for own in self.world.all_gather(squares):
            for key, value in own.items():
                totals[key] += value
        return {key: math.sqrt(total) for key, total in totals.items()}


def _rounds_to_half(backend: BackendConfig) -> bool:
    return backend.precision != "fp32" or backend.reduce_dtype != "fp32" or backend.tf32 is True


def _squared(first: Tensor, second: Tensor) -> float:
    return difference(first, second).square().sum().item() if first.shape == second.shape else math.inf
