"""Telling a mismatch from rounding that a deep net has amplified.

No fixed tolerance can: rounding alone moves a ResNet further in a few steps than a fault moves a small net. So the
run is repeated with a little noise on every module's output, which shows what rounding can do to each tensor.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

State: TypeAlias = Mapping[str, Tensor]

ROUNDING = torch.finfo(torch.float32).eps
_NOISE = 8 * ROUNDING
_NOISE_IN_HALF_PRECISION = torch.finfo(torch.bfloat16).eps / 4  # any less would be rounded away
MARGIN = 10
_SAME = 1e-5
# A ReLU's input that rounding moves across zero is moved across by one of the two signs.
SIGNS = (1, -1)


@dataclass(frozen=True)
class Difference:
    largest: float  # in any weight or buffer
    beyond_rounding: tuple[str, ...]  # the tensors, worst first
    step: int | None = None  # the first after which they differed, if that is known

    @property
    def verdict(self) -> str:
        return "mismatch" if self.beyond_rounding else "same" if self.largest <= _SAME else "rounding"


@contextmanager
def noise(sign: int, seed: int, in_half_precision: bool = False) -> Iterator[None]:
    share = _NOISE_IN_HALF_PRECISION if in_half_precision else _NOISE
    generators: dict[torch.device, torch.Generator] = {}  # of its own, so that dropout draws what it would have

    def disturbed(values: Tensor) -> Tensor:
        if not (values.is_floating_point() and values.requires_grad and values.numel()):
            return values
        if values.device not in generators:
            generators[values.device] = torch.Generator(values.device).manual_seed(seed)
        drawn = torch.empty_like(values).normal_(generator=generators[values.device])
        # In proportion to the tensor, as a sum's error is to its terms. Exact zeros are exact everywhere.
        size = values.detach().nan_to_num(0, 0, 0).abs().mean()
        return values + drawn.mul_(sign * share * size).mul_(values != 0)

    def hook(_module: nn.Module, _inputs: Any, outputs: Any) -> Any:
        return tree_map_only(Tensor, disturbed, outputs)

    with nn.modules.module.register_module_forward_hook(hook):
        yield


def rounding_tolerance(plain: State, disturbed: Iterable[State]) -> dict[str, float]:
    """Returns how far from `plain` each tensor may end."""
    # Each update rounds the weights themselves, too.
    tolerance = {name: 2 * ROUNDING * _norm(value) * value.is_floating_point() for name, value in plain.items()}
    for other in disturbed:
        tolerance = {
            name: max(far, MARGIN * _norm(difference(plain[name], other[name]))) for name, far in tolerance.items()
        }
    return tolerance


def compare_states(first: State, second: State, tolerance: Mapping[str, float]) -> Difference:
    """A tensor that `tolerance` leaves out must be equal."""
    largest, excess = 0.0, {}
    for name, value in first.items():
        if name not in second or second[name].shape != value.shape:
            excess[name] = float("inf")
        elif value.numel():
            gap = difference(value, second[name])
            largest = max(largest, gap.abs().max().item())
            if (distance := gap.norm().item()) > tolerance.get(name, 0):
                excess[name] = distance / (tolerance.get(name) or ROUNDING)
    return Difference(largest, tuple(sorted(excess, key=lambda name: -excess[name])))


def first_difference(first: list[dict[str, str]], second: list[dict[str, str]], at_the_end: Difference) -> Difference:
    """Finds the first step and tensor that differ, from each tensor's digest after each step."""
    for step, (one, other) in enumerate(zip(first, second, strict=True), 1):
        if names := tuple(name for name in one if one[name] != other.get(name)):
            return Difference(at_the_end.largest, names, step)
    return at_the_end


def total_norm(state: State) -> float:
    return math.hypot(*(_norm(value) for value in state.values()))


def difference(first: Tensor, second: Tensor) -> Tensor:
    same = (first == second) | (first.isnan() & second.isnan())  # a mask may hold infinities
    return (first.double() - second.double()).where(~same, 0).nan_to_num(float("inf"), float("inf"), float("inf"))


def _norm(values: Tensor) -> float:
    return values.double().nan_to_num(0, 0, 0).norm().item()
