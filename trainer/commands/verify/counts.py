"""Whether a step's gradient depends on how its batch is cut, as it does if the loss's count is wrong."""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.data import Batch
from trainer.engine.resolve import RunSpec

_SAMPLES = 8


def micro_batch_effect(spec: RunSpec) -> float:
    """Returns the relative distance between a batch's gradient and that of its samples one by one.

    It is in eval mode, as BatchNorm and dropout depend on the micro-batch by design.
    """
    task, trained = spec.task.core, [parameter for parameter in spec.model.parameters() if parameter.requires_grad]
    if "loss" not in task.val_metrics or task.has_certain_counts:
        return 0.0  # there is no loss in eval mode; or its count is certain, and a collator may draw by the batch
    task.place(device := trained[0].device, "fp32")

    def gradient(groups: list[np.ndarray]) -> list[Tensor]:
        spec.model.zero_grad()
        total = 0.0
        for indices in groups:
            host = spec.data.batch_of(indices).on_host
            batch = Batch(*tree_map_only(Tensor, lambda tensor: tensor.to(device), tuple(host)))
            if count := task.counted(host).get("loss", len(indices)):
                (task.losses(task.trial(batch).run(grad=True), batch)["loss"] * count).backward()
                total += count
        return [parameter.grad / total for parameter in trained if parameter.grad is not None]

    whole, single = (gradient(np.array_split(np.arange(_SAMPLES), pieces)) for pieces in (1, _SAMPLES))
    norm = torch.nn.utils.get_total_norm
    return float(norm([a - b for a, b in zip(whole, single, strict=False)]) / norm(whole).clamp(min=1e-30))
