"""A loss and metrics that compare outputs with targets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.data import Batch
from trainer.data.module import LabelledSamples
from trainer.data.targets import Target
from trainer.errors import UserError, is_out_of_memory
from trainer.models.calling import Forward, described, logits_of
from trainer.tasks.base import Count, Metric, MetricFunction, Task, mean_of
from trainer.tasks.classification import top1, top5
from trainer.tasks.feeding import Feed
from trainer.tasks.predictions import Predictions
from trainer.utils import first_line
from trainer.utils.trees import moved


@dataclass(eq=False)
class Supervised(Task):
    model: Any
    loss_function: MetricFunction
    train_metrics: Mapping[str, MetricFunction]
    val_metrics: Mapping[str, MetricFunction]
    whole_set: Mapping[str, Metric] = field(default_factory=dict)
    counts: Mapping[str, Count] = field(default_factory=dict)
    target: Target | None = None  # it is known for the samples of data.source
    to_scores: Callable[[Any], Any] = logits_of
    in_evaluation: Callable[[Forward], Forward] | None = None  # wraps the model, as test-time augmentation does
    feed: Feed | None = None
    _has_worked: bool = field(default=False, init=False)

    def forward(self, model: Forward, batch: Batch) -> Any:
        return self.feed(model, batch) if self.feed else model(batch.inputs)

    def predict(self, model: Forward, batch: Batch) -> Any:
        return self.forward(self.in_evaluation(model) if self.in_evaluation else model, batch)

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        try:
            loss = self.loss_function(outputs, batch.targets)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            if self._has_worked or is_out_of_memory(error):  # later, the cause is something else than a misfit
                raise
            raise UserError(
                f"The loss fails on the outputs {described(outputs)} with the targets {described(batch.targets)}: "
                f"{first_line(error)}. Make the two fit, or pass another loss."
            ) from error
        if not isinstance(loss, Tensor) or (torch.is_grad_enabled() and not loss.requires_grad):
            raise UserError(
                f"The loss is {described(loss)}, with no gradient. It must be a tensor that is computed from the "
                "model's outputs, without .item() or .detach()."
            )
        self._has_worked = True
        return {"loss": mean_of(loss)}

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        metrics = self.train_metrics if training else self.val_metrics
        return {name: metric(outputs, batch.targets) for name, metric in metrics.items()}

    def metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any]:
        """A detector gives a list with an item for each sample, as its targets are."""
        targets = batch.targets
        if isinstance(outputs, list) and isinstance(targets, list | tuple):
            return outputs, list(targets)
        logits = self.to_scores(outputs)
        has_one_column = (
            isinstance(logits, Tensor) and isinstance(targets, Tensor) and logits.shape == (*targets.shape, 1)
        )
        return logits.squeeze(-1) if has_one_column else logits, targets

    def predictions(self, samples: LabelledSamples, keeps_scores: bool = False) -> Predictions | None:
        return Predictions(samples, self.target, self.to_scores, keeps_scores) if self.target else None

    def place(self, device: torch.device, precision: str) -> None:
        for function in (self.loss_function, self.to_scores, *self.val_metrics.values()):
            _place(function, device)


def _place(function: Any, device: torch.device) -> None:
    """Moves a module, and the tensors of a `partial` such as a loss's class weights, wherever it is wrapped."""
    if isinstance(function, partial):
        function.keywords.update(moved(dict(function.keywords), device))
    elif isinstance(function, nn.Module):
        for part in function.to(device).modules():
            for inner in (one for one in vars(part).values() if isinstance(one, partial)):
                _place(inner, device)


def classification(
    model: Any, train_loss: MetricFunction, val_loss: MetricFunction, metrics: Mapping[str, MetricFunction]
) -> Supervised:
    """Validation has a loss of its own, neither smoothed nor weighted, so that it compares across runs."""
    return Supervised(
        model, train_loss, {"top1": top1, **metrics}, {"loss": val_loss, "top1": top1, "top5": top5, **metrics}
    )


class OnLogits(nn.Module):
    """One of torch's losses, for a model that wraps its scores."""

    def __init__(self, loss: MetricFunction) -> None:
        super().__init__()
        self.loss = loss

    def forward(self, outputs: Any, targets: Any) -> Any:
        return self.loss(logits_of(outputs), targets)
