"""BatchNorm with statistics that do not depend on how a micro-batch is divided among processes or threads.

On a CPU in channels_last, PyTorch adds all of a channel's values in fp32, one after another. That rounds ten times more
than any other layer, and differently for each number of threads, which parts two layouts within a few steps.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

_plain_batch_norm = functional.batch_norm
_LONGEST_PLAIN_SUM = 1024  # up to this many values a channel, PyTorch's own rounding is small
_MOST_SUMS = 1 << 14  # side by side. They must stay in a core's cache


def batch_norm(
    group: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Stands in for `torch.nn.functional.batch_norm`. `group` has the processes that share the batch, or is None."""
    count: Any = input.numel() // input.shape[1]
    if not training or (group is None and not (count > _LONGEST_PLAIN_SUM and _rounds_much(input))):
        return _plain_batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    dtype = torch.promote_types(input.dtype, torch.float32)
    with torch.no_grad():
        mean, var = _statistics(input, dtype)
        if group is not None:
            sums = _summed(torch.stack([torch.ones_like(mean), mean, var + mean * mean]) * count, group)
            count, mean = sums[0], sums[1] / sums[0]
            count, var = count.to(dtype), (sums[2] / count - mean * mean).clamp(min=0)
        mean, var = mean.to(dtype), var.to(dtype)
        if running_mean is not None and running_var is not None:
            # Through .data, as PyTorch's kernel does not count these as changed either.
            running_mean.data.lerp_(mean.to(running_mean.dtype), momentum)
            running_var.data.lerp_((var * (count / (count - 1))).to(running_var.dtype), momentum)
    weight, bias = torch.ones_like(mean) if weight is None else weight, torch.zeros_like(mean) if bias is None else bias
    return _Normalise.apply(input, weight, bias, mean, var, eps, None if group is None else (group, count))


def _summed(own: Tensor, group: Any) -> Tensor:
    if not own.is_cpu:
        dist.all_reduce(own, group=group)
        return own
    # Every layer waits for this, and gloo's all-to-all takes one round where its all-reduce takes several.
    sent = own.expand(dist.get_world_size(group), *own.shape).contiguous()
    dist.all_to_all_single(received := torch.empty_like(sent), sent, group=group)
    return received.sum(0)


def _rounds_much(x: Tensor) -> bool:
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    is_plain = x.is_cpu and x.dtype == torch.float32 and not is_traced
    return is_plain and x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)


def _statistics(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Returns each channel's mean and variance in float64, from many short sums."""
    channels = x.shape[1]
    if _rounds_much(x):
        height, width = x.shape[2:]
        rows = next(
            n for n in range(height, 0, -1) if height % n == 0 and (n * width * channels <= _MOST_SUMS or n == 1)
        )
        x = x.permute(0, 2, 3, 1).view(-1, rows * width * channels)
    unused = (None, None) if x.dtype == dtype else x.new_zeros(2, channels, dtype=dtype)  # they make it sum in fp32
    means, variances = (
        one.view(-1, channels).double() for one in torch.batch_norm_update_stats(x, unused[0], unused[1], 0)
    )
    mean = means.mean(0)
    return mean, variances.addcmul_(off := means - mean, off).mean(0)


class _Normalise(torch.autograd.Function):
    """Runs PyTorch's own kernels on statistics that are given."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float, shared: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var)
        ctx.eps, ctx.shared = eps, shared
        return torch.native_batch_norm(x, weight, bias, mean, var, False, 0, eps)[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        inverse = (var + ctx.eps).rsqrt()
        of_x, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, var, mean, inverse, ctx.shared is None, ctx.eps, [True] * 3
        )
        if ctx.shared:  # the gradient through the statistics has a part from every process
            group, count = ctx.shared
            slope, offset = _summed(torch.stack([of_weight, of_bias]), group) * (weight * inverse / count)
            of_x.sub_(torch.native_batch_norm(x, slope, offset, mean, var, False, 0, ctx.eps)[0])
        return of_x, of_weight, of_bias, None, None, None, None
