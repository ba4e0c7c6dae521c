"""The optimizer and its parameter groups."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer.config import Config
from trainer.config.schema import OptimConfig
from trainer.errors import UserError
from trainer.optim.phases import PhasedOptimizer
from trainer.optim.probe import OptimizerProbe, probe_optimizer, probe_own_optimizer
from trainer.optim.registry import construct
from trainer.utils import some_of

_EXAMPLE = "Pass a function, such as lambda model: torch.optim.AdamW(model.parameters())."


def make_optimizer(config: Config, model: nn.Module, head: set[nn.Parameter]) -> tuple[Optimizer, OptimizerProbe]:
    """Each group's `lr_scale` is its factor on the scheduled learning rate. `head` matters only with a backbone_lr."""
    settings = config.optim
    _check_sharding(probe := probe_optimizer(settings), settings.name, config)
    fused = {"fused": True} if _can_fuse(settings, model) and not config.backend.exact else {}
    return construct(settings, _parameter_groups(settings, model, head), **fused), probe


def adopt_optimizer(
    make: Any, config: Config, model: nn.Module, phases: Sequence[str] = ()
) -> tuple[Optimizer, OptimizerProbe]:
    """Calls the user's function, which gives an optimizer, or one for each of the step's `phases`."""
    if isinstance(make, Optimizer) or not callable(make):
        raise UserError(f"optimizer is a {type(make).__name__}. {_EXAMPLE}")
    made = make(model)
    if not phases:
        return _adopted(made, config, model)
    if not (isinstance(made, Mapping) and set(made) == set(phases)):
        given = f"the keys {some_of(made)}" if isinstance(made, Mapping) else f"a {type(made).__name__}"
        raise UserError(f"The optimizer function gave {given}. It must give a dict with the keys {some_of(phases)}.")
    members, probes = zip(*(_adopted(made[name], config, model) for name in phases), strict=True)
    # ZeRO's flat tensors would be updated in every phase, so each tensor is updated whole.
    facts = OptimizerProbe(
        False, all(one.tensorwise for one in probes), frozenset().union(*(one.scalar_keys for one in probes))
    )
    return PhasedOptimizer(dict(zip(phases, members, strict=True))), facts


def _adopted(optimizer: Any, config: Config, model: nn.Module) -> tuple[Optimizer, OptimizerProbe]:
    """Takes what is frozen out of the groups."""
    if not isinstance(optimizer, Optimizer):
        several = " Several optimizers need step= as a dict with the same keys." * isinstance(optimizer, Mapping)
        raise UserError(
            f"The optimizer function gave a {type(optimizer).__name__}, and not an optimizer. {_EXAMPLE}{several}"
        )
    own = set(model.parameters())
    for group in optimizer.param_groups:
        if not own.issuperset(group["params"]):
            raise UserError("The optimizer has parameters of another model. Build it from the function's argument.")
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        group.pop("param_names", None)
        optimizer.defaults = {key: value for key, value in group.items() if key != "params"} | optimizer.defaults
    if not any(group["params"] for group in optimizer.param_groups):
        raise UserError("The optimizer has no parameter to train. Leave requires_grad on for at least one.")
    _check_sharding(probe := probe_own_optimizer(optimizer), type(optimizer).__name__, config)
    return optimizer, probe


def _check_sharding(probe: OptimizerProbe, name: str, config: Config) -> None:
    if not probe.tensorwise and config.backend.strategy not in ("auto", "ddp"):
        raise UserError(
            f"{name} needs all tensors in one process, and {config.backend.strategy} shares them out. Use "
            "backend.strategy=ddp, or an optimizer that updates each tensor by itself, such as adamw or timm/muon."
        )


def _parameter_groups(config: OptimConfig, model: nn.Module, head: set[nn.Parameter]) -> list[dict[str, Any]]:
    architecture = set(getattr(model, "architecture_parameters", tuple)())
    if not architecture and (config.architecture_lr is not None or config.architecture_weight_decay):
        raise UserError("The model has no architecture weights. Remove the optim.architecture keys, or use darts.")
    exempt = set() if config.decay_bias_and_norm else _not_to_decay(model)
    groups = defaultdict(list)
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        if parameter in architecture:
            kind, lr, decay = 2, config.architecture_lr, config.architecture_weight_decay
        else:
            assert config.backbone_lr != "auto"
            kind, lr = int(parameter in exempt), None if parameter in head else config.backbone_lr
            decay = 0.0 if kind else config.weight_decay
        groups[kind, 1.0 if lr is None else lr / (config.lr or 1.0), decay].append(parameter)
    if not groups:
        raise UserError("The model has no parameter to train. Leave requires_grad on for at least one.")
    return [{"params": groups[key], "lr_scale": key[1], "weight_decay": key[2]} for key in sorted(groups)]


def _not_to_decay(model: nn.Module) -> set[nn.Parameter]:
    # A LayerNorm over several axes has weights of more than one dimension.
    norms = (module for module in model.modules() if isinstance(module, nn.LayerNorm | nn.RMSNorm))
    # timm's models name their position embeddings and tokens.
    named: Any = getattr(model, "no_weight_decay", tuple)()
    plain = {p for name, p in model.named_parameters() if p.ndim <= 1 or any(fnmatchcase(name, n) for n in named)}
    return plain | {p for norm in norms for p in norm.parameters()}


def _can_fuse(config: OptimConfig, model: nn.Module) -> bool:
    sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    floats = all(p.is_floating_point() for p in model.parameters())
    return config.name in ("sgd", "adamw", "adam") and floats and not sparse and "foreach" not in config.args
