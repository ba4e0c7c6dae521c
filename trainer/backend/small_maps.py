"""Convolutions in bf16 on a CPU, of maps that are hardly as wide as their padding.

When PyTorch pads such a map itself, it may leave parts of the weight's gradient unwritten, so that they hold whatever
was in that memory. With the zeros added beforehand, the convolution is the same and its gradient is right.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.utils.patching import replaced

Convolution = Callable[..., Tensor]


def _padding_first(plain: Convolution, axes: int) -> Convolution:
    def by_axis(setting: Any) -> list[int]:
        given = list(setting) if isinstance(setting, tuple | list) else [setting]
        return given * (axes // len(given))

    def convolution(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if padding != "valid" and (weight.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")):
            reaches = [(taps - 1) * gap for taps, gap in zip(weight.shape[2:], by_axis(dilation), strict=False)]
            totals = reaches if padding == "same" else [2 * edge for edge in by_axis(padding)]
            # Padding first is slower, so it is kept to the shapes at which the fault shows. Volumes have more of them.
            shapes = zip(input.shape[-axes:], reaches, totals, by_axis(stride), strict=False)
            if any(side <= max(total // 2 + step - 2, reach * (axes == 3)) for side, reach, total, step in shapes):
                edges = [edge for total in totals[::-1] for edge in (total // 2, total - total // 2)]
                input, padding = functional.pad(input, edges), 0
        return plain(input, weight, bias, stride, padding, dilation, groups)

    return convolution


_STAND_INS = {f"conv{axes}d": _padding_first(getattr(functional, f"conv{axes}d"), axes) for axes in (1, 2, 3)}


@contextmanager
def padding_small_maps() -> Iterator[None]:
    with ExitStack() as stack:
        for name, convolution in _STAND_INS.items():
            stack.enter_context(replaced(functional, name, convolution))
        yield
