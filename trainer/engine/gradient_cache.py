"""A loss across a step's samples, in the memory of one micro-batch (Gao et al., 2021).

A first pass without gradients gives every micro-batch's outputs. The loss of them all gives the gradient of each
output. A second pass, with the same random numbers, takes those gradients on to the weights.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trainer.backend.base import Backend
from trainer.backend.gradients import leaves_of
from trainer.data import Batch
from trainer.engine.accumulation import Part
from trainer.errors import UserError
from trainer.models.calling import Forward, described
from trainer.tasks.base import Task
from trainer.tasks.own_step import ROWS
from trainer.utils import some_of
from trainer.utils.seeding import Stream, derive, seed_globals

_MOST_DRIFT = 0.05  # in half precision, a pass without gradients may take other kernels


@dataclass(eq=False)
class _SecondPass(Task):
    """Its loss has the whole batch's value, and this micro-batch's part of the gradient."""

    task: Task
    loss: Tensor
    figures: dict[str, Any]
    gradients: Mapping[str, Tensor]
    first: Mapping[str, Tensor]  # the outputs to compare with, in a run's first step

    def forward(self, model: Forward, batch: Batch) -> Any:
        return self.task.forward(model, batch)[ROWS]

    def losses(self, outputs: Any, batch: Batch) -> dict[str, Tensor]:
        for name, first in self.first.items():
            if (outputs[name].detach().float() - first.float()).norm() > _MOST_DRIFT * first.float().norm():
                raise UserError(
                    f"step gave other values of {name} when it ran again, so batch_loss would get a wrong gradient. "
                    "Let it draw from the global generator of torch, NumPy or Python, and keep no state of its own."
                )
        products = [(outputs[name] * gradient).sum() for name, gradient in self.gradients.items()]
        total = torch.stack(products).sum()
        return {"loss": self.loss + (total - total.detach())}

    def measure(self, outputs: Any, batch: Batch, training: bool) -> dict[str, Any]:
        return self.figures


def second_passes(
    backend: Backend, task: Task, parts: list[Part], step: int, seed: Callable[[Part], None]
) -> Iterator[tuple[Task, Part]]:
    """Yields each of this process's micro-batches with the task of its second pass. Every process must call this."""
    world, passes, own = backend.world, backend.plan.passes(backend.world.processes), {}
    for part in parts:
        seed(part)
        with backend.rehearsing(part.micro_batch):
            rows = task.forward(backend.forward, part.batch)[ROWS]
        if not part.micro_batch.is_padding:
            own[part.micro_batch.place] = {
                name: one.to("cpu" if world.processes > 1 else one.device, copy=True) for name, one in rows.items()
            }
    by_place = {place: rows for some in world.all_gather(own) for place, rows in some.items()}
    outputs = _joined([by_place[place] for place in range(passes)], world.device)
    seed_globals(derive(backend.config.seed, Stream.BATCH_LOSS, step), world.device)
    loss, figures = task.whole_loss(outputs)
    gradients = _gradients(loss, outputs)
    sizes = [len(next(iter(by_place[place].values()))) for place in range(passes)]
    for part in parts:
        # A process that only keeps step has a weight of 0, and any micro-batch's rows will do for it.
        place, is_padding = part.micro_batch.place % passes, part.micro_batch.is_padding
        scale = passes / part.share("loss")  # the backend averages the passes, each by its share
        wanted = {name: whole.split(sizes)[place] * scale for name, whole in gradients.items()}
        first = {name: outputs[name].detach().split(sizes)[place] for name in gradients if step == 1 and not is_padding}
        yield _SecondPass(task, loss.detach(), figures, wanted, first), part


def _joined(parts: list[dict[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    if len({tuple((name, one.shape[1:]) for name, one in part.items()) for part in parts}) > 1:
        raise UserError(
            f"step gives {some_of(dict.fromkeys(map(described, parts)), 2)} for two micro-batches, which batch_loss "
            "cannot get as one. Pool the rows, or pad them to a fixed length."
        )
    joined = {name: torch.cat([part[name] for part in parts]).to(device) for name in parts[0]}
    return {name: one.requires_grad_(one.is_floating_point()) for name, one in joined.items()}


def _gradients(loss: Tensor, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    leaves = leaves_of(loss)
    if leaves - set(outputs.values()):
        raise UserError(
            "batch_loss uses a trainable tensor of its own, which would get no gradient. Let step give it with the "
            "rows, as model.temperature.expand(len(rows))."
        )
    if not leaves:
        raise UserError("batch_loss gives a loss with no gradient. Compute it from the outputs, without .detach().")
    used = {name: one for name, one in outputs.items() if one in leaves}
    return dict(zip(used, torch.autograd.grad(loss, list(used.values())), strict=True))
