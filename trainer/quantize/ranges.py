"""The observers: a moving minimum and maximum for each activation that int8 inference rounds."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.config.schema import QuantizeConfig

RANGES = "int8_ranges"  # the submodule's name in the model, and so in its weights
_LEAST_SCALE = 1e-8
# x86 CPUs without VNNI add two products in 16 bits. With larger weights that overflows.
MOST_WEIGHT_CODE = 64


def grid(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the uint8 scale and zero point. The grid is symmetric, with no sign bit for what is never negative."""
    signed = low < 0
    scale = torch.maximum(-low, high) / torch.where(signed, 127, 255)
    return scale.clamp(min=_LEAST_SCALE), (128 * signed).int()


class _FakeQuantize(torch.autograd.Function):
    """The values of torch's own operations, which MPS lacks and which by channel wait for the device."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale: Tensor, least: Any, most: Any) -> Tensor:
        codes = (values * scale.reciprocal()).round_()
        kept = codes.clamp(least, most)
        context.save_for_backward(kept == codes)
        return kept.mul_(scale)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient * context.saved_tensors[0], None, None, None


def rounded_weight(weight: Tensor) -> Tensor:
    """With a scale for each output channel, folding BatchNorm in later changes the scales and none of the codes."""
    scale = (weight.detach().flatten(1).abs().amax(1) / MOST_WEIGHT_CODE).clamp(min=_LEAST_SCALE)
    return _FakeQuantize.apply(weight, scale.view(-1, *[1] * (weight.ndim - 1)), -MOST_WEIGHT_CODE, MOST_WEIGHT_CODE)


class Ranges(nn.Module):
    low: Tensor
    high: Tensor
    steps: Tensor
    # Training reads these buffers, so the processes must agree on them at each step and not only at a save.
    shares_buffers_each_step = True

    def __init__(self, count: int, config: QuantizeConfig) -> None:
        super().__init__()
        self.config = config
        for name in ("low", "high"):
            self.register_buffer(name, torch.zeros(count))
        self.register_buffer("steps", torch.zeros(count, dtype=torch.int64))

    @property
    def rounds(self) -> bool:
        return self.config.mode == "qat" or not self.training

    def forward(self, values: Tensor, index: int) -> Tensor:
        if self.training:
            self._observe(values.detach(), index)
        if not self.rounds:
            return values
        scale, zero = grid(self.low[index], self.high[index])
        rounded = _FakeQuantize.apply(values, scale, -zero.float(), 255.0 - zero)
        return rounded if self.training else rounded.where(self.steps[index] > 0, values)

    def _observe(self, values: Tensor, index: int) -> None:
        self.steps[index] += 1
        # A plain mean at first, so that the start at zero leaves no trace.
        weight = (1 / self.steps[index]).clamp(min=self.config.momentum)
        self.low[index].lerp_(values.amin().clamp(max=0), weight)
        self.high[index].lerp_(values.amax().clamp(min=0), weight)
