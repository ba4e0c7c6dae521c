"""Whether a step's result depends on how its batch is cut. It is measured on a few samples, and leaves no trace."""

import inspect
import math
import pickle
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.config.plan import Sharing
from trainer.data import Batch, DataModule, to_device
from trainer.models.calling import frozen_precision
from trainer.models.copies import copy_with_model
from trainer.models.shared_draws import SharedDraws
from trainer.models.traceless import leaving_no_trace
from trainer.tasks.base import Task
from trainer.utils.patching import replaced
from trainer.utils.seeding import Stream, derive, globals_restored, seed_globals

_PARTS = (range(2), range(2, 6))  # unequal, so that a mean of means shows
_SAMPLES = _PARTS[-1].stop
_MOST_ROUNDING, _MOST_ROUNDING_IN_HALF_PRECISION = 1e-5, 1e-2


@dataclass(frozen=True)
class Splitting:
    """The defaults are for a model of which nothing can be measured."""

    loss_adds_up: bool = True  # without this, any cut of the batch gives a wrong step
    is_free: bool = False  # every micro-batch gives the same step
    sharing: Sharing | None = None  # how processes can share a micro-batch, if they can


@dataclass(frozen=True)
class SplitProbe:
    data: DataModule
    task: Task
    device: torch.device  # the task's
    has_own_loss: bool
    has_collator: bool
    adds_up: bool | None = None  # if the count was measured, whether the loss has one

    def measure(self) -> Splitting:
        if self.adds_up is False:
            return Splitting(loss_adds_up=False)
        indices = self.data.spread(_SAMPLES)
        try:
            with globals_restored(), torch.no_grad():
                whole, apart = self.data.batch_of(indices), [self.data.batch_of(indices[rows]) for rows in _PARTS]
                tensors = [leaf for leaf in tree_leaves(tuple(whole)) if isinstance(leaf, Tensor)]
                has_rows = all(tensor.shape[:1] == (_SAMPLES,) for tensor in tensors)
                # Cutting the whole batch leaves out what a collator or mixup does across samples.
                cut = [whole.rows(rows) for rows in _PARTS] if has_rows else apart
                model, task = copy_with_model(self.task.model, self.task)
                with leaving_no_trace(model), _ReadOnly(list(model.parameters())):
                    return replace(self, task=task.by_rows)._of_copies(whole, apart, cut)
        except Exception:  # the user's code, such as a detector that has no loss in eval mode
            return Splitting()

    def _of_copies(self, whole: Batch, apart: list[Batch], cut: list[Batch]) -> Splitting:
        if self.has_own_loss and self.adds_up is None and self._compare(whole, cut, training=False) == (False, False):
            return Splitting(loss_adds_up=False)
        before = [buffer.clone() for buffer in self.task.model.buffers()]
        loads_whole = (self.has_collator or self.data.mixes) and cut is not apart
        with without_batch_statistics() as norms:
            adds_up, draws = self._compare(whole, cut if loads_whole else apart, training=True)
            buffers = zip(self.task.model.buffers(), before, strict=True)
            if not adds_up or any(own.is_floating_point() and not own.equal(first) for own, first in buffers):
                return Splitting()
            is_free = not (draws or norms or self.data.mixes)
            if is_free and loads_whole:
                is_free = self._compare(whole, apart, training=True)[0]
        return Splitting(is_free=is_free, sharing=Sharing(draws, loads_whole))

    def _compare(self, whole: Batch, parts: list[Batch], training: bool) -> tuple[bool, bool]:
        """Returns whether the parts' losses add up to the batch's, and whether a pass draws random numbers."""

        def loss(batch: Batch, rows: range | None = None) -> dict[str, float]:
            seed_globals(derive(0, Stream.PROBE), self.device)
            with SharedDraws(rows, _SAMPLES) if rows and draws else nullcontext():
                outputs = to_device(self.task.trial(batch).run(training=training), self.device)
                return {name: float(one) for name, one in self.task.losses(outputs, batch).items()}

        seed_globals(derive(0, Stream.PROBE), self.device)
        before, expected = random_states(self.device), loss(whole)
        draws = random_states(self.device) != before
        if not math.isfinite(sum(expected.values())) and all(self.task.counted(whole).values()):
            raise ValueError("The loss is not finite, which training will report.")
        rounding = _MOST_ROUNDING if frozen_precision(self.task.model) == "fp32" else _MOST_ROUNDING_IN_HALF_PRECISION
        found = [(loss(one, rows), self.task.counted(one), len(rows)) for one, rows in zip(parts, _PARTS, strict=True)]
        for name, wanted in expected.items():
            is_sum = name in self.task.sums
            terms = [(losses[name], 1 if is_sum else counts.get(name, rows)) for losses, counts, rows in found]
            total, count = sum(one * count for one, count in terms if count), sum(count for _, count in terms)
            if count and not math.isclose(wanted, total / (1 if is_sum else count), rel_tol=rounding, abs_tol=1e-8):
                return False, draws
        return True, draws


def random_states(device: torch.device) -> bytes:
    of_torch = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    return pickle.dumps(([state.tolist() for state in of_torch], random.getstate(), np.random.get_state()))  # noqa: NPY002


@contextmanager
def without_batch_statistics() -> Iterator[list[None]]:
    """Shared passes exchange BatchNorm's statistics, so here it uses fixed ones. Yields an item for each such call."""
    plain, calls = functional.batch_norm, list[None]()

    def fixed(*args: Any, **kwargs: Any) -> Tensor:
        given = inspect.signature(plain).bind(*args, **kwargs).arguments
        calls.extend([None] * given.get("training", False))
        if given["running_mean"] is None:
            zeros = given["input"].new_zeros(given["input"].shape[1])
            given |= {"running_mean": zeros, "running_var": zeros + 1}
        given["training"] = False
        return plain(**given)

    with replaced(functional, "batch_norm", fixed):
        yield calls


class _ReadOnly(TorchDispatchMode):
    """Raises in place of any change to these tensors."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._storages = {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        written = tree_leaves([args[:1], (kwargs or {}).get("out")]) if func._schema.is_mutable else []
        if any(isinstance(one, Tensor) and one.untyped_storage().data_ptr() in self._storages for one in written):
            raise RuntimeError("The forward pass changes a weight.")
        return func(*args, **kwargs or {})
