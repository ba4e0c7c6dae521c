"""What a quantization mode means for the rest of a run's config."""

import math
from typing import Any

from trainer.config import Config
from trainer.config.plan import batch_size_for, for_steps
from trainer.errors import UserError


def quantizing_settings(config: Config, passed_model: bool) -> dict[str, Any]:
    mode = config.quantize.mode
    if mode == "float":
        return {}
    if mode == "int8":
        raise UserError(
            "quantize.mode=int8 is for inference: real int8 has no gradients. Train with quantize.mode=qat, and then "
            "use `trainer eval RUN quantize.mode=int8` or `trainer export RUN --int8`."
        )
    if config.backend.precision not in ("auto", "fp32"):
        raise UserError(
            f"quantize.mode={mode} needs fp32, because {config.backend.precision} cannot tell int8's steps apart. "
            "Set backend.precision=auto."
        )
    settings: dict[str, Any] = {"backend.precision": "fp32"}
    if mode == "qat":
        return settings
    if not (config.model.weights or config.model.pretrained or passed_model):
        raise UserError("Calibration trains nothing, so it needs trained weights. Set model.weights to a run.")
    # The one loop, at a learning rate of 0.
    batch = batch_size_for(config.train, config.quantize.calibration_samples)
    steps = math.ceil(config.quantize.calibration_samples / batch)
    still = {"optim": {"name": "sgd", "lr": 0, "momentum": 0}, "schedule": {"name": "constant"}}
    return settings | for_steps(steps) | still | {"train.batch_size": batch, "ema": {}, "distill": {}}
