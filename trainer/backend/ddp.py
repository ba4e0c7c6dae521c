"""One process, and DDP: every process holds the whole state."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel

from trainer.backend.base import Backend
from trainer.backend.gradients import average_gradients, finite_if_all_are, is_reentrant, squared_norm
from trainer.backend.loss_scale import LossScale
from trainer.config.plan import MicroBatch
from trainer.models.calling import call_model
from trainer.utils.quiet import STDERR, silenced


class DdpBackend(Backend):
    _unhooked: DistributedDataParallel | None = None  # kept alive for the backward pass that is under way

    def _prepare(self) -> None:
        ddp = DistributedDataParallelKwargs(
            broadcast_buffers=False,  # it would overwrite each process's running statistics with those of the first
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )
        self._start_plain_accelerator(self.layout.precision.replace("fp32", "no"), kwargs_handlers=[ddp])
        if self.layout.precision == "fp16" and self.world.device.type == "cpu":
            # PyTorch has all that it takes, but Accelerate would run fp32 and say fp16.
            self.accelerator.native_amp = True
            self.accelerator.scaler = torch.amp.GradScaler("cpu")
        self._copied: set[torch.Tensor] = set()
        self._own_forward = vars(self.model).get("forward")
        if self.layout.channels_last:
            self._set_weight_format(torch.channels_last)
        # The optimizer's wrapper looks up a package and a signature at every step, so `_update` goes past it.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # torch 2.9 lacks its successor
            self.wrapped, _ = self.accelerator.prepare(self.model, self.optimizer)
        if self.layout.strategy == "ddp":
            _spend_unused_parameters_warning(self.world.device)
            if self.config.backend.reduce_dtype == "bf16":
                self.wrapped.register_comm_hook(None, _average_in_bf16)  # type: ignore[operator]
        self._start_momentum_at_zero()

    def _set_weight_format(self, memory_format: torch.memory_format) -> None:
        for parameter in self.model.parameters():
            if parameter.ndim == 4:
                parameter.data = parameter.data.to(memory_format=memory_format)

    def _gradient_sync(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        return nullcontext() if micro_batch.last else self.accelerator.no_sync(self.wrapped)

    def _forward(self, inputs: Any) -> Any:
        if self.config.backend.uses_cuda_graphs and torch.is_grad_enabled():
            # The first gradients lie in the graph's own memory, which its next replay overwrites.
            for parameter in self._trained:
                if parameter.grad is not None and parameter not in self._copied:
                    parameter.grad = parameter.grad.clone()
                    self._copied.add(parameter)
            torch.compiler.cudagraph_mark_step_begin()
        return call_model(self.wrapped, inputs, self.layout.channels_last)  # Accelerate has added the autocast

    def _see_graph(self, graph: set[Any]) -> None:
        super()._see_graph(graph)
        if isinstance(self.wrapped, DistributedDataParallel) and is_reentrant(graph):
            self.wrapped._remove_autograd_hooks()
            self._unhooked, self.wrapped = self.wrapped, self.wrapped.module

    def _update(self, step: int) -> None:
        if self._unhooked is not None:
            average_gradients(self._trained, self.world.processes)
        if scaler := self.accelerator.scaler:
            self.accelerator.unscale_gradients()
        gradients = [parameter.grad for parameter in self._trained if parameter.grad is not None]
        if self.plan.logs_at(step):
            self.gradient_norm = squared_norm(gradients, self.world.device).sqrt()
        clip = self.config.optim.clip_norm
        if clip or self.guard.spike_sigma:
            norm = torch.nn.utils.get_total_norm(gradients)
        else:
            norm = finite_if_all_are(gradients, self.world.device)
        if self.guard.accepts(norm, self._phase):
            if clip:
                torch.nn.utils.clip_grads_with_norm_(self._trained, clip, norm)
            scaler.step(self.optimizer) if scaler else self.optimizer.step()
        if scaler:
            scaler.update()
        for parameter in self._trained:
            parameter.grad = None
        self._copied.clear()

    def _own_loss_scale(self) -> LossScale:
        state = self.accelerator.scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"])

    def _set_own_loss_scale(self, scale: LossScale) -> None:
        scaler = self.accelerator.scaler
        scaler.load_state_dict(scaler.state_dict() | {"scale": scale.cur_scale, "_growth_tracker": scale.good_steps})

    def _release(self, together: bool) -> None:
        if isinstance(self.wrapped, DistributedDataParallel):
            self.wrapped._remove_autograd_hooks()
        for attribute in ("forward", "_original_forward", "_is_accelerate_prepared"):
            vars(self.model).pop(attribute, None)
        if self._own_forward:
            self.model.forward = self._own_forward
        self._set_weight_format(torch.contiguous_format)
        self.model.to(self._home)


def _average_in_bf16(_state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """PyTorch's own hook is refused on gloo."""
    gradients = bucket.buffer()
    work = dist.all_reduce((gradients / dist.get_world_size()).bfloat16(), async_op=True)
    return work.get_future().then(lambda done: gradients.copy_(done.value()[0]))


def _spend_unused_parameters_warning(device: torch.device) -> None:
    """DDP advises, once a process, to turn off a flag that is not the user's."""
    throwaway = DistributedDataParallel(torch.nn.Linear(1, 1, device=device), find_unused_parameters=True)
    with silenced(STDERR):
        throwaway(torch.zeros(1, 1, device=device)).sum().backward()
