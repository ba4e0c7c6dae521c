"""What a run knows of its data, of whatever kind it is."""

from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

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


class LazySplit(NamedTuple):
    """One that was not screened."""

    met: dict[str, str]  # its loader adds the name and reason of each unreadable sample
    most: int


@dataclass(frozen=True)
class Inherited:
    """What is recorded of the run that this one resumes, or whose weights it starts from."""

    split: dict[str, Any] | None = None
    preprocessing: dict[str, Any] | None = None
    target: dict[str, Any] | None = None
    classes: list[str] | None = None


@dataclass(frozen=True, kw_only=True)
class DataModule:
    train: Loader
    val: Loader | None
    named_val: Mapping[str, Loader] = field(default_factory=dict)  # in place of `val`
    test: Loader | None = None
    sampler: Sampler
    classes: list[str] | None
    labels: np.ndarray | None  # of the training samples
    target: Target = field(default_factory=Target)
    description: str
    notes: tuple[str, ...] = ()  # more lines for the log
    val_samples: LabelledSamples | None = None
    left_out: list[dict[str, str]] = field(default_factory=list)  # the unreadable samples
    # For the summary: how many samples of each other split are training samples too. None if that is not known.
    overlap: dict[str, int | None] = field(default_factory=dict)
    lazy: Mapping[str, LazySplit] = field(default_factory=dict)
    resolved: dict[str, Any] = field(default_factory=dict)  # what the keys left on auto came to
    preprocessing: dict[str, Any] | None = None  # stored with the weights. None for the user's own datasets
    split: dict[str, Any] | None = None  # stored likewise: which samples train, and which are held out
    finish: Callable[[], None] | None = None  # is called once on each node, after a finished run
    is_stream: bool = False
    has_mappings: bool = False  # its batches are a model's keyword arguments, and not pairs

    @property
    def val_sets(self) -> dict[str, Loader]:
        """By what a metric's name begins with."""
        return {"": self.val} if self.val else {f"{name}/": loader for name, loader in self.named_val.items()}

    @property
    def rate_names(self) -> tuple[str, ...]:
        """What the log calls the speed. The first release called it images for any dataset of pairs."""
        if self.preprocessing:
            return ("images_per_second",)
        return ("samples_per_second", "images_per_second")[: 1 if self.has_mappings or self.is_stream else 2]

    def batch_of(self, indices: np.ndarray, done: float = 0) -> Batch:
        request = Request(0, indices if self.is_stream else indices % len(self.train), done=done)
        with closing(self.train.batches([request], prefetch=False)) as batches:
            return next(batches)

    def example(self, samples: int, done: float = 0) -> Any:
        """The inputs of the first samples, as they are when this share of the run is done."""
        return self.batch_of(np.arange(samples), done).inputs

    def sample(self, most: int) -> Any:
        """The inputs of the run's first samples, which unlike the set's first are of many classes."""
        return self.batch_of(np.asarray(self.sampler.epoch_order(0)[:most])).inputs

    def examples(self, samples: int) -> list[Any]:
        """Inputs of the size that the model is built for, and then of each size that training changes to."""
        return [self.example(samples)]

    def largest_example(self, samples: int) -> Any:
        return self.example(samples)
