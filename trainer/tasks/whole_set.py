"""torchmetrics' objects as metrics of the whole set. The library is the user's, and is not imported here."""

import sys
import warnings
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.errors import UserError
from trainer.models.calling import described
from trainer.tasks.base import Metric, MetricFunction
from trainer.utils import first_line


def _is_a(value: Any, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get("torchmetrics"), name, ()))


def sorted_metrics(metrics: Any) -> tuple[dict[str, MetricFunction], dict[str, Metric]]:
    """Returns the functions, which are averaged, and the metrics of the whole set. A collection is taken apart."""
    if _is_a(metrics, "Metric") or _is_a(metrics, "MetricCollection"):
        metrics = {type(metrics).__name__: metrics}
    if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
        raise UserError(
            f"metrics is {described(metrics)}. It maps names to torchmetrics objects or to functions, such as "
            '{"mae": lambda out, y: (out - y).abs()}.'
        )
    named: dict[str, Any] = {name: one for name, one in metrics.items() if not _is_a(one, "MetricCollection")}
    for name in [name for name in metrics if name not in named]:
        for member, metric in metrics[name].items():
            named[f"{name}_{member}" if member in named else member] = metric
    if reserved := sorted(named.keys() & {"loss", "samples"}):
        raise UserError(f"A metric cannot be named {reserved[0]}: the run logs its own. Rename it.")
    whole_set: dict[str, Metric] = {
        name: _Torchmetric(name, one) for name, one in named.items() if _is_a(one, "Metric")
    }
    return {name: one for name, one in named.items() if name not in whole_set}, whole_set


def figures_of(metrics: Mapping[str, Metric], taken: Collection[str]) -> dict[str, tuple[float, Metric]]:
    """Returns each number by its name in the log, with the metric that it came from."""
    figures: dict[str, tuple[float, Metric]] = {}
    for name, metric in metrics.items():
        if isinstance(result := metric.compute(), dict):
            clash = result.keys() & {*taken, *figures, *metrics.keys() - {name}, "samples"}
            figures |= {f"{name}_{key}" if clash else key: (value, metric) for key, value in result.items()}
        elif isinstance(result, list):
            figures |= {f"{name}_{number}": (value, metric) for number, value in enumerate(result)}
        else:
            figures[name] = result, metric
    return figures


class _Torchmetric:
    def __init__(self, name: str, metric: Any) -> None:
        self._name, self._metric, self.higher_is_better = name, metric, metric.higher_is_better
        self._parts = [part for part in metric.modules() if _is_a(part, "Metric")]  # a wrapper has others inside

    def started(self, device: torch.device) -> "_Torchmetric":
        copy = _Torchmetric(self._name, deepcopy(self._metric).to(device))
        copy._metric.reset()
        for part in copy._parts:
            part.sync_on_compute = part._to_sync = False  # its own exchange needs batches on every process
        return copy

    def update(self, outputs: Any, targets: Any) -> None:
        if type(self._metric).__name__ == "Perplexity" and outputs.ndim == 2:  # it alone insists on sequences
            outputs, targets = outputs[None], targets[None]
        try:
            self._metric.update(outputs, targets)
        except (ValueError, RuntimeError, TypeError, IndexError) as error:
            raise UserError(
                f"The metric {self._name} refuses the outputs {described(outputs)} with the targets "
                f"{described(targets)}: {first_line(error)}. Check its settings, or convert them in its update."
            ) from error

    def state(self) -> Any:
        return tree_map_only(Tensor, Tensor.cpu, [part.metric_state for part in self._parts])

    def merge(self, states: list[Any]) -> None:
        """Merges by the rule that each part of the state declares for several processes."""
        for part, own in zip(self._parts, zip(*states, strict=True), strict=True):
            for name, reduce in part._reductions.items():
                values = tree_map_only(Tensor, lambda tensor, to=part.device: tensor.to(to), [one[name] for one in own])  # type: ignore[misc]
                if isinstance(values[0], list):
                    setattr(part, name, [item for items in values for item in items])
                elif len(values) == 1:
                    setattr(part, name, values[0])
                else:
                    setattr(part, name, reduce(torch.stack(values)) if reduce else torch.stack(values))
            part._update_count, part._computed = 1, None

    def compute(self) -> float | list[float] | dict[str, float]:
        result = self._metric.compute()
        if isinstance(result, Mapping):
            return {key: float(value) for key, value in result.items() if torch.as_tensor(value).numel() == 1}
        if not isinstance(result, Tensor) or result.ndim > 1:
            raise UserError(f"The metric {self._name} gives {described(result)}, and a log takes numbers. Remove it.")
        return result.double().tolist()


def names_and_directions(
    metrics: Mapping[str, Metric], taken: Collection[str], inputs: tuple[Any, Any]
) -> dict[str, Any]:
    """Tries them on one small batch, so that a misfit shows before training. True where higher is better."""
    started = {name: metric.started(torch.device("cpu")) for name, metric in metrics.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for metric in started.values():
            metric.update(*tree_map_only(Tensor, Tensor.cpu, inputs))
        try:
            return {name: metric.higher_is_better for name, (_, metric) in figures_of(started, taken).items()}
        except (ValueError, RuntimeError):  # some need more samples
            return {name: metric.higher_is_better for name, metric in metrics.items()}
