"""What a run knows of its data, of whatever kind it is."""

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import tee
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch

from trainer.config.plan import MicroBatch, Plan
from trainer.data.loader import Batch, Loader
from trainer.data.sampler import Request, Sampler
from trainer.data.targets import Target

if TYPE_CHECKING:
    from PIL import Image


class LabelledSamples(Protocol):
    """Samples that a report can name and show."""

    classes: list[str]
    labels: np.ndarray

    def name(self, index: int) -> str: ...

    def thumbnail(self, index: int) -> "Image.Image | None": ...

    def excerpt(self, index: int) -> str: ...


class LazySplit(NamedTuple):
    """A split that was not screened."""

    met: dict[str, str]  # its loader adds the name and reason of each unreadable sample
    most: int


@dataclass(frozen=True, kw_only=True)
class DataModule:
    train: Loader
    val: Loader | None
    named_val: Mapping[str, Loader] = field(default_factory=dict)  # in place of `val`
    test: Loader | None = None
    sampler: Sampler
    classes: list[str] | None
    labels: np.ndarray | None  # of the training samples
    target: Target | None = None  # the kind of labels, which is not known of the user's own datasets
    rate_names: tuple[str, ...] = ("samples_per_second",)  # what the log calls the speed
    description: str
    notes: tuple[str, ...] = ()  # more lines for the log
    name_of: Callable[[int], str | None] = lambda _index: None
    val_samples: LabelledSamples | None = None
    left_out: list[dict[str, str]] = field(default_factory=list)  # the unreadable samples
    # For the summary: how many samples of each other split are training samples too. None if that is not known.
    overlap: dict[str, int | None] = field(default_factory=dict)
    counted: dict[str, Any] = field(default_factory=dict)  # more for the summary
    lazy: Mapping[str, LazySplit] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)  # what the keys left on auto came to
    preprocessing: dict[str, Any] | None = None  # stored with the weights. None for the user's own datasets
    split: dict[str, Any] | None = None  # stored likewise: which samples train, and which are held out
    finish: Callable[[], None] | None = None  # is called once on each node, after a finished run
    mixes: bool = False  # a batch's samples are mixed with each other, as by mixup
    is_stream: bool = False
    has_mappings: bool = False  # its batches are a model's keyword arguments, and not pairs
    pads: bool = False  # a sample's shape in a batch depends on the others
    largest_over_example: float = 1.0  # the memory of the largest sample, against one of `largest_example`
    tokens_a_sample: float = 0  # on average, if they are text
    planned: dict[str, Any] = field(default_factory=dict)  # the keys of the plan that the data settles

    @property
    def epoch_samples(self) -> int:
        """Returns the number of samples that the plan divides into an epoch's steps."""
        return len(self.train)

    @property
    def val_sets(self) -> dict[str, Loader]:
        """Returns the validation loaders, by what their metrics' names begin with."""
        return {"": self.val} if self.val else {f"{name}/": loader for name, loader in self.named_val.items()}

    def batch_of(self, indices: np.ndarray, done: float = 0) -> Batch:
        request = Request(0, indices if self.is_stream else indices % len(self.train), done=done)
        with closing(self.train.batches([request], prefetch=False)) as batches:
            return next(batches)

    def training_batches(
        self, plan: Plan, micro_batches: Sequence[MicroBatch], start: int
    ) -> Generator[Batch, None, None]:
        """Yields one process's micro-batches from step `start` on. Close the generator to end its workers."""
        requests, ahead = tee(self.sampler.requests(plan, micro_batches, start))
        with closing(self.train.batches(ahead)) as batches:
            for batch, request in zip(batches, requests, strict=False):
                yield replace(batch, indices=request.indices)

    def spread(self, samples: int) -> np.ndarray:
        """Returns the indices of so many samples from all over the set. A stream gives its first ones."""
        return np.arange(samples) * (1 if self.is_stream else max(1, len(self.train) // samples))

    def sample(self, most: int) -> Any:
        """Returns the inputs of the run's first samples, which unlike the set's first are of many classes."""
        return self.batch_of(np.asarray(self.sampler.epoch_order(0)[:most])).inputs

    def example(self, samples: int, done: float = 0) -> Batch:
        """Returns the first samples, as they are when this share of the run is done. Their labels are not mixed."""
        batch = self.batch_of(np.arange(samples), done)
        if self.target is None or self.labels is None:
            return batch
        labels = torch.tensor(self.labels[np.arange(samples) % len(self.labels)])
        return Batch(batch.inputs, labels.float() if labels.ndim > 1 else labels)

    def examples(self, samples: int) -> list[Batch]:
        """Returns a batch of the size that the model is built for, and then one of each that training changes to."""
        return [self.example(samples)]

    def largest_example(self, samples: int) -> Batch:
        return self.example(samples)
