"""Samplers that go by the rows' tokens, so that the processes of a step have about equal work."""

import math
from collections.abc import Iterator, Sequence
from itertools import count, islice, pairwise

import numpy as np

from trainer.config.plan import MicroBatch, Plan
from trainer.data.sampler import Request, Sampler


class EvenTokens(Sampler):
    """Takes another sampler's steps, and deals each one's rows out to its micro-batches."""

    def __init__(self, base: Sampler, lengths: np.ndarray) -> None:
        self.samples, self._base, self._lengths = base.samples, base, lengths

    def epoch_order(self, epoch: int) -> np.ndarray | range:
        return self._base.epoch_order(epoch)

    def micro_batches_of(self, uses: np.ndarray | range, plan: Plan) -> np.ndarray:
        """In each round, the longest row that is left goes to the micro-batch with the fewest tokens."""
        if 1 in (plan.micro_batches, plan.micro_batch_size):
            return super().micro_batches_of(uses, plan)
        lengths = self._lengths[np.asarray(uses) % self.samples].astype(np.int64)
        rounds, tokens = (
            np.argsort(-lengths, kind="stable").reshape(-1, plan.micro_batches),
            np.zeros(plan.micro_batches),
        )
        for dealt in rounds:
            dealt[np.argsort(tokens, kind="stable")] = dealt.copy()
            tokens += lengths[dealt]
        return np.asarray(uses)[rounds.T]


class TokenSteps(Sampler):
    """Cuts each epoch of another sampler into runs of whole rows, and each run into parts of about equal tokens."""

    def __init__(self, base: Sampler, lengths: np.ndarray, most_tokens: int) -> None:
        self.samples, self._base, self._lengths, self._most = base.samples, base, lengths, most_tokens

    def epoch_order(self, epoch: int) -> np.ndarray:
        return np.asarray(self._base.epoch_order(epoch))

    def steps_in(self, epochs: float) -> int:
        counts = [len(self._cut(epoch)[2]) - 1 for epoch in range(math.ceil(epochs))]
        return max(1, sum(counts[:-1]) + round(counts[-1] * (epochs - len(counts) + 1)))

    def requests(self, plan: Plan, micro_batches: Sequence[MicroBatch], start: int = 0) -> Iterator[Request]:
        for step, (epoch, uses, before) in islice(enumerate(self._steps()), start, plan.steps):
            middles = (before[:-1] + before[1:] - 2 * before[0]) * plan.micro_batches // (2 * (before[-1] - before[0]))
            for micro_batch in micro_batches:
                own = uses[middles == micro_batch.index]
                yield Request(epoch, own % self.samples, own, step, micro_batch.index, step / plan.steps)

    def _steps(self) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        for epoch in count():
            uses, before, edges = self._cut(epoch)
            yield from ((epoch, uses[first:end], before[first : end + 1]) for first, end in pairwise(edges))

    def _cut(self, epoch: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
        """Returns the epoch's rows, the tokens before each, and the rows at which its steps begin and end."""
        uses = self.epoch_order(epoch)
        before, edges = np.concatenate([[0], np.cumsum(self._lengths[uses % self.samples], dtype=np.int64)]), [0]
        while edges[-1] < len(uses):
            edges.append(int(np.searchsorted(before, before[edges[-1]] + self._most, side="right")) - 1)
        return uses, before, edges
