"""peft's plain LoRA layer, whose last product is added straight onto the base's output.

peft makes three more tensors of that size: the product, its scaled copy and the sum.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class _AddingLinear(nn.Linear):
    """The adapter's second matrix. It is called as a module, which is when sharded weights are gathered."""

    def forward(self, inputs: Tensor, onto: Tensor | None = None) -> Tensor:
        if onto is None:
            return super().forward(inputs)
        rows = onto.reshape(-1, self.out_features).to(inputs.dtype)
        return torch.addmm(rows, inputs.reshape(-1, self.in_features), self.weight.T).view(onto.shape).to(onto.dtype)


class _Adapted(lora.Linear):
    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args or kwargs or self.disable_adapters or self.merged or self.active_adapters != ["default"]:
            return super().forward(x, *args, **kwargs)
        narrowing: Any = self.lora_A["default"]
        output = self.base_layer(x)
        narrow = narrowing(self.lora_dropout["default"](self._cast_input_dtype(x, narrowing.weight.dtype)))
        return self.lora_B["default"](narrow * self.scaling["default"], output)


def fuse_adapters(model: nn.Module) -> None:
    """Takes a model that has just been given one plain adapter."""
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__, layer.lora_B["default"].__class__ = _Adapted, _AddingLinear
