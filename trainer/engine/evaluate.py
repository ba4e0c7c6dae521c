"""The one evaluation loop. It counts every sample exactly once, on any number of processes."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from trainer.backend.allocator import HeapTrimmer
from trainer.data import Batch, Loader, eval_requests, to_device
from trainer.distributed.world import World
from trainer.models.spectral_norm import refitting
from trainer.tasks.base import Task, sum_of, sum_over_terms
from trainer.tasks.predictions import Predictions
from trainer.tasks.tta import with_tta
from trainer.tasks.whole_set import figures_of
from trainer.utils import if_out_of_memory
from trainer.utils.seeding import Stream, derive, seed_globals

if TYPE_CHECKING:  # inference does without Accelerate
    from trainer.backend.base import Backend


def evaluate(
    forward: Callable[[Any], Any],
    loader: Loader,
    task: Task,
    world: World,
    batch_size: int,
    seed: int,
    predictions: Predictions | None = None,
    in_order: bool = False,
) -> dict[str, float]:
    """Each metric, and the number of samples that were scored. Every process must call this.

    `in_order` shows every batch to every process's whole-set metrics, so that even their rounding is the same.
    """
    requests = eval_requests(len(loader), batch_size, world.rank, world.processes)
    # Made beforehand: a small tensor kept from each batch would pin the heap between the large ones.
    # Each batch has a place of its own, so that the sum does not depend on which process had it.
    sums = torch.zeros(len(task.val_metrics), math.ceil(len(loader) / batch_size), device=world.device)
    sizes = torch.zeros(2, sums.shape[1], dtype=torch.float64)  # the samples, and the loss's terms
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
            outputs, indices, number = forward(batch.inputs), request.indices, request.indices[0] // batch_size
            if batch.replaced:  # a stand-in would be counted twice
                outputs, batch, indices = _without_replaced(outputs, batch, indices)
            samples, counts = len(indices), counts and len(indices) > 0
            count = task.count(batch.on_host) if task.count else None
            if counts:
                sizes[:, number] = torch.tensor([samples, samples if count is None else count], dtype=torch.float64)
                if predictions:
                    predictions.add(indices, task.scores(outputs), batch.targets)
                for row, (name, metric) in enumerate(task.val_metrics.items()):
                    value, by_sample = metric(outputs, batch.targets), count is None or name not in task.counted
                    sums[row, number] = (
                        sum_of(value, samples) if by_sample else sum_over_terms(value, count or 0)
                    ).detach()
            if whole_set:
                own = [task.metric_inputs(outputs, batch.targets)] if counts and count != 0 else []
                for inputs in _of_all_processes(own, world) if in_order else own:
                    has_seen_any = True
                    for one in whole_set.values():
                        one.update(*inputs)
            heap.after_round()
    *totals, samples, terms = world.all_reduce(torch.cat([sums.cpu().double(), sizes])).sum(1).tolist()
    metrics = {
        name: total / ((terms or math.nan) if name in task.counted else samples or math.nan)
        for name, total in zip(task.val_metrics, totals, strict=True)
    }
    if task.has_perplexity:
        metrics["perplexity"] = torch.tensor(metrics["loss"], dtype=torch.float64).exp().item()
    for one in () if in_order or world.processes == 1 else whole_set.values():
        one.merge([state for state in world.all_gather(one.state() if has_seen_any else None) if state is not None])
    metrics |= {name: value for name, (value, _) in figures_of(whole_set, task.val_metrics).items()}
    return metrics | {"samples": round(samples)}


def _without_replaced(outputs: Any, batch: Batch, indices: np.ndarray) -> tuple[Any, Batch, np.ndarray]:
    kept = np.delete(np.arange(len(indices)), batch.replaced)
    outputs, targets = tree_map_only(
        torch.Tensor, lambda rows: rows[kept] if rows.ndim else rows, (outputs, batch.targets)
    )
    return outputs, Batch(None, targets), indices[kept]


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
        forward = with_tta(backend.forward, backend.config.eval.tta)
        settings = task, backend.world, backend.plan.eval_batch_size, backend.config.seed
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
