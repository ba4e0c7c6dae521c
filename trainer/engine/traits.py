"""What the user's own model, loss, optimizer and scheduler do, so that a resume can tell another experiment.

They are known by their behaviour and not by their code. So a loss may be renamed or rewritten, and a number that it
takes from elsewhere still counts.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer.config import Config
from trainer.data import Batch, DataModule, to_device
from trainer.distributed.world import World
from trainer.engine.objects import UserObjects
from trainer.models.copies import copy_of
from trainer.models.probe import PROBE_SAMPLES
from trainer.models.state import parameters_by_name
from trainer.models.traceless import leaving_no_trace
from trainer.optim import Optimization
from trainer.optim.schedulers import OwnScheduler
from trainer.tasks.base import Task
from trainer.utils.seeding import Stream, derive, globals_restored, seed_globals

_MOST_BATCHES, _MOST_VALUES, _COUNTED = 8, 1 << 22, 4
_SPEED_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable", "lr_scale")


def traits_of(
    config: Config,
    objects: UserObjects,
    data: DataModule,
    task: Task,
    outputs: Any,
    optimization: Optimization,
    lengths: set[int],
    world: World,
) -> dict[str, Any]:
    """`outputs` are the task's for a few samples, and `lengths` this run's steps and the stored run's.

    Every process must call this.
    """
    model, traits = task.model, dict[str, Any]({"the loss": task.loss_origin, "count": "none"})
    if objects.count:
        traits["count"] = sum(task.counted(data.batch_of(np.arange(_COUNTED))).values())
    if task.loss_origin == "your own":
        traits |= _of_the_loss(task, data, outputs, objects.model is not None, world.device)
    if objects.model is not None or ":" in config.model.name:
        traits |= _of_the_model(model)
    if objects.optimizer:
        traits |= _of_the_optimizer(optimization, model)
    if isinstance(scheduler := optimization.scheduler, OwnScheduler):
        for steps in lengths:  # a longer run is compared with the stored one at that one's length
            traits |= _storable(scheduler.outline(steps), f"the scheduler's {{}}, for {steps} steps")
    return world.broadcast(traits)


def _of_the_model(model: nn.Module) -> dict[str, Any]:
    """Describes the layers that have no tensors, such as activations and dropout. Shapes tell of the others."""
    layers = [one for one in model.modules() if type(one).__module__.startswith("torch.nn.modules")]
    plain = [one for one in layers if not (one._modules or one._parameters or one._buffers or type(one) is nn.Identity)]
    counts = Counter(f"{type(one).__name__}{f'({one.p})' if hasattr(one, 'p') else ''}" for one in plain)
    return {"the model's layers": [f"{count} {name}" for name, count in sorted(counts.items())]}


def _of_the_optimizer(optimization: Optimization, model: nn.Module) -> dict[str, Any]:
    places = {parameter: place for place, parameter in enumerate(parameters_by_name(model).values(), 1)}
    traits: dict[str, Any] = {}
    for number, group in enumerate(optimization.optimizer.param_groups):
        own = {key: value for key, value in group.items() if key not in _SPEED_SETTINGS}
        own["parameters"] = [len(group["params"]), sum(places[one] ** 2 for one in group["params"])]
        traits |= _storable(own, f"the optimizer's {{}} in group {number}")
    return traits


def _storable(values: dict[str, Any], title: str) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, dict):  # MultiStepLR counts its milestones
            value = sorted(value.items(), key=str)
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if isinstance(value, int | float) and not isinstance(value, bool):
            return float(value) if math.isfinite(value) else str(value)
        return value if isinstance(value, bool | str) else None

    return {title.format(key): plain(value) for key, value in values.items()}


def _of_the_loss(task: Task, data: DataModule, outputs: Any, knows_model: bool, device: torch.device) -> dict[str, Any]:
    """Measures the loss on real targets and made-up outputs of the shape of `outputs`.

    `knows_model` says that the user's loss can know of the model, as for a penalty on its weights.
    """
    size = sum(leaf.numel() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
    count = 1 if data.is_stream else max(1, min(_MOST_BATCHES, _MOST_VALUES // max(size, 1)))
    starts = np.arange(count) * len(data.train) // count
    batches = [data.batch_of(np.arange(PROBE_SAMPLES) + start) for start in starts]
    with globals_restored(), torch.no_grad(), ExitStack() as stack:
        seed_globals(derive(0, Stream.PROBE))
        stack.enter_context(leaving_no_trace(task.model))
        if knows_model:
            stack.enter_context(_with_constant_weights(task.model))
            with suppress(Exception):  # it is only for what the model keeps of its last pass
                task.trial(batches[0]).run()
        try:  # a copy, because a loss may count its calls
            task = copy_of(task, {id(one): one for one in task.model.modules()})
        except Exception:  # the user's objects fail in ways of their own, as one that holds a lock does
            return {}
        # Small positive outputs suit a loss of probabilities, and large ones reach a loss's other branches.
        values = [
            _summed_loss(task, outputs, batches, low, high, device) for low, high in ((0.05, 0.95), (-3, 3), (-30, 30))
        ]
    return {"the loss on some made-up outputs": values}


def _summed_loss(
    task: Task, outputs: Any, batches: list[Batch], low: float, high: float, device: torch.device
) -> float | None:
    generator, total = torch.Generator().manual_seed(0), None

    def made_up(like: Tensor) -> Tensor:
        values = torch.rand(like.shape, generator=generator) * (high - low) + low
        return values.to(torch.promote_types(like.dtype, torch.float32)) if like.is_floating_point() else like * 0

    for batch in batches:
        with suppress(Exception):  # the user's code may refuse such outputs, or a batch that is padded otherwise
            value = float(sum(task.losses(to_device(tree_map_only(Tensor, made_up, outputs), device), batch).values()))
            total = (total or 0.0) + abs(value) if math.isfinite(value) else total
    return total


@contextmanager
def _with_constant_weights(model: nn.Module) -> Iterator[None]:
    """The weights that a model comes with differ from one start to the next. These take no memory."""
    kept = {one: one.data for one in (*model.parameters(), *model.buffers()) if one.layout == torch.strided}
    try:
        for tensor, values in kept.items():
            if values.is_floating_point():
                tensor.data = values.new_full((), 0.01).expand(values.shape)
        yield
    finally:
        for tensor, values in kept.items():
            tensor.data = values
