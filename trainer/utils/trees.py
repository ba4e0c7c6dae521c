"""Moving all that a batch holds to a device."""

from collections.abc import Callable, MutableMapping
from copy import copy
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_map


def moved(tree: Any, device: torch.device, move: Callable[[Tensor], Tensor] | None = None) -> Any:
    """Reaches into any mapping or dataclass, and calls the `to` of other objects. `move` moves a tensor."""

    def of_leaf(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return move(leaf) if move else leaf.to(device)
        if isinstance(leaf, MutableMapping):  # such as the labels that transformers' processors give
            own = copy(leaf)
            own.update({key: moved(value, device, move) for key, value in leaf.items()})
            return own
        if isinstance(leaf, type | torch.nn.Module):
            return leaf
        if callable(to := getattr(leaf, "to", None)):  # a PackedSequence keeps its sizes on the host
            return leaf if (result := to(device)) is None else result
        if is_dataclass(leaf) and not isinstance(leaf, type):
            return replace(
                leaf, **{one.name: moved(getattr(leaf, one.name), device, move) for one in fields(leaf) if one.init}
            )
        return leaf

    return tree_map(of_leaf, tree, is_leaf=lambda one: isinstance(one, PackedSequence))
