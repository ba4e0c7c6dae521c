"""Whether an update is made: not for a loss or a gradient that is not finite, and not for a spike of the norm."""

import math
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor

from trainer.distributed.world import World

_RECENT_NORMS, _LEAST_NORMS = 128, 20


class Guard:
    """Every process comes to the same verdict, because it goes by the norm of the step's whole gradient.

    A fused optimizer on an accelerator can skip an update by itself. The verdict then stays on the device, as
    `is_bad`, and the step waits for nothing.
    """

    def __init__(self, world: World, optimizer: Any, scales_loss: bool, spike_sigma: float | None) -> None:
        self._world, self._optimizer, self._scales_loss, self.spike_sigma = world, optimizer, scales_loss, spike_sigma
        self._has_updated = False
        self.recent_norms: dict[str, list[float]] = {}  # by phase
        self.is_dry = False  # then no update is made, and there is only the verdict
        self.begin_step()

    def begin_step(self) -> None:
        self.verdict: Literal["not finite", "spike"] | None = None
        self.is_bad: Tensor | None = None
        self.losses: list[Tensor] = []  # this process's

    @property
    def holds_back(self) -> bool:
        return self.is_dry or self.verdict is not None

    def watched(self, loss: Tensor) -> Tensor:
        """Returns a loss whose gradient is not finite if the loss is not, so that the other processes learn of it."""
        self.losses.append(value := loss.detach())
        is_at_hand = loss.is_cpu and not _is_worth_deferring(self._world)
        return loss if is_at_hand and math.isfinite(value.item()) else loss * (value * 0 + 1)

    def accepts(self, norm: Tensor, phase: str, may_defer: bool = True) -> bool:
        """Tells whether to call the optimizer. Every process must call this, once for each update."""
        # Fused SGD leaves its momentum unset if it skips its first step.
        is_fused = getattr(self._optimizer, "_step_supports_amp_scaling", False) and self._has_updated
        if may_defer and is_fused and _is_worth_deferring(self._world) and not (self.is_dry or self.spike_sigma):
            if self._scales_loss:  # its scaler skips the update
                self.is_bad = any_not_finite(self.losses, self._world)
            else:
                self.is_bad = ~norm.isfinite()
                self._optimizer.found_inf = self.is_bad.float()
            return True
        # Replicas may round the norm differently, and must not part over it.
        value = self._world.broadcast(norm.item()) if self.spike_sigma else norm.item()
        if not math.isfinite(value):
            # In fp16, a gradient that overflows is routine.
            if not self._scales_loss or any_not_finite(self.losses, self._world):
                self.verdict = "not finite"
            return False
        if self.spike_sigma and not self.holds_back and self._is_spike(value, phase, self.spike_sigma):
            self.verdict = "spike"
        self._has_updated |= not self.holds_back
        return not self.holds_back

    def _is_spike(self, norm: float, phase: str, sigmas: float) -> bool:
        """A spike joins the recent norms as at most twice its limit, so that it hides no later one for long.

        The limit so still follows a rise that lasts, within a few steps.
        """
        recent = self.recent_norms.setdefault(phase, [])
        limit = math.inf
        if len(recent) >= _LEAST_NORMS and (mean := fmean(recent)):
            limit = mean + sigmas * math.sqrt(fmean((one - mean) ** 2 for one in recent))
        recent[:] = [*recent[1 - _RECENT_NORMS :], min(norm, 2 * limit)]
        return norm > limit

    def close(self) -> None:
        vars(self._optimizer).pop("found_inf", None)


def any_not_finite(losses: list[Tensor], world: World) -> Tensor:
    """Every process must call this. The host does not wait for it."""
    own = torch.stack(losses).isfinite().logical_not().sum() if losses else torch.zeros((), device=world.device)
    return world.all_reduce_on_device(own.float()) > 0


def _is_worth_deferring(world: World) -> bool:
    return world.device.type not in ("cpu", "mps")
