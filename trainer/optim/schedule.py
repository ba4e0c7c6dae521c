"""The learning rate as a pure function of the step. No scheduler object exists, so none can drift or need saving."""

import math
from bisect import bisect_right

from trainer.config import Config
from trainer.config.plan import Plan


def learning_rate(config: Config, plan: Plan, step: int) -> float:
    """Returns the learning rate of the update that follows `step` finished steps."""
    schedule, peak = config.schedule, config.optim.lr
    assert peak is not None
    scale = lr_factor(config, plan)
    if schedule.gamma is not None:
        peak *= schedule.gamma ** bisect_right(plan.decay_steps, step)
    if schedule.deepspeed_warmup:
        # Its engine moves the schedule on after an update, and so is a step behind. Its cosine makes up for that.
        step = max(0, step - 1) if step <= plan.warmup_steps or schedule.name != "cosine" else step
    if step < plan.warmup_steps:
        if schedule.warmup_lr is None and not schedule.deepspeed_warmup:
            return scale * peak * (step + 1) / plan.warmup_steps
        start = schedule.warmup_lr or 0.0
        return scale * (start + (peak - start) * _warmed(step, plan.warmup_steps, schedule.deepspeed_warmup))
    if schedule.final_lr is None:
        return scale * peak
    if schedule.by_epoch:
        step = max(plan.warmup_steps, step - step % plan.steps_per_epoch)
    span = (schedule.end_step or plan.steps) - plan.warmup_steps
    progress = min(1.0, (step - plan.warmup_steps) / span) if span > 0 else 1.0
    remaining = 1 - progress if schedule.name == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return scale * (schedule.final_lr + (peak - schedule.final_lr) * remaining)


def lr_factor(config: Config, plan: Plan) -> float:
    """Returns what `optim.lr_batch_size` multiplies the learning rates by."""
    ratio = plan.batch_size / (config.optim.lr_batch_size or plan.batch_size)
    return ratio if config.optim.lr_scaling == "linear" else math.sqrt(ratio)


def _warmed(step: int, steps: int, shape: str | None) -> float:
    if shape == "log":
        return math.log(step + 1) / math.log(max(2, steps))
    return (step if shape else step + 1) / steps
