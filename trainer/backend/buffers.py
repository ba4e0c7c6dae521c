"""Buffers, such as BatchNorm's running statistics, updated once a step whatever the layout.

Each micro-batch starts from the buffers that the step began with, and the step ends with the mean of their results.
As the update is linear, that equals one update with the mean of their statistics. It also lets each process keep
its own mean from step to step, with no traffic, and average with the others only when the values are needed.
No attribute of a module changes, so a compiled model is not recompiled.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from trainer.config.plan import MicroBatch, Plan
from trainer.distributed.world import World
from trainer.models.state import buffer_places


class StepBuffers:
    def __init__(self, model: nn.Module, world: World, plan: Plan) -> None:
        micro_batches = plan.local_micro_batches(world.rank, world.processes)
        self._world = world
        self._weight = sum(one.size for one in micro_batches if not one.is_padding) / plan.passes(world.processes)
        self.places = buffer_places(model)
        self.load(world.broadcast({name: buffer.cpu() for name, buffer in self.local().items()}))
        # A mask of infinities has no mean, and a counter takes its last micro-batch's value.
        self.finite = [name for name, b in self.local().items() if b.is_floating_point() and bool(b.isfinite().all())]
        self._accumulates = len(micro_batches) > 1 and bool(self.places)
        self._at_start: dict[str, Tensor] = {}
        self._result: dict[str, Tensor] = {}
        self._done = 0
        self._may_recompute, self._recomputes = bool(self.places), False
        self._shared = [n for n in self.finite if getattr(self.places[n][0], "shares_buffers_each_step", False)]

    def local(self) -> dict[str, Tensor]:
        return {name: getattr(module, attribute) for name, (module, attribute) in self.places.items()}

    def load(self, values: Mapping[str, Tensor]) -> None:
        _copy({name: buffer for name, buffer in self.local().items() if name in values}, values)

    def begin_step(self) -> None:
        if self._accumulates:
            if not self._at_start:
                self._at_start, self._result = _clones(self.local()), _clones(self.local())
            _copy(self._at_start, self.local())
            self._done = 0

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For the backward pass: activation checkpointing runs layers again, and they must not count twice."""
        before = _clones(self.local()) if self._may_recompute else {}
        yield
        if before:
            now = self.local()
            # Most models show at their first pass that they need no copy.
            self._may_recompute = self._recomputes = self._recomputes or any(
                not torch.equal(now[name], value) for name, value in before.items()
            )
            if self._recomputes:
                self.load(before)

    def end_micro_batch(self, micro_batch: MicroBatch) -> None:
        if not self._accumulates:
            return
        current = self.local()
        if not micro_batch.is_padding:
            self._done += 1
            if self._done == 1:
                _copy(self._result, current)
            elif self.finite:
                # Unlike a sum and a division, this leaves a constant buffer exactly as it is.
                means, values = ([part[name] for name in self.finite] for part in (self._result, current))
                with torch.no_grad():
                    torch._foreach_lerp_(means, values, 1 / self._done)
        _copy(current, self._result if micro_batch.last else self._at_start)

    def end_step(self) -> None:
        """A module that reads its buffers in training asks for the run's mean at each step."""
        if self._shared and self._world.processes > 1:
            own = self.local()
            self.load(self.mean_of({name: own[name] for name in self._shared}))

    def whole(self) -> dict[str, Tensor]:
        """Returns a copy of the buffers, as the mean over all micro-batches. Every process must call this."""
        return self.mean_of(self.local())

    def mean_of(self, own: Mapping[str, Tensor]) -> dict[str, Tensor]:
        values = _clones(own)
        if self._world.processes > 1 and (parts := [values[name] for name in self.finite if name in values]):
            total = torch.cat([part.double().flatten() for part in parts]) * self._weight
            self._world.all_reduce_on_device(total)
            for part, mean in zip(parts, total.split([part.numel() for part in parts]), strict=True):
                part.copy_(mean.view(part.shape))
        return values

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Puts each process's own values back afterwards, so that an evaluation does not change the run's rounding."""
        with self.restored():
            self.load(self.whole())
            yield

    @contextmanager
    def restored(self) -> Iterator[None]:
        own = _clones(self.local())
        try:
            yield
        finally:
            self.load(own)


class BufferCopy:
    """The buffers as they are now, for a step that may be skipped. It takes one kernel for each type."""

    def __init__(self, buffers: StepBuffers) -> None:
        self._places, self._buffers = buffers.places, buffers.local()
        self._groups: dict[tuple[torch.dtype, torch.device], list[str]] = defaultdict(list)
        for name, buffer in self._buffers.items():
            if buffer.layout == torch.strided:
                self._groups[buffer.dtype, buffer.device].append(name)
        self._values = [_joined([self._buffers[name] for name in names]) for names in self._groups.values()]

    @torch.no_grad()
    def put_back(self, if_so: Tensor | None = None) -> None:
        """`if_so` is a flag on the device. A buffer that has been given another shape needs the host to know it."""
        now = {name: getattr(*place) for name, place in self._places.items()}
        if reshaped := [name for name, one in self._buffers.items() if now[name].shape != one.shape]:
            if if_so is not None and not if_so:
                return
            for name in reshaped:
                setattr(*self._places[name], self._buffers[name])
                now[name] = self._buffers[name]
        for names, values in zip(self._groups.values(), self._values, strict=True):
            own = [now[name] for name in names]
            values = values if if_so is None else values.where(if_so, _joined(own))
            torch._foreach_copy_(own, _unflatten_dense_tensors(values, own))


def _joined(tensors: list[Tensor]) -> Tensor:
    with torch.no_grad():
        return _flatten_dense_tensors(tensors) if len(tensors) > 1 else tensors[0].flatten().clone()


def _clones(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@torch.no_grad()
def _copy(targets: Mapping[str, Tensor], values: Mapping[str, Tensor]) -> None:
    # A list of one type is copied by one kernel.
    for dtype in {tensor.dtype for tensor in targets.values()}:
        names = [name for name, tensor in targets.items() if tensor.dtype == dtype]
        torch._foreach_copy_([targets[name] for name in names], [values[name] for name in names])
