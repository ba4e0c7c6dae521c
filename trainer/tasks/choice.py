"""Which task a run has, from its config, its data and what the user has passed."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from torch import Tensor, nn

from trainer.config import Config
from trainer.data import Batch, DataModule
from trainer.data.targets import Kind, Target
from trainer.errors import UserError
from trainer.models.calling import described, logits_of, loss_of
from trainer.models.factory import made_by
from trainer.models.hugging_face import pretrained_parts
from trainer.models.units import units_of
from trainer.tasks.base import Metric, MetricFunction
from trainer.tasks.classification import CrossEntropy, check_logits, class_weights, cross_entropy
from trainer.tasks.counts import given_count, known_count, labels_counted
from trainer.tasks.feeding import Feed
from trainer.tasks.model_loss import model_loss
from trainer.tasks.named_metrics import NamedMetric, metric_names
from trainer.tasks.rows import BinaryCrossEntropy, Huber, InOwnUnits, OnRows
from trainer.tasks.supervised import OnLogits, Supervised, classification
from trainer.tasks.whole_set import sorted_metrics
from trainer.utils import log


@dataclass(frozen=True)
class TaskRequest:
    """What a task is chosen from."""

    config: Config
    data: DataModule
    model: nn.Module
    example: Batch
    outputs: Any  # the model's, for the example
    # These three are the arguments of `fit`.
    loss: Any = None
    metrics: Any = None
    count: Any = None
    trains: bool = True


def supervised_task(request: TaskRequest) -> Supervised:
    config, data, loss = request.config, request.data, request.loss
    functions, whole_set = sorted_metrics({} if request.metrics is None else request.metrics)
    if config.train.loss:
        if loss is not None:
            raise UserError("Both train.loss and the call give a loss. Give it in one place.")
        loss = made_by(config.train.loss, "train.loss")
    weights, example = class_weights(config, data.labels, data.classes), request.example.on_host
    if loss is None and data.has_mappings and loss_of(request.outputs) is not None:
        loss = "model"
    if loss is None and request.trains and data.has_mappings and isinstance(example.targets, Mapping):
        raise UserError(
            f"A batch is {described(example.targets)}, and the model gives {described(request.outputs)}. "
            "Training needs a loss from the model, or a column named labels."
        )
    _check(config, loss, request.count)
    target = data.target or Target(kind="multiclass" if config.task.kind == "auto" else cast("Kind", config.task.kind))
    if data.target and data.classes:
        check_logits(request.outputs, len(data.classes), may_have_more=target.kind == "multiclass")
    if loss == "model":
        task: Supervised = model_loss(request.model, request.outputs, example, functions)
    elif target.kind == "multiclass":
        task = _task_of_classes(request, loss, functions, weights)
    elif weights is None:
        smoothing, scaled = config.train.label_smoothing, not units_of(request.model)
        task = _task_of_rows(request.model, target, loss, functions, smoothing, scaled)
    else:
        raise UserError("train.class_weights needs one class for each sample. Weight in a loss of your own.")
    task.target, task.whole_set = data.target, _named_metrics(config, target.kind, {*functions, *whole_set}) | whole_set
    if loss not in (None, "model"):
        task.loss_origin = "your own"
    if request.count is not None:
        task.counts = {"loss": given_count(request.count)}
    if loss is not None:
        task.count_origin = "assumed" if request.count is None else "given"
    if pretrained_parts(request.model):
        task.feed = Feed(request.model, config.task.measure)
    return task


def scoring_task(config: Config, target: Target) -> Supervised:
    """Returns the task that scores a trained model, whose outputs are logits or values in their own units."""
    if target.kind == "multiclass":
        task = classification(None, cross_entropy, cross_entropy, {})
    else:
        task = _task_of_rows(None, target, scaled=False)
    task.target, task.whole_set = target, _named_metrics(config, target.kind)
    return task


def _named_metrics(config: Config, kind: Kind, taken: Collection[str] = ()) -> dict[str, Metric]:
    return {name: NamedMetric(name, kind) for name in metric_names(config.eval.metrics, kind) if name not in taken}


def _task_of_classes(
    request: TaskRequest, loss: Any, functions: Mapping[str, MetricFunction], weights: np.ndarray | None
) -> Supervised:
    """The targets of the user's own dataset are not known to be classes, and some of them may be -100."""
    model, are_known = request.model, request.data.target is not None
    if loss is None:
        if not (are_known or _are_classes(request.outputs, request.example.on_host.targets, request.trains)):
            return Supervised(model, cross_entropy, {}, functions)
        smoothed = CrossEntropy(weights, request.config.train.label_smoothing)
        task = classification(model, smoothed, cross_entropy, functions)
        if not are_known and weights is None:
            task.counts = {name: labels_counted for name in ("loss", "top1", "top5") if name not in functions}
        return task
    count = known_count(loss, has_whole_labels=are_known)
    loss = OnLogits(loss) if count and not isinstance(request.outputs, Tensor) else loss
    if are_known:
        task = classification(model, loss, loss, functions)
    else:
        task = Supervised(model, loss, functions, {"loss": loss, **functions})
    task.counts = {"loss": count} if count else {}
    return task


def _task_of_rows(
    model: Any,
    target: Target,
    loss: Any = None,
    functions: Mapping[str, Any] | None = None,
    smoothing: float = 0,
    scaled: bool = True,
) -> Supervised:
    """Returns a multi-label or regression task. `scaled` says that the model gives standardised values."""
    if target.kind == "regression" and smoothing and loss is None:
        log.info("train.label_smoothing is for classes, and a regression does without.")
    usual = Huber(target) if target.kind == "regression" else BinaryCrossEntropy()
    train_loss = loss or (usual if target.kind == "regression" else BinaryCrossEntropy(smoothing))

    def wrapped(function: Any) -> Any:
        return InOwnUnits(function, target) if target.mean and scaled else function

    own = {name: wrapped(function) for name, function in (functions or {}).items()}
    task = Supervised(
        model,
        wrapped(OnRows(train_loss) if loss else train_loss),
        own,
        {"loss": wrapped(OnRows(loss) if loss else usual), **own},
    )
    task.to_scores = wrapped(logits_of)
    return task


def _are_classes(outputs: Any, targets: Any, trains: bool) -> bool:
    """An evaluation does without the default loss where it would mean nothing."""
    logits = logits_of(outputs)
    has_one_score = isinstance(logits, Tensor) and logits.shape[1:] in ((), (1,))
    if trains and has_one_score:
        raise UserError(
            f"The model gives {described(logits)}, and the default loss, cross-entropy, needs a score for each of "
            "several classes. Pass loss=, such as nn.MSELoss() or nn.BCEWithLogitsLoss()."
        )
    if trains or has_one_score or not (isinstance(logits, Tensor) and isinstance(targets, Tensor)):
        return trains
    if targets.is_floating_point():
        return targets.shape == logits.shape and bool((targets.sum(1) - 1).abs().max() < 1e-3)
    return targets.shape == (len(logits), *logits.shape[2:])


def _check(config: Config, loss: Any, count: Any) -> None:
    if not (loss is None or loss == "model" or callable(loss)):
        raise UserError(f'loss is {described(loss)}. Pass a function of the outputs and the targets, or "model".')
    if not (count is None or callable(count)):
        raise UserError(f"count is {described(count)}. Pass a function of a batch's targets.")
    if loss is not None and config.train.class_weights is not None:
        raise UserError("train.class_weights applies to the built-in loss alone. Remove it, and weight in your loss.")
    if loss is not None and config.train.label_smoothing:
        raise UserError(
            "train.label_smoothing applies to the built-in loss alone. Set it to 0 and smooth in your loss."
        )
    if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        raise UserError("The loss has trainable parameters, which would not be trained. Move them into the model.")
    is_sum = getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", None)) == "sum"
    if is_sum and not config.task.measure:
        raise UserError('A summed loss would make the step depend on the micro-batch. Use reduction="mean".')
