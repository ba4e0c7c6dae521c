"""A few steps on made-up tensors, which show what an optimizer can be trusted with. No list of names could."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

from trainer.config.schema import OptimConfig
from trainer.errors import UserError
from trainer.optim.registry import construct
from trainer.optim.state import encoded, group_state, restore
from trainer.utils import first_line

_SHAPES = ((48, 40), (40, 48))  # large enough for those that factorise only large matrices
_STEPS, _CUT = 8, 1111
_LR = 0.01
LAMB_CLIPPING = "_get_clip_grad_norm"  # the one method of timm's LAMB that looks at all tensors
_KNOWN = (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.Adagrad)
_Constructor: TypeAlias = Callable[[list[Tensor]], torch.optim.Optimizer]


@dataclass(frozen=True)
class OptimizerProbe:
    # Whether each value's update depends on that value alone, so that ZeRO may shard the weights anywhere.
    elementwise: bool
    tensorwise: bool  # likewise for each tensor, so that one process may update it while others update the rest
    scalar_keys: frozenset[str]  # the state that is one number for a whole tensor


def probe_optimizer(config: OptimConfig) -> OptimizerProbe:
    """Refuses one that cannot run in this loop, or cannot be resumed."""
    if config.name in config.variants:
        return OptimizerProbe(True, True, frozenset({"step"}))
    config = config.model_copy(update={"lr": _LR})
    return _probe(
        config.name, lambda weights: construct(config, [{"params": weights, "weight_decay": config.weight_decay}])
    )


def probe_own_optimizer(optimizer: torch.optim.Optimizer) -> OptimizerProbe:
    """Probes each group by itself, since one may ask for another rule, as Muon's do."""
    if type(optimizer) in _KNOWN:
        return OptimizerProbe(True, True, frozenset({"step"}))

    def construct_like(group: dict[str, Any], weights: list[Tensor]) -> torch.optim.Optimizer:
        return twin_of(optimizer, [group | {"params": weights, "lr": _LR}])

    found = [_probe(type(optimizer).__name__, partial(construct_like, group)) for group in optimizer.param_groups]
    elementwise, tensorwise = all(one.elementwise for one in found), all(one.tensorwise for one in found)
    return OptimizerProbe(elementwise, tensorwise, frozenset().union(*(one.scalar_keys for one in found)))


def same_bits_in_pieces(optimizer: torch.optim.Optimizer) -> bool:
    """A CPU's vector instructions may round otherwise than those for a tensor's last few values."""
    generator = torch.Generator().manual_seed(0)
    start, *gradients = torch.randn(_STEPS + 1, 256, generator=generator)

    def trained(group: dict[str, Any], size: int) -> Tensor:
        pieces = [piece.clone().requires_grad_() for piece in start.split(size)]
        twin = twin_of(optimizer, [group | {"params": pieces, "lr": _LR}])
        if isinstance(twin, torch.optim.Adagrad):  # it makes its state when it is built
            twin.state.update({piece: {"step": torch.zeros(()), "sum": torch.zeros_like(piece)} for piece in pieces})
        for gradient in gradients:
            for piece, part in zip(pieces, gradient.split(size), strict=True):
                piece.grad = part.clone()
            twin.step()
        return _flat(pieces)

    return all(torch.equal(trained(group, 256), trained(group, 7)) for group in optimizer.param_groups)


def twin_of(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    """One of the same kind and settings with no state, whatever its constructor takes."""
    twin = object.__new__(type(optimizer))
    vars(twin).update(vars(optimizer), param_groups=groups, state=defaultdict(dict))
    vars(twin).pop("step", None)
    return twin


def _probe(name: str, make: _Constructor) -> OptimizerProbe:
    generator = torch.Generator().manual_seed(0)
    start = [torch.randn(shape, generator=generator) for shape in _SHAPES]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            whole, gradients = _TestRun(make, start), []
            for step in range(_STEPS):
                if step == _STEPS // 2:
                    resumed = whole.resumed()
                gradients.append([_gradient(weight.detach(), step, generator) for weight in whole.weights])
                whole.take(gradients[-1:])
            resumed.take(gradients[_STEPS // 2 :])
            if not torch.equal(resumed.flat(), whole.flat()):
                raise ValueError("it keeps state that a checkpoint cannot hold")
            state = encoded(whole.optimizer.state[whole.weights[0]])
            scalars = frozenset(key for key, value in state.items() if value.ndim == 0)
            # ZeRO-3 steps once for each piece of the model, which would advance a count in the group too often.
            counts_in_groups = group_state(whole.optimizer, whole.optimizer.param_groups[0])
            elementwise = not counts_in_groups and _same_in_pieces(whole, start, gradients)
            return OptimizerProbe(elementwise, elementwise or _same_apart(make, start, gradients), scalars)
    except (RuntimeError, TypeError, ValueError, AssertionError) as error:
        raise UserError(
            f"The optimizer {name} cannot be used: {first_line(error)}. Name one that steps once on plain, "
            "dense gradients, and keeps tensors and numbers."
        ) from None


def _gradient(weight: Tensor, step: int, generator: torch.Generator) -> Tensor:
    gradient = torch.randn(weight.shape, generator=generator) * 10.0 ** (1 - step % 4)
    if step % 2:  # at right angles to the weights, as before a normalisation layer: AdamP acts on those alone
        gradient -= weight * (gradient * weight).sum(1, keepdim=True) / weight.square().sum(1, keepdim=True)
    return gradient


def _same_in_pieces(whole: "_TestRun", start: list[Tensor], gradients: list[list[Tensor]]) -> bool:
    ends = []
    for piece in (slice(_CUT), slice(_CUT, None)):
        try:
            part = _TestRun(whole.make, [_flat(start)[piece]])
            ends.append(part.take([[_flat(step)[piece]] for step in gradients]).flat())
        except (UserError, RuntimeError, ValueError):  # it insists on matrices
            return False
    return bool((torch.cat(ends) - whole.flat()).norm() <= 1e-4 * (whole.flat() - _flat(start)).norm())


def _same_apart(make: _Constructor, start: list[Tensor], gradients: list[list[Tensor]]) -> bool:
    """Steps as processes would that own all the tensors, one, or none, and have no gradient for the others."""

    def trained(*owned: int) -> tuple[list[Tensor], dict[str, Any]]:
        run = _TestRun(make, start)
        if hasattr(run.optimizer, LAMB_CLIPPING):  # the backend takes that over
            setattr(run.optimizer, LAMB_CLIPPING, lambda: None)
        run.take([[one if place in owned else None for place, one in enumerate(step)] for step in gradients])
        kept = group_state(run.optimizer, run.optimizer.param_groups[0])
        return run.weights, {key: value.tolist() for key, value in kept.items()}

    try:
        (together, kept), *apart, (_, kept_by_idle) = trained(0, 1), trained(0), trained(1), trained()
    except (RuntimeError, ValueError, TypeError, AttributeError, IndexError):  # it insists on gradients
        return False
    alike = (torch.equal(own[place], together[place]) and held == kept for place, (own, held) in enumerate(apart))
    return kept_by_idle == kept and all(alike)


def _flat(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


class _TestRun:
    def __init__(self, make: _Constructor, start: list[Tensor]) -> None:
        self.make, self.weights = make, [tensor.detach().double().clone().requires_grad_() for tensor in start]
        self.optimizer = make(self.weights)

    def take(self, steps: Sequence[Sequence[Tensor | None]]) -> "_TestRun":
        for gradients in steps:
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = None if gradient is None else gradient.to(weight.dtype, copy=True)
            self.optimizer.step()
        return self

    def flat(self) -> Tensor:
        return _flat(self.weights)

    def resumed(self) -> "_TestRun":
        other = _TestRun(self.make, self.weights)
        for own, theirs in zip(self.weights, other.weights, strict=True):
            for key, value in encoded(self.optimizer.state[own]).items():
                restore(other.optimizer.state[theirs], key, value, theirs, fused=False)
        for key, value in group_state(self.optimizer, self.optimizer.param_groups[0]).items():
            restore(other.optimizer.param_groups[0], key, value, other.weights[0], fused=False)
        return other
