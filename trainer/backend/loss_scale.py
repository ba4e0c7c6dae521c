"""fp16's dynamic loss scale, in one form for every backend."""

from dataclasses import dataclass
from typing import Any

_GROWTH_INTERVAL = 2000
# Below this scale, fp16 would round most gradients to zero.
_FIRST_SCALE, _LEAST_SCALE = 2.0**16, 2.0**-16


@dataclass
class LossScale:
    """The rule of torch's GradScaler, with the methods that DeepSpeed's optimizers call."""

    cur_scale: float = _FIRST_SCALE
    good_steps: int = 0

    def times(self, factor: float) -> "LossScale":
        return LossScale(self.cur_scale * factor, self.good_steps)

    @property
    def has_collapsed(self) -> bool:
        return self.cur_scale < _LEAST_SCALE

    def has_skipped_all(self, steps: int) -> bool:
        """Each skipped step halves the scale, so the scale alone tells."""
        return self.cur_scale < 1.5 * _FIRST_SCALE * 0.5**steps

    def scale_loss(self, loss: Any) -> Any:
        return loss * self.cur_scale

    def update_scale(self, overflow: bool) -> None:
        self.good_steps = 0 if overflow else self.good_steps + 1
        if overflow:
            self.cur_scale /= 2
        elif self.good_steps == _GROWTH_INTERVAL:
            self.cur_scale, self.good_steps = 2 * self.cur_scale, 0
