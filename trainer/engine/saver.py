"""Which checkpoints a run saves and keeps."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

from trainer.backend.base import Backend
from trainer.backend.digests import frozen_checksums
from trainer.backend.shards import Shard, without_copies
from trainer.checkpoint.format import OBJECTS, Best, Manifest, Progress, RunRecord, SavedLossScale
from trainer.checkpoint.objects import encode_states
from trainer.checkpoint.state import copy_state
from trainer.checkpoint.store import CheckpointStore
from trainer.checkpoint.writer import Writer
from trainer.engine.early_stopping import Monitor, has_ended
from trainer.utils import if_out_of_memory, log

_MOST_COPIED_VALUES = 1 << 27
_LEAST_SHARED_VALUES = 1 << 14  # fewer are not worth making a checkpoint depend on another folder


class Saver:
    """Every process has one, and they all come to the same answers but for `is_overdue`."""

    def __init__(
        self,
        backend: Backend,
        checkpoints: CheckpointStore,
        record: RunRecord,
        resumed: Manifest | None = None,
        monitor: Monitor | None = None,
        before_commit: Callable[[], None] = lambda: None,
        objects: Mapping[str, Any] | None = None,
    ) -> None:
        """`objects` are the user's that have a state, by name."""
        self._objects = objects or {}
        encode_states(self._objects)  # a state that cannot be saved shows before training
        world, buffers, start = backend.world, backend.buffers, resumed.progress.step if resumed else 0
        self._backend, self._record, self._monitor, self._config = backend, record, monitor, backend.config.checkpoint
        self.writer = Writer(checkpoints, world, before_commit, buffers.local().keys() - set(buffers.finite))
        self._saved = world.on_main(lambda: [step for step in checkpoints.complete_steps() if step <= start])
        self._former_bests = world.on_main(lambda: checkpoints.bests(self._saved))
        self.best = self._former_bests.pop(monitor, None) if monitor else None
        if resumed and (former := resumed.best) and (former.metric, former.mode) != monitor:
            log.info(
                f"checkpoint.best has changed, and counts from here on. Step {former.step}, the best so far, stays."
            )
        if resumed and has_ended(resumed.progress, backend.plan):
            # It was killed after its last save, perhaps before that had cleared up.
            world.on_main(lambda: checkpoints.prune(start, self._kept(self._saved)))
        self._checksums: dict[str, int] | None = frozen_checksums(backend, record.borrowed)
        if resumed and resumed.run.frozen == record.frozen:
            self.writer.frozen_files = [file for file in resumed.files if file.folder]
        self._last_save = time.monotonic()

    def note_best(self, step: int, row: Mapping[str, Any]) -> None:
        if (monitor := self._monitor) and monitor.is_better(
            row[monitor.metric], self.best.value if self.best else None
        ):
            self.best = Best(metric=monitor.metric, mode=monitor.mode, value=row[monitor.metric], step=step)

    def is_planned(self, progress: Progress) -> bool:
        step, plan = progress.step, self._backend.plan
        return plan.saves_at(step) or has_ended(progress, plan) or (self.best is not None and self.best.step == step)

    def is_overdue(self) -> bool:
        minutes = self._config.every_minutes
        return minutes is not None and time.monotonic() - self._last_save >= 60 * minutes

    def save(self, progress: Progress) -> None:
        """Returns once the state is copied. It first waits for the save before, so that there is one copy at most."""
        self.writer.wait()
        constant = self._constant_weights()
        stored = self.writer.frozen_files if constant else []
        # On a CPU, a copy of a large state would take the memory that sharding has saved.
        size = sum(
            math.prod(self._record.tensors[name]) for name in self._record.tensors.keys() - self._record.borrowed
        )
        waits = self._backend.world.device.type == "cpu" and size >= _MOST_COPIED_VALUES
        advice = "A save needs host memory for a copy of this process's state. Use backend/zero3 on more processes."
        with if_out_of_memory(advice), without_copies() if waits else nullcontext():
            copies = copy_state(self._backend, constant, {*self._record.borrowed, *(constant if stored else ())})
        if self._objects:
            states = self._backend.world.on_main(lambda: encode_states(self._objects))
            copies |= {
                (OBJECTS, name): Shard.copy_of(state) for name, state in states.items() if self._backend.world.is_main
            }
        scale = self._backend.loss_scale()
        manifest = Manifest(
            progress=deepcopy(progress),
            best=self.best,
            loss_scale=SavedLossScale(scale=scale.cur_scale, good_steps=scale.good_steps) if scale else None,
            processes=self._backend.world.processes,
            run=self._record,
            files=stored,
        )
        self._saved = self._kept([*self._saved, progress.step])
        self.writer.start(copies, manifest, self._saved)
        if waits:
            self.writer.wait()
        self._last_save = time.monotonic()

    def _constant_weights(self) -> set[str]:
        """Returns the frozen weights, unless the model has changed any of them."""
        stored = set(self._record.frozen).difference(self._record.borrowed)
        values = sum(math.prod(self._record.tensors[name]) for name in stored)
        if values < _LEAST_SHARED_VALUES or self._checksums is None:
            return set()
        if any(
            self._backend.world.all_gather(frozen_checksums(self._backend, self._record.borrowed) != self._checksums)
        ):
            self._checksums = None
            return set()
        return stored

    def _kept(self, steps: list[int]) -> list[int]:
        bests = {best.step for best in (self.best, *self._former_bests.values()) if best}
        return [step for step in steps if step in steps[-self._config.keep :] or step in bests]
