"""Choosing the micro-batch, so that the run is the same on any layout.

Where the result depends on it, as with BatchNorm or dropout, it follows from the model and the batch alone, and
processes that outnumber the micro-batches share them. Otherwise it follows the processes and their memory.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import nn

from trainer.backend.layout import Layout
from trainer.config import Config
from trainer.config.plan import Plan, batch_size_for, largest_micro_batch, make_plan, without_single_samples
from trainer.config.schema import TrainConfig
from trainer.distributed.world import World
from trainer.engine.batch_size import Limits, process_memory, sample_limits
from trainer.engine.splitting import SplitProbe, Splitting
from trainer.errors import UserError
from trainer.models.placeholders import is_deferred, is_placeholder
from trainer.models.probe import ModelProbe, Trial
from trainer.utils import log, some_of

# What one pass may keep for its backward pass, in fp32. Passes of half this size still fill a device.
_BUDGET, _BUDGET_ON_CUDA = 4 << 30, 8 << 30
_OF_THE_LOSS = (
    "The loss of a batch is not the mean of its parts' losses, so cutting the batch would change the step. If it is a "
    "mean over something else, pass count=. If it spans samples, use step= and batch_loss=."
)


@dataclass
class MicroBatchChoice:
    config: Config
    world: World
    layout: Layout
    probe: SplitProbe
    is_resumed: bool

    def plan(self) -> Plan:
        """Every process must call this."""
        config, processes = self.config, self.world.processes
        if config.backend.exact:
            return make_plan(config, self.probe.data.epoch_samples, processes)
        if (asked := config.train.micro_batch_size) == "auto":
            return self._automatic()
        plan = self._shared_if_needed(self._of_size(asked))
        # A resumed run keeps its micro-batch, and so does a batch that cannot be cut, even if processes stand idle.
        if plan.sharing or self.is_resumed or (self.probe.adds_up is False and plan.micro_batches == 1):
            return plan
        return make_plan(config, self.probe.data.epoch_samples, processes)  # it refuses one that leaves some no work

    def _automatic(self) -> Plan:
        config, world, batch = self.config, self.world, self._batch
        memory = min(world.all_gather(process_memory(world)))
        budget = _BUDGET_ON_CUDA if world.device.type == "cuda" else _BUDGET
        arguments = self.probe.task.model, self._trial, batch, config, self.layout.precision, world.processes
        scale = self.probe.data.largest_over_example
        limits = world.on_main(partial(sample_limits, *arguments, memory, budget, self.layout.blocks, scale))
        if limits == Limits() and world.processes == 1:
            return self._of_size(batch)
        if config.backend.sync_batchnorm or self._splitting.is_free:
            size = largest_micro_batch(batch, world.processes, limits.in_memory)
            if size != (unlimited := largest_micro_batch(batch, world.processes)):
                log.info(
                    f"A micro-batch of {unlimited} would not fit a process's {memory / 1e9:.1f} GB, so it is {size}. "
                    "To choose for yourself, set train.micro_batch_size."
                )
            return self._of_size(size)
        adds_up = self._splitting.loss_adds_up
        if not adds_up and world.processes > 1 and self.probe.adds_up is None:
            raise UserError(
                f"{_OF_THE_LOSS} Otherwise use one process, or set train.micro_batch_size to the samples that the "
                "loss should see at a time."
            )
        plan = self._shared_if_needed(
            self._of_size(largest_micro_batch(batch, 1, limits.in_budget) if adds_up else batch)
        )
        sharers = world.processes // plan.micro_batches if plan.sharing else 1
        if limits.in_memory and math.ceil(plan.micro_batch_size / sharers) > limits.in_memory:
            cause = "A smaller one would be another run, as BatchNorm, dropout and mixup depend on it."
            raise UserError(
                f"A micro-batch of {plan.micro_batch_size} would not fit a process's {memory / 1e9:.1f} GB. "
                f"{cause if adds_up else _OF_THE_LOSS} To accept a smaller one, set "
                f"train.micro_batch_size={largest_micro_batch(batch, 1, limits.in_memory)}."
            )
        return plan

    @property
    def _batch(self) -> int:
        return batch_size_for(self.config.train, self.probe.data.epoch_samples)

    def _trial(self, samples: int) -> Trial:
        return self.probe.task.trial(self.probe.data.largest_example(samples))

    def _of_size(self, size: int) -> Plan:
        return make_plan(self.config, self.probe.data.epoch_samples, 1, size)

    def _shared_if_needed(self, plan: Plan) -> Plan:
        processes = self.world.processes
        # Each needs two rows: with one, a draw for each row could not be told from one draw for all.
        has_rows = plan.micro_batch_size >= 2 * math.ceil(processes / plan.micro_batches)
        if plan.micro_batches >= processes or not has_rows or self.config.backend.sync_batchnorm:
            return plan
        if self.config.train.batch_tokens:  # its micro-batches have no fixed rows to share out
            return plan
        return replace(plan, sharing=self._splitting.sharing)

    @cached_property
    def _splitting(self) -> Splitting:
        """All processes measure where they have the weights, because the user's code may call a collective."""
        model = self.probe.task.model
        has_weights = is_deferred(model) or not any(map(is_placeholder, model.parameters()))
        found = self.world.broadcast(self.probe.measure() if has_weights else None)
        assert found
        return found


def plan_for_batchnorm(plan: Plan, train: TrainConfig, model: nn.Module, probe: ModelProbe) -> Plan:
    names = [name for name, m in model.named_modules() if m in probe.flat_norms and m.training >= model.training]
    if names and (train.micro_batch_size == 1 or train.batch_size == 1):
        raise UserError(
            f"BatchNorm cannot train on one sample in {some_of(names, 3)}. "
            "Set train.batch_size and train.micro_batch_size to 2 or more."
        )
    return without_single_samples(plan) if names else plan
