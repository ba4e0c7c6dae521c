"""Optimizers that need whole tensors, such as Muon and LAMB, where ZeRO or FSDP has cut them into pieces.

Each tensor has an owner, which alone keeps its state. In a step the owner is sent the pieces of the weight and the
gradient, updates the weight as one process would, and sends the pieces back.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from trainer.backend.shards import Shard
from trainer.distributed.world import World
from trainer.optim.phases import members_of
from trainer.optim.probe import LAMB_CLIPPING
from trainer.optim.state import encoded, restore


class GradientKeeper(torch.optim.Optimizer):
    """What the backend takes for the optimizer. ZeRO frees each gradient once it has called `step`."""

    def __init__(self, groups: Sequence[Sequence[nn.Parameter]]) -> None:
        super().__init__([{"params": list(group)} for group in groups], {"lr": 0.0})
        self.kept: dict[Tensor, Tensor] = {}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        stepped = (flat for group in self.param_groups for flat in group["params"])
        self.kept |= {flat: flat.grad.clone() for flat in stepped if flat.grad is not None}


class WholeTensorOptimizer:
    """Each `shard_size` processes hold the weights once, and have their own owners."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, parameters: Mapping[str, nn.Parameter], world: World, shard_size: int
    ) -> None:
        self._optimizer, self._world, self._shard_size = optimizer, world, shard_size
        self._is_fused = bool(optimizer.defaults.get("fused"))
        self.keeper = GradientKeeper([group["params"] for group in optimizer.param_groups])
        names = {parameter: name for name, parameter in parameters.items()}
        trained = {names[p]: p for group in optimizer.param_groups for p in group["params"]}
        self._shapes = {name: parameter.shape for name, parameter in trained.items()}
        self._owners = _balanced({name: parameter.numel() for name, parameter in trained.items()}, shard_size)
        # They have values only during a step, and only on the owner.
        self._weights = {name: nn.Parameter(torch.empty(0, dtype=p.dtype)) for name, p in trained.items()}
        for group in optimizer.param_groups:
            group["params"] = [self._weights[names[parameter]] for parameter in group["params"]]
        self._first_state = {name: optimizer.state.pop(p) for name, p in trained.items() if p in optimizer.state}
        for member in members_of(optimizer):
            if hasattr(member, LAMB_CLIPPING) and (most := member.defaults["max_grad_norm"]) is not None:
                setattr(member, LAMB_CLIPPING, partial(self._lamb_clipping, most))

    def locate(self, shards: Mapping[str, Shard], device: torch.device) -> None:
        """Learns where the pieces are. The state will be on `device`. Every process must call this."""
        own = {name: (shard.start or 0, shard.values.numel()) for name, shard in shards.items() if shard.values.numel()}
        self._spans = self._world.all_gather(own)
        self._uncut = {name for name, shard in shards.items() if shard.start is None}
        for name, weight in self._weights.items():
            weight.data = weight.data.to(device)
            for key, value in encoded(self._first_state.pop(name, {})).items():
                self.load_optimizer_state(name, key, value)

    def _owner(self, name: str, rank: int) -> int:
        """Returns the process that updates what `rank` holds of a tensor."""
        return rank if name in self._uncut else rank - rank % self._shard_size + self._owners[name]

    def _speaks_for(self, name: str) -> bool:
        """Tells whether this is the one process that stands for all that have the same state."""
        return self._owner(name, 0) == self._world.rank

    @torch.no_grad()
    def step(self, shards: Mapping[str, Shard], gradients: Mapping[str, Tensor], used: Collection[str]) -> None:
        """Updates `shards` in place. `used` names the tensors that have a gradient, and is the same everywhere."""
        rank, self._used = self._world.rank, [name for name in self._weights if name in used]
        owned = {name: self._weights[name] for name in self._used if self._owner(name, rank) == rank}
        for name, weight in owned.items():
            weight.data = weight.new_empty(self._shapes[name])
            weight.grad = torch.empty_like(weight)
        pieces = self._by_owner({name: shard.values for name, shard in shards.items()})
        self._exchange(pieces, self._by_holder({name: weight.data for name, weight in owned.items()}))
        self._exchange(self._by_owner(gradients), self._by_holder({name: w.grad for name, w in owned.items()}))
        self._optimizer.step()
        # Cut anew, because an optimizer may give a weight other memory.
        self._exchange(self._by_holder({name: weight.data.contiguous() for name, weight in owned.items()}), pieces)
        for weight in owned.values():
            weight.grad, weight.data = None, weight.new_empty(0)

    def _by_owner(self, pieces: Mapping[str, Tensor]) -> list[list[Tensor]]:
        rank, sorted_out = self._world.rank, [list[Tensor]() for _ in self._spans]
        for name in (name for name in self._used if name in self._spans[rank]):
            sorted_out[self._owner(name, rank)].append(pieces[name].reshape(-1))
        return sorted_out

    def _by_holder(self, whole: Mapping[str, Any]) -> list[list[Tensor]]:
        return [
            [
                values.view(-1).narrow(0, *spans[name])
                for name, values in whole.items()
                if name in spans and self._owner(name, rank) == self._world.rank
            ]
            for rank, spans in enumerate(self._spans)
        ]

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """Each has a list for each rank. They travel as bytes, since their types may differ."""
        nothing = torch.empty(0, dtype=torch.uint8, device=self._world.device)
        sent = torch.cat([nothing, *(one.view(torch.uint8).to(nothing.device) for some in outgoing for one in some)])
        places = [one.view(torch.uint8) for some in incoming for one in some]
        received = nothing.new_empty(sum(map(len, places)))
        sizes = [[sum(one.nbytes for one in some) for some in side] for side in (incoming, outgoing)]
        dist.all_to_all_single(received, sent, sizes[0], sizes[1])
        for place, values in zip(places, received.split(list(map(len, places))), strict=False):
            place.copy_(values)

    def _lamb_clipping(self, most: float) -> Tensor:
        """Returns the divisor of timm's LAMB, which clips by the norm of all tensors' gradients."""
        weights = [self._weights[name] for name in self._used]
        norms = torch.zeros(len(weights), dtype=weights[0].dtype, device=self._world.device)
        own = {row: weights[row].grad for row, name in enumerate(self._used) if self._speaks_for(name)}
        for row, norm in zip(own, torch._foreach_norm(list(own.values())) if own else (), strict=True):  # type: ignore[arg-type]
            norms[row] = norm
        total = torch.linalg.vector_norm(self._world.all_reduce_on_device(norms))
        return (total / most).clamp(min=1.0).to(weights[0].device)

    def copy_optimizer_state(self) -> dict[tuple[str, str], Shard]:
        states = {name: self._optimizer.state.get(w, {}) for name, w in self._weights.items() if self._speaks_for(name)}
        return {(name, key): Shard.copy_of(v) for name, state in states.items() for key, v in encoded(state).items()}

    def load_optimizer_state(self, name: str, key: str, value: Tensor) -> None:
        if self._owner(name, self._world.rank) == self._world.rank:
            restore(self._optimizer.state[self._weights[name]], key, value, self._weights[name], self._is_fused)


def _balanced(sizes: Mapping[str, int], processes: int) -> dict[str, int]:
    """Hands out the tensors from the largest down, each to the process that has least."""
    loads, owners = [0] * processes, {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        owners[name] = loads.index(min(loads))
        loads[owners[name]] += sizes[name]
    return owners
