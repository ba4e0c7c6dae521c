"""From samples to predictions, by one model or as the average of several."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data.unreadable import UnreadableError
from trainer.errors import RunError, UserError
from trainer.models.embeddings import capturing_embeddings
from trainer.tasks.answer_table import THRESHOLD
from trainer.utils import usable_cores

if TYPE_CHECKING:
    from trainer.inference.classifier import Classifier


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for a sample that was not given by its path."""
    top: list[tuple[str, float]]
    """Labels with their probabilities, the likeliest first. Empty if there is an error."""
    error: str | None = None
    """Why the sample cannot be read."""
    labels: list[str] | None = None
    """Of a multi-label task: all whose probability is above a half."""
    values: dict[str, float] | None = None
    """Of a regression, by name and in their own units."""
    scores: np.ndarray | None = field(default=None, compare=False, repr=False)
    """The probability of each class, or each value."""
    embedding: np.ndarray | None = field(default=None, compare=False, repr=False)
    """What the model's head gets, if it was asked for."""

    @property
    def label(self) -> str | None:
        return self.top[0][0] if self.top else None

    @property
    def probability(self) -> float | None:
        return self.top[0][1] if self.top else None


def stream_predictions(
    members: Sequence["Classifier"], samples: Any, top_k: int, batch_size: int, embeds: bool
) -> Iterator[Prediction]:
    preprocessings = [member.described()[1] for member in members]
    if top_k < 1 or batch_size < 1:
        raise UserError("top_k and batch_size must be 1 or more.")
    if embeds and (len(members) > 1 or not isinstance(members[0].model, nn.Module)):
        raise UserError("Embeddings come from the layers of one model. Name one run or fold, and no export.")
    each, prepare = members[0].modality.find_inputs(samples), members[0].modality.prepared
    with ThreadPoolExecutor(usable_cores()) as pool:

        def start() -> list[tuple[Any, Future[list[Tensor]]]]:
            return [(path, pool.submit(prepare, one, preprocessings)) for path, one in islice(each, batch_size)]

        batch = start()
        while batch:
            following = start()
            yield from _predict_batch(members, batch, top_k, embeds)
            batch = following


def _predict_batch(
    members: Sequence["Classifier"], batch: list[tuple[Any, Future[list[Tensor]]]], top_k: int, embeds: bool
) -> Iterator[Prediction]:
    classes, kind = members[0].described()[0], members[0].target.kind
    readable = [task.result() for _, task in batch if not isinstance(task.exception(), UnreadableError)]
    scores, embeddings = torch.zeros(0, len(classes)), []
    if readable:
        with ExitStack() as stack:
            passes = stack.enter_context(capturing_embeddings(members[0].model, len(classes))) if embeds else []
            scores = torch.stack([_scores(one, [own[n] for own in readable], classes) for n, one in enumerate(members)])
        scores, embeddings = scores.mean(0), list(torch.stack(passes).mean(0).cpu().numpy()) if embeds else []
    best = scores.topk(0 if kind == "regression" else min(top_k, len(classes)))
    rows = zip(
        scores.numpy(), best.indices.tolist(), best.values.tolist(), embeddings or [None] * len(scores), strict=True
    )
    for path, task in batch:
        if failure := task.exception():
            yield Prediction(path, [], failure.args[1])
            continue
        own, labels, shares, embedding = next(rows)
        yield Prediction(
            path,
            [(classes[label], share) for label, share in zip(labels, shares, strict=True)],
            labels=[classes[n] for n in np.flatnonzero(own > THRESHOLD)] if kind == "multilabel" else None,
            values=dict(zip(classes, own.tolist(), strict=True)) if kind == "regression" else None,
            scores=own,
            embedding=embedding,
        )


def _scores(member: "Classifier", prepared: list[Tensor], classes: list[str]) -> Tensor:
    """Returns probabilities or values, on the host and in the order of `classes`."""
    outputs = member.modality.with_tta(member, member.tta)(member.described()[1].batch(prepared, member.device))
    if outputs.isnan().any():
        raise RunError(f"{member.origin} gives scores that are NaN, and so no label. Use an earlier checkpoint.")
    if (kind := member.target.kind) != "regression":
        outputs = outputs.softmax(1) if kind == "multiclass" else outputs.sigmoid()
    numbers = {name: number for number, name in enumerate(member.described()[0])}
    return outputs.cpu()[:, [numbers[name] for name in classes]]
