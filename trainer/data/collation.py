"""From a list of the user's samples to a model's inputs and the targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch.utils.data import default_collate

from trainer.errors import UserError
from trainer.models.calling import described
from trainer.utils import first_line

# Takes a list of samples, and gives (inputs, targets) or a mapping.
Collate: TypeAlias = Callable[[list[Any]], Any]

_LABELS = ("labels", "label")
_FOR_COLLATORS = (*_LABELS, "label_ids", "special_tokens_mask", "offset_mapping", "seq_lengths")


@dataclass(frozen=True)
class Collation:
    collate: Collate | None = None
    loss: str = "default"  # or "model", "given", or "step", which gets each batch whole
    arguments: set[str] | None = None  # those that the model takes, if that is known

    def unused_columns(self, sample: Any) -> list[str]:
        """The user's own collate function gets every column."""
        is_ours = self.collate is None or getattr(self.collate, "__module__", "").startswith("transformers.")
        if not (isinstance(sample, Mapping) and is_ours and self.arguments):
            return []
        return [name for name in sample if name not in (*self.arguments, *_FOR_COLLATORS)]

    def __call__(self, samples: list[Any]) -> tuple[Any, Any]:
        return self.split(self.collated(samples))

    def collated(self, samples: list[Any]) -> Any:
        if unused := self.unused_columns(samples[0]):
            samples = [{name: value for name, value in row.items() if name not in unused} for row in samples]
        return self.collate(samples) if self.collate else _stacked(samples)

    def split(self, batch: Any) -> tuple[Any, Any]:
        if self.loss == "step":
            return dict(batch) if _hides_tensors(batch) else batch, None
        if isinstance(batch, Mapping):
            return self._split_mapping(dict(batch))
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise UserError(
                f"A batch is {described(batch)}. A sample must be a pair, (inputs, target), or a dict of the model's "
                "arguments. Put several inputs into a tuple, or pass collate= a function that makes either."
            )
        inputs, targets = (dict(part) if _hides_tensors(part) else part for part in batch)
        return (inputs, targets) if self.loss == "model" else inputs, targets

    def _split_mapping(self, batch: dict[str, Any]) -> tuple[Any, Any]:
        name = next((name for name in _LABELS if name in batch), None)
        if name is None:
            if self.loss == "given":
                raise UserError(f"A batch is {described(batch)}, and your loss needs targets. Name that column labels.")
            return batch, dict(batch)
        targets = batch.pop(name)
        taken = name if self.arguments is None else next((key for key in _LABELS if key in self.arguments), None)
        if taken and self.loss != "given":
            batch[taken] = targets
        return batch, targets


def _hides_tensors(value: Any) -> bool:
    """As transformers' BatchEncoding does, from torch's walk through containers."""
    return isinstance(value, Mapping) and not isinstance(value, dict)


def _stacked(samples: list[Any]) -> Any:
    try:
        if not isinstance(samples[0], Mapping):
            return default_collate(samples)
        # PyTorch's own would turn a column of lists on its side.
        return {name: default_collate([_as_tensor(row[name]) for row in samples]) for name in samples[0]}
    except (RuntimeError, TypeError, KeyError) as error:
        raise UserError(
            f"Samples such as {described(samples[0])} cannot be stacked: {first_line(error)}. Pass collate= a "
            "function that pads or lists them, such as transformers' DataCollatorWithPadding."
        ) from None


def _as_tensor(value: Any) -> Any:
    with_numbers = value
    while isinstance(with_numbers, list) and with_numbers:
        with_numbers = with_numbers[0]
    return torch.tensor(value) if isinstance(with_numbers, int | float) else value
