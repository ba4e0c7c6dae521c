"""Layers that compute in another precision than their weights have, without keeping a cast copy of them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


def computing_type(device: torch.device) -> torch.dtype:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else torch.float32


class _Linear(torch.autograd.Function):
    """Autograd would save each cast weight for the backward pass, and so a whole model beside its shards."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if context.needs_input_grad[1] else None, weight)
        with torch.autocast(inputs.device.type, enabled=False):
            return torch._C._nn.linear(inputs, weight.to(inputs.dtype), bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weight), wanted, rows = context.saved_tensors, context.needs_input_grad, gradient.flatten(0, -2)
        return (
            gradient @ weight.to(gradient.dtype) if wanted[0] else None,
            (rows.T @ inputs.flatten(0, -2)).to(weight.dtype) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class CastingLinear(nn.Linear):
    def forward(self, inputs: Tensor) -> Tensor:
        if self.weight.dtype == (dtype := computing_type(inputs.device)) or inputs.ndim < 2:
            return functional.linear(inputs.to(dtype), self.weight.to(dtype), self.bias)
        return _Linear.apply(inputs.to(dtype), self.weight, None if self.bias is None else self.bias.to(dtype))


class WideningEmbedding(nn.Embedding):
    def forward(self, inputs: Tensor) -> Tensor:
        return super().forward(inputs).float()


def cast_as_needed(model: nn.Module, narrow: torch.dtype | None) -> None:
    """With `narrow`, the frozen matrices of plain layers are held in that type. The model computes in fp32."""
    plain = {nn.Linear: CastingLinear, nn.Embedding: WideningEmbedding}
    elsewhere = {one for module in model.modules() if type(module) not in plain for one in module.parameters(False)}
    for module in [module for module in model.modules() if type(module) in plain]:
        weight: Any = module.weight
        is_narrow = narrow is not None and not weight.requires_grad and weight not in elsewhere
        if is_narrow:
            weight.data = (
                weight.data.to(narrow) if any(weight.stride()) else torch.zeros((), dtype=narrow).expand(weight.shape)
            )
        if is_narrow or isinstance(module, nn.Linear):
            module.__class__ = plain[type(module)]


def computing_types(model: nn.Module) -> set[torch.dtype]:
    """Returns the types that a model's parameters ask its passes to be computed in."""
    own = (module for module in model.modules() if not isinstance(module, CastingLinear | WideningEmbedding))
    return {parameter.dtype for module in own for parameter in module.parameters(False)}
