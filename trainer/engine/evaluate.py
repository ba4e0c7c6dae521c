"""The one evaluation loop. It counts every sample exactly once, on any number of processes."""

import math
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from trainer.backend.allocator import HeapTrimmer
from trainer.data import Batch, Loader, eval_requests, to_device
from trainer.distributed.world import World
from trainer.models.calling import Forward
from trainer.models.spectral_norm import refitting
from trainer.tasks.base import Task, sum_of, sum_over_terms
from trainer.tasks.predictions import Predictions
from trainer.tasks.whole_set import figures_of
from trainer.utils import if_out_of_memory
from trainer.utils.seeding import Stream, derive, seed_globals

if TYPE_CHECKING:  # inference does without Accelerate
    from trainer.backend.base import Backend


def evaluate(
    forward: Forward,
    loader: Loader,
    task: Task,
    world: World,
    batch_size: int,
    seed: int,
    predictions: Predictions | None = None,
    in_order: bool = False,
) -> dict[str, float]:
    """Returns each metric, and the number of samples that were scored. Every process must call this.

    `in_order` shows every batch to every process's whole-set metrics, so that even their rounding is the same.
    """
    requests = eval_requests(len(loader), batch_size, world.rank, world.processes)
    # Made beforehand: a small tensor kept from each batch would pin the heap between the large ones.
    # Each batch has a place of its own, so that the sum does not depend on which process had it.
    sums = torch.zeros(len(task.val_metrics), math.ceil(len(loader) / batch_size), device=world.device)
    sizes = torch.zeros(len(sums) + 1, sums.shape[1], dtype=torch.float64)  # the terms of each mean, and the samples
    whole_set = {name: metric.started(world.device) for name, metric in task.whole_set.items()}
    has_seen_any, heap = False, HeapTrimmer()
    if predictions:
        predictions.begin()
    with (
        if_out_of_memory(f"Lower eval.batch_size (now {batch_size})."),
        closing(loader.batches([request for request, _ in requests])) as batches,
    ):
        for (request, counts), batch in zip(requests, batches, strict=True):
            # Some models draw random numbers in eval mode too.
            seed_globals(derive(seed, Stream.EVALUATION, int(request.indices[0])), world.device)
            outputs, indices, number = task.predict(forward, batch), request.indices, request.indices[0] // batch_size
            if batch.replaced:  # a stand-in would be counted twice
                outputs, batch, indices = _without_replaced(outputs, batch, indices)
            samples, counts, terms = len(indices), counts and len(indices) > 0, task.counted(batch)
            if counts:
                own_terms = [terms.get(name, samples) for name in task.val_metrics]
                sizes[:, number] = torch.tensor([*own_terms, samples], dtype=torch.float64)
                if predictions:
                    predictions.add(indices, outputs, batch)
                values = task.measure(outputs, batch, training=False)
                for row, name in enumerate(task.val_metrics):
                    if name in terms:
                        total = sum_over_terms(values[name], terms[name])
                    else:  # a summed loss is logged for one sample, so that it does not depend on the batches
                        total = sum_of(values[name], 1 if name in task.sums else samples)
                    sums[row, number] = total.detach()
            if whole_set:
                own = [task.metric_inputs(outputs, batch)] if counts and terms.get("loss") != 0 else []
                for inputs in _of_all_processes(own, world) if in_order else own:
                    has_seen_any = True
                    for one in whole_set.values():
                        one.update(*inputs)
            heap.after_round()
    *totals, samples = world.all_reduce(torch.cat([sums.cpu().double(), sizes])).sum(1).tolist()
    metrics = {name: totals[row] / (totals[len(sums) + row] or math.nan) for row, name in enumerate(task.val_metrics)}
    metrics |= task.derived(metrics)
    for one in () if in_order or world.processes == 1 else whole_set.values():
        one.merge([state for state in world.all_gather(one.state() if has_seen_any else None) if state is not None])
    metrics |= {name: value for name, (value, _) in figures_of(whole_set, task.val_metrics).items()}
    return metrics | {"samples": round(samples)}


def _without_replaced(outputs: Any, batch: Batch, indices: np.ndarray) -> tuple[Any, Batch, np.ndarray]:
    kept = np.delete(np.arange(len(indices)), batch.replaced)
    outputs, *parts = tree_map_only(torch.Tensor, lambda rows: rows[kept] if rows.ndim else rows, (outputs, *batch))
    return outputs, Batch(*parts), indices[kept]


def _of_all_processes(own: list[Any], world: World) -> list[Any]:
    everyone = world.all_gather(tree_map_only(torch.Tensor, torch.Tensor.cpu, own))
    return to_device([item for items in everyone for item in items], world.device)


def validate(
    backend: "Backend", loaders: Mapping[str, Loader], task: Task, split: str, predictions: Predictions | None = None
) -> dict[str, float]:
    """Evaluates the model that is being trained, and its EMA. Every process must call this.

    `loaders` are by what their metrics' names begin with.
    """

    def run(prefix: str, predictions: Predictions | None = None) -> dict[str, float]:
        forward = backend.forward
        settings = task.core, backend.world, backend.plan.eval_batch_size, backend.config.seed
        return {
            f"{prefix}/{start}{name}": value
            for start, loader in loaders.items()
            for name, value in evaluate(forward, loader, *settings, predictions, backend.config.backend.exact).items()
            if name != "samples" or prefix == split
        }

    with backend.evaluating():
        row = run(split, predictions)
    if backend.ema:
        with backend.ema.applied(), backend.evaluating(), refitting(backend.model):
            row |= run(f"{split}_ema")
    return row
