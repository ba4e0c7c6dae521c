"""The inputs that an image model would like, for the data keys left on auto."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class InputDefaults:
    size: int = 224
    # The mean and std of pretrained weights, which also insist on their size.
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    interpolation: str = "bilinear"
    eval_crop: float | None = None
    classes: int | None = None  # that its published head scores

    def preprocessing(self) -> dict[str, Any]:
        """Returns the preprocessing of pretrained weights, as a run would record it."""
        assert self.statistics
        mean, std = self.statistics
        recorded = {"image_size": (self.size, self.size), "channels": len(mean), "mean": mean, "std": std}
        return recorded | {"eval_crop": self.eval_crop, "interpolation": self.interpolation}
