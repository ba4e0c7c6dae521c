"""From images to predictions, by one model or as the average of several."""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from trainer.errors import RunError, UserError
from trainer.models.embeddings import capturing_embeddings
from trainer.tasks.answer_table import THRESHOLD
from trainer.tasks.tta import with_tta
from trainer.utils import usable_cores
from trainer.vision.decode import Decoding, UnreadableError, decode, pixels_of
from trainer.vision.formats.listing import find_images
from trainer.vision.preprocessing import Preprocessing

if TYPE_CHECKING:
    from trainer.inference.classifier import Classifier

# A path, a folder or a pattern; a file's content; an opened image; or height x width x channels.
ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray


@dataclass(frozen=True)
class Prediction:
    path: str | None
    """None for an image that was not given by its path."""
    top: list[tuple[str, float]]
    """Labels with their probabilities, the likeliest first. Empty if there is an error."""
    error: str | None = None
    """Why the image cannot be read."""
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
    members: Sequence["Classifier"], images: ImageLike | Iterable[ImageLike], top_k: int, batch_size: int, embeds: bool
) -> Iterator[Prediction]:
    preprocessings = [member.described()[1] for member in members]
    if top_k < 1 or batch_size < 1:
        raise UserError("top_k and batch_size must be 1 or more.")
    if embeds and (len(members) > 1 or not isinstance(members[0].model, nn.Module)):
        raise UserError("Embeddings come from the layers of one model. Name one run or fold, and no export.")
    given = [images] if isinstance(images, str | os.PathLike | bytes | Image.Image | np.ndarray) else images
    each = (one for item in given for one in (find_images(item) if isinstance(item, str | os.PathLike) else [item]))
    with ThreadPoolExecutor(usable_cores()) as pool:

        def start() -> list[tuple[Any, Future[list[Tensor]]]]:
            return [(image, pool.submit(resized, image, preprocessings)) for image in islice(each, batch_size)]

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
    for image, task in batch:
        path = image if isinstance(image, str) else None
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


def _scores(member: "Classifier", images: list[Tensor], classes: list[str]) -> Tensor:
    """Probabilities or values, on the host and in the order of `classes`."""
    outputs = with_tta(member, member.tta)(member.normalised(images))
    if outputs.isnan().any():
        raise RunError(f"{member.origin} gives scores that are NaN, and so no label. Use an earlier checkpoint.")
    if (kind := member.target.kind) != "regression":
        outputs = outputs.softmax(1) if kind == "multiclass" else outputs.sigmoid()
    numbers = {name: number for number, name in enumerate(member.described()[0])}
    return outputs.cpu()[:, [numbers[name] for name in classes]]


def resized(image: ImageLike, preprocessings: Sequence[Preprocessing]) -> list[Tensor]:
    """For each of them. What they have in common is done once."""
    decoded: dict[Decoding, tuple[np.ndarray, str]] = {}
    done: dict[Any, Tensor] = {}
    for one in preprocessings:
        if one.decoding not in decoded:
            decoded[one.decoding] = _pixels(image, one.decoding)
        if (key := (one.decoding, one.geometry, one.dtype)) not in done:
            done[key] = one.resized(*decoded[one.decoding])
    return [done[one.decoding, one.geometry, one.dtype] for one in preprocessings]


def _pixels(image: ImageLike, decoding: Decoding) -> tuple[np.ndarray, str]:
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return np.array(np.atleast_3d(image)), "The array"
    if isinstance(image, Image.Image):
        return pixels_of(image.copy(), decoding), "The image"
    if isinstance(image, str | os.PathLike | bytes):
        return decode(os.fspath(image), None, decoding), "An image file"
    raise UserError(
        f"Cannot take a {type(image).__name__} for an image. Give a path, bytes, a PIL image, or an array of "
        "height x width x channels. For a preprocessed batch, call the classifier itself."
    )
