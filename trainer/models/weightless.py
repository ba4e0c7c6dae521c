"""Passes through a model whose matrices have no values yet."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.models.placeholders import is_placeholder, values_of

_aten = torch.ops.aten
# Each product, with the place of its left factor among its arguments.
_PRODUCTS = {_aten.mm: 0, _aten.bmm: 0, _aten._grouped_mm: 0, _aten.addmm: 1, _aten.baddbmm: 1}


class Weightless(TorchDispatchMode):
    """Lets each placeholder act as a matrix that repeats its input, which takes no memory and next to no time.

    All else is computed. So a pass has its true shapes, calls, random draws and saved tensors, and an output depends on
    the inputs that it would depend on.
    """

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kind, kwargs = func.overloadpacket, kwargs or {}
        if (at := _PRODUCTS.get(kind)) is not None and is_placeholder(args[at + 1]):
            left, columns = args[at], args[at + 1].shape[-1]
            repeated = left.index_select(-1, (torch.arange(columns) * 7 + 1) % left.shape[-1])
            result = repeated + args[0] if at else repeated
            return kwargs["out"].resize_(result.shape).copy_(result) if "out" in kwargs else result
        if kind is _aten.embedding and is_placeholder(args[0]):
            return torch.sin((args[1][..., None] + 1) * torch.arange(1.0, args[0].shape[1] + 1)).to(args[0].dtype)
        if kind in (_aten._to_copy, _aten.clone) and args[0].ndim > 1 and is_placeholder(args[0]):
            return func(args[0].as_strided((), ()), **kwargs).expand(args[0].shape)
        return func(*args, **kwargs)


class ReadingAsNeeded(TorchFunctionMode):
    """Reads a placeholder's values for each operation that takes it, so that a true pass needs one matrix at a time."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        only_looks = getattr(function, "__name__", "") in ("__get__", "size", "dim", "numel", "is_floating_point")
        if not only_looks and any(isinstance(one, nn.Parameter) for one in tree_leaves(given)):
            given = tree_map_only(Tensor, values_of, given)
        return function(*given[0], **given[1])
