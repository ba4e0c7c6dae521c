"""An exponential moving average of the weights and buffers, sharded as the weights are."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from trainer.backend.buffers import StepBuffers
from trainer.backend.shards import Shard
from trainer.config.schema import EmaConfig


class Ema:
    """`shards` gives this process's live part of each weight. `changing` spans a change to those parts."""

    def __init__(
        self,
        config: EmaConfig,
        shards: Callable[[], dict[str, Shard]],
        buffers: StepBuffers,
        changing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._config, self._shards, self._buffers, self._changing = config, shards, buffers, changing
        self._values = {name: tensor.detach().clone() for name, tensor in self._live().items()}

    def _live(self) -> dict[str, Tensor]:
        # Each process averages its own buffers. The update is linear, so their mean is the run's average.
        own = self._buffers.local()
        return {name: shard.values for name, shard in self._shards().items()} | {
            name: own[name] for name in self._buffers.finite
        }

    @torch.no_grad()
    def update(self, step: int, unless: Tensor | None = None) -> None:
        """`unless` is a flag on the device."""
        config = self._config
        assert config.decay is not None
        if step % config.every_steps == 0 and self._values:
            updates = step // config.every_steps
            decay = min(config.decay, (1 + updates) / (10 + updates)) if config.warmup else config.decay
            live = self._live()
            weight: Any = 1 - decay if unless is None else [~unless * (1 - decay)] * len(self._values)
            torch._foreach_lerp_(list(self._values.values()), [live[name] for name in self._values], weight)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The model holds the average in place of its own values. Every process must enter this."""
        self._exchange()
        yield
        self._exchange()

    @torch.no_grad()
    def _exchange(self) -> None:
        with self._changing():
            for name, live in self._live().items():
                own = live.clone()
                live.copy_(self._values[name])
                self._values[name].copy_(own)

    def own_buffers(self) -> dict[str, Tensor]:
        return {name: self._values[name] for name in self._buffers.finite}

    def copy(self, is_main: bool, is_replica: bool) -> dict[str, Shard]:
        """Returns this process's shards of the whole average. Every process must call this."""
        buffers = self._buffers.mean_of(self.own_buffers())
        copies = {name: Shard.copy_of(value) for name, value in buffers.items() if is_main}
        for name, shard in self._shards().items():
            if is_main or (shard.start is not None and not is_replica):
                copies[name] = Shard.copy_of(self._values[name], shard.shape, shard.start)
        return copies

    @torch.no_grad()
    def load(self, whole: Iterator[tuple[str, Tensor]]) -> None:
        shards = self._shards()
        for name, value in whole:
            if (own := self._values.get(name)) is not None:
                start = shards[name].start if name in shards else None
                own.copy_(value if start is None else value.flatten()[start : start + len(own)])
