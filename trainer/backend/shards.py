"""State that is spread over the processes, and putting its tensors together."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.distributed.world import World
from trainer.errors import RunError

_copies = ContextVar("copies", default=True)


@contextmanager
def without_copies() -> Iterator[None]:
    """Within this, `Shard.copy_of` views what is on the host already. Training must then wait for its use."""
    token = _copies.set(False)
    try:
        yield
    finally:
        _copies.reset(token)


@dataclass(frozen=True)
class Shard:
    """What a process holds of one tensor: a slice of its flattened values, or all of it."""

    shape: tuple[int, ...]  # of the whole tensor
    start: int | None  # None if every process has all of it
    values: Tensor

    @classmethod
    def copy_of(cls, values: Tensor, shape: tuple[int, ...] | None = None, start: int | None = 0) -> "Shard":
        """Returns a flat copy on the host, so that training may go on while it is written."""
        copied = (
            values.detach()
            .to_dense()
            .to("cpu", copy=_copies.get() or not values.ndim, memory_format=torch.contiguous_format)
        )
        return cls(tuple(values.shape) if shape is None else shape, start or 0, copied.flatten().contiguous())


# A section of the checkpoint, and a name within it.
Key: TypeAlias = tuple[str, str]
ShardCopies: TypeAlias = dict[Key, Shard]


@dataclass(frozen=True)
class Spread:
    """Where the values of one tensor are."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    spans: dict[int, tuple[int, int]]  # a start and a length, by rank

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def locate(copies: ShardCopies, world: World) -> dict[Key, Spread]:
    """Every tensor of which any process has a part, in order. Every process must call this."""
    own = {key: (part.shape, part.values.dtype, part.start or 0, len(part.values)) for key, part in copies.items()}
    found: dict[Key, Spread] = {}
    for rank, held in enumerate(world.all_gather(own)):
        for key, (shape, dtype, start, length) in held.items():
            spread = found.setdefault(key, Spread(shape, dtype, {}))
            if length:
                spread.spans[rank] = start, length
    for key, spread in found.items():
        if sum(length for _, length in spread.spans.values()) != math.prod(spread.shape):
            raise RunError(f"The processes' parts of {key[1]} do not add up to its shape {spread.shape}.")
    return dict(sorted(found.items()))


def gather(
    copies: ShardCopies, spreads: Mapping[Key, Spread], receivers: Mapping[Key, int], world: World
) -> dict[Key, Tensor]:
    """Gives each process the whole tensors that it is named for, and takes their parts out of `copies`.

    Every process must call this. It uses `world`'s host group alone.
    """
    whole, transfers = {}, []
    for key, receiver in receivers.items():
        spread, own = spreads[key], copies.pop(key, None)
        if receiver != world.rank:
            if own and len(own.values):
                transfers.append(dist.isend(own.values.view(torch.uint8), receiver, world.host_group))
        elif own and list(spread.spans) == [receiver]:
            whole[key] = own.values.view(spread.shape)
        else:
            whole[key] = torch.empty(spread.shape, dtype=spread.dtype)
            for rank, (start, length) in spread.spans.items():
                place = whole[key].view(-1)[start : start + length]
                if own and rank == receiver:
                    place.copy_(own.values)
                else:
                    transfers.append(dist.irecv(place.view(torch.uint8), rank, world.host_group))
    for transfer in filter(None, transfers):
        transfer.wait()
    return whole
