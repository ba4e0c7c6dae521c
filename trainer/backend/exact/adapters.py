"""Each backend with the reducer in place of its own sums. It still holds, gathers and shards the state."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.backend.base import Backend
from trainer.backend.ddp import DdpBackend
from trainer.backend.exact.buffers import OrderedBuffers
from trainer.backend.exact.graph import same_graph
from trainer.backend.exact.norm import exact_norm, largest_values
from trainer.backend.exact.reducer import GradientReducer
from trainer.backend.fsdp import FsdpBackend
from trainer.backend.gloo import gather_in_place
from trainer.backend.gradients import is_reentrant
from trainer.backend.shards import Shard
from trainer.backend.zero.engine import ZeroBackend
from trainer.backend.zero.partitions import flat_tensors, publish
from trainer.config.plan import MicroBatch
from trainer.models.state import parameters_by_name

_ALIGNMENT = 64  # in bytes. BLAS libraries choose their kernels by it


class _Exact(Backend):
    _buffers_kind = OrderedBuffers

    def _start_reducing(self, sums: Mapping[str, Shard], shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.reducer, self._done = GradientReducer(sums, self.world), 0
        self._sizes = {name: math.prod(shape) for name, shape in shapes.items() if name not in self._frozen}
        self._watched: set[Tensor] = set()
        self._cleanup.enter_context(same_graph(self.model))

    def _watch(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Takes each gradient as it comes, so that the backend finds none to send."""

        def take(name: str, parameter: Tensor) -> None:
            assert parameter.grad is not None
            self.reducer.add(name, parameter.grad)
            parameter.grad = None

        for name, parameter in parameters.items():
            if parameter.requires_grad and parameter not in self._watched:
                self._watched.add(parameter)
                self._cleanup.enter_context(parameter.register_post_accumulate_grad_hook(partial(take, name)))

    def _forward(self, inputs: Any) -> Any:
        return self._call(self.model, inputs)

    def _gradient_sync(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        return nullcontext()

    def _backward(self, loss: Tensor, micro_batch: MicroBatch) -> None:
        count = self.plan.micro_batches
        if not self._done and self._phase:  # another phase's sums would count in the norm
            for own in self.reducer.sums.values():
                own.values.zero_()
        self.reducer.begin(min(self.world.processes, count - self._done), is_first=not self._done)
        with self._around_backward(loss):
            (loss * (micro_batch.share / count)).backward()
        self.reducer.finish()
        self._done = 0 if micro_batch.last else self._done + self.world.processes

    def _update(self, step: int) -> None:
        sums, clip = {name: own.values for name, own in self.reducer.sums.items()}, self.config.optim.clip_norm
        counted = {name: sums[name] for name in self.reducer.counted}
        if clip or self.guard.spike_sigma or self.plan.logs_at(step):
            norm = self.gradient_norm = exact_norm(counted, self._sizes, self.world)
        else:
            norm = largest_values(counted, self._sizes, self.world).amax()
        if (updates := self.guard.accepts(norm, self._phase)) and clip and sums:
            torch._foreach_mul_(list(sums.values()), (clip / (norm + 1e-6)).clamp(max=1))
        self._step(updates)

    @abstractmethod
    def _around_backward(self, loss: Tensor) -> AbstractContextManager[None]: ...

    @abstractmethod
    def _step(self, updates: bool) -> None:
        """Updates the weights from the reducer's sums, or only clears up."""


class ExactDdp(_Exact, DdpBackend):
    """Each process sums one stretch of the gradients, and they then exchange the sums."""

    _unsent: list[str]

    def _prepare(self) -> None:
        self._start_plain_accelerator()
        self._own_forward, self.wrapped = vars(self.model).get("forward"), self.model.to(self.world.device)
        for parameter in self.model.parameters():
            parameter.data = parameter.data.contiguous()  # as the sharded backends have it
            if self.world.processes > 1:
                dist.broadcast(parameter.data, src=0)
        for state in self.optimizer.state.values():  # Adagrad makes it when it is built
            state |= {key: value.to(self.world.device) for key, value in state.items() if key not in self._scalar_keys}
        trained = {name: parameter for name, parameter in self.parameters.items() if name not in self._frozen}
        stretch = math.ceil(sum(parameter.numel() for parameter in trained.values()) / self.world.processes)
        self._flat = torch.zeros(self.world.processes, stretch, dtype=self._trained[0].dtype, device=self.world.device)
        self._gradients, sums, offset = {}, {}, 0
        for name, parameter in trained.items():
            whole = self._flat.view(-1)[offset : offset + parameter.numel()]
            start, end = (min(max((self.world.rank + side) * stretch - offset, 0), len(whole)) for side in (0, 1))
            self._gradients[name], sums[name] = (
                whole.view(parameter.shape),
                Shard(parameter.shape, start, whole[start:end]),
            )
            offset += len(whole)
        self._used: set[str] = set()
        self._unsent, self._is_reentrant = [], False
        for parameter in trained.values():
            self._cleanup.enter_context(parameter.register_post_accumulate_grad_hook(self._send_those_ready))
        self._start_reducing(sums, {name: parameter.shape for name, parameter in trained.items()})

    def _see_graph(self, graph: set[Any]) -> None:
        super()._see_graph(graph)
        self._is_reentrant |= is_reentrant(graph)

    @contextmanager
    def _around_backward(self, loss: Tensor) -> Iterator[None]:
        """Gradients are sent while the pass goes on, in one fixed order, as a micro-batch may leave parameters out."""
        self._unsent = list(self._gradients)
        try:
            yield
            while self._unsent:
                self._send_next()
            if late := [name for name in self._gradients if self.parameters[name].grad is not None]:
                self.reducer.add(late[0], self.parameters[late[0]])  # it refuses a second gradient
        finally:
            self._unsent = []

    def _send_those_ready(self, _parameter: Tensor) -> None:
        """Under reentrant checkpointing, a gradient that has come may not be complete."""
        while self._unsent and not self._is_reentrant:
            if (parameter := self.parameters[self._unsent[-1]]).grad is None and parameter.requires_grad:
                return
            self._send_next()

    def _send_next(self) -> None:
        parameter = self.parameters[name := self._unsent.pop()]
        self._used |= set() if parameter.grad is None or not self.reducer.is_sender else {name}
        self.reducer.add(name, torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
        parameter.grad = None

    def _step(self, updates: bool) -> None:
        own_used, self._used = self._used, set()
        if not updates:
            return
        if self.world.processes > 1 and self.world.device.type == "cuda":
            dist.all_gather_into_tensor(self._flat.view(-1), self._flat[self.world.rank])
        elif self.world.processes > 1:
            gather_in_place(self._flat, self._flat[self.world.rank])
        used = self.world.all_reduce(torch.tensor([name in own_used for name in self._gradients])).tolist()
        for (name, gradient), is_used in zip(self._gradients.items(), used, strict=True):
            self.parameters[name].grad = gradient if is_used and name not in self._sat_out else None
        self.optimizer.step()
        self.optimizer.zero_grad()


class ExactZero(_Exact, ZeroBackend):
    def _prepare(self) -> None:
        ZeroBackend._prepare(self)
        for hook in (*self._zero._grad_acc_hooks, *getattr(self._zero, "_leaf_module_hooks", ())):
            hook.remove()
        flats = flat_tensors(self._zero, self.stage)
        sizes = [len(flat) for flat in flats]
        room = self._zero.grad_partitions_flat_buffer.zero_() if self.stage == 3 else flats[0].new_zeros(sum(sizes))
        self._sums = dict(zip(flats, room.split(sizes), strict=True))
        # A weight that lies unevenly in the flat tensor computes from a copy.
        self._uneven = {p: p.data for p in self._trained if self.stage < 3 and p.data_ptr() % _ALIGNMENT}
        for parameter in self._uneven:
            parameter.data = parameter.data.clone()
        parts = self._partitions.items()
        self._start_reducing(
            {n: Shard(self._shapes[n], p.start, p.view(self._sums[p.flat])) for n, p in parts}, self._shapes
        )
        self._watch(self.parameters)

    def _around_backward(self, loss: Tensor) -> AbstractContextManager[None]:
        return self._same_parameters.checking(loss, self._phase)

    @torch.no_grad()
    def _step(self, updates: bool) -> None:
        self._unused.stop_watching()
        for number, (flat, gradient) in enumerate(self._sums.items()) if updates else ():
            flat.grad = gradient
            self._zero._optimizer_step(number)
            flat.grad = None
        if self.whole_tensors and updates:
            self._step_whole_tensors(self.whole_tensors)
        publish(self._zero, self.stage)
        for parameter, values in self._uneven.items():
            parameter.copy_(values)


class ExactFsdp(_Exact, FsdpBackend):
    def _prepare(self) -> None:
        FsdpBackend._prepare(self)
        own = {name: self._shard_of(p) for name, p in self.parameters.items() if name not in self._frozen}
        sums = {
            name: Shard(part.shape, part.start, torch.zeros_like(part.values).flatten()) for name, part in own.items()
        }
        self._start_reducing(sums, {name: part.shape for name, part in own.items()})

    def _learn_gathered(self, unit: nn.Module, inputs: Any) -> None:
        if (unit, self._phase) not in self._learnt:
            self._watch(parameters_by_name(self.model))
        super()._learn_gathered(unit, inputs)

    def _around_backward(self, loss: Tensor) -> AbstractContextManager[None]:
        return self._same_parameters.checking(loss, self._phase)

    def _step(self, updates: bool) -> None:
        if not updates:
            return
        for name in self._same_parameters.used:
            if (parameter := self.parameters[name]).numel():
                parameter.grad = self.reducer.sums[name].values.view(parameter.shape)
        self._step_optimizer()
        self.optimizer.zero_grad()


EXACT: dict[type[Backend], type[Backend]] = {DdpBackend: ExactDdp, ZeroBackend: ExactZero, FsdpBackend: ExactFsdp}
