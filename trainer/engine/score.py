"""`trainer.evaluate`: the one evaluation loop, on any layout, with no run around it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import nn

from trainer.backend.torch_flags import torch_flags
from trainer.config import Config, updated
from trainer.data.datasets import check_dataset, named_sets
from trainer.data.iterables import is_stream, listed
from trainer.distributed.world import explaining_lost_peers, join
from trainer.engine.evaluate import validate
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import resolve_run
from trainer.errors import UserError
from trainer.utils.seeding import globals_restored

_BATCH_SIZE, _MEASURED = 32, 32


def score(config: Config, objects: UserObjects) -> dict[str, Any]:
    with explaining_lost_peers(), globals_restored(), torch_flags(config):
        world = join(config.backend)
        if objects.val_data is not None:
            objects = replace(objects, train_data=_some_of(objects.val_data, max(_MEASURED, 2 * world.processes)))
        objects = replace(objects.with_factory(config), optimizer=None, scheduler=None, callbacks=None)
        objects.check_trained(config)
        with _with_one_trainable(objects.model):
            spec = resolve_run(
                _without_training(config, world.processes, objects.batch_loss is not None), objects, world, trains=False
            )
            if not spec.data.val_sets:
                raise UserError("There is nothing to evaluate. Pass val_data, or set data.source.")
            with spec.backend(model_everywhere=True) as backend:
                row = validate(backend, spec.data.val_sets, spec.task, "val")
            spec.task.give_back()
        world.broadcast(None)  # a launcher ends the rest once one process exits
    return {key.replace("/", "_"): value for key, value in row.items()}


def _without_training(config: Config, processes: int, spans_batch: bool) -> Config:
    """A backend is built for training, so it gets the least of that: one step that is never taken."""
    of_training = config.train.batch_size if spans_batch else config.train.micro_batch_size
    size = next(size for size in (config.eval.batch_size, of_training, _BATCH_SIZE) if size != "auto")
    idle: dict[str, Any] = {"schedule": {}, "ema": {}, "distill": {}, "optim": {"momentum": 0}}
    idle["train"] = {"steps": 1, "batch_size": 2 * processes, "micro_batch_size": 2, "loss": config.train.loss}
    return updated(config, idle | {"eval.batch_size": size, "checkpoint": {"best": None}})


@contextmanager
def _with_one_trainable(model: Any) -> Iterator[None]:
    """Backends refuse a model that is frozen whole."""
    parameters = list(model.parameters()) if isinstance(model, nn.Module) else []
    with ExitStack() as stack:
        if parameters and not any(parameter.requires_grad for parameter in parameters):
            stack.callback(parameters[0].requires_grad_().requires_grad_, False)
        yield


def _some_of(val: Any, count: int) -> list[Any]:
    first = next(iter(named.values())) if (named := named_sets(val)) else val
    check_dataset("val_data", first := listed("val_data", first) if is_stream(first) else first)
    return [first[index * max(1, len(first) // count) % len(first)] for index in range(count)]
