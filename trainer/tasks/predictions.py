"""Collecting what a model predicts for each sample of a split, from all processes."""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.data import Batch
from trainer.data.loader import to_device
from trainer.data.module import LabelledSamples
from trainer.data.targets import Target
from trainer.distributed.world import World
from trainer.tasks.scored import Scored
from trainer.tracking.validation import Example, Validation, encoded

_SAMPLES = 16


class Predictions:
    """Each process adds its own, which stay on the device until they are gathered."""

    scored: Scored

    def __init__(
        self, samples: LabelledSamples, target: Target, to_scores: Callable[[Any], Tensor], keeps_scores: bool
    ) -> None:
        """`to_scores` turns outputs into each sample's logits, or into its values in their own units."""
        self._samples, self._target, self._to_scores, self._keeps_scores = samples, target, to_scores, keeps_scores
        self._is_own = np.zeros(len(samples.labels), bool)
        self._own: list[Tensor] = []  # whole, as small tensors kept from each batch would pin the heap
        self.is_filled = False

    def begin(self) -> None:
        self._is_own[:], self.is_filled = False, True

    def add(self, indices: np.ndarray, outputs: Any, batch: Batch) -> None:
        scores, labels = self._to_scores(outputs).float(), batch.targets
        own = [scores] if self._target.kind != "multiclass" else self._of_classes(scores, labels)
        parts, rows = [labels, *own], to_device(torch.from_numpy(indices), scores.device)
        self._own = self._own or [part.new_zeros(len(self._is_own), *part.shape[1:]) for part in parts]
        self._is_own[indices] = True
        for whole, part in zip(self._own, parts, strict=True):
            whole.index_copy_(0, rows, part)

    def _of_classes(self, logits: Tensor, labels: Tensor) -> list[Tensor]:
        best, shares = logits.max(1), logits.log_softmax(1)
        chosen = best.indices.masked_fill(best.values.isnan(), logits.shape[1])  # scores of NaN choose no class
        losses = -shares.gather(1, labels[:, None])[:, 0]
        return [logits if self._keeps_scores else losses[:, None], losses, chosen, shares.amax(1).exp()]

    def gather(self, world: World) -> None:
        """Every process must call this, before anything below is used."""
        rows, samples = np.flatnonzero(self._is_own), self._samples
        own = [(rows, *(whole.cpu().numpy()[rows] for whole in self._own))] if self._own else []
        rows, *parts = map(np.concatenate, zip(*chain.from_iterable(world.all_gather(own)), strict=True))
        labels, scores, *others = (part[np.argsort(rows)] for part in parts)
        self._rows, labels = np.sort(rows), labels.astype(samples.labels.dtype)
        if others:
            losses, best, share = others
            scores = scores if self._keeps_scores else scores[:, :0]
        else:
            losses, best, share = self._losses_of_rows(scores, labels), np.zeros(0, np.int64), np.zeros(0, np.float32)
        names = [samples.name(index) for index in self._rows.tolist()] if world.is_main else []
        self.scored = Scored(self._target, samples.classes, names, labels, losses, best, np.nan_to_num(share), scores)

    def _losses_of_rows(self, scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        if self._target.kind == "regression":
            errors = torch.from_numpy((scores - labels) / np.array(self._target.std or 1.0))
            return functional.huber_loss(errors, torch.zeros_like(errors), reduction="none").mean(1).numpy()
        logits, targets = torch.from_numpy(scores), torch.from_numpy(labels).float()
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").mean(1).numpy()

    def summary(self, step: int) -> Validation:
        return self.scored.summary(step, self._picture, lambda index: self._samples.excerpt(int(self._rows[index])))

    def evenly_spaced_examples(self) -> list[Example]:
        indices = np.unique(np.linspace(0, len(self._rows) - 1, _SAMPLES).astype(int)).tolist()
        return [self.scored.example(index, self._picture(index)) for index in indices]

    def _picture(self, index: int) -> str:
        return encoded(picture, "JPEG") if (picture := self._samples.thumbnail(int(self._rows[index]))) else ""
