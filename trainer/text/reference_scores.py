"""The reference's scores of the training pairs, which are computed in the first epoch and then looked up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer.data import to_device
from trainer.distributed.world import World


class ReferenceScores:
    """Every process holds them all, and so does the checkpoint, because their rounding follows their micro-batch."""

    def __init__(self, pairs: int) -> None:
        self._table, self._known = torch.zeros(pairs, 2), np.zeros(pairs, bool)
        self._rows = np.empty(0, np.int64)  # of the step that is under way, on all processes
        self._new: Tensor | None = None
        self.has_the_step = False

    def begin_step(self, own: Sequence[np.ndarray], world: World) -> None:
        self._rows = np.unique(np.concatenate(world.all_gather(np.concatenate(own))))
        self._table, self.has_the_step = self._table.to(world.device), bool(self._known[self._rows].all())
        self._new = None if self.has_the_step else self._table.new_full((len(self._rows), 2), -torch.inf)

    def of(self, indices: np.ndarray) -> Tensor:
        return self._table[self._on_device(indices)].flatten() if len(indices) else self._table.new_zeros(2)

    def note(self, indices: np.ndarray, scores: Tensor) -> None:
        """Of a pair that comes twice in a step, the larger score counts, as that depends on no order."""
        if self._new is not None and len(indices):
            places = self._on_device(np.searchsorted(self._rows, indices))[:, None].expand(-1, 2)
            self._new.scatter_reduce_(
                0, places, scores.view(-1, 2).nan_to_num(torch.inf, torch.inf, -torch.inf), "amax"
            )

    def end_step(self, world: World) -> None:
        if self._new is not None:
            self._table[self._on_device(self._rows)], self._known[self._rows] = world.largest_on_device(self._new), True
        self._new, self.has_the_step = None, False

    def _on_device(self, numbers: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(numbers), self._table.device)

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self._table.cpu(), "known": torch.from_numpy(self._known)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._table, self._known = state["scores"], state["known"].numpy()
