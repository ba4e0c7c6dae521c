"""Random draws for some rows of a micro-batch, equal to those that the rows get in a pass over all of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from trainer.errors import UserError

# These draw a number for each value, whatever the values are.
_LIKE_THEIR_INPUT = {"bernoulli", "bernoulli_", "native_dropout", "normal", "normal_", "uniform_", "exponential_"}
_LIKE_THEIR_INPUT |= {"rand_like", "randn_like", "randint_like", "random_"}
_OF_A_SIZE = {"rand", "randn", "randint", "normal"}


class SharedDraws(TorchDispatchMode):
    """Draws for all `size` rows, and keeps those of `rows`.

    A tensor is taken to have rows if its first axis is a multiple of their number. Whether that is so for a model is
    measured before it is used.
    """

    def __init__(self, rows: range, size: int) -> None:
        super().__init__()
        self._rows, self._size = rows, size

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        name = func.overloadpacket.__name__
        named = dict(zip((one.name for one in func._schema.arguments), args, strict=False))
        if (named | dict(kwargs)).get("dropout_p") or named.get("dropout"):
            raise UserError(
                f"The dropout within {name} cannot be shared among processes. Set train.micro_batch_size so that each "
                "process has a micro-batch of its own, or use fewer processes."
            )
        if name in _OF_A_SIZE and self._has_rows(size := named.get("size", ())):
            whole = func(*(self._widened(size) if one is size else one for one in args), **kwargs)
            return self._own(whole).clone()
        if name in _LIKE_THEIR_INPUT and isinstance(first := args[0], Tensor) and self._has_rows(first.shape):
            widened = [self._padded(one) if getattr(one, "shape", None) == first.shape else one for one in args]
            own = tree_map_only(Tensor, self._own, func(*widened, **kwargs))
            return first.copy_(own) if func._schema.is_mutable else tree_map_only(Tensor, Tensor.clone, own)
        return func(*args, **kwargs)

    def _has_rows(self, shape: Sequence[int]) -> bool:
        return len(shape) > 0 and shape[0] % len(self._rows) == 0

    def _widened(self, shape: Sequence[int]) -> list[int]:
        return [shape[0] // len(self._rows) * self._size, *shape[1:]]

    def _own(self, whole: Tensor) -> Tensor:
        each = len(whole) // self._size
        return whole[self._rows.start * each : self._rows.stop * each]

    def _padded(self, own: Tensor) -> Tensor:
        """The axes keep their order in memory, which the draws may follow."""
        whole = torch.empty_permuted(self._widened(own.shape), own.dim_order(), dtype=own.dtype, device=own.device)
        self._own(whole.zero_()).copy_(own)
        return whole
