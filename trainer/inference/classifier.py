"""A trained model with its classes and its preprocessing: what `trainer.load` gives."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from trainer.data import to_device
from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.inference.predicting import Prediction, stream_predictions
from trainer.modality import Modality, Preprocessor
from trainer.models.calling import autocast, logits_of
from trainer.utils import some_of


class _Predicting:
    members: list["Classifier"]

    def predict(self, images: Any, top_k: int = 1, batch_size: int = 64, embeddings: bool = False) -> list[Prediction]:
        """Returns one prediction for each sample, in order. One that cannot be read gets an `error`.

        Args:
            images: A sample or several. An image is a path, a folder, a pattern, bytes, a PIL image or an array.
                A text is a string, a pair of them, or the path of a file with texts.
            top_k: How many of the likeliest labels each gets.
            batch_size: How many are computed at a time.
            embeddings: Whether each also gets what the model's head is given.
        """
        return list(self.stream(images, top_k, batch_size, embeddings))

    def stream(
        self, images: Any, top_k: int = 1, batch_size: int = 64, embeddings: bool = False
    ) -> Iterator[Prediction]:
        """Yields what `predict` returns, with two batches in memory at most."""
        return stream_predictions(self.members, images, top_k, batch_size, embeddings)


@dataclass
class Classifier(_Predicting):
    model: nn.Module | Callable[..., Tensor]
    """A module in eval mode, or an exported file's runtime."""
    classes: list[str] | None
    """In the order of the scores. None, like `preprocessing`, after training on your own datasets."""
    preprocessing: Preprocessor | None
    origin: str
    modality: Modality
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    precision: str = "fp32"
    target: Target = field(default_factory=Target)
    """Its `kind` is multiclass, multilabel or regression."""
    tta: bool | str = False
    """As `eval.tta`, for `predict`."""

    @property
    def members(self) -> list["Classifier"]:  # type: ignore[override]
        return [self]

    def __call__(self, inputs: Tensor | Mapping[str, Tensor]) -> Tensor:
        """Returns the logits of a batch that is already preprocessed, or a regression's values."""
        with torch.no_grad(), autocast(self.device, self.precision):
            if isinstance(inputs, Mapping):
                return logits_of(self.model(**to_device(inputs, self.device))).float()
            return logits_of(self.model(inputs.to(self.device, memory_format=torch.contiguous_format))).float()

    def described(self) -> tuple[list[str], Preprocessor]:
        if not (self.classes and self.preprocessing):
            raise UserError(
                f"{self.origin} records no classes and preprocessing, as a run on data.source does. In Python, "
                "prepare the inputs as in training, and call trainer.load(run).model on them."
            )
        return self.classes, self.preprocessing

    def preprocess(self, image: Any) -> Any:
        """Returns one sample as the model takes it. An image is then channels x height x width, and normalised."""
        preprocessor = self.described()[1]
        batch = preprocessor.batch(self.modality.prepared(image, [preprocessor]), self.device)
        return tree_map_only(Tensor, lambda rows: rows[0], batch)


@dataclass
class Ensemble(_Predicting):
    """The mean of several classifiers' probabilities or values. Each keeps its own preprocessing."""

    members: list[Classifier]

    def __post_init__(self) -> None:
        first = self.members[0]
        self.classes, self.target = first.described()[0], first.target
        for other in self.members[1:]:
            if other.target.kind != first.target.kind or sorted(other.described()[0]) != sorted(self.classes):
                raise UserError(
                    f"{first.origin} and {other.origin} cannot be averaged: one is {first.target.kind} with "
                    f"{some_of(self.classes)}, and the other {other.target.kind} with {some_of(other.described()[0])}. "
                    "Name runs of one task."
                )
