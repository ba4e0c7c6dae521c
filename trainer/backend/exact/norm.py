"""The gradient's norm, with the same bits however the gradient is cut.

Each tensor's squares are scaled by a power of two and summed as whole numbers, whose sum has no order.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from trainer.distributed.world import World

_CHUNK = {"cpu": 1 << 16}  # stays in the cache from one pass to the next
_LARGE_CHUNK = 1 << 24


def largest_values(parts: Mapping[str, Tensor], sizes: Mapping[str, int], world: World) -> Tensor:
    """Returns each whole tensor's largest absolute value, which is infinite if any is not finite."""
    zeros = (torch.zeros((), device=world.device),) * 2
    ends = [end for name in sizes for end in (parts[name].aminmax() if len(parts.get(name, ())) else zeros)]
    largest = torch.stack(ends).float().view(-1, 2).abs().nan_to_num(torch.inf, torch.inf).amax(1)
    return world.largest_on_device(largest)


def exact_norm(parts: Mapping[str, Tensor], sizes: Mapping[str, int], world: World) -> Tensor:
    """`parts` are this process's values, which no other counts, and `sizes` those of all the whole tensors."""
    device, chunk = world.device, _CHUNK.get(world.device.type, _LARGE_CHUNK)
    own = {number: parts[name] for number, name in enumerate(sizes) if name in parts and len(parts[name])}
    largest = largest_values(parts, sizes, world)
    # The largest value comes to just under 2 ** room, so that all the squares together fit 63 bits.
    room = torch.tensor([(62 - size.bit_length()) // 2 for size in sizes.values()], dtype=torch.int32).to(
        device, non_blocking=True
    )
    powers = (room + 126 - (largest.view(torch.int32) >> 23)).clamp(-126, 126)
    scales = ((powers + 127) << 23).view(torch.float32)
    sums = torch.zeros(len(sizes), dtype=torch.int64, device=device)
    for number, values in own.items():
        squares = [(piece * scales[number]).square_().sum(dtype=torch.int64) for piece in values.split(chunk)]
        sums[number] = torch.stack(squares).sum()
    norms = world.all_reduce_on_device(sums).float().sqrt() / scales
    return torch.linalg.vector_norm(norms.where(largest.isfinite(), torch.inf))
