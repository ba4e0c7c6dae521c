"""`backend.check_every_steps`: the processes compute the same micro-batch, and compare the bits."""

import pickle
import socket
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainer.backend.base import Backend
from trainer.backend.digests import checksum
from trainer.backend.environment import numerics
from trainer.backend.gradients import graph_of
from trainer.backend.torch_flags import deterministic
from trainer.config.plan import MicroBatch
from trainer.data import Batch, to_device
from trainer.engine.accumulation import Part
from trainer.engine.step import accumulate
from trainer.errors import RunError
from trainer.tasks.base import Task
from trainer.utils import log, some_of
from trainer.utils.pickling import dumps


class CrossCheck:
    """Every process must make each call. A difference raises, so that the state is never saved."""

    def __init__(self, backend: Backend, task: Task) -> None:
        self._backend, self._task, self._every = backend, task, backend.config.backend.check_every_steps
        self._batch: Batch | None = None
        self._checked = 0
        if self._every:
            device = backend.world.device
            places = backend.world.all_gather((f"{socket.gethostname()}, {device}", str(numerics(device))))
            self._places, self._kinds = zip(*places, strict=True)
            # Only devices of one kind give the same bits.
            self._passes = 1 if min(Counter(self._kinds).values()) > 1 else 2
            if self._passes > 1:
                log.info("A process that has no other of its kind is checked against a second pass of its own.")

    def keeping(self, fetch: Callable[[MicroBatch], Batch]) -> Callable[[MicroBatch], Batch]:
        """Returns `fetch`, which now leaves its last batch here."""

        def kept(micro_batch: MicroBatch) -> Batch:
            self._batch = fetch(micro_batch)
            return self._batch

        return kept if self._every else fetch

    def after_step(self, step: int, is_saved: bool = False) -> None:
        if self._every and step > self._checked and (is_saved or step % self._every == 0):
            self._checked = step
            self._compare_state(step)
            self._compare_passes(step)

    def _compare_state(self, step: int) -> None:
        """A wrong bit in a weight need not show in a pass."""
        own = self._backend.replicated_state()
        sums = (
            torch.stack([checksum(one).to(self._backend.world.device) for one in own.values()]).tolist() if own else []
        )
        found: dict[Any, list[tuple[int, Hashable]]] = defaultdict(list)
        for rank, held in enumerate(self._backend.world.all_gather(dict(zip(own, sums, strict=True)))):
            for key, value in held.items():
                found[key, self._kinds[rank]].append((rank, value))
        for ((name, _), _), values in found.items():
            self._raise_if_apart(step, f"the processes hold other bits in {name}", values)

    def _compare_passes(self, step: int) -> None:
        world = self._backend.world
        assert self._batch
        sent = world.broadcast(dumps(replace(self._batch.on_host, indices=None)) if world.is_main else b"")
        found: dict[str, list[tuple[int, Hashable]]] = defaultdict(list)
        # Two more passes show a process that does not even agree with itself.
        for passes in (self._passes, 2):
            for _ in range(passes):
                for rank, result in enumerate(world.all_gather(self._pass(pickle.loads(sent), step))):
                    found[self._kinds[rank]].append((rank, result))
            if all(len({result for _, result in own}) == 1 for own in found.values()):
                return
        for results in found.values():
            self._raise_if_apart(step, "the same micro-batch gave other bits", results)

    def _pass(self, host: Batch, step: int) -> tuple[int, ...]:
        """Returns checksums of the losses, and of each gradient before it leaves the process."""
        backend, sums = self._backend, list[Tensor]()
        batch = Batch(to_device(host.inputs, backend.world.device), to_device(host.targets, backend.world.device), host)

        def note(gradients: Any) -> None:
            sums.extend(checksum(one) for one in gradients if one is not None)

        def observe(_task: Task, _part: Part, losses: Mapping[str, Tensor], _outputs: Any) -> None:
            note(one.nan_to_num() for one in losses.values())
            for node in (node for node in graph_of(list(losses.values())) if hasattr(node, "variable")):
                stack.enter_context(node.register_prehook(note))

        for number, phase in enumerate(self._task.phases):
            with ExitStack() as stack:
                stack.enter_context(backend.dry_run())
                stack.enter_context(backend.buffers.averaged())
                if not torch.are_deterministic_algorithms_enabled():
                    stack.enter_context(deterministic())
                if backend.config.backend.compile:
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                with backend.phase(phase.phase, step):
                    accumulate(backend, phase.by_rows, [Part(MicroBatch(0, 1.0, True), batch)], step, number, observe)
        return tuple(torch.stack(sums).tolist())

    def _raise_if_apart(self, step: int, what: str, values: list[tuple[int, Hashable]]) -> None:
        (usual, count), *others = Counter(value for _, value in values).most_common()
        if not others:
            return
        has_majority = count > others[0][1]
        odd = sorted({rank for rank, value in values if value != usual or not has_majority})
        named = some_of(f"process {rank} ({self._places[rank]})" for rank in odd)
        blame = f"The odd one out is {named}." if has_majority else f"It is not known which is wrong, of {named}."
        raise RunError(
            f"After step {step}, {what}. {blame} That state is not saved. Take that hardware out, and the same "
            "command goes on from the last checkpoint."
        )
