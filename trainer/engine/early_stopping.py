"""Which evaluation is the best so far, and whether the run has waited long enough for a better one."""

import math
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple

from trainer.checkpoint.format import Progress
from trainer.config import Config
from trainer.config.plan import Plan
from trainer.errors import UserError

_HIGHER_IS_BETTER = {"top1": True, "top5": True, "loss": False, "perplexity": False, "token_accuracy": True}


class Monitor(NamedTuple):
    """The logged metric that picks the best checkpoint and that early stopping watches, with its good direction."""

    metric: str
    mode: Literal["max", "min"]

    def is_better(self, value: float, other: float | None, margin: float = 0.0) -> bool:
        sign = 1 if self.mode == "max" else -1
        return math.isfinite(value) and (other is None or sign * (value - other) > margin)

    def note_improvement(self, progress: Progress, row: Mapping[str, Any], margin: float) -> None:
        if self.is_better(row[self.metric], progress.improved_to.get(self.metric), margin):
            progress.improved_step, progress.improved_to = progress.step, {self.metric: row[self.metric]}


def choose_monitor(config: Config, directions: Mapping[str, bool | None], sets: Collection[str]) -> Monitor | None:
    """`directions` says of each metric whether higher is better, and `sets` are what the logged names begin with."""
    asked, mode = config.checkpoint.best, config.checkpoint.best_mode
    splits = ("val", "val_ema")[: 2 if config.ema.decay else 1]
    logged = {f"{split}/{start}{name}": name for split in splits for start in sets for name in directions}
    usual = [key for name in ("top1", "loss") for key in logged if logged[key] == name]
    usual += [key for key, name in logged.items() if directions[name] is not None]
    if asked is None or (asked == "auto" and not usual):
        if config.train.patience_epochs or config.train.patience_steps:
            raise UserError("Early stopping watches checkpoint.best. Give the run validation data, and set that key.")
        return None
    if (metric := usual[0] if asked == "auto" else asked) not in logged:
        raise UserError(
            f"checkpoint.best is {metric}, which this run does not log. Use {', '.join([*logged, 'auto'])} or null."
        )
    if mode != "auto":
        return Monitor(metric, mode)
    if (higher := _HIGHER_IS_BETTER.get(logged[metric], directions[logged[metric]])) is None:
        raise UserError(f"Is a higher {metric} better? Set checkpoint.best_mode to max or min.")
    return Monitor(metric, "max" if higher else "min")


def has_ended(progress: Progress, plan: Plan) -> bool:
    """A run ends at its last step, at a callback's stop, or at an evaluation that has run out of patience."""
    if progress.step >= plan.steps or progress.stopped:
        return True
    if plan.patience is None or not progress.step or not plan.evaluates_at(progress.step):
        return False
    return progress.step - progress.improved_step >= plan.patience
