"""Any optimizer's state as named tensors. A plain number becomes a tensor whose name ends in its type."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_NUMBERS: dict[str, Any] = {"bool": bool, "int": int, "float": float}


def encoded(state: Mapping[str, Any]) -> dict[str, Tensor]:
    """Raises TypeError for what is neither a tensor nor a number."""
    tensors = {}
    for key, value in state.items():
        if isinstance(value, Tensor):
            tensors[key] = value
        elif (kind := type(value).__name__) in _NUMBERS:
            tensors[f"{key}:{kind}"] = torch.tensor(value, dtype=torch.float64)
        elif value is not None:
            raise TypeError(f"its state {key} is a {kind}")
    return tensors


def restore(state: dict[str, Any], name: str, value: Tensor, updated: Tensor, fused: bool) -> None:
    """Puts one of `encoded`'s tensors into the state of `updated`."""
    key, _, kind = name.partition(":")
    if kind:
        state[key] = _NUMBERS[kind](value.item())
    elif key == "step":  # a fused optimizer keeps its count beside the tensor that it updates, and others on the host
        state[key] = value.to(updated.device if fused else "cpu", copy=True)
    elif value.shape == updated.shape:  # a fused kernel needs the parameter's own memory format
        state[key] = torch.empty_like(updated, dtype=value.dtype).copy_(value)
    else:
        state[key] = value.to(updated.device, copy=True)


def group_state(optimizer: torch.optim.Optimizer, group: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns what an optimizer has added to a group, as LAMB and Adan keep their count of steps there."""
    given = {"params", "weight_decay", "lr_scale", *optimizer.defaults}
    return encoded({key: value for key, value in group.items() if key not in given})
