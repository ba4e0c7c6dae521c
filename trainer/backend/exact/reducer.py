"""Gradients summed in the order of the micro-batches, as one process sums them.

In accumulation step t, rank r of n has micro-batch r + t * n. An all-to-all gives each rank every rank's gradient for
its own span of each parameter, and it adds them in the order of the ranks. The traffic is a reduce-scatter's.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.backend.shards import Shard
from trainer.distributed.world import World
from trainer.errors import UserError

_BUCKET_BYTES = 16 << 20


class GradientReducer:
    def __init__(self, sums: Mapping[str, Shard], world: World) -> None:
        """`sums` are where this process wants its span of each gradient. Every process must call this."""
        self.sums, self._world = sums, world
        self._spans = world.all_gather({name: (own.start or 0, len(own.values)) for name, own in sums.items()})
        # Hybrid sharding, for one, gives several processes the same span.
        earlier = self._spans[: world.rank]
        self.counted = {
            name for name, span in self._spans[world.rank].items() if all(spans.get(name) != span for spans in earlier)
        }
        self._bucket: dict[str, Tensor] = {}
        self._under_way: tuple[Any, list[str], Tensor] | None = None
        self._added: set[str] = set()
        self._senders, self._is_first, self._bytes = 0, True, 0
        self.bytes_sent = 0

    def begin(self, senders: int, is_first: bool) -> None:
        """Prepares a backward pass. The first `senders` ranks have a micro-batch, and the others only keep step."""
        self._senders, self._is_first, self._added = senders, is_first, set()

    @property
    def is_sender(self) -> bool:
        return self._world.rank < self._senders

    def add(self, name: str, gradient: Tensor) -> None:
        """Every process must give the same names in the same order."""
        if name in self._added:
            raise UserError(
                f"backend.exact cannot order the gradient of {name}, which comes twice in a pass, as under reentrant "
                "checkpointing. Pass use_reentrant=False."
            )
        self._added.add(name)
        self._bucket[name], self._bytes = gradient.reshape(-1), self._bytes + gradient.nbytes
        if self._bytes >= _BUCKET_BYTES:
            self._send()

    def finish(self) -> None:
        """Completes the sums after a backward pass."""
        self._send()
        self._receive()

    def _send(self) -> None:
        bucket, self._bucket, self._bytes = self._bucket, {}, 0
        if not bucket:
            return
        if self._world.processes == 1:
            return self._accumulate([self._parts(bucket, 0)], list(bucket))
        self._receive()  # one exchange at a time runs beside the backward pass
        rank, ranks, like = self._world.rank, range(self._world.processes), next(iter(bucket.values()))
        parts = [self._parts(bucket, receiver) for receiver in ranks]
        sizes = [sum(map(len, own)) for own in parts]
        sending = sizes if self.is_sender else [0] * len(sizes)
        sent = torch.cat([part for own in parts for part in own]) if self.is_sender else like.new_empty(0)
        received = like.new_empty(self._senders, sizes[rank])
        receiving = [sizes[rank] * (sender < self._senders) for sender in ranks]
        work = dist.all_to_all_single(received.view(-1), sent, receiving, sending, async_op=True)
        self._under_way = work, list(bucket), received
        self.bytes_sent += (sum(sending) - sending[rank]) * like.itemsize

    def _receive(self) -> None:
        if self._under_way:
            (work, names, received), self._under_way = self._under_way, None
            work.wait()
            lengths = [self._spans[self._world.rank].get(name, (0, 0))[1] for name in names]
            self._accumulate([list(row.split(lengths)) for row in received], names)

    def _parts(self, bucket: Mapping[str, Tensor], rank: int) -> list[Tensor]:
        return [gradient.narrow(0, *self._spans[rank].get(name, (0, 0))) for name, gradient in bucket.items()]

    def _accumulate(self, by_sender: list[list[Tensor]], names: list[str]) -> None:
        if own := [number for number, name in enumerate(names) if name in self.sums]:
            sums = [self.sums[names[number]].values for number in own]
            for sender, parts in enumerate(by_sender):
                operation = torch._foreach_copy_ if self._is_first and sender == 0 else torch._foreach_add_
                operation(sums, [parts[number] for number in own])
