"""Checksums of tensors' bits. Those of a tensor's shards add up to that of the whole, however it is cut."""

from collections.abc import Collection

import torch
from torch import Tensor

from trainer.backend.base import Backend

_AT_A_TIME = {"cpu": 1 << 16}  # stays in the cache from one pass to the next
_INTEGERS = {1: torch.int8, 2: torch.int16}
_HEX_A_TENSOR = 4


def checksum(values: Tensor) -> Tensor:
    """Any one bit changes it. The values are scrambled first, so that small changes in several do not cancel."""
    bits = values.detach().contiguous().view(-1).view(_INTEGERS.get(values.itemsize, torch.int32))
    total = torch.zeros((), dtype=torch.int64, device=values.device)
    low_bits = total.new_full((), 0x1FFFF, dtype=torch.int32)
    for part in bits.split(_AT_A_TIME.get(values.device.type, 1 << 24)):
        mixed = part.int() * 0x2C1B3C6D
        total += (mixed >> 15).bitwise_and_(low_bits).bitwise_xor_(mixed).mul_(0x297A2D39).sum()
    return total


def frozen_checksums(backend: Backend, but: Collection[str]) -> dict[str, int]:
    """Covers this process's part of each frozen weight. A model may change one, as a momentum encoder does."""
    frozen = {name for name, one in backend.parameters.items() if not one.requires_grad}.difference(but)
    return {name: int(checksum(shard.values)) for name, shard in backend.parameter_shards().items() if name in frozen}


def digested_names(backend: Backend) -> list[str]:
    return [*(name for name, one in backend.parameters.items() if one.requires_grad), *backend.buffers.local()]


def state_digest(backend: Backend) -> str:
    """Returns four hexadecimal digits for each of `digested_names`. Every process must call this."""
    world, own = backend.world, {name: shard.values for name, shard in backend.parameter_shards().items()}
    own |= backend.buffers.local() if world.is_main else {}
    nothing = torch.empty(0, device=world.device)
    sums = torch.stack([checksum(own.get(name, nothing)).to(world.device) for name in digested_names(backend)])
    return (world.all_reduce_on_device(sums).cpu().numpy() % 65521).astype(">u2").tobytes().hex()


def differing_names(backend: Backend, first: str, second: str) -> list[str]:
    starts = range(0, len(first), _HEX_A_TENSOR)
    same = (first[at : at + _HEX_A_TENSOR] == second[at : at + _HEX_A_TENSOR] for at in starts)
    return [name for name, is_same in zip(digested_names(backend), same, strict=False) if not is_same]
