"""PyTorch's FSDP2.

The model gets FSDP's own parameters. The optimizer keeps those that it was built with, which now view this
process's rows of them. So it steps on plain tensors, and needs no support for distributed ones.
"""

from collections.abc import Iterator
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from trainer.backend.base import Backend
from trainer.backend.gloo import gather_in_place, reduce_scatter_in_place
from trainer.backend.gradients import squared_norm
from trainer.backend.shards import Shard
from trainer.backend.snapshot import ModelSnapshot
from trainer.backend.unused_parameters import SameParametersCheck
from trainer.config.plan import MicroBatch
from trainer.distributed.world import longest_wait
from trainer.models.placeholders import recipe_of
from trainer.models.state import parameters_by_name
from trainer.utils.patching import replaced

# By their names in several versions of PyTorch.
_ALL_GATHERS = "all_gather_single", "all_gather_into_tensor"
_REDUCE_SCATTERS = "reduce_scatter_single", "reduce_scatter_tensor"


class FsdpBackend(Backend):
    def _prepare(self) -> None:
        # Accelerate's own FSDP plugin falls back to DDP on a CPU, and casts BatchNorm's weights in mixed precision.
        self._start_plain_accelerator()
        self.wrapped, self._snapshot = self.model, ModelSnapshot(self.model)
        self._shapes = {parameter: tuple(parameter.shape) for parameter in self.parameters.values()}
        self._same_parameters = SameParametersCheck(self.parameters, self.world, "FSDP")
        self._units: list[Any] = [self.model.get_submodule(path) for path in self.layout.units]
        self._sharded: dict[nn.Parameter, Any] = {}  # FSDP's parameter for each of the optimizer's
        for name in (*_ALL_GATHERS, *_REDUCE_SCATTERS) if dist.get_backend() == "gloo" else ():
            in_place = gather_in_place if name in _ALL_GATHERS else reduce_scatter_in_place
            self._cleanup.enter_context(replaced(dist, name, in_place))
        self._shard()
        for parameter in self._trained:
            state = self.optimizer.state.get(parameter, {})  # Adagrad makes it when it is built
            state |= {k: self._rows(parameter, v).clone() for k, v in state.items() if k not in self._scalar_keys}
        self._start_momentum_at_zero()
        if self.whole_tensors:
            self.whole_tensors.locate(self._trained_shards(), self.world.device)

    def _shard(self) -> None:
        """Shards one unit at a time, from the first process's values or by their recipes."""
        device = self.world.device
        backend, types = self.config.backend, {"fp32": None, "bf16": torch.bfloat16}
        self._shard_size = backend.shard_size or self.world.processes
        mesh = _mesh(dist.group.WORLD, device.type, self._shard_size, longest_wait(backend))
        # Left at None, the gradients would travel as the weights do.
        traffic = types[backend.reduce_dtype] or (types[backend.param_dtype] and torch.float32)
        policy = MixedPrecisionPolicy(types[backend.param_dtype], traffic, cast_forward_inputs=False)
        scalars = {parameter for parameter, shape in self._shapes.items() if not shape}  # FSDP cannot shard these
        for unit in self._units:
            own = {name: p for name, p in unit.named_parameters() if not isinstance(p, DTensor)}
            for parameter in own.values():
                if recipe_of(parameter):
                    parameter.data = torch.empty(parameter.shape, dtype=parameter.dtype, device=device)
                    continue
                parameter.data = parameter.data.to(device).contiguous()
                dist.broadcast(parameter.data, src=0)
            unit.register_forward_hook(_without_views)
            # The model's own unit is the first that the backward pass needs.
            keeps = unit is self.model or backend.keep_gathered
            fully_shard(unit, mesh=mesh, reshard_after_forward=not keeps, mp_policy=policy, ignored_params=scalars)
            unit.register_forward_pre_hook(self._learn_gathered)
            self._sharded |= {p: unit.get_parameter(name) for name, p in own.items() if p not in scalars}
            self._view_shards()
        self._units[-1]._get_fsdp_state()._lazy_init()  # it may move the shards, so it cannot wait for a forward pass
        self._view_shards()
        self._read_shards(self._shard_of)
        for path in self.layout.whole_modules if self.config.task.measure else ():
            # transformers would skip no layer in a module with this mark, and so turn LayerDrop off.
            vars(self.model.get_submodule(path)).pop("_is_fsdp_managed_module", None)
        self._learnt: set[tuple[nn.Module, str]] = set()

    def _view_shards(self) -> None:
        for parameter, sharded in self._sharded.items():
            parameter.data = sharded._local_tensor.detach()

    def _learn_gathered(self, unit: nn.Module, _inputs: Any) -> None:
        """The loss depends on FSDP's gathered parameters, which are the same objects at every pass."""
        if (unit, self._phase) not in self._learnt:
            self._learnt.add((unit, self._phase))
            self._same_parameters.learn(parameters_by_name(self.model))

    def _let_train(self, names: list[str], trains: bool) -> None:
        if names:
            self._reshard()  # the gathered parameters take the flag over when they are next gathered
        for parameter in (self.parameters[name] for name in names):
            self._sharded.get(parameter, parameter).requires_grad_(trains)

    def _backward(self, loss: Tensor, micro_batch: MicroBatch) -> None:
        with self._same_parameters.checking(loss, self._phase):
            super()._backward(self._scale.scale_loss(loss) if self.layout.precision == "fp16" else loss, micro_batch)

    @torch.no_grad()
    def _update(self, step: int) -> None:
        gradients = list(self._take_gradients())
        clip, scaled = self.config.optim.clip_norm, self.layout.precision == "fp16"
        if scaled and gradients:
            torch._foreach_div_(gradients, self._scale.cur_scale)
        if self.plan.logs_at(step):
            squares = squared_norm(self._counted_gradients(), self.world.device)
            self.gradient_norm = self.world.all_reduce_on_device(squares).sqrt()
        norm = self._gradient_norm()
        if self.guard.accepts(norm, self._phase, may_defer=not scaled):
            if clip and gradients:
                torch._foreach_mul_(gradients, (clip / (norm + 1e-6)).clamp(max=1))
            self._step_optimizer()
        if scaled:
            self._scale.update_scale(not norm.isfinite().item())
        for parameter in self._trained:
            parameter.grad = None

    def _step_optimizer(self) -> None:
        if self.whole_tensors:
            gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
            self.whole_tensors.step(self._trained_shards(), gradients, self._same_parameters.used - self._sat_out)
        else:
            self.optimizer.step()

    def _take_gradients(self) -> Iterator[Tensor]:
        for parameter in self._trained:
            sharded = self._sharded.get(parameter)
            if sharded is not None and sharded.grad is not None:
                parameter.grad, sharded.grad = sharded.grad.to_local() if parameter.numel() else None, None
            elif parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(self.world.processes))
            if parameter.grad is not None:
                yield parameter.grad

    def _counted_gradients(self) -> list[Tensor]:
        """Returns the gradients that no process of a lower rank has too."""
        counted = [p for p in self._trained if (not self.is_replica if p in self._sharded else self.world.is_main)]
        return [parameter.grad for parameter in counted if parameter.grad is not None]

    def _gradient_norm(self) -> Tensor:
        squares = nn.utils.get_total_norm(self._counted_gradients()).to(self.world.device).square()
        return self.world.all_reduce_on_device(squares).sqrt()

    def _first_row(self, parameter: nn.Parameter) -> int:
        rows = self._shapes[parameter][0]
        return min(rows, self.world.rank % self._shard_size * -(-rows // self._shard_size))

    def _rows(self, parameter: nn.Parameter, whole: Tensor) -> Tensor:
        if parameter not in self._sharded:
            return whole.to(parameter.device)
        return whole.narrow(0, self._first_row(parameter), len(parameter)).to(parameter.device)

    def _shard_of(self, parameter: nn.Parameter) -> Shard:
        if parameter not in self._sharded:
            return super()._shard_of(parameter)
        shape = self._shapes[parameter]
        return Shard(shape, self._first_row(parameter) * torch.Size(shape[1:]).numel(), parameter.detach().flatten())

    def _whole(self, name: str) -> Tensor:
        parameter = self.parameters[name]
        return self._sharded[parameter].detach().full_tensor() if parameter in self._sharded else parameter.detach()

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def load_optimizer_state(self, name: str, key: str, value: Tensor) -> None:
        parameter = self.parameters[name]
        self._restore(parameter, key, value if key in self._scalar_keys else self._rows(parameter, value))

    def _release(self, together: bool) -> None:
        self._same_parameters.close()
        if not together:
            return  # the weights cannot be gathered without the other processes
        self._reshard()
        for name, parameter in self.parameters.items():
            if parameter in self._sharded:
                parameter.data = self._given_back(name)
        for unit in self._units:
            _module_state_mapping.pop(unit, None)  # or FSDP would refuse the model a second time
        self._snapshot.restore()
        if self.gives_model_back:
            self.model.to(self._home)


@cache
def _mesh(everyone: Any, device_type: str, shard_size: int, timeout: timedelta) -> DeviceMesh:
    """Makes the mesh by hand, because its own groups would not have the run's timeout."""
    if shard_size == everyone.size():
        return DeviceMesh.from_group(everyone, device_type)
    ranks = torch.arange(everyone.size()).view(-1, shard_size)
    groups: list[Any] = [dist.new_subgroups_by_enumeration(sets.tolist(), timeout)[0] for sets in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=("replicate", "shard"))


def _without_views(_unit: nn.Module, _inputs: Any, outputs: Any) -> Any:
    """A view that is later changed in place, as by an in-place ReLU, loses the hook that FSDP has put on it."""
    return tree_map_only(Tensor, lambda tensor: tensor if tensor._base is None else tensor.clone(), outputs)
