"""The strategy, precision and memory format that suit a run."""

from dataclasses import replace

from trainer.backend.hardware import channels_last_pays, choose_precision
from trainer.backend.layout import Layout
from trainer.checkpoint.format import RunRecord
from trainer.config import Config
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.models.calling import frozen_precision
from trainer.models.hugging_face import may_generate
from trainer.models.probe import ModelProbe
from trainer.tasks.base import Task


def choose_layout(
    config: Config,
    samples: int,
    world: World,
    probe: ModelProbe,
    found: Layout,
    task: Task,
    earlier: RunRecord | None,
) -> Layout:
    """The precision is chosen for a forward pass of `samples`."""
    model, strategy = task.model, str(config.backend.strategy)
    if strategy == "auto":
        strategy = "single" if world.processes == 1 else "ddp"
    backend, frozen = config.backend, frozen_precision(model)
    if backend.param_dtype == "bf16" and strategy in ("single", "ddp"):
        raise UserError(
            "backend.param_dtype=bf16 needs ZeRO or FSDP. Remove it: backend.precision=bf16 works anywhere."
        )
    if world.processes % (backend.shard_size or 1):
        raise UserError(
            f"backend.shard_size is {backend.shard_size}, which does not divide {world.processes} processes. "
            "Change one."
        )
    asked = "bf16" if backend.param_dtype == "bf16" else backend.precision
    began_in_fp32 = earlier is not None and earlier.config["backend.precision"] == "fp32"
    precision = choose_precision(
        frozen if asked == "auto" and frozen != "fp32" else asked, world.device, probe, samples, began_in_fp32
    )
    wanted = config.backend.channels_last is True or channels_last_pays(world.device, precision)
    if (whole := config.eval.whole_weights) == "auto":
        whole = task.may_generate and may_generate(
            model, has_own_metrics=bool(set(task.val_metrics) - {"loss"} or task.whole_set)
        )
    return replace(
        found,
        strategy=strategy,
        precision=precision,
        channels_last=probe.suits_channels_last and wanted,
        evaluates_whole=whole is True and backend.shards_weights,
    )
