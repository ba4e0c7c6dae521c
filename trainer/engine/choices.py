"""Finding what was chosen for a run, by comparing the config that was asked for with the one that it became."""

from typing import Any

from trainer.config import Config, flattened
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import RunSpec
from trainer.redaction import redacted
from trainer.tracking.choices import Choices

_MAIN = ("model.name", "lora.rank", "train.epochs", "train.steps", "train.batch_tokens", "train.batch_size")
_OF_THE_OPTIMIZER = ("optim.name", "optim.lr", "optim.backbone_lr")
# These follow from the data, and hardly anyone would choose otherwise.
_NOT_WORTH_SAYING = ("data.modality", "data.mean", "data.std", "data.channels", "data.screen")


def choices_of(asked: Config, spec: RunSpec, objects: UserObjects) -> Choices:
    before, after = flattened(asked), flattened(spec.config)
    automatic: dict[str, Any] = {
        key: value
        for key, value in after.items()
        if before[key] == "auto" and value not in ("auto", False, None) and key not in _NOT_WORTH_SAYING
    }
    if automatic.get("train.micro_batch_size") == spec.plan.batch_size:
        del automatic["train.micro_batch_size"]
    # The next ones stay on auto in the config.
    if after["text.max_tokens"] == "auto" and (tokens := (spec.data.preprocessing or {}).get("max_tokens")):
        automatic["text.max_tokens"] = tokens
    if after["task.kind"] in ("auto", "labels") and spec.data.target and spec.data.target.kind != "multiclass":
        automatic["task.kind"] = spec.data.target.kind
    if after["checkpoint.best"] == "auto" and spec.monitor:
        automatic["checkpoint.best"] = spec.monitor.metric
    if after["backend.device"] == "auto":
        automatic["backend.device"] = spec.world.device.type

    split = spec.data.split or {}
    keys = [*_MAIN, *_OF_THE_OPTIMIZER, *["data.holdout"] * bool(split.get("held_out") and not split.get("fold"))]
    idle = {*["model.name"] * (objects.model is not None), *_OF_THE_OPTIMIZER * (objects.optimizer is not None)}
    idle |= {"train.batch_size"} if after["train.batch_tokens"] else set()
    return Choices(
        main=redacted({key: after[key] for key in keys if after[key] is not None and key not in {*idle, *automatic}}),
        automatic={key: value for key, value in automatic.items() if key not in idle},
        own_objects=objects.given,
    )
