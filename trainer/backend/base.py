"""What the loop may ask of a backend, and the part that all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from accelerate import Accelerator
from accelerate.state import PartialState
from accelerate.utils import convert_to_fp32
from torch import Tensor, nn

from trainer.backend.accelerate_state import checked_accelerator, own_accelerate_state
from trainer.backend.allocator import allocator_for
from trainer.backend.buffers import BufferCopy, StepBuffers
from trainer.backend.compile import compiled, explaining_compiler_errors
from trainer.backend.ema import Ema
from trainer.backend.gradients import dense_embeddings, graph_of, refuse_sparse, without_empty_parameters, without_nans
from trainer.backend.guard import Guard
from trainer.backend.half_weights import norms_in_fp32
from trainer.backend.hardware import has_spinning_kernels
from trainer.backend.layout import Layout
from trainer.backend.loss_scale import LossScale
from trainer.backend.passes import Passes
from trainer.backend.shards import Shard
from trainer.backend.snapshot import ModelSnapshot
from trainer.backend.sync_batchnorm import synchronised
from trainer.backend.torch_flags import tf32
from trainer.backend.varying import SameCallsCheck, WholeModules
from trainer.backend.whole_tensors import WholeTensorOptimizer
from trainer.config import Config
from trainer.config.plan import MicroBatch, Plan
from trainer.distributed.world import World
from trainer.errors import RunError, UserError
from trainer.models.activation_checkpointing import checkpointing
from trainer.models.calling import TrainingModes, autocast, call_model
from trainer.models.placeholders import load_all, placeholder, placeholder_like, waiting
from trainer.models.recipes import Computed, forget_recent
from trainer.models.state import parameters_by_name
from trainer.models.stepping import as_given
from trainer.optim import Optimization
from trainer.optim.phases import PhasedOptimizer
from trainer.optim.state import encoded, restore
from trainer.utils import some_of
from trainer.utils.openmp import threads_apart
from trainer.utils.patching import replaced


def _not_gathered() -> Tensor:
    raise RunError("The trained weights were never gathered. Load them from the run, with trainer.load.")


@dataclass(eq=False, repr=False)
class Backend(ABC):
    """Holds the model from `__enter__` to `__exit__`, and then gives it back as a plain module."""

    config: Config
    layout: Layout
    world: World
    plan: Plan
    model: nn.Module
    optimization: Optimization
    gives_model_back: bool  # without it, a sharded model is left with placeholders
    accelerator: Accelerator = field(init=False)
    wrapped: nn.Module = field(init=False)
    ema: Ema | None = None
    whole_tensors: WholeTensorOptimizer | None = None
    _buffers_kind: ClassVar[type[StepBuffers]] = StepBuffers

    def __post_init__(self) -> None:
        model, optimizer = self.model, self.optimization.optimizer
        self.optimizer, self.scheduler = optimizer, self.optimization.scheduler
        self._scalar_keys = self.optimization.scalar_keys
        self._cleanup = ExitStack()
        self._cleanup.enter_context(without_empty_parameters(model))
        for group in optimizer.param_groups:
            group["params"] = [parameter for parameter in group["params"] if parameter.numel()]
        optimizer.param_groups[:] = [group for group in optimizer.param_groups if group["params"]]
        self._as_given, self._is_plain = ModelSnapshot(model), False
        self.gradient_norm: Tensor | None = None  # the last step's, before clipping, if that step has a log row
        self.parameters = parameters_by_name(model)
        self.micro_batches = self.plan.local_micro_batches(self.world.rank, self.world.processes)
        self._trained = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        phases = {one: group.get("phase", "") for group in optimizer.param_groups for one in group["params"]}
        self._phase_of = {name: phases[one] for name, one in self.parameters.items() if one in phases}
        home = next(model.parameters()).device
        self._home = self.world.device if home.type == self.world.device.type else home  # and not another's GPU
        # A sharded model that came without values reads only its shards, and is given back without values.
        self._recipes = waiting(self.parameters) if self.config.backend.shards_weights else {}
        self._modes = TrainingModes(model, map(model.get_submodule, self.layout.woken))
        self._frozen = {name for name, parameter in self.parameters.items() if not parameter.requires_grad}
        self._seen_graphs: set[str] = set()
        self._phase, self._norms = "", list[Tensor]()
        # A tensor that sits out a step keeps its own count of steps, which ZeRO's flat tensors cannot.
        in_pieces = self.optimization.elementwise and not self.layout.whole_modules
        if not in_pieces and self.layout.strategy not in ("single", "ddp"):
            shard_size = self.config.backend.shard_size or self.world.processes
            self.whole_tensors = WholeTensorOptimizer(optimizer, self.parameters, self.world, shard_size)
            self.optimizer = self.whole_tensors.keeper

    def __enter__(self) -> Self:
        with self._cleanup:
            self._cleanup.enter_context(
                own_accelerate_state(self.world, self.layout, bool(self.config.backend.compile))
            )
            self._cleanup.callback(self._modes.restore)
            if self.world.device.type == "cpu":
                self._cleanup.enter_context(allocator_for(self.config.backend, self.model))
            if self.config.backend.sync_batchnorm:
                self._cleanup.enter_context(synchronised(self.model))
            self._cleanup.enter_context(dense_embeddings(self.model))
            self._cleanup.enter_context(checkpointing(self.model, self.layout.blocks))
            if self.world.device.type == "cuda":
                self._cleanup.enter_context(tf32(self.config.backend.tf32, self.layout.precision))
            self.model.zero_grad()  # what the user's own code has left would enter the first step
            if not self._recipes:
                load_all(self.model, self.world.device)
            self._prepare()
            self._whole_modules = WholeModules(self.model, self.layout.whole_modules, self._cleanup)
            self._same_calls = SameCallsCheck(self.model, self.layout.calls, self.layout.gathering, self._cleanup)
            if self.config.backend.param_dtype == "bf16":
                self._cleanup.enter_context(norms_in_fp32(self.model))
            if self.config.backend.compile:
                self._cleanup.enter_context(compiled(self.model, self.config.backend.compile, self.layout.repeated))
            self.load_loss_scale(LossScale())
            self.buffers = self._buffers_kind(self.model, self.world, self.plan)
            if self.config.ema.decay:
                self.ema = Ema(self.config.ema, self._trained_shards, self.buffers, self._changing_shards)
            scales_loss, spike_sigma = self.layout.precision == "fp16", self.config.train.spike_sigma
            self.guard = self._cleanup.enter_context(
                closing(Guard(self.world, self.optimizer, scales_loss, spike_sigma))
            )
            self._passes = Passes(self.config, self.plan, self.world, self.layout.precision)
            self._has_spinning_kernels = has_spinning_kernels(self.model, self.world.device)
            self._modes.train()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_details: object) -> None:
        with self._cleanup:
            # After a failure the other processes may be gone, and a collective would hang.
            if failure is None:
                self.buffers.load(self.buffers.whole())
            self.optimization.optimizer.state.clear()
            self._release(together=failure is None or self.world.processes == 1)

    def begin_step(self, step: int) -> float:
        """Returns the step's learning rate."""
        self.guard.begin_step()
        return self.scheduler.begin_step(step - 1)

    @contextmanager
    def phase(self, name: str, step: int) -> Iterator[None]:
        """Spans the micro-batches of one optimizer, and then updates its weights. Most steps have one phase."""
        optimizer, idle, self._phase = self.optimization.optimizer, list[str](), name
        if isinstance(optimizer, PhasedOptimizer):
            optimizer.phase, idle = name, [one for one, phase in self._phase_of.items() if phase != name]
        before = BufferCopy(self.buffers)
        self.buffers.begin_step()
        self._let_train(idle, False)
        try:
            yield
            self.update(step)
        finally:
            self._let_train(idle, True)
        self.buffers.end_step()
        if self.guard.holds_back or self.guard.is_bad is not None:
            before.put_back(self.guard.is_bad)

    @contextmanager
    def dry_run(self) -> Iterator[Guard]:
        """Spans passes that go as a step's do and change nothing. The guard has their verdict."""
        own, scale = self.guard, self.layout.precision == "fp16" and replace(self._own_loss_scale())
        with replaced(self, "guard", copy(own)), replaced(self, "gradient_norm", None), replaced(self, "_norms", []):
            self.guard.is_dry = True
            self.guard.begin_step()
            yield self.guard
        if scale:
            self._set_own_loss_scale(scale)

    def _let_train(self, names: list[str], trains: bool) -> None:
        for name in names:
            self.parameters[name].requires_grad_(trains)

    @contextmanager
    def rehearsing(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Spans a forward pass without gradients, which a second one will repeat."""
        with torch.no_grad(), self._passes.running(micro_batch), self.buffers.restored():
            yield

    @contextmanager
    def accumulating(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Spans one micro-batch's forward and backward pass."""
        self.accelerator.sync_gradients = micro_batch.last
        with (
            self._gradient_sync(micro_batch),
            self._passes.running(micro_batch),
            explaining_compiler_errors() if self.config.backend.compile else nullcontext(),
        ):
            yield
        self.buffers.end_micro_batch(micro_batch)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        # Compiling for evaluation, and again for its last batch, would cost more than it saves.
        eagerly = torch.compiler.set_stance("force_eager") if self.config.backend.compile else nullcontext()
        with eagerly, self.full_model() if self.layout.evaluates_whole else self.buffers.averaged(), torch.no_grad():
            yield
        self._modes.train()

    @contextmanager
    def full_model(self) -> Iterator[nn.Module]:
        """Yields a plain module with whole weights, which is only to be read. Every process must enter this."""
        self._reshard()
        weights = {parameter: self._whole(name) for name, parameter in self.parameters.items()}
        versions = [values._version for values in weights.values()]
        with self.buffers.averaged(), self._as_given.plain(weights), replaced(self, "_is_plain", True):
            yield as_given(self.model)
        if versions != [values._version for values in weights.values()]:
            raise UserError("The weights were changed within full_model(), which is for reading. Change a deepcopy.")

    @property
    def is_never_whole(self) -> bool:
        return bool(self._recipes)

    def _read_shards(self, shard_of: Callable[[nn.Parameter], Shard]) -> None:
        for name, recipe in self._recipes.items():
            own = shard_of(self.parameters[name])
            own.values.detach().copy_(recipe.part(own.start or 0, len(own.values)))
        forget_recent()

    def _given_back(self, name: str) -> Tensor:
        """Every process must call this."""
        if recipe := self._recipes.get(name):
            if name not in self._frozen:  # it would give the values from before training
                self.parameters[name].recipe = Computed(recipe.shape, recipe.dtype, _not_gathered)  # type: ignore[attr-defined]
            return placeholder(recipe.shape, recipe.dtype)
        whole = self._whole(name)
        return whole.to(self._home, copy=True) if self.gives_model_back or self._recipes else placeholder_like(whole)

    def _whole(self, name: str) -> Tensor:
        return self.parameters[name].detach()

    def forward(self, inputs: Any) -> Any:
        """Runs in the run's precision, and gives fp32."""
        with self._among_processes() if self.world.processes > 1 else nullcontext():
            outputs = self._call(self.model, inputs) if self._is_plain else self._forward(inputs)
        if self._phase not in self._seen_graphs and torch.is_grad_enabled():
            self._seen_graphs.add(self._phase)
            self._see_graph(graph_of(outputs))
        return outputs

    @contextmanager
    def _among_processes(self) -> Iterator[None]:
        is_checked = self.layout.gathering and self.model.training
        # Some losses of transformers would average their count over Accelerate's processes, as the loop does too.
        with (
            replaced(PartialState, "_shared_state", {}),
            self._same_calls.checking(self._phase) if is_checked else nullcontext(),
        ):
            yield

    def _forward(self, inputs: Any) -> Any:
        return self._call(self.wrapped, inputs)

    def _call(self, model: nn.Module, inputs: Any) -> Any:
        if self.layout.precision == "fp32":
            return call_model(model, inputs, self.layout.channels_last)
        with autocast(self.world.device, self.layout.precision):
            return convert_to_fp32(call_model(model, inputs, self.layout.channels_last))

    def _see_graph(self, graph: set[Any]) -> None:
        """Looks at the loss's graph before the first backward pass."""
        refuse_sparse(graph)

    def backward(self, loss: Tensor, micro_batch: MicroBatch) -> None:
        if micro_batch.count == 0:
            without_nans([loss])
        else:
            loss = self.guard.watched(loss)
        if self.layout.whole_modules and not micro_batch.is_padding:
            self._whole_modules.note(loss)
        with threads_apart() if self._has_spinning_kernels else nullcontext():
            self._backward(loss, micro_batch)

    def _backward(self, loss: Tensor, micro_batch: MicroBatch) -> None:
        weight = micro_batch.weight * micro_batch.share
        self.accelerator.backward(loss if weight == 1 else loss * weight)

    def update(self, step: int) -> None:
        if thawed := [name for name in self._frozen if self.parameters[name].requires_grad]:
            raise UserError(
                f"{some_of(sorted(thawed))} got requires_grad in step {step}, and the optimizer has only what trained "
                "at the start. Train in two runs, the second with model.weights set to the first."
            )
        self._sat_out = self._whole_modules.take_unused(self.world) if self.layout.whole_modules else set()
        self._update(step)
        self._norms += [] if self.gradient_norm is None else [self.gradient_norm]

    def end_step(self, step: int) -> None:
        self.scheduler.end_step()
        if self.guard.verdict or not self.plan.logs_at(step):
            self.gradient_norm = None
        elif len(self._norms) > 1:
            self.gradient_norm = torch.stack(self._norms).norm()
        self._norms.clear()
        if self.ema and not self.guard.verdict:
            self.ema.update(step, unless=self.guard.is_bad)

    @abstractmethod
    def _update(self, step: int) -> None:
        """Clips, updates the weights if the guard accepts that, and clears the gradients."""

    def _trained_shards(self) -> dict[str, Shard]:
        return {
            name: self._shard_of(parameter) for name, parameter in self.parameters.items() if name not in self._frozen
        }

    def _shard_of(self, parameter: nn.Parameter) -> Shard:
        return Shard(tuple(parameter.shape), None, parameter.detach())

    def _reshard(self) -> None:  # noqa: B027 (most backends compute with the shards themselves)
        """Drops every copy of the weights but the shards."""

    def _changing_shards(self) -> AbstractContextManager[None]:
        """Spans a change to `_trained_shards`, which the model then computes with."""
        self._reshard()
        return nullcontext()

    @property
    def is_replica(self) -> bool:
        """Tells whether processes of a lower rank hold the same shards."""
        return self.world.rank >= (self.config.backend.shard_size or self.world.processes)

    def _own_shards(self) -> Iterator[tuple[str, nn.Parameter, Shard]]:
        for name, parameter in self.parameters.items():
            shard = self._shard_of(parameter)
            if self.world.is_main or (shard.start is not None and parameter.numel() and not self.is_replica):
                yield name, parameter, shard

    def parameter_shards(self) -> dict[str, Shard]:
        """Returns this process's shards, not copied. Together the processes hold each value exactly once."""
        return {name: shard for name, _, shard in self._own_shards()}

    def replicated_state(self) -> dict[tuple[str, int], Tensor]:
        """Returns this process's state by name and start. Processes that have the same key must have the same bits."""
        self._reshard()
        shards = {name: self._shard_of(parameter) for name, parameter in self.parameters.items()}
        state = {(name, own.start or 0): own.values for name, own in shards.items() if own.values.numel()}
        for name, own in shards.items():
            kept = encoded(self.optimizer.state.get(self.parameters[name], {})) if own.values.numel() else {}
            state |= {(f"the optimizer's {key} of {name}", own.start or 0): value for key, value in kept.items()}
        return state

    def copy_optimizer_state(self) -> dict[tuple[str, str], Shard]:
        """Copies like `parameter_shards`, by the parameter's name and the state's key."""
        copies = {}
        for name, parameter, shard in self._own_shards():
            for key, value in encoded(self.optimizer.state.get(parameter, {})).items():
                if shard.start is not None and key not in self._scalar_keys:
                    copies[name, key] = Shard.copy_of(value, shard.shape, shard.start)
                elif self.world.is_main:
                    copies[name, key] = Shard.copy_of(value)
        return copies

    def load_optimizer_state(self, name: str, key: str, value: Tensor) -> None:
        """Takes one whole tensor, and keeps this process's shard of it."""
        self._restore(self.parameters[name], key, value)

    def loss_scale(self) -> LossScale | None:
        """As one process would have it. None unless the precision is fp16."""
        return self._own_loss_scale().times(self.world.processes) if self.layout.precision == "fp16" else None

    def load_loss_scale(self, scale: LossScale) -> None:
        # Among n processes, a micro-batch's gradients are n times larger until they are averaged. With the scale
        # divided by n, they overflow at the same steps on any layout.
        if self.layout.precision == "fp16":
            self._set_own_loss_scale(scale.times(1 / self.world.processes))

    def _own_loss_scale(self) -> LossScale:
        return self._scale

    def _set_own_loss_scale(self, scale: LossScale) -> None:
        self._scale = scale

    def _start_momentum_at_zero(self) -> None:
        """The same update, but fused SGD cannot mix new and old buffers, and a skipped first step leaves them unset."""
        settings = self.optimizer.defaults
        if isinstance(self.optimizer, torch.optim.SGD) and settings["momentum"] and settings["fused"]:
            for parameter in self._trained:
                self.optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)

    def _restore(self, updated: Tensor, key: str, value: Tensor) -> None:
        restore(self.optimizer.state[updated], key, value, updated, bool(self.optimizer.defaults.get("fused")))

    @abstractmethod
    def _prepare(self) -> None: ...

    def _gradient_sync(self, micro_batch: MicroBatch) -> AbstractContextManager[None]:
        """ZeRO follows `sync_gradients`. FSDP sends every micro-batch's gradients, or it would keep them whole."""
        return nullcontext()

    @abstractmethod
    def _release(self, together: bool) -> None: ...

    def _start_plain_accelerator(self, mixed_precision: str = "no", **settings: Any) -> None:
        on_cpu = self.world.device.type == "cpu"
        expected = "NO" if self.layout.strategy == "single" else "MULTI_CPU" if on_cpu else "MULTI_GPU"
        self._start_accelerator(expected, cpu=on_cpu, mixed_precision=mixed_precision, **settings)

    def _start_accelerator(self, expected: str, **settings: Any) -> None:
        self.accelerator = checked_accelerator(expected, self.world, len(self.micro_batches), **settings)
