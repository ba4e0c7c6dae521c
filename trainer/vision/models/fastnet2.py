"""A small residual network behind a whitening layer, for short runs from scratch. It follows airbench's design."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

from trainer.vision.models.whitening import images_to_fit, whitening

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {"relu": partial(nn.ReLU, inplace=True), "gelu": nn.GELU}
_SIDE_AFTER_WHITENING = 32


class Residual(nn.Sequential):
    def forward(self, inputs: Tensor) -> Tensor:
        return inputs + super().forward(inputs)


class Scale(nn.Module):
    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs * self.factor


def fastnet2(
    num_classes: int,
    input_shape: Sequence[int],
    sample: Callable[[int], Tensor] | None = None,
    widths: Sequence[int] = (32, 64, 128),
    depths: Sequence[int] = (3, 3, 3),
    pools: int = 3,
    patch: int | None = None,
    components: int | None = None,
    activation: str = "relu",
    head: str = "mean",
    dropout: float = 0.0,
) -> nn.Module:
    """The whitening layer's stride brings an image to about 32 pixels, so the arithmetic hardly follows its size."""
    if len(depths) != len(widths) or min(depths, default=1) < 1:
        raise ValueError("give one depth of 1 or more for each width")
    if activation not in _ACTIVATIONS or head not in ("mean", "flat"):
        raise ValueError("activation is relu or gelu, and head is mean or flat")
    channels, *size = input_shape
    stride = max(1, min(math.isqrt(math.prod(size)) // _SIDE_AFTER_WHITENING, *size))
    patch = min(max(2, stride), *size) if patch is None else patch
    components = max(6 if patch <= 2 else 16, 2 * channels) if components is None else components
    if not stride <= patch <= min(size) or components < 1:
        raise ValueError(f"patch must be from {stride} to {min(size)} at this image size, and components 1 or more")
    stem = whitening(channels, patch, stride, components, sample(images_to_fit(input_shape)) if sample else None)
    size = [(side + 2 * ((patch - stride) // 2) - patch) // stride + 1 for side in size]
    channels, activate = stem.out_channels, _ACTIVATIONS[activation]
    layers = [stem, activate()]
    for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        halves = stage < pools and min(size) >= 2
        layers += _stage(channels, width, depth, halves, activate)
        channels, size = width, [side // 2 if halves else side for side in size]
    # Scaled as a mean is, so that one learning rate suits both heads.
    layers.append(nn.AdaptiveAvgPool2d(1) if head == "mean" else Scale(1 / math.prod(size)))
    features = channels * (1 if head == "mean" else math.prod(size))
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(features, num_classes))


def _stage(inputs: int, width: int, depth: int, halves: bool, activate: Callable[[], nn.Module]) -> list[nn.Module]:
    """After the first convolution, each pair has a skip connection."""

    def unit() -> list[nn.Module]:
        return [_convolution(width, width), nn.BatchNorm2d(width), activate()]

    layers = [_convolution(inputs, width), *[nn.MaxPool2d(2)] * halves, nn.BatchNorm2d(width), activate()]
    layers += [Residual(*unit(), *unit()) for _ in range((depth - 1) // 2)]
    return layers if depth % 2 else layers + unit()


def _convolution(inputs: int, outputs: int) -> nn.Conv2d:
    """It starts by passing its inputs on, which shortens a run."""
    layer = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    nn.init.dirac_(layer.weight.data[:inputs])
    return layer
