"""Distillation: a teacher's softened scores as a second target."""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.config.images import DistillConfig
from trainer.data import Batch
from trainer.models.calling import autocast, call_model, logits_of
from trainer.models.state import state_tensors
from trainer.tasks.base import Count, Task


@dataclass
class Teacher:
    """Each process holds all of it. It is in eval mode, so its scores depend on the sample alone."""

    model: nn.Module
    convert: nn.Module  # from the student's inputs to its own
    outputs: Tensor  # which of its scores stands for each of the student's classes

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for tensor in state_tensors(self.model).values():
            digest.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()[:16]


class Distillation(Task):
    """Adds the teacher's term to the student's task. It is a mean over rows, whatever the student's loss is over."""

    def __init__(self, student: Task, teacher: Teacher, config: DistillConfig) -> None:
        self._student, self._teacher, self._config, self._precision = student, teacher, config, "fp32"
        self.model, self.train_metrics, self.counts = student.model, student.train_metrics, student.counts

    def use_counts(self, counts: Mapping[str, Count | None], sums: Collection[str]) -> None:
        self._student.use_counts(counts, sums)
        super().use_counts(counts, sums)

    @property
    def core(self) -> Task:
        return self._student

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        alpha = self._config.alpha
        own = {name: (1 - alpha) * loss for name, loss in self._student.losses(outputs, batch).items()}
        return own | {"teacher's loss": self._divergence(logits_of(outputs), batch)}

    def _divergence(self, logits: Tensor, batch: Batch) -> Tensor:
        """The square of the temperature keeps the gradient's size as the temperature changes (Hinton et al., 2015)."""
        teacher, alpha, temperature = self._teacher, self._config.alpha, self._config.temperature
        with torch.no_grad(), autocast(logits.device, self._precision):
            taught = logits_of(call_model(teacher.model, teacher.convert(batch.inputs), channels_last=False))
        own, target = (
            (scores.float() / temperature).log_softmax(1)
            for scores in (logits[:, : len(teacher.outputs)], taught[:, teacher.outputs])
        )
        return alpha * temperature**2 * functional.kl_div(own, target, reduction="batchmean", log_target=True)

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        return self._student.measure(outputs, batch, training)

    def place(self, device: torch.device, precision: str) -> None:
        self._student.place(device, precision)
        self._teacher, self._precision = Teacher(*(part.to(device) for part in vars(self._teacher).values())), precision

    def fingerprints(self) -> dict[str, str]:
        return {"teacher": self._teacher.fingerprint()}
