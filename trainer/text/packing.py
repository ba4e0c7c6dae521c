"""A micro-batch as a language model gets it: padded, or with its rows joined into one sequence."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer.data import Batch
from trainer.tasks.named_metrics import IGNORED

_LEAST_SHARED = 8  # tokens. Fewer would not repay the mask that a row then needs


class Document(NamedTuple):
    """A row's own stretch of a packed sequence. If the row begins as an earlier one does, that start is not in it."""

    length: int
    earlier: int = 0  # the number of that row
    shared: int = 0  # the tokens that they have in common


def arranged(batch: Batch, packs: bool, multiple: int = 1, least_shared: int = _LEAST_SHARED) -> dict[str, Any]:
    """Returns the arguments of `Scoring`. `places` are the positions, in the flattened inputs, that predict `labels`.

    A packed sequence is padded to a `multiple`, as kernels that are made for each shape then see few shapes.
    """
    ids, mask = batch.inputs["input_ids"], batch.inputs["attention_mask"].bool()
    following = functional.pad(batch.targets[:, 1:], (0, 1), value=IGNORED)
    predicts, positions = following != IGNORED, torch.arange(ids.shape[1]).expand(ids.shape)
    inputs: dict[str, Any] = dict(batch.inputs)
    place_of = torch.arange(ids.numel()).view(ids.shape)
    if packs:
        documents = _documents(ids, mask, least_shared)
        own = mask & (positions >= torch.tensor([one.shared for one in documents])[:, None])
        place_of = own.flatten().cumsum(0).view(ids.shape) - 1
        for row, one in enumerate(documents):
            place_of[row, : one.shared] = place_of[one.earlier, : one.shared].clone()
        padding = -int(own.sum()) % multiple
        documents += [Document(padding)] if padding else []
        inputs = {
            name: functional.pad(one[own], (0, padding))[None]
            for name, one in (("input_ids", ids), ("position_ids", positions))
        }
        # With a mask, transformers does not wait for the device to find the rows by their positions.
        inputs |= {
            "attention_mask": torch.ones_like(inputs["input_ids"]),
            "documents": list(map(tuple, documents)),
        }
    predicts[0, 0] |= ~predicts.any()  # every process must give the head a gradient
    return inputs | {"places": place_of[predicts], "labels": following[predicts], "counts": predicts.sum(1).tolist()}


def _documents(ids: Tensor, mask: Tensor, least_shared: int) -> list[Document]:
    """A row goes on from the one before it, as a rejected answer does, or from the first, as after a system prompt."""
    lengths, rows = mask.sum(1), torch.arange(len(ids))
    candidates = torch.stack([(rows - 1).clamp(min=0), torch.zeros_like(rows)])
    common, which = ((ids == ids[candidates]) & mask & mask[candidates]).cumprod(2).sum(2).max(0)
    common = common.minimum(lengths - 1) * (rows > 0)
    shared = common * (common >= least_shared)
    return list(map(Document, (lengths - shared).tolist(), candidates[which, rows].tolist(), shared.tolist()))


def row_sums(values: Tensor, counts: list[int]) -> Tensor:
    return torch.stack([part.sum() for part in values.split(counts)])
