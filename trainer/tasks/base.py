"""What the loops and the probes may ask of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias

import torch
from torch import Tensor, nn

from trainer.data import Batch
from trainer.data.module import LabelledSamples
from trainer.distributed.world import World
from trainer.models.calling import Forward
from trainer.models.probe import Trial
from trainer.tasks.predictions import Predictions

# Takes a batch's outputs and targets. Gives the batch's mean, or one value a sample.
MetricFunction: TypeAlias = Callable[[Any, Any], Any]


# Takes a batch on the host. Gives the number of terms that its loss is a mean of.
Count: TypeAlias = Callable[[Batch], float]


class Metric(Protocol):
    """A figure of the whole set, which need not be a mean."""

    higher_is_better: bool | None

    def started(self, device: torch.device) -> "Metric":
        """Returns an empty copy."""

    def update(self, outputs: Any, targets: Any) -> None: ...

    def state(self) -> Any:
        """Returns what it has seen, on the host."""

    def merge(self, states: list[Any]) -> None:
        """Takes those of all processes that have seen anything, in place of its own."""

    def compute(self) -> float | list[float] | dict[str, float]: ...


class Task(ABC):
    """Owns the modules of a run and their step. To the loops, a batch and its outputs are opaque.

    Every loss and metric is a mean. It is over the batch's rows, unless `counts` has its name. The loop weighs the
    means by their counts, so that a step is the same however its batch is cut, and whatever number of rows it has.
    """

    model: nn.Module  # the module that trains, which the backend holds
    train_metrics: Collection[str] = ()
    val_metrics: Collection[str] = ()  # the loss is among them, if an evaluation has one
    whole_set: Mapping[str, Metric] = {}
    counts: Mapping[str, Count] = {}
    loss_origin = "the default"  # a resume compares it
    sums: Collection[str] = ()  # the losses that are sums, and no means
    count_origin: Literal["known", "assumed", "given"] = "known"  # the other two are measured before step 1
    phase = ""  # the name of its optimizer, where a step has several
    borrowed: Collection[str] = ()  # the frozen tensors that the run does not store, as it can build them again
    base_digest: str | None = None  # of the checkpoint that the model was built from
    may_generate = True  # an evaluation may call `generate`, in code of the user's
    has_answers = False
    may_vary = False  # its model may use other parameters in each micro-batch, although it is not the user's own
    stateful: Mapping[str, Any] = {}  # what it keeps in the checkpoint, each with a `state_dict`, by name
    spans_batch = False  # its loss is `whole_loss`, and its outputs have a row for each sample

    def forward(self, model: Forward, batch: Batch) -> Any:
        """Returns a micro-batch's outputs. `model` calls the module as the backend or a probe holds it."""
        return model(batch.inputs)

    def predict(self, model: Forward, batch: Batch) -> Any:
        """Takes the place of `forward` in an evaluation."""
        return self.forward(model, batch)

    @abstractmethod
    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        """Returns the means whose sum is the loss, by name."""

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        """Returns each training or validation metric, as a mean or with a value for each term."""
        return {}

    def metric_inputs(self, outputs: Any, batch: Batch) -> tuple[Any, Any]:
        """Returns the predictions and the targets, as the metrics of the whole set take them."""
        return outputs, batch.targets

    def derived(self, means: Mapping[str, float]) -> dict[str, float]:
        """Returns the figures that follow from an evaluation's means, such as the perplexity."""
        return {}

    def predictions(self, samples: LabelledSamples, keeps_scores: bool = False) -> Predictions | None:
        """Returns what collects an answer for each of these samples, if the task has such answers."""
        return None

    def answers(self, model: Forward) -> list[tuple[str, str]]:
        """Returns a few prompts with the model's answers, for the report. Every process must call this."""
        return []

    def whole_loss(self, outputs: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Any]]:
        """Returns the loss and the training metrics of a whole step's outputs, if the task spans the batch."""
        raise NotImplementedError

    def use_counts(self, counts: Mapping[str, Count | None], sums: Collection[str]) -> None:
        """Takes what each loss was measured to be a mean of. None stands for the rows."""
        self.counts = {name: count for name, count in {**self.counts, **counts}.items() if count}
        self.sums = sums

    def counted(self, batch: Batch) -> dict[str, float]:
        """Returns the number of terms of each mean that is not one over rows."""
        found = {count: count(batch.on_host) for count in set(self.counts.values())}
        return {name: found[count] for name, count in self.counts.items()}

    def repeated_blocks(self) -> tuple[str, ...]:
        """Returns the paths of the modules to compile, where the whole model cannot be."""
        return ()

    def compilable_flops(self, tokens: float) -> float:
        """Returns about the work of training on so many tokens, or 0 if compiling is not known to gain."""
        return 0

    def begin_step(self, batches: Sequence[Batch], world: World, may_skip_modules: bool) -> None:  # noqa: B027
        """Sees this process's micro-batches beforehand, if the task has `counts`. Every process calls this."""

    def end_step(self, world: World) -> None:  # noqa: B027
        """Every process calls this."""

    def place(self, device: torch.device, precision: str) -> None:  # noqa: B027
        """Moves the task's other modules and tensors, such as class weights, to where the run computes."""

    def give_back(self) -> None:  # noqa: B027
        """Undoes what its passes have changed in the user's model. It is called after the last of them."""

    def fingerprints(self) -> dict[str, str]:
        """Returns a digest of each frozen module that no checkpoint holds, for a resume to compare."""
        return {"base": self.base_digest} if self.base_digest else {}

    @property
    def core(self) -> "Task":
        """Returns the task without what only training adds to it. That one is evaluated and probed."""
        return self

    @property
    def phases(self) -> Sequence["Task"]:
        """Returns the parts of a step. They run in order, each over the whole batch and with its own update."""
        return (self,)

    @property
    def by_rows(self) -> "Task":
        """Returns the task with losses that should add up over the parts of a batch, for the probes to check."""
        return self

    def trial(self, batch: Batch) -> Trial:
        return Trial(self.model, batch.inputs, partial(self.forward, batch=batch))


def mean_of(value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.as_tensor(value, dtype=torch.float32).mean()
    if not value.is_floating_point():
        value = value.float()
    return value.mean() if value.ndim else value


def sum_of(value: Any, samples: int) -> Tensor:
    """A count of right predictions stays a whole number, so that an accuracy does not depend on the batches."""
    if isinstance(value, Tensor) and value.shape == (samples,):
        return value.float().sum()
    return mean_of(value).float() * samples


def sum_over_terms(value: Any, count: float) -> Tensor:
    """`value` is a mean, or says of each term whether it is right. With no term, a mean is NaN."""
    if isinstance(value, Tensor) and value.dtype == torch.bool:
        return value.float().sum()
    return mean_of(value).float() * count if count else torch.zeros_like(mean_of(value), dtype=torch.float32)
