"""The record of a run, which a resume is compared with."""

import os
import secrets
from contextlib import suppress
from functools import partial
from typing import Any

from trainer.backend.environment import numerics
from trainer.backend.layout import Layout
from trainer.checkpoint.format import DataRecord, RunRecord
from trainer.checkpoint.sources import Weights, read_weights
from trainer.config import Config, flattened
from trainer.config.keys import default_of
from trainer.config.plan import Plan
from trainer.data import DataModule
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.models.probe import ModelProbe
from trainer.models.state import own_tensors, parameters_by_name, weights_sha256
from trainer.redaction import redacted
from trainer.tasks.base import Task


def make_record(
    requested: Config,
    config: Config,
    earlier: RunRecord | None,
    world: World,
    data: DataModule,
    task: Task,
    plan: Plan,
    layout: Layout,
    probe: ModelProbe,
    weights: Weights | None,
) -> RunRecord:
    """`config` has what auto came to. Every process must call this."""
    used = [size for size in (earlier.micro_batch_sizes if earlier else ()) if size != plan.micro_batch_size]
    model, asked, values = task.model, flattened(requested), flattened(config)
    automatic = [key for key in asked if key.startswith("data.") and values[key] != asked[key] == default_of(key)]
    return RunRecord(
        config=redacted(values),
        automatic=earlier.automatic if earlier else automatic,
        kept=earlier.kept if earlier else {},
        stands_for={key: asked[key] for key in (earlier.stands_for if earlier else ()) if values[key] != asked[key]},
        steps=plan.steps,
        micro_batch_sizes=[*used, plan.micro_batch_size],
        data=world.on_main(partial(_data_records, config, data, task, weights, earlier)),
        classes=data.classes,
        preprocessing=data.preprocessing,
        tensors={name: list(tensor.shape) for name, tensor in own_tensors(model).items()},
        frozen=[name for name, parameter in parameters_by_name(model).items() if not parameter.requires_grad],
        borrowed=sorted(task.borrowed),
        split=data.split,
        target=data.target.model_dump() if data.target else None,
        input_shape=probe.input_shape,
        numerics=_numerics(config, world, layout) if config.backend.exact else {},
        wandb_id=os.environ.get("WANDB_RUN_ID") or secrets.token_hex(6),
    )


def _data_records(
    config: Config, data: DataModule, task: Task, weights: Weights | None, earlier: RunRecord | None
) -> dict[str, DataRecord]:
    loaders = {"train": data.train, "val": data.val, "test": data.test}
    loaders |= {f"val/{name}": loader for name, loader in data.named_val.items()}
    records = {
        split: DataRecord(samples=0 if data.is_stream and split == "train" else len(one), fingerprint=one.fingerprint())
        for split, one in loaders.items()
        if one
    }
    records |= {name: DataRecord(samples=0, fingerprint=digest) for name, digest in task.fingerprints().items()}
    if earlier and "weights" in earlier.data and config.model.weights:
        records["weights"] = earlier.data["weights"]
        with suppress(UserError):  # a resume does not need them, so they may be gone
            weights = read_weights(config.model.weights, config.run.retry_seconds)
    if weights:
        records["weights"] = DataRecord(samples=0, fingerprint=weights_sha256(weights.tensors)[:16])
    return records


def _numerics(config: Config, world: World, layout: Layout) -> dict[str, Any]:
    own = numerics(world.device) | {"precision": layout.precision, "channels_last": layout.channels_last}
    first, *others = world.all_gather(own | {"tf32": config.backend.tf32})
    for rank, other in enumerate(others, 1):
        for key in (key for key in first if first[key] != other.get(key)):
            raise UserError(
                f"backend.exact needs the same {key} everywhere, and it is {first[key]} in process 0 and "
                f"{other.get(key)} in process {rank}. Use machines that are alike."
            )
    return first
