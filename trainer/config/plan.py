"""Epochs, intervals and batch sizes turned into whole steps, once."""

import math
from dataclasses import dataclass, replace
from typing import Any

from trainer.config import Config
from trainer.config.schema import TrainConfig
from trainer.errors import UserError

# An automatic micro-batch may leave this much of the processes' time idle before a smaller one is taken.
_TOLERATED_IDLE_SHARE = 0.15
_MOST_STEPS = 10**15
# Over fewer samples, BatchNorm's statistics are noisy.
LEAST_FOR_BATCHNORM = 8
_AUTO_STEPS_AN_EPOCH, _LEAST_AUTO_BATCH, _MOST_AUTO_BATCH = 128, 16, 1024


@dataclass(frozen=True)
class MicroBatch:
    """What one process computes in one gradient accumulation step."""

    index: int  # among the step's micro-batches
    weight: float  # on the loss, so that the mean over all processes is the mean over the step's micro-batches
    last: bool
    # Where the loss is not a mean over samples: its terms, and their number against that of the step's average one.
    count: float | None = None
    share: float = 1.0
    # Where processes share it: this one's rows, their number against the average process's, and this one's rank.
    rows: range | None = None
    size: float = 1.0
    rank: int | None = None

    @property
    def place(self) -> int:
        """Returns its number among the step's passes over all processes."""
        return self.index if self.rank is None else self.rank

    @property
    def is_padding(self) -> bool:
        """Collectives need equal work everywhere, so a process that is one short repeats one at no weight."""
        return self.weight == 0


@dataclass(frozen=True)
class Sharing:
    """How processes share a micro-batch, where the step has fewer of them than there are processes."""

    draws: bool  # the model draws random numbers
    loads_whole: bool  # each loads all rows and keeps its own, because mixup or a collator works across them


@dataclass(frozen=True)
class Plan:
    steps: int
    steps_per_epoch: int
    batch_size: int
    micro_batch_size: int
    eval_batch_size: int
    eval_every: int
    log_every: int
    save_every: int | None
    patience: int | None
    warmup_steps: int
    decay_steps: tuple[int, ...] | range
    sharing: Sharing | None = None

    @property
    def micro_batches(self) -> int:
        return self.batch_size // self.micro_batch_size

    def passes(self, processes: int) -> int:
        """Returns the number of a step's forward passes that count, over all processes."""
        return processes if self.sharing else self.micro_batches

    def team_of(self, index: int, processes: int) -> range:
        """Returns the ranks that share a micro-batch."""
        return _part_of(processes, self.micro_batches, index)

    def local_micro_batches(self, rank: int, processes: int) -> list[MicroBatch]:
        """Returns one process's part of a step, with an item for each gradient accumulation step."""
        count = self.micro_batches
        if self.sharing:
            index = next(index for index in range(count) if rank in self.team_of(index, processes))
            team = self.team_of(index, processes)
            rows = _part_of(self.micro_batch_size, len(team), team.index(rank))
            size = len(rows) * processes / self.batch_size
            return [MicroBatch(index, 1.0, last=True, share=size, rows=rows, size=size, rank=rank)]
        indices = range(rank, math.ceil(count / processes) * processes, processes)
        weight = len(indices) * processes / count
        return [
            MicroBatch(*((i, weight) if i < count else (rank % count, 0.0)), last=i == indices[-1]) for i in indices
        ]

    def evaluates_at(self, step: int) -> bool:
        return step % self.eval_every == 0 or step == self.steps

    def saves_at(self, step: int) -> bool:
        return step == self.steps or (self.save_every is not None and step % self.save_every == 0)

    def logs_at(self, step: int) -> bool:
        return step % self.log_every == 0 or self.evaluates_at(step)


def _part_of(total: int, parts: int, number: int) -> range:
    return range(number * total // parts, (number + 1) * total // parts)


def make_plan(config: Config, train_samples: int, processes: int, micro: int | None = None) -> Plan:
    """Without `micro`, an automatic micro-batch is the one for a model whose result does not depend on it."""
    train, schedule = config.train, config.schedule
    if problem := too_few_samples(train_samples, batch := batch_size_for(train, train_samples)):
        raise UserError(problem)
    per_epoch = train_samples // batch

    def whole(steps: int | None, epochs: float | None) -> int:
        return min(steps or (max(1, round(min(epochs * per_epoch, _MOST_STEPS))) if epochs else 0), _MOST_STEPS)

    if (steps := whole(train.steps, train.epochs)) == _MOST_STEPS:
        raise UserError(f"The run would take {_MOST_STEPS:.0e} steps or more. Lower train.epochs or train.steps.")
    micro = micro or _micro_batch(config, batch, processes)
    every = whole(schedule.every_steps, schedule.every_epochs)
    milestones = schedule.milestone_steps or [whole(None, epoch) for epoch in schedule.milestone_epochs or ()]
    return Plan(
        steps=steps,
        steps_per_epoch=per_epoch,
        batch_size=batch,
        micro_batch_size=micro,
        eval_batch_size=micro if config.eval.batch_size == "auto" else config.eval.batch_size,
        eval_every=whole(config.eval.every_steps, config.eval.every_epochs) or per_epoch,
        log_every=config.log.every_steps,
        save_every=whole(config.checkpoint.every_steps, config.checkpoint.every_epochs) or None,
        patience=whole(train.patience_steps, train.patience_epochs) or None,
        warmup_steps=whole(schedule.warmup_steps, schedule.warmup_epochs)
        or math.ceil((schedule.warmup_share or 0) * steps),
        decay_steps=range(every, steps, every) if every else tuple(sorted(milestones)),
    )


def batch_size_for(train: TrainConfig, samples: int) -> int:
    """auto is the largest power of two that leaves an epoch enough steps. It never follows the layout."""
    if train.batch_size != "auto":
        return train.batch_size
    size = 1 << (max(samples // _AUTO_STEPS_AN_EPOCH, _LEAST_AUTO_BATCH).bit_length() - 1)
    size, micro = min(size, _MOST_AUTO_BATCH, samples), train.micro_batch_size
    return size if micro == "auto" else max(micro, size - size % micro)


def epochs_of(config: Config, samples: int) -> float:
    return config.train.epochs or (config.train.steps or 0) * batch_size_for(config.train, samples) / samples


def for_steps(steps: int) -> dict[str, Any]:
    """Returns the changes to a config that make it run exactly so long."""
    return {"train.steps": steps, **dict.fromkeys(("train.epochs", "train.patience_epochs", "train.patience_steps"))}


def too_few_samples(samples: int, batch_size: int) -> str | None:
    problem = f"The {samples} training samples do not fill one batch of {batch_size}."
    return f"{problem} Set train.batch_size to {samples} or less." if samples < batch_size else None


def _micro_batch(config: Config, batch: int, processes: int) -> int:
    asked = config.train.micro_batch_size
    if config.backend.exact:  # nothing may follow from the layout, even if processes stand idle
        return exact_micro_batch(batch) if asked == "auto" else asked
    fitting = largest_micro_batch(batch, processes)
    if asked == "auto":
        return fitting
    if not has_work_for_all(batch, asked, processes):
        raise UserError(
            f"A batch of {batch} in micro-batches of {asked} has work for only {batch // asked} of the {processes} "
            f"processes. Set train.micro_batch_size={fitting}, or use fewer processes."
        )
    return asked


def exact_micro_batch(batch_size: int) -> int:
    """Returns an eighth of the batch, so that there is work to share out, but from 8 to 32 samples."""
    most = min(max(batch_size // 8, LEAST_FOR_BATCHNORM), 32)
    return next(size for size in range(most, 0, -1) if batch_size % size == 0)


def has_work_for_all(batch_size: int, micro_batch_size: int, processes: int) -> bool:
    """Tells whether every process has work, as far as that can be without micro-batches of one sample."""
    smaller = (size for size in range(2, micro_batch_size) if batch_size % size == 0)
    return batch_size // micro_batch_size >= processes or (micro_batch_size > 1 and not any(smaller))


def largest_micro_batch(batch_size: int, processes: int, most_samples: int | None = None) -> int:
    """Returns the largest micro-batch that keeps all the processes about equally busy."""
    if batch_size < processes:
        raise UserError(
            f"A batch of {batch_size} cannot be shared among {processes} processes. "
            "Raise train.batch_size, or use fewer processes."
        )
    fewest = math.ceil(batch_size / (most_samples or batch_size))
    counts = [count for count in range(fewest, batch_size + 1) if batch_size % count == 0]
    counts = [count for count in counts if count >= processes] or counts[-1:]
    return batch_size // min(counts, key=lambda count: max(idle_share(count, processes), _TOLERATED_IDLE_SHARE))


def without_single_samples(plan: Plan) -> Plan:
    """Returns the plan with the smallest micro-batch of more than one sample."""
    size = next(size for size in range(2, plan.batch_size + 1) if plan.batch_size % size == 0)
    return replace(plan, micro_batch_size=size, eval_batch_size=max(size, plan.eval_batch_size))


def idle_share(micro_batches: int, processes: int) -> float:
    return 1 - micro_batches / (math.ceil(micro_batches / processes) * processes)
