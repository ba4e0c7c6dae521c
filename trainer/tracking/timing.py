"""How long a run will take, and how long it took. Only the host's clock is read, so no step waits for the device."""

import time
from collections.abc import Callable

from trainer.config.plan import Plan
from trainer.tracking.logged_run import LoggedRun, is_finite

_SECONDS_TO_MEASURE, _STEPS_TO_MEASURE = 5.0, 2
_UNITS = (("second", 1, 90), ("minute", 60, 90), ("hour", 3600, 48), ("day", 86400, float("inf")))


class Pace:
    """Times the steps and the validations apart. The first step is left out, as it warms up and may compile."""

    def __init__(self, plan: Plan, start: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.step, self._plan, self._clock = start, plan, clock
        self._last: float | None = None
        self._steps, self._step_seconds = 0, 0.0
        self.validations, self._validation_seconds = 0, 0.0

    def stepped(self, step: int) -> None:
        now = self._clock()
        if self._last is not None:
            self._steps, self._step_seconds = self._steps + step - self.step, self._step_seconds + now - self._last
        self.step, self._last = step, now

    def validated(self) -> None:
        """Counts the time since the last step as that of a validation."""
        now = self._clock()
        self._validation_seconds += 0 if self._last is None else now - self._last
        self.validations, self._last = self.validations + 1, now

    @property
    def is_steady(self) -> bool:
        """Tells whether enough has been timed to speak of the whole run."""
        return self._steps >= _STEPS_TO_MEASURE and self._step_seconds >= _SECONDS_TO_MEASURE

    def seconds_left(self) -> float | None:
        """The validations that are to come count once one has been timed."""
        plan = self._plan
        if self.step == plan.steps:
            return 0.0
        if not self._steps:
            return None
        to_come = (plan.steps - 1) // plan.eval_every - self.step // plan.eval_every + 1
        validating = to_come * self._validation_seconds / max(1, self.validations)
        return (plan.steps - self.step) * self._step_seconds / self._steps + validating


def duration(seconds: float) -> str:
    unit, size = next((unit, size) for unit, size, most in _UNITS if seconds < size * most)
    count = max(1, round(seconds / size, 1 if size >= 3600 and seconds < 10 * size else 0))
    return f"{count:,.10g} {unit}{'s' * (count != 1)}"


def time_taken(run: LoggedRun) -> list[str]:
    """Says how long the steps took, and of an unfinished run how long the rest would."""
    timed = [one.curve("step_seconds") for one in run.folds or [run]]
    seconds = sum((step - before) * own[step] for own in timed for before, step in zip([0, *own], own, strict=False))
    if not seconds:
        return []
    steps = sum(max(own, default=0) for own in timed)
    spent = f"{steps:,} step{'s' * (steps > 1)} took {duration(seconds)}, without start-up and validation."
    if run.summary:
        return [f"The {spent}"]
    hours = next((row["hours_left"] for row in reversed(run.rows) if "hours_left" in row), None)
    rest = [f"At its last pace, the rest takes about {duration(hours * 3600)}."] if is_finite(hours) and hours else []
    return [f"The run is unfinished. The first {spent}", *rest]
