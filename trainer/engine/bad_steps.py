"""The steps that were skipped: what they are blamed on, and when they end the run."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainer.backend.base import Backend
from trainer.backend.guard import any_not_finite
from trainer.checkpoint.format import Progress, SkippedStep
from trainer.data import DataModule
from trainer.engine.blame import blamed_samples
from trainer.errors import NotFiniteError
from trainer.redaction import redacted
from trainer.tasks.base import Task
from trainer.utils import log, some_of

_ALWAYS_ALLOWED, _MOST_SHARE, _MOST_IN_A_ROW = 10, 0.25, 4  # under train.max_bad_steps=auto
_IF_DIVERGED = "Lower optim.lr, or set optim.clip_norm or a warm-up."


@dataclass
class BadSteps:
    """Every process must make each call."""

    backend: Backend
    data: DataModule
    task: Task
    progress: Progress
    _unread: list[tuple[int, Tensor, list[Tensor]]] = field(default_factory=list)  # steps, their flags and losses

    def __post_init__(self) -> None:
        self.backend.guard.recent_norms = self.progress.recent_norms

    def after_step(self) -> None:
        guard, step = self.backend.guard, self.progress.step
        if guard.is_bad is not None:
            self._unread.append((step, guard.is_bad, guard.losses))
        elif guard.verdict == "spike":
            self.progress.skipped.append(SkippedStep(step, "spike"))
            log.warning(f"Step {step} is skipped, because its gradient's norm is far above the recent ones.")
        elif guard.verdict:
            self._note(step, guard.losses)

    def settle(self) -> None:
        """Reads the verdicts that were left on the device."""
        unread, self._unread = self._unread, []
        flags = torch.stack([flag for _, flag, _ in unread]).tolist() if unread else []
        for (step, _, losses), is_bad in zip(unread, flags, strict=True):
            if is_bad:
                self._note(step, losses)

    def _note(self, step: int, losses: list[Tensor]) -> None:
        earlier = [one for one in self.progress.skipped if one.cause != "spike"]
        known = {sample["index"] for one in earlier for sample in one.samples}
        indices, is_general = blamed_samples(self.backend, self.data, self.task, step, known)
        samples = [{"index": index, "name": redacted(self.data.name_of(index))} for index in indices]
        cause: Any = "loss" if any_not_finite(losses, self.backend.world) else "gradient"
        self.progress.skipped.append(new := SkippedStep(step, cause, samples, is_general))
        found = f"The {cause} is not finite at step {step}. {self._blame(new)}"
        if ending := self._ending([*earlier, new]):
            raise NotFiniteError(f"{found} {ending}")
        log.warning(f"{found} The step is skipped.")

    def _blame(self, bad: SkippedStep) -> str:
        if self.data.is_stream:
            size = self.backend.plan.batch_size
            return f"It has the stream's samples {(bad.step - 1) * size:,} to {bad.step * size - 1:,}."
        if bad.samples:
            named = (f"{one['index']} ({one['name']})" if one["name"] else one["index"] for one in bad.samples)
            return f"The cause is training sample{'s' * (len(bad.samples) > 1)} {some_of(named)}."
        return "It is so for every sample that was tried." if bad.is_general else "No one sample makes it so again."

    def _ending(self, bad: list[SkippedStep]) -> str | None:
        """Returns why the run cannot go on after the last of these steps, if it cannot."""
        limit, last = self.backend.config.train.max_bad_steps, bad[-1]
        in_a_row = [one for back, one in enumerate(reversed(bad)) if one.step == last.step - back]
        # The weights stay as they are, so the next step would fare no better.
        is_stuck = len(in_a_row) > 1 and in_a_row[1].is_general and not (self.data.is_stream or last.samples)
        if last.is_general and (is_stuck or last.step == self.backend.plan.steps):
            return f"The run has diverged, unless the data is at fault. {_IF_DIVERGED}"
        if limit == "auto" and len(in_a_row) > _MOST_IN_A_ROW:
            count = f"{len(in_a_row)} such steps in a row"
        elif len(bad) > (max(_ALWAYS_ALLOWED, _MOST_SHARE * last.step) if limit == "auto" else limit):
            count = f"{len(bad):,} such step{'s' * (len(bad) > 1)} in {last.step:,}"
        else:
            return None
        fix = "Mend the samples, or leave them out." if last.samples and not last.is_general else _IF_DIVERGED
        return f"That makes {count}, which is more than train.max_bad_steps={limit} allows. {fix}"
