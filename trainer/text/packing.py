"""A micro-batch as a language model gets it: padded, or with its rows joined into one sequence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer.data import Batch
from trainer.tasks.named_metrics import IGNORED


class Document(NamedTuple):
    """A stretch of a packed sequence. It also attends to an earlier stretch, if it shares its start with that row."""

    start: int
    end: int
    shared_start: int = 0
    shared_length: int = 0


def arranged(batch: Batch, packs: bool, are_pairs: bool, multiple: int = 1) -> dict[str, Any]:
    """Returns the arguments of `Scoring`. `places` are the positions, in the flattened inputs, that predict `labels`.

    A packed sequence is padded to a `multiple`, as kernels that are made for each shape then see few shapes.
    """
    ids, mask = batch.inputs["input_ids"], batch.inputs["attention_mask"].bool()
    following = functional.pad(batch.targets[:, 1:], (0, 1), value=IGNORED)
    predicts, positions = following != IGNORED, torch.arange(ids.shape[1]).expand(ids.shape)
    inputs: dict[str, Any] = dict(batch.inputs)
    place_of = torch.arange(ids.numel()).view(ids.shape)
    if packs:
        is_shared = torch.zeros_like(mask)
        if are_pairs:  # the rejected side goes on from what it has in common with the chosen one
            is_shared[1::2] = ((ids[::2] == ids[1::2]) & mask[::2] & mask[1::2]).cumprod(1).bool()
        own = mask & ~is_shared
        place_of = own.flatten().cumsum(0).view(ids.shape) - 1
        place_of = torch.where(is_shared, place_of.roll(1, 0), place_of)
        ends, shared = own.sum(1).cumsum(0).tolist(), is_shared.sum(1).tolist()
        starts, padding = [0, *ends], -ends[-1] % multiple
        documents = [Document(starts[row], end, starts[max(row - 1, 0)], shared[row]) for row, end in enumerate(ends)]
        documents.append(Document(ends[-1], ends[-1] + padding))
        inputs = {
            name: functional.pad(one[own], (0, padding))[None]
            for name, one in (("input_ids", ids), ("position_ids", positions))
        }
        # With a mask, transformers does not wait for the device to find the rows by their positions.
        inputs |= {
            "attention_mask": torch.ones_like(inputs["input_ids"]),
            "documents": [tuple(one) for one in documents if one.end > one.start],
        }
    predicts[0, 0] |= ~predicts.any()  # every process must give the head a gradient
    return inputs | {"places": place_of[predicts], "labels": following[predicts], "counts": predicts.sum(1).tolist()}


def row_sums(values: Tensor, counts: list[int]) -> Tensor:
    return torch.stack([part.sum() for part in values.split(counts)])
