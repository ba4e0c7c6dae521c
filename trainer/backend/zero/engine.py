"""DeepSpeed ZeRO, stages 1 to 3."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import torch.distributed as dist
from accelerate.utils import DeepSpeedPlugin, InitProcessGroupKwargs, convert_to_fp32
from torch import Tensor, as_tensor, empty, full_like, int32, nn, zeros, zeros_like
from torch.optim import Adagrad

from trainer.backend.base import Backend
from trainer.backend.loss_scale import LossScale
from trainer.backend.shards import Shard
from trainer.backend.snapshot import ModelSnapshot
from trainer.backend.unused_parameters import SameParametersCheck, UnusedParameters
from trainer.backend.whole_tensors import WholeTensorOptimizer
from trainer.backend.zero.partitions import drop_copies, flat_tensors, local_partitions, local_shard, publish
from trainer.backend.zero.setup import (
    deepspeed_settings,
    gather_whole,
    limit_waits,
    load_deepspeed,
    overriding_deepspeed,
    partition,
)
from trainer.config.plan import MicroBatch
from trainer.distributed.world import longest_wait
from trainer.errors import RunError
from trainer.models.calling import call_model
from trainer.optim.state import encoded
from trainer.utils.quiet import STDOUT, silenced


class _Plugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """Accelerate hands its settings to `transformers` here, and fails where that is not installed."""


class ZeroBackend(Backend):
    wrapped: Any  # DeepSpeed's engine

    @property
    def stage(self) -> int:
        return int(self.layout.strategy[-1])

    def _prepare(self) -> None:
        load_deepspeed(self.world.device)
        # ZeRO-3 puts its own function there for good, and an export would then find no linear layer.
        self._cleanup.callback(setattr, nn.functional, "linear", nn.functional.linear)
        parameters = list(self.model.parameters())
        size = sum(parameter.numel() for parameter in parameters)
        sizes = self.plan.micro_batch_size, len(self.micro_batches), size, sum(map(Tensor.numel, self._trained))
        settings = deepspeed_settings(self.config, self.stage, self.layout.precision, self.world.device, *sizes)
        self._cleanup.enter_context(overriding_deepspeed(self.layout.precision, self._judge))
        # DeepSpeed makes its masters from weights that it has already rounded, and keeps none of a frozen one.
        self._halved = self.config.backend.param_dtype == "bf16"
        given = self.parameters.items() if self._halved and self.world.is_main else ()
        self._given = {name: parameter.data for name, parameter in given if name not in self._recipes}
        self._unrounded: dict[str, Shard] = {}  # this process's part of each frozen weight that has a recipe
        self._types = {name: parameter.dtype for name, parameter in self.parameters.items()}
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self.parameters.items()}
        self._snapshot = ModelSnapshot(self.model)
        for parameter in parameters if self.stage < 3 else ():
            parameter.data = parameter.data.contiguous()  # ZeRO flattens by view; the inputs alone are channels_last
        with redirect_stdout(sys.stderr), silenced(STDOUT):
            # `cpu=True` would turn this into DDP, and with no transport named it would stay one process.
            transport = InitProcessGroupKwargs(backend="nccl" if self.world.device.type == "cuda" else "gloo")
            self._start_accelerator(
                expected="DEEPSPEED",
                mixed_precision="no",
                deepspeed_plugin=_Plugin(hf_ds_config=settings, zero3_init_flag=False),
                kwargs_handlers=[transport],
            )
            limit_waits(longest_wait(self.config.backend))
            if self.stage == 3:
                gather_whole(map(self.model.get_submodule, self.layout.whole_modules))
                partition(self.model, settings, self.world.device)
                self._read_shards(self._shard_of)
            self.wrapped, _ = self.accelerator.prepare(self.model, self.optimizer)
        self._zero = self.wrapped.optimizer
        self._is_judged = self._has_overflowed = False
        # To DeepSpeed, each step that the guard skips is an overflow. Only a true one may lower the loss scale.
        self._zero._update_scale = lambda is_skipped: self._zero.loss_scaler.update_scale(
            is_skipped and (self._has_overflowed or not self._is_judged)
        )
        if isinstance(self.optimizer, Adagrad):
            self._take_adagrad_back()
        if self.wrapped.zero_optimization_stage() != self.stage or self._zero.optimizer is not self.optimizer:
            raise RunError(f"DeepSpeed did not start ZeRO-{self.stage} with the optimizer that it was given.")
        self._partitions = local_partitions(self._zero, self.parameters, self.stage, self.world.rank)
        if self._halved:
            self._fill_masters()
        elif not self.config.backend.offload_optimizer:
            drop_copies(self._zero, self.stage, self.world.rank)
        if self.whole_tensors:
            self.whole_tensors.locate(self._masters(), flat_tensors(self._zero, self.stage)[0].device)
        self._unused = UnusedParameters(self.parameters, self.optimizer, self._partitions)
        self._same_parameters = SameParametersCheck(self.parameters, self.world, "ZeRO")

    def _fill_masters(self) -> None:
        for name, recipe in self._recipes.items():
            own = self._shard_of(self.parameters[name])
            if name in self._frozen and recipe.dtype == own.values.dtype:
                self._unrounded[name] = own
                continue
            values = recipe.part(own.start or 0, len(own.values))
            if name in self._frozen:
                self._unrounded[name] = Shard(own.shape, own.start, values.clone())
            elif part := self._partitions.get(name):
                part.view(part.flat).copy_(values)
        for name in self.parameters:
            if name not in self._frozen and name not in self._recipes:
                whole = self._from_main(name, self._given.pop(name, None)).flatten()
                if part := self._partitions.get(name):
                    part.view(part.flat).copy_(whole[part.start : part.start + part.length])

    def _from_main(self, name: str, values: Tensor | None) -> Tensor:
        whole = empty(self._shapes[name], dtype=self._types[name], device=self.world.device)
        dist.broadcast(whole if values is None else whole.copy_(values), src=0)
        return whole

    def _take_adagrad_back(self) -> None:
        """It makes its state when it is built, so DeepSpeed builds another, which lacks the groups' settings."""
        self._zero.optimizer, start = self.optimizer, self.optimizer.defaults["initial_accumulator_value"]
        self.optimizer.state.clear()
        for flat in flat_tensors(self._zero, self.stage):
            self.optimizer.state[flat] = {"step": zeros(()), "sum": full_like(flat, start)}

    def _forward(self, inputs: Any) -> Any:
        outputs = call_model(self.wrapped, inputs, self.layout.channels_last)  # the engine has its own autocast
        return outputs if self.layout.precision == "fp32" else convert_to_fp32(outputs)

    def _backward(self, loss: Tensor, micro_batch: MicroBatch) -> None:
        with self._same_parameters.checking(loss, self._phase):
            super()._backward(loss, micro_batch)

    def _judge(self, norm: Tensor) -> None:
        scaled, self._is_judged = self.layout.precision == "fp16", True
        norm = norm / self._zero.loss_scale if scaled else norm
        if not self.guard.accepts(norm, self._phase, may_defer=not (scaled or self.config.backend.offload_optimizer)):
            self._zero.overflow, self._has_overflowed = True, not norm.isfinite().item()

    def _update(self, step: int) -> None:
        """The engine has clipped and updated within the last micro-batch's backward pass."""
        if not self._is_judged:
            if not self._zero.overflow:
                raise RunError("This version of DeepSpeed updates without the gradient's norm. Install deepspeed 0.20.")
            self._judge(as_tensor(math.inf))
        self._is_judged = self._has_overflowed = False
        self._unused.stop_watching()
        self.gradient_norm = as_tensor(self._zero._global_grad_norm) if not self._zero.overflow else None
        if self.whole_tensors and not self._zero.overflow:
            self._step_whole_tensors(self.whole_tensors)
            publish(self._zero, self.stage)

    def _step_whole_tensors(self, whole: WholeTensorOptimizer) -> None:
        gradients = {name: part.view(whole.keeper.kept[part.flat]) for name, part in self._partitions.items()}
        whole.keeper.kept.clear()
        whole.step(self._masters(), gradients, self._same_parameters.used - self._sat_out)

    def _trained_shards(self) -> dict[str, Shard]:
        return self._masters() if self._halved else super()._trained_shards()

    def _masters(self) -> dict[str, Shard]:
        return {name: Shard(self._shapes[name], p.start, p.view(p.flat)) for name, p in self._partitions.items()}

    @contextmanager
    def _changing_shards(self) -> Iterator[None]:
        self._reshard()
        yield
        if self._halved:
            publish(self._zero, self.stage)

    def _shard_of(self, parameter: Any) -> Shard:
        if self.stage < 3:
            return super()._shard_of(parameter)
        return Shard(tuple(parameter.ds_shape), *local_shard(parameter, self.stage, self.world.rank))

    def _reshard(self) -> None:
        if self.stage == 3:
            # Small weights stay gathered, and an evaluation leaves others fetched for a backward pass that never came.
            self._zero.empty_partition_cache()

    def parameter_shards(self) -> dict[str, Shard]:
        shards = self._masters() | {name: Shard(self._shapes[name], 0, values) for name, values in self._given.items()}
        for name in () if self._halved else self._frozen:
            shards[name] = Shard(self._shapes[name], *local_shard(self.parameters[name], self.stage, self.world.rank))
        return shards | self._unrounded

    def copy_optimizer_state(self) -> dict[tuple[str, str], Shard]:
        copies = {}
        for name, part in self._partitions.items():
            state = {} if name in self._unused.names else self.optimizer.state.get(part.flat, {})
            for key, value in encoded(state).items():
                if key not in self._scalar_keys:
                    copies[name, key] = Shard.copy_of(part.view(value), self._shapes[name], part.start)
                elif part.start == 0:
                    copies[name, key] = Shard.copy_of(value)
        return copies

    def load_optimizer_state(self, name: str, key: str, value: Tensor) -> None:
        # The optimizer would make its state at its first step, for each flat tensor, even one that is all padding.
        for flat in flat_tensors(self._zero, self.stage):
            state = self.optimizer.state[flat]
            if key in self._scalar_keys:
                self._restore(flat, key, value)
            elif key not in state:
                state[key] = zeros_like(flat)
        if key not in self._scalar_keys and (part := self._partitions.get(name)):
            part.view(self.optimizer.state[part.flat][key]).copy_(value.flatten().narrow(0, part.start, part.length))

    def _own_loss_scale(self) -> LossScale:
        return self._zero.loss_scaler

    def _set_own_loss_scale(self, scale: LossScale) -> None:
        # With the scaler of DeepSpeed's autocast, gradients are clipped while still scaled, and an overflow never
        # lowers the scale. `loss_scaler` is the one that its step knows about.
        self._zero.torch_autocast_gradscaler = None
        self._zero.loss_scaler = scale

    def _release(self, together: bool) -> None:
        self._same_parameters.close()
        if (self.stage == 3 or self._halved) and not together:
            return  # the weights cannot be gathered without the other processes
        self._reshard()
        for parameter in self._trained if self.stage < 3 else ():
            parameter._hp_mapping = None  # it holds on to the optimizer's state
        weights = [(parameter, self._given_back(name)) for name, parameter in self.parameters.items()]
        self._unused.stop_watching()
        self.wrapped.destroy()
        self._snapshot.restore()
        for parameter, values in weights:
            parameter.grad = None
            parameter.data = values
        if self.gives_model_back:
            self.model.to(self._home)

    def _whole(self, name: str) -> Tensor:
        from deepspeed.runtime.zero import GatheredParameters

        if not self._halved:
            with GatheredParameters(parameter := self.parameters[name], enabled=self.stage == 3):
                return parameter.detach()
        if name in self._frozen and name not in self._unrounded:
            return self._from_main(name, self._given.get(name))
        whole = zeros(self._shapes[name], device=self.world.device)
        if own := self._unrounded.get(name) or self._masters().get(name):
            whole.view(-1).narrow(0, own.start or 0, len(own.values)).copy_(own.values)
        self.world.all_reduce_on_device(whole.view(-1).view(int32))  # as bits, of which one process has any
        return whole.to(self._types[name])
