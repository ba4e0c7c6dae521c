"""Which task a run has, from its config, its data and what the user has passed."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from trainer.config import Config
from trainer.data import Batch, DataModule
from trainer.data.targets import Kind, Target
from trainer.errors import UserError
from trainer.models.calling import described, logits_of, loss_of
from trainer.models.factory import made_by
from trainer.models.units import units_of
from trainer.tasks.base import Metric, Task
from trainer.tasks.classification import CrossEntropy, class_weights, cross_entropy
from trainer.tasks.counts import given_count, known_count, labels_counted
from trainer.tasks.model_loss import model_loss
from trainer.tasks.named_metrics import NamedMetric, metric_names
from trainer.tasks.rows import BinaryCrossEntropy, Huber, InOwnUnits, OnRows
from trainer.tasks.supervised import OnLogits, Supervised, classification
from trainer.tasks.whole_set import sorted_metrics
from trainer.utils import log


def make_task(
    config: Config,
    data: DataModule,
    loss: Any = None,
    metrics: Any = None,
    count: Any = None,
    tried: tuple[nn.Module, Any, Batch] | None = None,
    trains: bool = True,
) -> Task:
    """`tried` is the model, with its outputs for a batch."""
    is_images = data.preprocessing is not None
    target = data.target if is_images or config.task.kind == "auto" else Target(kind=config.task.kind)
    functions, whole_set = sorted_metrics({} if metrics is None else metrics)
    if config.train.loss:
        if loss is not None:
            raise UserError("Both train.loss and the call give a loss. Give it in one place.")
        loss = made_by(config.train.loss, "train.loss")
    weights, smoothing = class_weights(config, data.labels, data.classes), config.train.label_smoothing
    if loss is None and tried and data.has_mappings and loss_of(tried[1]) is not None:
        loss = "model"
    if loss is None and trains and tried and data.has_mappings and isinstance(tried[2].targets, Mapping):
        raise UserError(
            f"A batch is {described(tried[2].targets)}, and the model gives {described(tried[1])}. "
            "Training needs a loss from the model, or a column named labels."
        )
    _check(config, loss, count)
    if tried and loss == "model":
        task: Supervised = model_loss(*tried, functions, whole_set)
    elif target.kind != "multiclass":
        task = task_of_rows(target, loss, functions, smoothing, scaled=not (tried and units_of(tried[0])))
        if weights is not None:
            raise UserError("train.class_weights needs one class for each sample. Weight in a loss of your own.")
    elif loss is None and tried and not is_images and not _are_classes(tried[1], tried[2].targets, trains):
        task = Supervised(cross_entropy, {}, functions)
    elif loss is None:
        task = classification(CrossEntropy(weights, smoothing), cross_entropy, functions)
        if not is_images and weights is None:  # a label may be -100
            task.count, task.counted = labels_counted, {"loss", "top1", "top5"} - functions.keys()
    else:
        known = known_count(loss, has_whole_labels=is_images)
        loss = OnLogits(loss) if known and tried and not isinstance(tried[1], Tensor) else loss
        # The targets of the user's own dataset are not known to be classes.
        task = (
            classification(loss, loss, functions)
            if is_images
            else Supervised(loss, functions, {"loss": loss, **functions})
        )
        task.count = known
    task.whole_set = named_metrics(config, target.kind, {*functions, *whole_set}) | whole_set
    if count is not None:
        task.count, task.counted = given_count(count), ("loss",)
    return task


def check_ignored_labels(task: Task, targets: Any) -> None:
    """For a run whose batch is cut into several passes."""
    if task.count is None and (ignored := _likely_ignored(targets)):
        raise UserError(
            f"Some labels are {ignored}, and a loss that leaves those out would give a step that depends on the "
            f"micro-batch. Pass count=lambda labels: (labels != {ignored}).sum(), or count=len if it is a mean over "
            "samples."
        )


def named_metrics(config: Config, kind: Kind, taken: Collection[str] = ()) -> dict[str, Metric]:
    return {name: NamedMetric(name, kind) for name in metric_names(config.eval.metrics, kind) if name not in taken}


def task_of_rows(
    target: Target,
    loss: Any = None,
    functions: Mapping[str, Any] | None = None,
    smoothing: float = 0,
    scaled: bool = True,
) -> Supervised:
    """Multi-label or regression. `scaled` says that the model gives standardised values, if the target has a scale."""
    if target.kind == "regression" and smoothing and loss is None:
        log.info("train.label_smoothing is for classes, and a regression does without.")
    usual = Huber(target) if target.kind == "regression" else BinaryCrossEntropy()
    train_loss = loss or (usual if target.kind == "regression" else BinaryCrossEntropy(smoothing))

    def wrapped(function: Any) -> Any:
        return InOwnUnits(function, target) if target.mean and scaled else function

    own = {name: wrapped(function) for name, function in (functions or {}).items()}
    task = Supervised(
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


def _likely_ignored(targets: Any) -> int | None:
    if not isinstance(targets, Tensor) or targets.is_floating_point() or targets.ndim < 2:
        return None
    marks = (-100, -1, 255) if targets.ndim > 2 else (-100, -1)  # among tokens, 255 is one like any other
    return next((mark for mark in marks if (targets.long() == mark).any()), None)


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
    if getattr(loss, "keywords", {}).get("reduction", getattr(loss, "reduction", None)) == "sum":
        raise UserError('A summed loss would make the step depend on the micro-batch. Use reduction="mean".')
