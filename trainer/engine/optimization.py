"""A run's optimizer and scheduler, from the config or from the user's functions."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from torch import nn

from trainer.checkpoint.format import RunRecord
from trainer.config import Config, updated
from trainer.config.plan import Plan
from trainer.config.schema import OptimConfig, ScheduleConfig
from trainer.engine.early_stopping import Monitor
from trainer.engine.objects import UserObjects
from trainer.errors import UserError
from trainer.models.head import head_parameters
from trainer.models.hugging_face import is_peft, pretrained_parts
from trainer.models.placeholders import values_of
from trainer.models.probe import ModelProbe
from trainer.models.state import parameters_by_name
from trainer.optim import Optimization, adopt_optimizer, make_optimizer
from trainer.optim.phases import members_of
from trainer.optim.probe import same_bits_in_pieces
from trainer.optim.registry import default_lr
from trainer.optim.schedule import lr_factor
from trainer.optim.schedulers import OwnScheduler, Scheduler
from trainer.utils import log, some_of

_SHARE_OF_A_WEIGHT, _STEPS_FOR_THE_SHARE = 2.2e-3, 100
_SHORTEST, _LONGEST = 20, 5000  # in steps. Beyond these the rate stays


def automatic_optimizer(
    config: Config, model: nn.Module, earlier: RunRecord | None, is_replaced: bool
) -> dict[str, Any]:
    """Returns what `optim.name=auto` and a missing rate come to. SGD at 0.1 would ruin a transformers model."""
    if config.optim.name != "auto":
        return {"optim.lr": default_lr(config.optim)} if config.optim.lr is None else {}
    parts = pretrained_parts(model)
    if is_replaced or not parts or (earlier and earlier.config["optim.name"] == "sgd"):
        return {"optim.name": "sgd"}
    is_adapted, is_loaded = any(map(is_peft, model.modules())), any(part.name_or_path for part in parts)
    lr = 2e-4 if is_adapted else 5e-5 if is_loaded else 6e-4
    lr = earlier.config["optim.lr"] if earlier else lr
    log.info(f"No optim key is set, so this transformers model gets AdamW with optim.lr={lr:g}.")
    return {"optim.name": "adamw", "optim.lr": lr, "optim.clip_norm": config.optim.clip_norm or 1.0}


def automatic_backbone_lr(model: nn.Module, probe: ModelProbe, steps: int) -> float:
    """AdamW moves every weight by about its rate, so the rate is a share of a typical weight.

    Published weights differ fifteenfold in size. A longer run has more steps to get as far, and so takes smaller ones.
    """
    head = head_parameters(model, probe.called)
    matrices = [one for one in model.parameters() if one.ndim > 1 and one not in head] or list(head)
    typical = median(
        values_of(one).detach().flatten()[:65536].double().square().mean().sqrt().item() for one in matrices
    )
    length = min(max(steps, _SHORTEST), _LONGEST) / _STEPS_FOR_THE_SHARE
    return float(f"{_SHARE_OF_A_WEIGHT * typical * length**-0.25:.2g}")


def make_optimization(
    config: Config,
    objects: UserObjects,
    model: nn.Module,
    probe: ModelProbe,
    plan: Plan,
    watched: dict[str, str],
    trains: bool,
) -> tuple[Optimization, dict[str, str]]:
    """Also gives a description of each of the user's objects, which a resume compares."""
    described, phases = {}, list(objects.step) if isinstance(objects.step, Mapping) and trains else []
    if phases and objects.optimizer is None:
        raise UserError(
            f"step has phases, so optimizer must be a function that gives a dict with the keys {some_of(phases)}."
        )
    if objects.optimizer is None:
        head = set() if config.optim.backbone_lr is None else head_parameters(model, probe.called)
        optimizer, facts = make_optimizer(config, model, head)
    else:
        _warn_of_idle_keys(
            "optim", config.optim, OptimConfig(name="sgd", clip_norm=config.optim.clip_norm), "optimizer"
        )
        optimizer, facts = adopt_optimizer(objects.optimizer, config, model, phases)
        groups = optimizer.param_groups
        settings = [
            {key: value for key, value in group.items() if isinstance(value, float | tuple)} for group in groups
        ]
        described["optimizer"] = f"{'+'.join(type(one).__name__ for one in members_of(optimizer))} {settings}"
        # The config's schedule then runs up to the first group's rate, and the others follow in proportion.
        peak = next((float(group["lr"]) for group in groups if group["lr"]), 1.0)
        config = updated(config, {"optim": {"lr": peak}})
        for group in groups:
            group["lr_scale"] = float(group["lr"]) / peak
        _freeze_the_rest(model, {parameter for group in groups for parameter in group["params"]})
    if config.backend.exact and any(group.get("fused") for group in optimizer.param_groups):
        raise UserError(
            "backend.exact cannot go with a fused optimizer, whose bits depend on where a tensor is cut. "
            "Remove fused=True."
        )
    in_pieces = facts.elementwise and config.backend.strategy not in ("auto", "ddp")
    if config.backend.exact and in_pieces and not same_bits_in_pieces(optimizer):
        raise UserError(
            f"backend.exact cannot go with {type(optimizer).__name__} under {config.backend.strategy}: on this CPU its "
            "bits depend on where a tensor is cut. Use backend.strategy=ddp, or another optimizer."
        )
    scheduler = Scheduler(optimizer, config, plan)
    if objects.scheduler is not None:
        _warn_of_idle_keys("schedule", config.schedule, ScheduleConfig(), "scheduler")
        for group in optimizer.param_groups if objects.optimizer is None else ():
            group["lr"] *= group["lr_scale"] * lr_factor(config, plan)
        scheduler = OwnScheduler(objects.scheduler, optimizer, plan.steps, watched)
        described["scheduler"] = scheduler.name
    return Optimization(optimizer, scheduler, facts.elementwise, facts.scalar_keys), described


def plateau_metrics(monitor: Monitor | None, losses: list[str]) -> dict[str, str]:
    """Returns what a scheduler for plateaus watches in each of its modes."""
    return ({"min": losses[0]} if losses else {}) | ({monitor.mode: monitor.metric} if monitor else {})


def _warn_of_idle_keys(section: str, given: Any, default: Any, argument: str) -> None:
    if idle := [f"{section}.{key}" for key, value in given if value != getattr(default, key)]:
        log.warning(f"Your {argument} takes the place of {some_of(idle)}.")


def _freeze_the_rest(model: nn.Module, trained: set[nn.Parameter]) -> None:
    rest = {name: p for name, p in parameters_by_name(model).items() if p.requires_grad and p not in trained}
    for parameter in rest.values():
        parameter.requires_grad_(False)
    if rest:
        log.warning(f"These are not in your optimizer, and are now frozen: {some_of(rest)}.")
