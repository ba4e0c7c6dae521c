"""What sets the optimizer's learning rates before each step: the config's schedule, or the user's scheduler."""

import inspect
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.config import Config
from trainer.config.plan import Plan
from trainer.errors import UserError
from trainer.optim.probe import twin_of
from trainer.optim.schedule import learning_rate

_MOST_OUTLINED_STEPS, _OUTLINED_PARTS = 100_000, 16
_USE_STEPS = "Give it the number of steps that its function is called with."


class Scheduler:
    """The config's schedule, which has no state."""

    def __init__(self, optimizer: Optimizer, config: Config, plan: Plan) -> None:
        self._optimizer, self._config, self._plan = optimizer, config, plan

    def begin_step(self, finished_steps: int) -> float:
        """Gives the learning rate to log."""
        lr = self._rate(finished_steps)
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        return lr

    def _rate(self, finished_steps: int) -> float:
        return learning_rate(self._config, self._plan, finished_steps)

    def end_step(self) -> None: ...

    def on_eval(self, row: Mapping[str, Any]) -> None: ...


class OwnScheduler(Scheduler):
    """It acts on a twin of the optimizer, because a backend drops, splits and replaces the real one's groups."""

    def __init__(self, make: Any, optimizer: Optimizer, steps: int, watched: Mapping[str, str]) -> None:
        """`watched` names the metric that a scheduler for plateaus gets, by its mode."""
        self._optimizer, self._make, self._steps = optimizer, make, steps
        self._first_groups: list[dict[str, Any]] = [group | {"params": []} for group in optimizer.param_groups]
        self._keys = [key for key in optimizer.defaults if key not in ("fused", "foreach")]
        self._scheduler, self._groups = self._made(steps)
        self._used = [own for own, real in zip(self._groups, optimizer.param_groups, strict=True) if real["params"]]
        self.name = type(self._scheduler).__name__
        self._metric = None
        needed = [
            p.name
            for p in inspect.signature(self._scheduler.step).parameters.values()
            if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD
        ]
        if needed and not isinstance(self._scheduler, ReduceLROnPlateau):
            raise UserError(
                f"{self.name}.step needs {needed[0]}, and is called with nothing after each step. "
                "Use one of torch.optim.lr_scheduler, such as LambdaLR, or the schedule keys."
            )
        if isinstance(self._scheduler, ReduceLROnPlateau):
            if (mode := self._scheduler.mode) not in watched:
                raise UserError(
                    f"ReduceLROnPlateau has the mode {mode}, and needs such a validation metric. "
                    "Give the run validation data, and set checkpoint.best to that metric."
                )
            self._metric = watched[mode]

    def _made(self, steps: int) -> tuple[Any, list[dict[str, Any]]]:
        make, twin = self._make, twin_of(self._optimizer, groups := deepcopy(self._first_groups))
        scheduler = make(twin, steps) if callable(make) else make
        if not (callable(make) and all(hasattr(scheduler, name) for name in ("step", "state_dict"))):
            raise UserError(
                f"scheduler {'gave' if callable(make) else 'is'} a {type(scheduler).__name__}. Pass a function, "
                "such as lambda optimizer, steps: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)."
            )
        vars(twin)["_opt_called"] = True  # or it would warn that the optimizer has not stepped
        return scheduler, groups

    @property
    def follows_the_step(self) -> bool:
        """Tells whether its rates depend on the step alone, and not on a metric."""
        return self._metric is None

    def outline(self, steps: int) -> dict[str, Any]:
        """Returns the settings and some learning rates of a new scheduler for a run of this length."""
        scheduler, groups = self._made(steps)
        found = deepcopy({key: value for key, value in scheduler.state_dict().items() if key[0] != "_"})
        rates = [sum(float(group["lr"]) for group in groups)]
        for step in range(1, min(steps, _MOST_OUTLINED_STEPS) if self.follows_the_step else 0):
            try:
                scheduler.step()
            except ValueError as error:  # OneCycleLR, past its length
                raise UserError(f"{self.name} fails at step {step} of {steps}: {error}. {_USE_STEPS}") from None
            rates.append(sum(float(group["lr"]) for group in groups))
        parts = np.array_split(rates, min(len(rates), _OUTLINED_PARTS))
        return found | {"mean rates": [float(part.mean()) for part in parts]}

    def catch_up(self, step: int) -> None:
        """Moves a new scheduler on to a step, in place of loading the state of one for another run."""
        for _ in range(step):
            self._scheduler.step()

    def check_grows_from(self, steps: int) -> None:
        """Raises if a cosine that fitted the shorter run has kept that length."""
        if steps - 1 <= (length := getattr(self._scheduler, "T_max", self._steps)) < self._steps - 1:
            raise UserError(
                f"{self.name} ends after {length} of the run's {self._steps} steps, and its rate would then climb "
                f"again. {_USE_STEPS}"
            )

    def begin_step(self, finished_steps: int) -> float:
        for own, real in zip(self._used, self._optimizer.param_groups, strict=True):
            real.update({key: own[key] for key in self._keys if key in own})
        return float(self._used[0]["lr"])

    def end_step(self) -> None:
        if self._metric is None:
            self._scheduler.step()

    def on_eval(self, row: Mapping[str, Any]) -> None:
        if self._metric is not None:
            self._scheduler.step(row[self._metric])

    def state_dict(self) -> dict[str, Any]:
        return {"scheduler": self._scheduler.state_dict(), "groups": self._groups}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._scheduler.load_state_dict(state["scheduler"])
        for group, saved in zip(self._groups, state["groups"], strict=True):
            group.update(saved)
