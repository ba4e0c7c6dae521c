"""Activations that are made again in the backward pass, because that takes one pass over tensors that it keeps anyway.

They are half of what a transformer keeps. The same kernels give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

# By the name of autograd's node: the operands that it saves, and the operation.
_OPERATIONS: dict[str, tuple[tuple[str, ...], Callable[[Any], Tensor]]] = {
    "SiluBackward0": (("self",), lambda node: functional.silu(node._saved_self)),
    "GeluBackward0": (("self",), lambda node: functional.gelu(node._saved_self, approximate=node._saved_approximate)),
    "MulBackward0": (("self", "other"), lambda node: node._saved_self * node._saved_other),
}


class _Saved(NamedTuple):
    unpack: Callable[[], Tensor]
    is_a_weight: bool = False  # which, if it is sharded, has values only within its own layer


@contextmanager
def remaking_cheap_activations() -> Iterator[None]:
    """Spans a forward pass. Hooks that are in force already get the tensors that are kept."""
    outer = torch._C._autograd._top_saved_tensors_default_hooks(True)

    def pack(tensor: Tensor) -> _Saved:
        if remake := _remaking(tensor):
            return _Saved(remake)
        tensor = tensor.detach().clone() if tensor.ndim == 1 else tensor  # so that a norm's weight stays at hand
        unpack = partial(outer[1], outer[0](tensor)) if outer else _keeping(tensor)
        return _Saved(unpack, isinstance(_whole(tensor), nn.Parameter))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved.unpack()):
        yield


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    """Is `torch.cat` for parts that the backward pass keeps anyway, which then need not keep the whole."""
    whole: Any = torch.cat(list(parts), axis)
    whole.remake = partial(torch.cat, [one.detach() for one in parts], axis)
    return whole


def _remaking(tensor: Tensor) -> Callable[[], Tensor] | None:
    whole, shape = _whole(tensor), tensor.shape
    is_all = tensor is whole or (tensor.numel() == whole.numel() and tensor.is_contiguous() and whole.is_contiguous())
    if (node := whole.grad_fn) is None or whole._version or not is_all:
        return None
    if (operation := getattr(whole, "remake", None)) is None:
        if node.name() not in _OPERATIONS:
            return None
        # A product saves both factors only if both need a gradient, and a checkpointed block saves them elsewhere.
        operands = (getattr(node, f"_raw_saved_{name}").data for name in _OPERATIONS[node.name()][0])
        if not all(isinstance(one, _Saved) and not one.is_a_weight for one in operands):
            return None
        operation = partial(_OPERATIONS[node.name()][1], node)

    @cache  # the next node of the backward pass often wants it too
    def remake() -> Tensor:
        with torch.no_grad():
            return operation().reshape(shape)

    return remake


def _whole(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _keeping(tensor: Tensor) -> Callable[[], Tensor]:
    """Does what autograd does without hooks. ZeRO-3 swaps a parameter's values, so that is kept as itself."""
    kept, version = tensor if tensor.is_leaf else tensor.detach(), tensor._version

    def unpack() -> Tensor:
        if kept._version != version:
            raise RuntimeError("A tensor that the backward pass needs was changed in place.")
        return kept

    return unpack
