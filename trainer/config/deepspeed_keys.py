"""DeepSpeed's settings as config keys. Each is translated, or named as having no effect, or refused."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, get_args

from trainer.config.deepspeed_file import read_deepspeed_file
from trainer.config.demands import Demands
from trainer.config.keys import did_you_mean
from trainer.config.layers import Setting
from trainer.config.schema import ZeroOption
from trainer.errors import UserError

AUTO = "auto"
_ZERO = "zero_optimization"
_BATCH, _MICRO, _ACCUMULATION = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
# What the trainer does in its own way, with no change to the result.
_WITHOUT_EFFECT = (
    *("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "comms_logger.*", "_*"),
    *("tensorboard.*", "wandb.*", "comet.*", "csv_monitor.*", "flops_profiler.*", "checkpoint.*", "aio.*"),
    *("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "activation_checkpointing.*"),
    *("prescale_gradients", "gradient_predivide_factor", "sparse_gradients", "fp16.*", "bf16.*", "torch_autocast.*"),
    *(f"{_ZERO}.{key}" for key in ("offload_*.*", "*gather_*_weights_on_model_save", "*pin_memory")),
    *(f"{_ZERO}.{key}" for key in ("ignore_unused_parameters", "memory_efficient_linear", "elastic_checkpoint")),
    "optimizer.params.torch_adam",
    "optimizer.legacy_fusion",
    "seq_parallel_communication_data_type",
)
_KNOWN = (_BATCH, _MICRO, _ACCUMULATION, "gradient_clipping", f"{_ZERO}.stage", "optimizer.type", "scheduler.type")
_DECAY_KEYS = ("schedule.final_lr", "schedule.end_step")  # with one of these, the config asks for its own schedule
_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_SWITCHES = ("enabled", "shared_parameters.enabled")
_OPTIMIZERS = ("adamw", "adam", "sgd", "adagrad", "rmsprop", "lion")


class DeepSpeedKeys:
    def __init__(self, path: Path, demands: Demands) -> None:
        self._path, self._demands = path, demands
        self._left = read_deepspeed_file(path)
        self._lr: float | None = None  # the optimizer's

    def translate(self, processes: Callable[[], int]) -> list[str]:
        """Gives the keys that have no effect. `processes` is asked once the strategy is known."""
        for section in ("optimizer", "scheduler"):
            if any(key.startswith(f"{section}.") for key in self._left) and not self._left.get(f"{section}.type"):
                raise UserError(f"The {section} section of {self._path} has no type. Name one, or remove the section.")
        self._zero()
        self._precision()
        self._optimizer()
        self._scheduler()
        if (clip := self._take("gradient_clipping", float)) is not None:
            self._add("optim.clip_norm", clip or None, "gradient_clipping")
        self._batches(processes)
        left = [key for key, value in self._left.items() if value not in (AUTO, None)]
        for key in left:
            switched_off = self._left[key] is False or self._is_in_a_disabled_section(key)
            if not (switched_off or any(fnmatchcase(key, pattern) for pattern in _WITHOUT_EFFECT)):
                known = [*_KNOWN, *(f"{_ZERO}.{option}" for option in get_args(ZeroOption))]
                hint = did_you_mean(key, set(known) - {key}, cutoff=0.85)
                raise UserError(f"{self._path} has {key}, which is not supported.{hint or ' Remove it.'}")
        return [key for key in left if self._left[key] is not False]

    def _is_in_a_disabled_section(self, key: str) -> bool:
        parts = key.split(".")
        sections = (".".join(parts[:end]) for end in range(1, len(parts)))
        return any(self._left.get(f"{name}.{switch}") is False for name in sections for switch in _SWITCHES)

    def _take(self, key: str, kind: type, default: Any = None) -> Any:
        """Returns None for "auto", which leaves the matter to the config."""
        value = self._left.pop(key, default)
        if value in (AUTO, None):
            return None
        if kind is int and isinstance(value, float) and value.is_integer():  # sizes are written as 5e8
            return int(value)
        if type(value) is not kind and not (kind is float and type(value) is int):
            wanted = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list"}
            raise UserError(f'{key} in {self._path} is {value!r}. It should be {wanted[kind]}, or "auto".')
        return value

    def _add(self, key: str, value: Any, theirs: str) -> None:
        self._demands.add(key, value, f"{theirs} in {self._path}")

    def _pass_on(self, key: str, theirs: str, kind: type, default: Any = None) -> None:
        if (value := self._take(theirs, kind, default)) is not None:
            self._add(key, value, theirs)

    def _zero(self) -> None:
        if (stage := self._take(f"{_ZERO}.stage", int)) is not None:
            self._add("backend.strategy", strategy_of(stage, str(self._path)), f"{_ZERO}.stage")
        for key, section, older in (
            ("offload_optimizer", "offload_optimizer", "cpu_offload"),
            ("offload_params", "offload_param", "cpu_offload_param"),
        ):
            theirs = f"{_ZERO}.{section}.device"
            device = self._take(theirs, str, "cpu" if self._take(f"{_ZERO}.{older}", bool) else None)
            # DeepSpeed passes over an offload that the stage does not have.
            if device and (stage is None or stage >= (3 if key == "offload_params" else 1)):
                self._add(f"backend.{key}", is_offload(device, str(self._path)), theirs)
        for option in get_args(ZeroOption):
            if option.startswith("stage3_") and (short := f"{_ZERO}.{option.removeprefix('stage3_')}") in self._left:
                self._pass_on(f"backend.zero_options.{option}", short, int)
            kind = int if option.endswith(("size", "parameters", "distance", "threshold")) else bool
            self._pass_on(f"backend.zero_options.{option}", f"{_ZERO}.{option}", kind)

    def _precision(self) -> None:
        self._left = {key.replace("bfloat16.", "bf16.", 1): value for key, value in self._left.items()}
        says = [self._left.get(f"{section}.enabled") for section in ("fp16", "bf16", "torch_autocast")]
        for section in ("fp16", "bf16"):
            if self._take(f"{section}.enabled", bool):
                self._add("backend.precision", section, f"{section}.enabled")
        if self._take("torch_autocast.enabled", bool):
            half = self._take("torch_autocast.dtype", str) in ("float16", "fp16", "half", None)
            self._add("backend.precision", "fp16" if half else "bf16", "torch_autocast")
        if (traffic := self._take("communication_data_type", str)) is not None:
            if traffic not in ("fp32", "bf16", "bfp16"):
                raise UserError(f"{self._path} has communication_data_type {traffic}. Set it to fp32 or bf16.")
            self._add("backend.reduce_dtype", traffic.replace("bfp", "bf"), "communication_data_type")
        if says[0] is False and says[1] is False and not says[2]:
            self._add("backend.precision", "fp32", "fp16.enabled and bf16.enabled")
        elif False in says and AUTO not in says:
            self._demands.suggest("backend.precision", "fp32", str(self._path))

    def _optimizer(self) -> None:
        if not (kind := self._take("optimizer.type", str)):
            return
        if (name := kind.lower()) not in _OPTIMIZERS:
            raise UserError(
                f"{self._path} asks for the optimizer {kind!r}. It may name {', '.join(_OPTIMIZERS)}. For another, "
                "remove the section and set optim.name."
            )
        decoupled = self._take("optimizer.params.adam_w_mode", bool, True) is not False
        self._add("optim.name", "adamw" if name == "adam" and decoupled else name, "optimizer.type")
        if self._take("optimizer.params.bias_correction", bool) is False:
            raise UserError(
                f"{self._path} turns optimizer.params.bias_correction off, and PyTorch's Adam always has it. Remove it."
            )
        if not self._left.get("scheduler.type") and not any(map(self._demands.get, _DECAY_KEYS)):
            self._demands.suggest("schedule.name", "constant", f"{self._path}, which has no scheduler")
        self._lr = self._take("optimizer.params.lr", float)
        kinds = dict.fromkeys(("weight_decay", "momentum", "eps", "alpha"), float) | {"betas": list, "nesterov": bool}
        for key, value_kind in kinds.items():
            self._pass_on(f"optim.{key}", f"optimizer.params.{key}", value_kind)
        if name == "sgd":  # DeepSpeed's default, which is not the config's
            self._demands.suggest("optim.momentum", 0.0, f"optimizer.type in {self._path}")

    def _scheduler(self) -> None:
        kind, params = self._take("scheduler.type", str), "scheduler.params"
        # The first two schedulers set the learning rate themselves, whatever the optimizer was given.
        if kind != "WarmupCosineLR" and (peak := self._take(f"{params}.warmup_max_lr", float)) is not None:
            self._add("optim.lr", peak, f"{params}.warmup_max_lr")
        elif self._lr is not None:
            self._add("optim.lr", self._lr, "optimizer.params.lr")
        if not kind:
            return
        if kind not in _SCHEDULES:
            raise UserError(
                f"{self._path} asks for the scheduler {kind!r}. It may name {', '.join(_SCHEDULES)}. For another, "
                "remove the section and set schedule.name."
            )
        self._add("schedule.name", _SCHEDULES[kind], "scheduler.type")
        self._pass_on("schedule.warmup_steps", f"{params}.warmup_num_steps", int, 1000)
        self._pass_on("schedule.deepspeed_warmup", f"{params}.warmup_type", str, "log")
        self._demands.suggest("schedule.deepspeed_warmup", "log", f"scheduler.type in {self._path}")
        if kind != "WarmupLR":
            self._pass_on("schedule.end_step", f"{params}.total_num_steps", int)
        if kind != "WarmupCosineLR":
            self._pass_on("schedule.warmup_lr", f"{params}.warmup_min_lr", float)
            return
        optim = self._demands.applied("optim").optim
        if optim.name == "auto":  # the ratios need a rate now
            self._demands.suggest("optim.name", "sgd", f"scheduler.type in {self._path}")
        lr = self._demands.applied("optim").optim.lr
        for key, theirs, default in (("warmup_lr", "warmup_min_ratio", None), ("final_lr", "cos_min_ratio", 1e-4)):
            if (ratio := self._take(f"{params}.{theirs}", float, default)) is not None:
                if lr is None:
                    raise UserError(
                        f"WarmupCosineLR in {self._path} needs the optimizer's learning rate. Set optim.lr."
                    )
                self._add(f"schedule.{key}", ratio * lr, f"{params}.{theirs}")

    def _batches(self, processes: Callable[[], int]) -> None:
        # With no word on either, DeepSpeed takes one micro-batch a process for the step.
        implied = 1 if self._left.get(_MICRO, AUTO) != AUTO and self._left.get(_BATCH, AUTO) == AUTO else None
        self._pass_on("train.batch_size", _BATCH, int)
        self._pass_on("train.micro_batch_size", _MICRO, int)
        if (steps := self._take(_ACCUMULATION, int, implied)) is not None:
            accumulate(self._demands, Setting(steps, f"{_ACCUMULATION} in {self._path}"), processes())


def strategy_of(stage: int | str, origin: str) -> str:
    if str(stage) not in ("0", "1", "2", "3"):
        raise UserError(f"{origin} asks for ZeRO stage {stage}. The stages are 0 to 3.")
    return "ddp" if str(stage) == "0" else f"zero{stage}"


def is_offload(device: str, origin: str) -> bool:
    if device not in ("none", "cpu"):
        raise UserError(f"{origin} asks for offload to {device}. Only cpu is supported.")
    return device == "cpu"


def accumulate(demands: Demands, turns: Setting, processes: int) -> None:
    """`turns` is the gradient accumulation steps. With the processes and one of the two sizes, it settles the other."""
    if turns.value < 1:
        raise UserError(f"{turns.origin} is {turns.value}. It should be 1 or more.")
    count, origin = turns.value * processes, f"{turns.origin} ({turns.value}, on {processes} processes)"
    batch, micro = demands.get("train.batch_size"), demands.get("train.micro_batch_size")
    if micro:
        demands.add(
            "train.batch_size", micro.value * count, f"{origin} with a micro-batch of {micro.value} ({micro.origin})"
        )
        return
    batch = batch or Setting(demands.config.train.batch_size, "its default")
    if batch.value == "auto":
        raise UserError(f"{origin} needs a batch size, and train.batch_size is auto. Set it to a number.")
    if batch.value % count:
        raise UserError(
            f"train.batch_size is {batch.value} ({batch.origin}), which {origin} does not divide. Change one."
        )
    demands.add("train.micro_batch_size", batch.value // count, origin)
