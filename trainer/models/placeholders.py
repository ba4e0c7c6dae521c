"""A model without its parameters' values, for the processes that will only ever hold shards."""

import io
from typing import Any

import torch
from torch import Tensor, nn

from trainer.utils.pickling import Pickler


def placeholder_like(tensor: Tensor) -> Tensor:
    """Unlike a tensor on the meta device, this can take a parameter's place and give it back."""
    return _placeholder(tuple(tensor.shape), tensor.dtype)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def pickle_with_placeholders(value: Any) -> bytes:
    """Pickles everything but the values of the parameters in it. Tied parameters stay tied."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is nn.Parameter and value.numel() > 1:
            arguments = tuple(value.shape), value.dtype, value.requires_grad
            return _parameter, arguments, vars(value) or None, None, None, _fill
        return super().reducer_override(value)


def _placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _parameter(shape: tuple[int, ...], dtype: torch.dtype, trains: bool) -> nn.Parameter:
    return nn.Parameter(_placeholder(shape, dtype), trains)


def _fill(parameter: nn.Parameter, attributes: dict[str, Any]) -> None:
    vars(parameter).update(attributes)
