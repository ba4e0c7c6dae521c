"""The inputs that an image model would like, for the data keys left on auto."""

from dataclasses import dataclass
from typing import Any

WITHOUT_WEIGHTS = "The recipe `scratch` needs no weights: trainer train scratch data.source=..."


@dataclass(frozen=True)
class InputDefaults:
    size: int | tuple[int, int] = 224
    # The mean and std of pretrained weights, which also insist on their size.
    statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    interpolation: str = "bilinear"
    eval_crop: float | None = None
    classes: int | None = None  # that its published head scores
    class_names: tuple[str, ...] = ()  # where the weights come with them
    fit: str = "crop"
    channel_order: str = "rgb"  # the statistics are given for red, green and blue all the same

    @property
    def shape(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def preprocessing(self) -> dict[str, Any]:
        """Returns the preprocessing of pretrained weights, as a run would record it."""
        assert self.statistics
        mean, std = (values[:: -1 if self.channel_order == "bgr" else 1] for values in self.statistics)
        recorded = {"image_size": self.shape, "channels": len(mean), "mean": mean, "std": std}
        recorded |= {"fit": self.fit, "channel_order": self.channel_order}
        return recorded | {"eval_crop": self.eval_crop, "interpolation": self.interpolation}
