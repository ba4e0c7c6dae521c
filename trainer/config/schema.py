"""The one schema. Every quantity lives here, and the settings of Accelerate and DeepSpeed are made from it."""

from functools import reduce
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.config.data import DataConfig
from trainer.config.images import IMAGE_KEYS, AugmentConfig, DistillConfig
from trainer.config.section import (
    Auto,
    Count,
    Fraction,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    Text,
    key,
)
from trainer.config.text import GENERATING, TEXT_KEYS, DpoConfig, LoraConfig, TextConfig


class RunConfig(Section):
    dir: Text | None = key(
        None, "A path, or an `s3://`, `gs://` or `az://` URL. Default: `runs/DATA-MODEL-HASH`, on any layout"
    )
    accept_changes: bool = key(False, "Resume although the config or the data has changed")
    checks: bool = key(True, "Refuse data or a model that would likely give a wrong result")
    retry_seconds: NonNegative = key(120, "How long one failing request to a store is retried")
    lease_seconds: Positive = key(30, "How long a lease on the folder must stand still to be taken over")


class TaskConfig(Section):
    kind: Literal["auto", "multiclass", "multilabel", "regression", "labels", "language_model", "preference"] = key(
        "auto", "auto goes by the data. The last three are for text, where `labels` is any of the three before it"
    )
    factory: Text | None = key(None, "`module:function`, which returns `fit`'s keyword arguments as a dict")
    args: dict[str, Any] = key({}, "Keyword arguments for that function")
    measure: bool = key(
        True, "Measure what your loss is a mean of, and which parts train. Runs of earlier releases keep false"
    )

    @property
    def label_kind(self) -> str:
        """Returns the kind of labels that is asked for, or auto."""
        return "auto" if self.kind in (*GENERATING, "labels") else self.kind

    @model_validator(mode="after")
    def _args_have_a_taker(self) -> Self:
        if self.args and not self.factory:
            raise ValueError("args are for a factory: set task.factory to module:function")
        return self


class ModelConfig(Section):
    selector = "name"

    name: Text = key(
        "resnet18",
        "A torchvision classifier, `timm/NAME`, a built-in model, `module:factory`, or a transformers checkpoint",
    )
    revision: Text | None = key(None, "A checkpoint's branch, tag or commit on the hub. A run keeps the commit")
    pretrained: bool = key(
        False, "Start from the published weights. For a checkpoint of transformers, the default is true"
    )
    weights: Text | None = key(None, "A run, a checkpoint or a file to start from")
    quantize_base: Literal["nf4"] | None = key(None, "QLoRA: the frozen base of an adapter is held in 4 bits")
    stem: Literal["small", "small-pooled"] | None = key(None, "A first layer for small images")
    head_scale: Positive | None = key(None, "Multiplies the first weights of a head for new classes")
    freeze: Text | tuple[Text, ...] | None = key(None, "`backbone`, or a list of names or patterns")
    args: dict[str, Any] = key({}, "Keyword arguments for the model")

    @classmethod
    def outdated_by(cls, variant: Any) -> set[str]:
        return {"args", "stem", "revision"}


class EmaConfig(Section):
    decay: Annotated[float, Field(gt=0, lt=1)] | None = key(None, "Turns the moving average of the weights on")
    every_steps: Count = key(1, "The steps between its updates")
    warmup: bool = key(False, "Start with a lower decay")


class QuantizeConfig(Section):
    mode: Literal["float", "qat", "calibration", "int8"] = key("float", "`qat` is quantization-aware training")
    momentum: Share = key(0.1, "A step's share in the moving minimum and maximum")
    calibration_samples: Count = key(1024, "The training images that calibration sees")


class OptimConfig(Section):
    selector = "name"
    variants = {
        "sgd": {"lr": 0.1, "momentum": 0.9, "nesterov": False},
        "adamw": {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8},
        "rmsprop": {"lr": 1e-3, "momentum": 0.0, "alpha": 0.99, "eps": 1e-8},
    }

    name: Text = key(
        "auto",
        "Any of torch or timm. auto is SGD; but AdamW for text, and for a transformers model with no other optim key",
    )
    lr: NonNegative | None = key(None, "The peak. Default: 0.1 for SGD, 0.001 for RMSprop, else the optimizer's")
    lr_batch_size: Count | None = key(None, "Scale the learning rates from this batch size to the run's")
    lr_scaling: Literal["linear", "sqrt"] = key("linear", "With the batch size, or with its square root")
    backbone_lr: Auto | NonNegative | None = key(
        None, "The peak learning rate of all but the head. auto suits AdamW, the weights' size and the run's length"
    )
    architecture_lr: NonNegative | None = key(None, "That of a supernet's architecture weights")
    architecture_weight_decay: NonNegative = key(0.0, "The weight decay of those")
    weight_decay: NonNegative = key(0.0, "As the optimizer defines it")
    decay_bias_and_norm: bool = key(True, "false exempts what has under two dimensions, LayerNorm and RMSNorm")
    clip_norm: Positive | None = key(None, "Gradient clipping: the limit on the whole gradient's L2 norm")
    momentum: Fraction | None = key(None, "Default: 0.9 for SGD, 0 for RMSprop")
    nesterov: bool | None = key(None, "SGD's Nesterov momentum. Default: false")
    betas: tuple[Fraction, Fraction] | None = key(None, "Default: `[0.9, 0.999]` for AdamW")
    alpha: Fraction | None = key(None, "Default: 0.99 for RMSprop")
    eps: Positive | None = key(None, "Default: 1e-8 for AdamW and RMSprop")
    muon_precision: Literal["bf16", "fp32"] | None = key(None, "What `timm/muon` orthogonalises in. Default: bf16")
    args: dict[str, Any] = key({}, "The optimizer's other keyword arguments")

    @classmethod
    def foreign_to(cls, variant: Any) -> set[str]:
        """Any other optimizer is checked against its own signature, once torch is loaded."""
        return super().foreign_to(variant) if str(variant) in cls.variants else set()

    @classmethod
    def outdated_by(cls, variant: Any) -> set[str]:
        return super().foreign_to(variant) - {"lr"} | {"args", "muon_precision"}

    @model_validator(mode="before")
    @classmethod
    def _named(cls, values: Any) -> Any:
        """The name may have any letter case. Settings without a name are those of SGD."""
        if not (isinstance(values, dict) and isinstance(name := values.get("name", "auto"), str)):
            return values
        fields = cls.model_fields
        is_tuned = any(
            values.get(key, fields[key].default) != fields[key].default for key in fields.keys() - {"name", "clip_norm"}
        )
        return values | {"name": "sgd" if name.lower() == "auto" and is_tuned else name.lower()}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.lr == 0 and (self.backbone_lr or self.architecture_lr):
            raise ValueError("the other learning rates follow lr's schedule, so it must be above 0")
        if self.lr_scaling != "linear" and not self.lr_batch_size:
            raise ValueError("lr_scaling needs lr_batch_size, the batch size that lr is for")
        if self.nesterov and not self.momentum:
            raise ValueError("nesterov needs a momentum above 0")
        return self


class ScheduleConfig(Section):
    alternatives = (
        ("warmup_epochs", "warmup_steps"),
        ("warmup_epochs", "warmup_share"),
        ("warmup_share", "warmup_steps"),
        ("every_epochs", "every_steps"),
        ("milestone_epochs", "milestone_steps"),
    )
    selector = "name"
    variants = {
        "linear": {"final_lr": 0.0, "end_step": None, "by_epoch": None},
        "cosine": {"final_lr": 0.0, "end_step": None, "by_epoch": None},
        "step": {"gamma": 0.1, "every_epochs": None, "every_steps": None},
        "multistep": {"gamma": 0.1, "milestone_epochs": None, "milestone_steps": None},
    }

    name: Literal["constant", "linear", "cosine", "step", "multistep"] = key("cosine", "Its shape")
    warmup_epochs: NonNegative | None = key(None, "The length of a linear warm-up")
    warmup_steps: Natural | None = key(None, "The same in steps. Step `n` of `w` gets `n/w` of the peak")
    warmup_share: Fraction | None = key(None, "The same as a share of the run")
    deepspeed_warmup: Literal["log", "linear"] | None = key(None, "Warm up as DeepSpeed's schedulers do")
    warmup_lr: NonNegative | None = key(None, "The learning rate that the warm-up rises from. Default: 0")
    final_lr: NonNegative | None = key(None, "Where `linear` and `cosine` end. Default: 0")
    end_step: Count | None = key(None, "The step at which they get there, and stay. Default: the last")
    by_epoch: bool | None = key(None, "They change only between epochs. Default: false")
    gamma: Positive | None = key(None, "The factor of `step` and `multistep`. Default: 0.1")
    every_epochs: Positive | None = key(None, "For `step`, counted from the start of the run")
    every_steps: Count | None = key(None, "The same in steps")
    milestone_epochs: tuple[Positive, ...] | None = key(None, "For `multistep`, counted from the start of the run")
    milestone_steps: tuple[Count, ...] | None = key(None, "The same in steps")

    @model_validator(mode="after")
    def _decay_points_given(self) -> Self:
        if self.name == "step" and not (self.every_epochs or self.every_steps):
            raise ValueError("the step schedule needs every_epochs or every_steps")
        if self.name == "multistep" and not (self.milestone_epochs or self.milestone_steps):
            raise ValueError("the multistep schedule needs milestone_epochs or milestone_steps")
        return self


class TrainConfig(Section):
    alternatives = (("epochs", "steps"), ("patience_epochs", "patience_steps"))

    epochs: Count | Positive | None = key(None, "The length of the run. Default: 10")
    steps: Count | None = key(None, "The same in optimizer steps")
    batch_size: Auto | Count = key(256, "The samples of one step, over all processes. auto goes by the data's size")
    batch_tokens: Count | None = key(
        None, "For language models, it overrules `batch_size`: a step takes whole rows up to this many tokens"
    )
    micro_batch_size: Auto | Count = key("auto", "Samples in a forward pass. Gradient accumulation fills the batch")
    loss: Text | None = key(None, "`module:factory`, which returns your own loss, such as `torch.nn:L1Loss`")
    label_smoothing: Fraction = key(0.0, "It is not applied to the validation loss")
    patience_epochs: Positive | None = key(None, "Early stopping: how long to wait for an improvement")
    patience_steps: Count | None = key(None, "The same in steps")
    min_improvement: NonNegative = key(0.0, "What counts as an improvement")
    max_bad_steps: Auto | Natural = key(
        "auto",
        "The limit on steps whose loss or gradient is not finite. auto: 10 or a quarter of all, and 4 in a row",
    )
    spike_sigma: Positive | None = key(
        None, "Also skip a step whose gradient norm is this many standard deviations above the last 128"
    )
    sampling: Literal["shuffle", "balanced"] = key("shuffle", "`balanced` draws each class equally often")
    repeats: Count = key(1, "Repeated augmentation: each sample that is drawn comes this often in its batch")
    class_weights: Literal["balanced"] | tuple[NonNegative, ...] | dict[str, NonNegative] | None = key(
        None, "`balanced`, a list, or a mapping by class"
    )

    @field_validator("class_weights", mode="before")
    @classmethod
    def _classes_as_text(cls, weights: Any) -> Any:
        return {str(name): weight for name, weight in weights.items()} if isinstance(weights, dict) else weights

    @model_validator(mode="before")
    @classmethod
    def _default_length(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("epochs") is None and values.get("steps") is None:
            return values | {"epochs": 10}
        return values

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.sampling == self.class_weights:
            raise ValueError("balanced sampling and balanced class weights would correct twice: keep one")
        if self.batch_tokens:
            return self
        if self.micro_batch_size != "auto" and self.batch_size != "auto" and self.batch_size % self.micro_batch_size:
            raise ValueError(
                f"batch_size ({self.batch_size}) must be a multiple of micro_batch_size ({self.micro_batch_size}): "
                "change one, or set train.micro_batch_size=auto"
            )
        return self


class EvalConfig(Section):
    alternatives = (("every_epochs", "every_steps"),)

    every_epochs: Positive | None = key(None, "Default: 1. The last step is always evaluated")
    every_steps: Count | None = key(None, "The same in steps")
    batch_size: Auto | Count = key("auto", "For each process. auto is the micro-batch")
    metrics: Text | tuple[Text, ...] = key("auto", "Metrics of the whole set, by name, such as `[f1, auc]`")
    tta: bool | Literal["all", "shift"] = key(
        False, "Average with the mirror image. `all` adds both upside down, and `shift` both moved by a pixel"
    )
    whole_weights: Auto | bool = key("auto", "ZeRO-3 and FSDP gather them all. auto: where `generate` may be called")


# The keys of DeepSpeed's zero_optimization section that change speed and memory alone.
ZeroOption = Literal[
    "allgather_bucket_size",
    "allgather_partitions",
    "contiguous_gradients",
    "overlap_comm",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_model_persistence_threshold",
    "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size",
    "sub_group_size",
]

CompileMode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]
_NOT_EXACT: dict[str, tuple[Any, str]] = {
    "precision": ("fp16", "each backend scales the loss in its own way"),
    "param_dtype": ("bf16", "one process and DDP have no such weights"),
    "reduce_dtype": ("bf16", "one process rounds no gradient"),
    "compile": (True, "each backend's hooks cut the graph elsewhere"),
    "sync_batchnorm": (True, "its statistics follow the number of processes"),
    "offload_optimizer": (True, "the host rounds otherwise than the device"),
    "offload_params": (True, "the host rounds otherwise than the device"),
}


class BackendConfig(Section):
    selector = "strategy"
    variants = {
        "auto": {"offload_optimizer": False, "offload_params": False},
        "zero1": {"offload_optimizer": False},
        "zero2": {"offload_optimizer": False},
        "zero3": {"offload_optimizer": False, "offload_params": False},
        "fsdp": {"keep_gathered": False, "shard_size": None},
    }

    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3", "fsdp"] = key(
        "auto", "auto follows the launcher, else is DDP on several processes"
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = key("auto", "Mixed precision, as autocast")
    exact: bool = key(False, "The same bits on any backend and number of processes")
    threads: Auto | Count = key("auto", "PyTorch's, in each process. auto: a share of the cores, and 1 with `exact`")
    param_dtype: Literal["fp32", "bf16"] = key(
        "fp32", "ZeRO and FSDP: gather and use weights in bf16. Masters are fp32"
    )
    reduce_dtype: Literal["fp32", "bf16"] = key("fp32", "What gradients travel in")
    tf32: Auto | bool = key("auto", "On CUDA, TF32 for fp32 products. auto: in mixed precision only")
    processes: Auto | Count = key("auto", "auto: the launcher's; else 1, or each GPU if a strategy is named")
    device: Literal["auto", "cpu", "cuda", "mps"] = key("auto", "auto takes the first of CUDA, MPS and the CPU")
    offload_optimizer: bool = key(False, "ZeRO: the optimizer's state and update on the host")
    offload_params: bool = key(False, "ZeRO-3: the weights' shards on the host")
    keep_gathered: bool = key(False, "FSDP: keep the weights whole from the forward pass to the backward one")
    shard_size: Count | None = key(None, "FSDP: shard within groups of this many processes, and replicate across them")
    whole_modules: tuple[Text, ...] = key(
        (), "Patterns of modules that use other parameters in each micro-batch, where that is not found by itself"
    )
    activation_checkpointing: bool = key(False, "Compute each block's activations again in the backward pass")
    deepspeed_config: Text | None = key(None, "A DeepSpeed JSON file to take settings from")
    zero_options: dict[ZeroOption, bool | Natural] = key({}, "Bucket sizes and the like, from `zero_optimization`")
    sync_batchnorm: bool = key(False, "On CUDA, BatchNorm over all processes")
    batchnorm: Literal["portable", "torch"] = key(
        "portable", "On a CPU, `torch` keeps PyTorch's own BatchNorm, whose rounding follows the threads"
    )
    convolution: Literal["auto", "torch"] = key(
        "auto", "On a CPU, auto computes wide 3x3 convolutions as matrix products, where that is faster"
    )
    channels_last: Auto | bool = key("auto", "The memory format for convolutions")
    compile: Auto | bool | CompileMode = key(
        "auto", "`torch.compile`, or one of its modes. auto: a language model's blocks, in a long run on a CPU"
    )
    peak_tflops: Positive | None = key(None, "One device's, for model FLOP utilisation. Common GPUs are known")
    timeout_seconds: Positive = key(1800, "The wait for all processes to start, and for a lost one to end the job")
    check_every_steps: Count | None = key(
        None, "At this interval and before each save, the processes compute one micro-batch and compare the bits"
    )
    detect_anomaly: bool = key(False, "Name the operation whose gradient is NaN")
    deterministic: bool = key(False, "Use only PyTorch's deterministic algorithms")

    @property
    def shards_weights(self) -> bool:
        return self.strategy in ("zero3", "fsdp")

    @property
    def uses_cuda_graphs(self) -> bool:
        return self.compile in ("reduce-overhead", "max-autotune")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, (value, reason) in _NOT_EXACT.items():
            if self.exact and getattr(self, name) not in (False, "auto") and value in (True, getattr(self, name)):
                raise ValueError(f"exact cannot go with {name}={getattr(self, name)}, as {reason}: remove one")
        if self.param_dtype == "bf16" and self.precision not in ("auto", "bf16"):
            raise ValueError("param_dtype=bf16 computes in bf16: set precision to auto or bf16")
        if self.uses_cuda_graphs and self.strategy not in ("auto", "ddp"):
            raise ValueError(
                f"compile={self.compile} uses CUDA graphs, which need weights that stay in place: use ddp, "
                "or set compile to true or max-autotune-no-cudagraphs"
            )
        if self.detect_anomaly and self.precision == "fp16":
            raise ValueError("detect_anomaly would stop at fp16's routine overflows: use bf16 or fp32 with it")
        return self


class CheckpointConfig(Section):
    alternatives = (("every_epochs", "every_steps"),)

    every_steps: Count | None = key(None, "Save at this interval")
    every_epochs: Positive | None = key(None, "The same in epochs")
    every_minutes: Positive | None = key(10, "Save this long after the last save; null for never")
    keep: Count = key(3, "The newest ones. The best is kept beside them")
    best: Text | None = key("auto", "A `val/` or `val_ema/` metric, or null. auto: `val/top1`, else `val/loss`")
    extra_state: bool = key(True, "Save what the modules' `get_extra_state` gives")
    best_mode: Literal["auto", "max", "min"] = key("auto", "The good direction. Your own metric needs it")


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = key(
        "auto", "auto is `WANDB_MODE` if set, online if a project is named, else offline"
    )
    project: Text | None = key(None, "Default: `WANDB_PROJECT`, else `portable-trainer`")
    entity: Text | None = key(None, "The W&B user or team")
    name: Text | None = key(None, "The run's name. Default: its folder's")
    group: Text | None = key(None, "W&B shows the runs of a group together. A sweep's trials get its folder's name")
    tags: tuple[Text, ...] = key((), "The run's tags")
    timeout_seconds: Positive = key(20, "How long to try to go online. The final upload gets ten times that")
    images: bool = key(False, "Give W&B thumbnails and names of the worst mistakes and of some other images")
    artifact: bool = key(False, "Give W&B the weights and the config as an artifact")


class LogConfig(Section):
    every_steps: Count = key(20, "Evaluations and the last step get a row too")
    report: bool = key(True, "Write the HTML report at the end")
    trackers: Text | tuple[Text, ...] = key((), "Accelerate's trackers to log to beside W&B, such as `tensorboard`")
    wandb: WandbConfig = WandbConfig()


class Config(Section):
    seed: Annotated[int, Field(ge=0, lt=2**63)] = key(
        0, "Of the initial weights, sample order, augmentation and dropout"
    )
    run: RunConfig = RunConfig()
    task: TaskConfig = TaskConfig()
    data: DataConfig = DataConfig()
    augment: AugmentConfig = AugmentConfig()
    text: TextConfig = TextConfig()
    model: ModelConfig = ModelConfig()
    lora: LoraConfig = LoraConfig()
    dpo: DpoConfig = DpoConfig()
    optim: OptimConfig = OptimConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    train: TrainConfig = TrainConfig()
    ema: EmaConfig = EmaConfig()
    distill: DistillConfig = DistillConfig()
    quantize: QuantizeConfig = QuantizeConfig()
    eval: EvalConfig = EvalConfig()
    backend: BackendConfig = BackendConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    log: LogConfig = LogConfig()

    @model_validator(mode="after")
    def _keys_suit_the_modality(self) -> Self:
        modality = self.data.modality
        for name in () if modality in ("auto", "images") else filter(self._is_changed, IMAGE_KEYS):
            raise ValueError(f"{name} is for images, and data.modality is {modality}: remove it")
        for name in () if modality == "text" else filter(self._is_changed, TEXT_KEYS):
            raise ValueError(f"{name} is for text: name a recipe such as sft and give data.source, or remove it")
        if modality != "text" and self.task.kind != self.task.label_kind:
            raise ValueError(f"task.kind={self.task.kind} is for text: set data.modality=text, or remove it")
        return self

    def _is_changed(self, name: str) -> bool:
        first, *inner = name.split(".")
        default = type(self).model_fields[first].default
        return bool(attrgetter(name)(self) != reduce(getattr, inner, default))
