"""One micro-batch on several processes, each of which takes some of its rows.

BatchNorm's statistics and the random draws are those of the whole micro-batch. So the run is the one that a single
process computes, and that process needs no smaller micro-batch for the sake of other layouts.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from functools import cache, partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch.nn import functional

from trainer.backend.batch_norm import batch_norm
from trainer.backend.convolution import can_lower, conv2d
from trainer.backend.small_maps import padding_small_maps
from trainer.config import Config
from trainer.config.plan import MicroBatch, Plan
from trainer.distributed.world import World, longest_wait
from trainer.models.shared_draws import SharedDraws
from trainer.utils.patching import replaced


class Passes:
    """Makes a training pass independent of the layout. Every process must make one."""

    def __init__(self, config: Config, plan: Plan, world: World, precision: str) -> None:
        self._plan, self._batch_norm, backend = plan, None, config.backend
        is_plain = world.device.type == "cpu" and not backend.compile
        self._lowers = is_plain and backend.convolution == "auto" and can_lower()
        self._pads_first = world.device.type == "cpu" and precision == "bf16"
        if plan.sharing:
            teams = tuple(plan.team_of(index, world.processes) for index in range(plan.micro_batches))
            groups = _groups(dist.group.WORLD, teams, longest_wait(backend))
            own = _batch_norm_over(next(one for team, one in zip(teams, groups, strict=True) if world.rank in team))
            self._batch_norm = torch.compiler.disable(own) if backend.compile else own
        elif is_plain and backend.batchnorm == "portable" and not backend.exact:
            self._batch_norm = _batch_norm_over(None)

    @contextmanager
    def running(self, micro_batch: MicroBatch) -> Iterator[None]:
        """Spans the backward pass too, in which activation checkpointing runs layers again."""
        with ExitStack() as stack:
            if self._batch_norm and (micro_batch.rows or not self._plan.sharing):
                stack.enter_context(replaced(functional, "batch_norm", self._batch_norm))
            if self._pads_first:
                stack.enter_context(padding_small_maps())
            elif self._lowers:
                stack.enter_context(replaced(functional, "conv2d", conv2d))
            if micro_batch.rows and self._plan.sharing and self._plan.sharing.draws:
                stack.enter_context(SharedDraws(micro_batch.rows, self._plan.micro_batch_size))
            yield


def _batch_norm_over(group: Any) -> Any:
    return update_wrapper(partial(batch_norm, group), batch_norm)  # PyTorch's function modes ask for its name


@cache
def _groups(_world: Any, teams: tuple[range, ...], timeout: timedelta) -> list[Any]:
    """They are apart from the world's own group, so that a layer does not wait behind the gradients' traffic."""
    return [dist.new_group(list(team), timeout=timeout) for team in teams]
