"""The largest micro-batch that fits a process's memory, by what a forward pass keeps."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from trainer.config import Config
from trainer.distributed.launch.placement import placement
from trainer.distributed.world import World
from trainer.engine.memory import IN_MIXED_PRECISION, LEAST_ESTIMATED, LIBRARIES, PEAK_OVER_KEPT, Footprint
from trainer.models.activation_checkpointing import checkpointing
from trainer.models.blocks import Block
from trainer.models.calling import frozen_precision
from trainer.models.probe import Trial
from trainer.utils import first_line, log, usable_memory


class Limits(NamedTuple):
    """The most samples of a micro-batch. Each is None if the whole batch fits, or if fewer would not help."""

    in_memory: int | None = None
    in_budget: int | None = None  # of bytes that a pass keeps in fp32, which depends on no layout or machine


def process_memory(world: World) -> int:
    if world.device.type == "cuda":  # other programs and resident data have taken some, and torch's cache is free
        cached = torch.cuda.memory_reserved(world.device) - torch.cuda.memory_allocated(world.device)
        return torch.cuda.mem_get_info(world.device)[0] + cached
    if world.device.type == "mps":
        return torch.mps.recommended_max_memory()
    return usable_memory() // placement().local_processes


def sample_limits(
    model: nn.Module,
    trial: Callable[[int], Trial],
    batch: int,
    config: Config,
    precision: str,
    processes: int,
    memory: int,
    budget: int,
    blocks: Sequence[Block] = (),
    scale: float = 1,
) -> Limits:
    """`trial` makes a trial of so many samples, and `batch` is the number in a step.

    The largest samples take `scale` times the memory of a trial's.
    """
    whole = cache(lambda samples: _kept_for_backward(trial(samples)))

    def kept(samples: int) -> float:
        if not blocks:
            return whole(samples)
        in_one_block = whole(samples) * max(block.share for block in blocks)  # one at a time has its activations
        with checkpointing(model, blocks):
            return _kept_for_backward(trial(samples)) + in_one_block

    footprint = Footprint.of(model, config)
    room = memory - LIBRARIES - footprint.state(config.backend, processes)
    room -= footprint.in_transit(config.backend, processes) if footprint.weights >= LEAST_ESTIMATED else 0
    factor = PEAK_OVER_KEPT * share_kept(model, precision)
    try:
        return Limits(_most_within(room / factor / scale, kept, batch), _most_within(budget / scale, whole, batch))
    except RuntimeError as error:  # torch.func, for one, refuses the hooks
        log.warning(f"The micro-batch is not fitted to memory, as the model cannot be watched: {first_line(error)}.")
        return Limits()


def _most_within(room: float, kept: Callable[[int], float], batch: int) -> int | None:
    if (of_two := kept(2)) * batch / 2 <= room or room <= 0:
        return None
    # Some of it, such as standardised weights, does not grow with the batch.
    each = (kept(4) - of_two) / 2
    return max(1, int((room - (of_two - 2 * each)) / each)) if each > 0 else None


def kept_for_a_sample(trial: Trial, blocks: Sequence[Block] = ()) -> float:
    """`trial` has two samples. Returns 0 for a model that cannot be watched."""
    try:
        whole = _kept_for_backward(trial)
        with checkpointing(trial.model, blocks):
            return (_kept_for_backward(trial) + whole * max(one.share for one in blocks) if blocks else whole) / 2
    except RuntimeError:
        return 0


def share_kept(model: nn.Module, precision: str) -> float:
    """A trial is in fp32, unless the model's frozen weights are in half precision."""
    return 1 if precision == "fp32" or frozen_precision(model) != "fp32" else IN_MIXED_PRECISION


def _kept_for_backward(trial: Trial) -> int:
    """Counts the bytes that a forward pass keeps. It misses little but dropout's masks."""
    model = trial.model
    state = {
        tensor.untyped_storage().data_ptr() for tensor in (*model.parameters(), *model.buffers()) if _is_dense(tensor)
    }
    kept: dict[int, torch.UntypedStorage] = {}

    def note(tensor: Tensor) -> Tensor:
        if _is_dense(tensor) and (storage := tensor.untyped_storage()).data_ptr() not in state:
            kept[storage.data_ptr()] = storage
        return tensor.detach()

    trial.run(torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), grad=True)
    return sum(storage.nbytes() for storage in kept.values())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested
