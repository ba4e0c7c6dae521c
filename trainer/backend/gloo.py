"""Collectives for gloo, whose own make a second copy of the whole tensor."""

from typing import Any

import torch.distributed as dist
from torch import Tensor


def gather_in_place(output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """It has finished when it returns, also where the caller asks for a handle to wait on."""
    parts = output_tensor.view(dist.get_world_size(group), -1)
    parts[dist.get_rank(group)] = input_tensor.flatten()
    works: list[Any] = [dist.broadcast(part, group=group, group_src=at, async_op=True) for at, part in enumerate(parts)]
    for work in works:
        work.wait()
    return works[-1] if async_op else None


def reduce_scatter_in_place(
    output: Tensor, input: Tensor, op: Any = dist.ReduceOp.SUM, group: Any = None, async_op: bool = False
) -> None:
    """It overwrites its input, and has finished when it returns."""
    dist.all_reduce(input, op, group)
    output.view(-1).copy_(input.view(dist.get_world_size(group), -1)[dist.get_rank(group)])
