"""Batches of tokenized rows. They are read from the mapped cache, which is too quick to need workers."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data import Batch, Request, to_device
from trainer.tasks.named_metrics import IGNORED
from trainer.text.encoding import FLAG
from trainer.text.records import TokenRecords


def padded(rows: Sequence[np.ndarray], pad: int) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the model's inputs, padded on the right, and each token's flag."""
    lengths = np.array(list(map(len, rows)))
    mask = np.arange(lengths.max()) < lengths[:, None]
    tokens = np.full(mask.shape, pad, np.uint32)
    tokens[mask] = np.concatenate(rows)
    inputs = {"input_ids": (tokens & ~FLAG).astype(np.int64), "attention_mask": mask.astype(np.int64)}
    return {name: torch.from_numpy(values) for name, values in inputs.items()}, torch.from_numpy(tokens >= FLAG)


def to_classify(rows: Sequence[np.ndarray], pad: int, has_types: bool) -> dict[str, Tensor]:
    inputs, is_second = padded(rows, pad)
    return inputs | {"token_type_ids": is_second.long()} if has_types else inputs


@dataclass
class TextLoader:
    """A pair is two rows of its batch, the chosen side first."""

    records: TokenRecords
    pad: int
    has_types: bool
    device: torch.device
    weights: Sequence[float] = ()  # of a mix's sources
    unreadable: dict[str, str] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.records)

    def fingerprint(self) -> str:
        return "".join([self.records.fingerprint, *(f" {one / sum(self.weights):.6g}" for one in self.weights)])

    def batches(self, requests: Iterable[Request], prefetch: bool = True) -> Generator[Batch, None, None]:
        for request in requests:
            yield self.batch(request.indices)

    def batch(self, indices: np.ndarray, most: int | None = None) -> Batch:
        """With `most`, a row has only so many tokens, around the first that trains."""
        # A step of few long rows leaves some micro-batches none, and each must still make a pass.
        rows = [side for index in indices for side in self.records.row(index)]
        rows = rows or [side[:2] & ~FLAG for side in self.records.row(0)]
        targets: Any
        if self.records.has_labels:
            inputs = to_classify([row[:most] for row in rows], self.pad, self.has_types)
            labels = torch.from_numpy(self.records.labels[indices])
            targets = labels.float() if labels.ndim > 1 else labels
        else:
            inputs, trains = padded([_around_the_answer(row, most) for row in rows] if most else rows, self.pad)
            targets = inputs["input_ids"].masked_fill(~trains, IGNORED)
        batch = Batch(inputs, targets)
        return (
            batch
            if self.device.type == "cpu"
            else Batch(to_device(inputs, self.device), to_device(targets, self.device), batch)
        )


def _around_the_answer(row: np.ndarray, most: int) -> np.ndarray:
    start = max(0, min(int(np.argmax(row >= FLAG)) - most // 2, len(row) - most))
    return row[start : start + most]
