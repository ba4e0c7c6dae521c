"""The config, completed from the launcher's own settings and from a DeepSpeed file."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from trainer.config import Config, ConfigLike
from trainer.config.deepspeed_keys import AUTO, DeepSpeedKeys, accumulate, is_offload, strategy_of
from trainer.config.demands import Demands
from trainer.config.layers import Setting, gather
from trainer.distributed.launch.command import (
    AccelerateCommand,
    accelerate_command,
    processes_left_to_start,
    without_deepspeed_flags,
)
from trainer.distributed.launch.placement import placement
from trainer.errors import UserError
from trainer.utils import log, some_of

_ACCELERATE = "`accelerate launch`"
# By FSDP_SHARDING_STRATEGY for its first version, and by FSDP_RESHARD_AFTER_FORWARD for either.
_SHARDINGS: dict[tuple[str, ...], dict[str, Any]] = {
    ("no_shard", "3"): {"strategy": "ddp"},
    ("shard_grad_op", "2", "false"): {"strategy": "fsdp", "keep_gathered": True},
    ("full_shard", "1", "true"): {"strategy": "fsdp"},
}
# Hybrid sharding is one of those within each node.
_HYBRID = {"hybrid_shard": "1", "4": "1", "hybrid_shard_zero2": "2", "5": "2"}


def follow_launcher(*layers: ConfigLike, script: Sequence[str] = ()) -> Config:
    """Loads the config together with the launcher's settings. One that two places give differently is an error.

    `script` is the command line of a program that calls `fit`.
    """
    demands, place, command = Demands(gather(*layers)), placement(), accelerate_command()
    if place.launched and (own := demands.get("backend.processes")) and own.value != place.processes:
        raise UserError(
            f"backend.processes is {own.value} ({own.origin}), but the launcher started {place.processes}. "
            "Set backend.processes=auto, or change the launcher's count."
        )
    if processes := processes_left_to_start(command, place, demands.config):
        demands.add("backend.processes", processes, _ACCELERATE)
    for file in without_deepspeed_flags(script)[1]:
        own = demands.get("backend.deepspeed_config")
        is_same = own and Path(own.value).resolve() == Path(file).resolve()
        demands.add("backend.deepspeed_config", own.value if own and is_same else file, "the script's command line")
    _follow_accelerate(demands, command)
    _follow_deepspeed_file(demands)
    if _is_set("ACCELERATE_USE_DEEPSPEED"):
        demands.suggest("backend.strategy", "zero2", _ACCELERATE)  # Accelerate's default stage
    # Accelerate's questionnaire writes "no" and 1 into every file, so they yield to a config that says more.
    if command.precision_in_file == "no":
        demands.suggest("backend.precision", "fp32", _ACCELERATE)
    if (accumulation_steps := _number("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", int)) not in (None, 1):
        origin = f"gradient_accumulation_steps of {_ACCELERATE}"
        accumulate(demands, Setting(accumulation_steps, origin), _processes(demands))
    config = demands.applied()
    if config.backend.strategy == "auto" and (config.backend.offload_optimizer or config.backend.offload_params):
        raise UserError("Offload needs ZeRO. Set backend.strategy=zero3, or add backend/zero3-offload.")
    return config


def process_count(config: Config) -> int:
    """That the run will have, whoever starts them."""
    backend, place = config.backend, placement()
    if place.launched or (backend.processes == "auto" and backend.strategy == "auto"):
        return place.processes
    if backend.processes != "auto":
        return backend.processes
    from trainer.distributed.world import default_processes

    return default_processes(backend)


def _processes(demands: Demands) -> int:
    return process_count(demands.applied("backend"))


def _follow_accelerate(demands: Demands, command: AccelerateCommand) -> None:
    env, settings = os.environ, _fsdp_settings() if _is_set("ACCELERATE_USE_FSDP") else {}
    for other in ("MEGATRON_LM", "PARALLELISM_CONFIG"):
        if _is_set(f"ACCELERATE_USE_{other}"):
            raise UserError(f"{_ACCELERATE} asks for {other.lower()}, which is not supported. Use ZeRO or FSDP alone.")
    if _is_set("ACCELERATE_USE_DEEPSPEED"):
        if stage := env.get("ACCELERATE_DEEPSPEED_ZERO_STAGE"):
            settings["strategy"] = strategy_of(stage, _ACCELERATE)
        for key, part in (("offload_optimizer", "OPTIMIZER"), ("offload_params", "PARAM")):
            if is_offload(env.get(f"ACCELERATE_DEEPSPEED_OFFLOAD_{part}_DEVICE", "none"), _ACCELERATE):
                settings[key] = True
        if (file := env.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none":
            settings["deepspeed_config"] = file
        if (clip := _number("ACCELERATE_GRADIENT_CLIPPING", float)) is not None:
            demands.add("optim.clip_norm", clip or None, f"gradient_clipping of {_ACCELERATE}")
    # The launcher passes "no" when it was told nothing, too.
    if (precision := env.get("ACCELERATE_MIXED_PRECISION", "no").lower()) != "no" or command.precision_flag:
        settings["precision"] = "fp32" if precision == "no" else precision
    compiler = env.get("ACCELERATE_DYNAMO_BACKEND", "no").lower(), env.get("ACCELERATE_DYNAMO_MODE", "default")
    if compiler[0] == "inductor":
        settings["compile"] = True if compiler[1] == "default" else compiler[1]
    if _is_set("ACCELERATE_USE_CPU"):
        settings["device"] = "cpu"
    for key, value in settings.items():
        demands.add(f"backend.{key}", value, _ACCELERATE)


def _fsdp_settings() -> dict[str, Any]:
    if _is_set("FSDP_OFFLOAD_PARAMS"):
        raise UserError(f"{_ACCELERATE} asks FSDP to offload. Turn that off, or use backend/zero3-offload instead.")
    settings: dict[str, Any] = {"activation_checkpointing": True} if _is_set("FSDP_ACTIVATION_CHECKPOINTING") else {}
    asked = {os.environ.get(f"FSDP_{key}", "true").lower() for key in ("SHARDING_STRATEGY", "RESHARD_AFTER_FORWARD")}
    if asked & _HYBRID.keys() and not (place := placement()).on_one_node:
        settings["shard_size"] = place.local_processes
    asked = {_HYBRID.get(name, name) for name in asked}
    if unknown := asked - {"none", *(name for names in _SHARDINGS for name in names)}:
        raise UserError(f"{_ACCELERATE} asks for {unknown.pop()}. Name FULL_SHARD, SHARD_GRAD_OP or HYBRID_SHARD.")
    return settings | next((value for names, value in _SHARDINGS.items() if asked & set(names)), {"strategy": "fsdp"})


def _follow_deepspeed_file(demands: Demands) -> None:
    """The file is then dropped from the config, which repeats the run without it."""
    if not (named := demands.get("backend.deepspeed_config")):
        return
    demands.clear("backend.deepspeed_config")
    idle = DeepSpeedKeys(Path(named.value).expanduser(), demands).translate(partial(_processes, demands))
    if idle and placement().rank == 0:
        log.info(f"These keys of {named.value} have no effect here: {some_of(idle, 12)}.")


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")


def _number(variable: str, kind: type) -> Any:
    text = os.environ.get(variable, AUTO).lower()
    try:
        return None if text in (AUTO, "none") else kind(text)
    except ValueError:
        raise UserError(f"{variable} is {text!r}. Set it to a number, or to auto.") from None
