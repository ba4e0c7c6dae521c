"""What a run needs of each process's memory, and the fastest layout that fits.

It is estimated and not tried: a CPU process that runs out is killed, and the answer must be the same each time.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import nn

from trainer.config import Config
from trainer.config.schema import BackendConfig
from trainer.errors import UserError
from trainer.models.hugging_face import pretrained_parts
from trainer.utils import log

# The backward pass adds gradients and workspace to what the forward pass kept, and the allocator leaves gaps.
PEAK_OVER_KEPT = 1.4
IN_MIXED_PRECISION = 0.6  # of the bytes in fp32; norms and losses stay as they are
LIBRARIES = 1 << 30
LEAST_ESTIMATED = 64 << 20  # of weights. A smaller model fits anywhere
# Of the weights, their gradients and the optimizer's state, how many a process holds whole.
_WHOLE = {"zero1": 2, "zero2": 1, "zero3": 0, "fsdp": 0}
_BY_SPEED = ("ddp", "zero2", "fsdp")
_MOST_PROCESSES = 1024
_DOUBT = 1.25  # the estimate may be this far above the truth, so a run within it is tried


@dataclass(frozen=True)
class Footprint:
    """All sizes are in bytes."""

    weights: int
    trained: int
    largest: int  # tensor
    moments: int  # the optimizer's tensors for each weight
    averages: bool = False
    kept: float = 0  # by a forward pass, for each sample
    kept_in_blocks: float | None = None  # the same with activation checkpointing, if the model has blocks

    @classmethod
    def of(cls, model: nn.Module, config: Config) -> Self:
        sizes = [(parameter.nbytes, parameter.requires_grad) for parameter in model.parameters()]
        is_sgd = config.optim.name == "sgd" or (config.optim.name == "auto" and not pretrained_parts(model))
        trained, moments = sum(size for size, trains in sizes if trains), 1 if is_sgd else 2
        return cls(sum(size for size, _ in sizes), trained, max(sizes)[0], moments, bool(config.ema.decay))

    def state(self, backend: BackendConfig, processes: int) -> int:
        """Returns what a process holds all through the run."""
        weights, moments = (
            0 if backend.offload_params else self.weights,
            0 if backend.offload_optimizer else self.moments,
        )
        parts = [weights + self.trained * self.averages, self.trained, self.trained * moments]
        whole = _WHOLE.get(backend.strategy, len(parts))
        return sum(parts[:whole]) + sum(parts[whole:]) // (backend.shard_size or processes)

    def in_transit(self, backend: BackendConfig, processes: int) -> int:
        """Returns the buffers for what travels between processes, and a tensor or two that are read or written."""
        if backend.strategy in ("auto", "ddp"):
            return self.largest + (self.trained if processes > 1 else 0)
        bucket = min(self.trained // 8, 200_000_000)
        return 3 * self.largest + 2 * bucket

    def total(self, backend: BackendConfig, processes: int, samples: int) -> int:
        """Returns a process's peak, with a micro-batch of so many samples."""
        kept = self.kept_in_blocks if backend.activation_checkpointing and self.kept_in_blocks else self.kept
        passing = round(PEAK_OVER_KEPT * kept * samples)
        return LIBRARIES + self.state(backend, processes) + self.in_transit(backend, processes) + passing


def fitting_layout(
    config: Config,
    footprint: Footprint,
    in_blocks: Callable[[], float | None],
    processes: int,
    memory: int,
    shares_memory: bool,
) -> tuple[dict[str, Any], Footprint]:
    """Returns the keys that make the run fit, and raises if none do.

    `in_blocks` measures a sample under activation checkpointing. `shares_memory` says that the processes are on CPUs.
    """
    asked, samples = config.backend, 1 if config.train.micro_batch_size == "auto" else config.train.micro_batch_size
    if config.train.batch_size != "auto":  # processes that outnumber the micro-batches share them
        samples = min(samples, math.ceil(config.train.batch_size / processes))
    if asked.activation_checkpointing:
        footprint = replace(footprint, kept_in_blocks=in_blocks())
    for changes in _choices(config, processes) if asked.strategy == "auto" else [{}]:
        if changes.get("activation_checkpointing") and footprint.kept_in_blocks is None:
            footprint = replace(footprint, kept_in_blocks=in_blocks() or footprint.kept)
        if footprint.total(asked.model_copy(update=changes), processes, samples) <= memory:
            keys = {f"backend.{key}": value for key, value in changes.items()}
            if keys:
                chosen = " ".join(f"{key}={str(value).lower()}" for key, value in keys.items())
                log.info(f"The run would not fit a process's {memory / 1e9:.1f} GB as it is, so it takes {chosen}.")
            return keys, footprint
    if not config.run.checks or (needed := footprint.total(asked, processes, samples)) <= _DOUBT * memory:
        return {}, footprint
    footprint = replace(footprint, kept_in_blocks=footprint.kept_in_blocks or in_blocks())
    raise UserError(
        f"The run needs about {needed / 1e9:.1f} GB in each process, which has {memory / 1e9:.1f} GB. "
        f"{_what_would_fit(config, footprint, processes, memory, shares_memory)} "
        "To try all the same, set run.checks=false."
    )


def _choices(config: Config, processes: int) -> Iterator[dict[str, Any]]:
    """Yields changes to the backend's keys, the fastest first. Computing again costs more than sharding does."""
    strategies = [one for one in _BY_SPEED if not (one == "fsdp" and config.model.quantize_base)]
    if processes == 1 or config.backend.uses_cuda_graphs:
        strategies = ["ddp"]
    for more in ({}, {"activation_checkpointing": True}):
        yield from (({} if strategy == "ddp" else {"strategy": strategy}) | more for strategy in strategies)


def _what_would_fit(config: Config, footprint: Footprint, processes: int, memory: int, shares_memory: bool) -> str:
    least = config.backend.model_copy(update={"strategy": "fsdp", "shard_size": None, "activation_checkpointing": True})
    keys = "backend/fsdp backend.activation_checkpointing=true train.micro_batch_size=1"
    counts = (count for count in range(processes, _MOST_PROCESSES + 1) if footprint.total(least, count, 1) <= memory)
    ways = []
    if (count := None if config.model.quantize_base else next(counts, None)) is not None:
        each = f" that each have {memory / 1e9:.1f} GB" * (shares_memory and count > processes)
        ways.append(f"It would fit with {keys}, on {count} {'process' if count == 1 else 'processes'}{each}.")
    if config.data.modality == "text":
        smaller = "model.quantize_base=nf4" if config.lora.rank else "the config lora"
        ways.append(
            f"It needs less with {'' if config.model.quantize_base else f'{smaller}, or '}a lower text.max_tokens."
        )
    return " ".join(ways) or "Use a smaller model or smaller samples."
