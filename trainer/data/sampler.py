"""Which samples go into which micro-batch."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trainer.config import Config
from trainer.config.plan import MicroBatch, Plan, batch_size_for
from trainer.errors import UserError
from trainer.utils.seeding import Stream, derive, permutation


class Request(NamedTuple):
    """The samples of one micro-batch, and where in the run it stands."""

    epoch: int
    indices: np.ndarray
    # What each sample's augmentation follows from. It is the index, except for a second use within an epoch.
    uses: np.ndarray | None = None
    step: int = 0
    micro_batch: int = 0
    done: float = 0.0  # the share of the run's steps that came before
    comes_again: bool = False  # the run has a whole later epoch

    @property
    def keys(self) -> np.ndarray:
        return self.indices if self.uses is None else self.uses


class Sampler(ABC):
    """A function of the seed and the step, so that any layout draws the same samples and a resume needs no state."""

    samples: int

    @abstractmethod
    def epoch_order(self, epoch: int) -> np.ndarray | range:
        """`samples` numbers, no two alike. Each is a sample's index plus `samples` times its earlier uses."""

    def micro_batches_of(self, uses: np.ndarray | range, plan: Plan) -> np.ndarray:
        """Cuts one step's samples into a row for each micro-batch."""
        return np.reshape(uses, (plan.micro_batches, -1))

    def requests(self, plan: Plan, micro_batches: Sequence[MicroBatch], start: int = 0) -> Iterator[Request]:
        """Yields one process's micro-batches, from step `start` to the end of the run."""
        ordered: int | None = None
        for step in range(start, plan.steps):
            epoch, position = divmod(step, plan.steps_per_epoch)
            if epoch != ordered:
                ordered, uses = epoch, self.epoch_order(epoch)
                comes_again = plan.steps >= (epoch + 2) * plan.steps_per_epoch
            parts = self.micro_batches_of(uses[position * plan.batch_size : (position + 1) * plan.batch_size], plan)
            for micro_batch in micro_batches:
                own = parts[micro_batch.index]
                if (rows := micro_batch.rows) and not (plan.sharing and plan.sharing.loads_whole):
                    own = own[rows.start : rows.stop]
                yield Request(epoch, own % self.samples, own, step, micro_batch.index, step / plan.steps, comes_again)


class ShuffledSampler(Sampler):
    def __init__(self, seed: int, samples: int) -> None:
        self.seed, self.samples = seed, samples

    def epoch_order(self, epoch: int) -> np.ndarray:
        return permutation(derive(self.seed, Stream.ORDER, epoch), self.samples)


class BalancedSampler(Sampler):
    """Each class fills the same share of an epoch, to within one sample.

    A class goes through all its samples before it repeats one, and goes on where the epoch before left off.
    """

    def __init__(self, seed: int, labels: np.ndarray) -> None:
        self.seed, self.samples = seed, len(labels)
        by_class = np.split(np.argsort(labels, kind="stable"), np.cumsum(np.bincount(labels))[:-1])
        self._members = [members for members in by_class if len(members)]

    def epoch_order(self, epoch: int) -> np.ndarray:
        classes, parts = len(self._members), []
        for number, members in enumerate(self._members):
            # The classes take turns through the whole run, so this is how many turns this one has had.
            first, end = (-((number - at * self.samples) // classes) for at in (epoch, epoch + 1))
            cycle = members[permutation(derive(self.seed, Stream.BALANCE, number), len(members))]
            turns = np.arange(end - first)
            parts.append(cycle[(first + turns) % len(members)] + turns // len(members) * self.samples)
        return np.concatenate(parts)[permutation(derive(self.seed, Stream.ORDER, epoch), self.samples)]


class MixSampler(Sampler):
    """Each source fills its share of an epoch, to within one sample, and repeats none before it has given all."""

    def __init__(self, seed: int, sources: np.ndarray, weights: Sequence[float]) -> None:
        self.seed, self.samples = seed, len(sources)
        self._members = [np.flatnonzero(sources == number) for number in range(len(weights))]
        self._counts = np.diff(np.round(np.cumsum([0, *weights]) / sum(weights) * self.samples)).astype(np.int64)

    def epoch_order(self, epoch: int) -> np.ndarray:
        parts = []
        for number, (members, count) in enumerate(zip(self._members, self._counts, strict=True)):
            cycle, turns = (
                members[permutation(derive(self.seed, Stream.BALANCE, number), len(members))],
                np.arange(count),
            )
            parts.append(cycle[(epoch * count + turns) % len(members)] + turns // len(members) * self.samples)
        return np.concatenate(parts)[permutation(derive(self.seed, Stream.ORDER, epoch), self.samples)]


class RepeatedSampler(Sampler):
    """Repeated augmentation (Hoffer et al., 2020). An epoch keeps its length, and so draws on fewer samples.

    A sample's copies are spread evenly over its batch, so that mixup and BatchNorm do not meet them side by side.
    """

    def __init__(self, base: Sampler, repeats: int, batch_size: int) -> None:
        if repeats > batch_size:
            raise UserError(f"train.repeats is {repeats}, and a batch has only {batch_size} samples. Lower it.")
        self.samples, self._base, self._repeats, self._batch_size = base.samples, base, repeats, batch_size

    def epoch_order(self, epoch: int) -> np.ndarray:
        places = np.arange(self.samples)
        drawn, copy = np.divmod(places, self._repeats)
        earlier, index = np.divmod(np.asarray(self._base.epoch_order(epoch))[drawn], self.samples)
        uses = index + self.samples * (earlier * self._repeats + copy)
        return uses[np.lexsort((copy, places // self._batch_size))]


class ShardSampler(Sampler):
    """An order in which a batch draws on few shards, and each of its positions on one shard at a time.

    The shuffled shards, each shuffled within, are laid end to end and cut into a lane for each run of a batch's
    positions. A process reads only the lanes of its own micro-batches. Every other lane runs backwards, so that
    a shard which two lanes share is read by both at the same time, and is fetched once.
    """

    def __init__(self, seed: int, counts: np.ndarray, batch_size: int, lanes: int) -> None:
        self.seed, self.samples, self._counts, self._batch_size = seed, int(counts.sum()), counts, batch_size
        self.edges = np.arange(min(lanes, batch_size) + 1) * batch_size // min(lanes, batch_size)

    def epoch_order(self, epoch: int) -> np.ndarray:
        starts, steps = np.cumsum(self._counts) - self._counts, self.samples // self._batch_size
        shards = permutation(derive(self.seed, Stream.ORDER, epoch), len(starts)).tolist()
        within = (permutation(derive(self.seed, Stream.WITHIN_SHARD, epoch, one), self._counts[one]) for one in shards)
        order = np.concatenate([starts[one] + own for one, own in zip(shards, within, strict=True)])
        lanes = np.split(order[: steps * self._batch_size], self.edges[1:-1] * steps)
        by_step = [lane[:: -1 if number % 2 else 1].reshape(steps, -1) for number, lane in enumerate(lanes) if steps]
        return np.concatenate([np.hstack(by_step).ravel(), order[steps * self._batch_size :]]) if steps else order


def make_sampler(config: Config, samples: int, labels: np.ndarray | None) -> Sampler:
    train = config.train
    sampler: Sampler = ShuffledSampler(config.seed, samples)
    if train.sampling == "balanced":
        sampler = BalancedSampler(config.seed, known_labels(labels, "train.sampling=balanced"))
    return RepeatedSampler(sampler, train.repeats, batch_size_for(train, samples)) if train.repeats > 1 else sampler


def known_labels(labels: np.ndarray | None, key: str) -> np.ndarray:
    if labels is None:
        raise UserError(f"{key} needs the labels. Give train_data a `targets` list, with a class index a sample.")
    if labels.ndim > 1:
        raise UserError(
            f"{key} needs one class for each sample. Remove it, and weight in a loss of your own (train.loss)."
        )
    return labels


def eval_requests(samples: int, batch_size: int, rank: int, processes: int) -> list[tuple[Request, bool]]:
    """Returns one process's batches, each with whether it counts.

    The batches are split the same way for any number of processes. Sharded weights need the same number of
    forward passes everywhere, so a process with none left repeats the first batch, which does not count again.
    """
    batches = math.ceil(samples / batch_size)
    requests = []
    for batch in range(rank, math.ceil(batches / processes) * processes, processes):
        first = batch * batch_size if batch < batches else 0
        requests.append((Request(0, np.arange(first, min(first + batch_size, samples))), batch < batches))
    return requests
