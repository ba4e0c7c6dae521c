"""A model that computes its own loss, as those of transformers and torchvision's detectors do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.data import Batch
from trainer.errors import UserError
from trainer.models.calling import described, logits_of, loss_of
from trainer.models.hugging_face import is_pretrained, may_generate
from trainer.tasks.base import Count, MetricFunction
from trainer.tasks.counts import labels_counted, values_counted
from trainer.tasks.named_metrics import IGNORED
from trainer.tasks.supervised import Supervised


@dataclass(eq=False)
class ModelLoss(Supervised):
    shift: int | None = None  # with a label for each token: 1 if a position predicts the next one, and else 0
    has_perplexity: bool = False

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        return (
            {"perplexity": torch.tensor(means["loss"], dtype=torch.float64).exp().item()} if self.has_perplexity else {}
        )

    def use_counts(self, counts: Mapping[str, Count | None], sums: Collection[str]) -> None:
        if counts["loss"] is None:  # such as CTC's, whose scores do not line up with the labels
            self.shift, self.has_perplexity = None, False
        super().use_counts(counts, sums)

    def metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any]:
        """Returns a row for each token that the loss counts."""
        if self.shift is None or not _has_token_scores(outputs, batch.targets):
            return super().metric_inputs(outputs, batch)
        logits, labels = _aligned(logits_of(outputs), batch.targets, self.shift)
        return logits[labels != IGNORED], labels[labels != IGNORED]


def model_loss(model: nn.Module, outputs: Any, batch: Batch, functions: Mapping[str, MetricFunction]) -> ModelLoss:
    """`outputs` are the model's for `batch`, in eval mode. A detector has no loss then, and predicts instead."""
    evaluates = loss_of(outputs) is not None
    inner: Any = next(filter(is_pretrained, model.modules()), None)
    predicts_words = inner is not None and inner.get_output_embeddings() is not None
    shift = _shift(inner, predicts_words, outputs, batch.targets) if evaluates else None
    count = _count(inner, shift, outputs, batch)
    task = ModelLoss(
        model,
        _own_loss,
        # A metric that generates would hold up training, and leave sharded processes out of step.
        train_metrics=functions if evaluates and not may_generate(model, has_own_metrics=True) else {},
        val_metrics={**({"loss": _own_loss} if evaluates else {}), **functions},
        counts={"loss": count} if count else {},
        has_perplexity=shift is not None and predicts_words,
        shift=shift,
    )
    task.loss_origin = "the model's"
    return task


def _own_loss(outputs: Any, _targets: Any) -> Tensor:
    if (loss := loss_of(outputs)) is None:
        raise UserError(
            f"The model gives {described(outputs)}. It must give its loss: one number, a dict of them, or an object "
            "with a loss. Check that the batch has labels, or pass loss= a function."
        )
    return loss.clone()  # a CUDA graph's next replay would overwrite it


def _has_token_scores(outputs: Any, labels: Tensor) -> bool:
    logits = logits_of(outputs)
    return isinstance(logits, Tensor) and logits.ndim == 3 and logits.shape[1] >= labels.shape[1]


def _aligned(logits: Tensor, labels: Tensor, shift: int) -> tuple[Tensor, Tensor]:
    """Aligns from the end, because prompt tuning puts its own tokens in front, which predict the first label."""
    end = logits.shape[1] - shift
    length = min(end, labels.shape[1])
    return logits[:, end - length : end], labels[:, labels.shape[1] - length :]


def _shift(inner: Any, predicts_words: bool, outputs: Any, labels: Any) -> int | None:
    """The loss itself tells, and else the kind of model does."""
    if not (isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()):
        return None
    fitting, logits, has_scores = [], logits_of(outputs), _has_token_scores(outputs, labels)
    if has_scores and ((labels == IGNORED) | ((labels >= 0) & (labels < logits.shape[2]))).all():
        for shift in (0, 1):
            scores, wanted = _aligned(logits, labels.to(logits.device).long(), shift)
            if (
                functional.cross_entropy(scores.flatten(0, 1), wanted.flatten()) / _own_loss(outputs, None) - 1
            ).abs() < 1e-5:
                fitting.append(shift)
    if len(fitting) == 1:
        return fitting[0]
    if inner is None or not (has_scores or predicts_words):
        return None
    return int(inner.can_generate() and not inner.config.is_encoder_decoder)


def _count(inner: Any, shift: int | None, outputs: Any, batch: Batch) -> Count | None:
    """Returns the likeliest count. A measurement overrules it, and needs it where the rows cannot tell."""
    labels = batch.targets
    if isinstance(batch.inputs, Mapping) and "shift_labels" in batch.inputs:
        return lambda each: labels_counted(Batch(None, each.inputs["shift_labels"]))
    if shift is not None:
        has_prefix = _has_token_scores(outputs, labels) and logits_of(outputs).shape[1] > labels.shape[1]
        return partial(labels_counted, first=0 if has_prefix else shift)
    if inner is None or not isinstance(labels, Tensor):
        return None
    if labels.is_floating_point():
        return values_counted
    return partial(labels_counted, ignored=getattr(inner.config, "semantic_loss_ignore_index", IGNORED))
