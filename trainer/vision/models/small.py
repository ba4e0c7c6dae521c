"""The built-in small models."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import nn


def mlp(
    num_classes: int,
    input_shape: Sequence[int],
    hidden: Sequence[int] = (256, 128),
    dropout: float | Sequence[float] = 0.0,
    head_bias: bool = True,
) -> nn.Module:
    rates = dropout if isinstance(dropout, Sequence) else [dropout] * len(hidden)
    if len(rates) != len(hidden):
        raise ValueError("give one dropout rate, or one for each hidden layer")
    widths = [math.prod(input_shape), *hidden]
    layers: list[nn.Module] = [nn.Flatten()]
    for (inputs, outputs), rate in zip(pairwise(widths), rates, strict=True):
        # Dropout keeps its place at a rate of 0, so that the weights' names do not depend on the rate.
        layers += [nn.Linear(inputs, outputs), nn.ReLU(), nn.Dropout(rate) if rate else nn.Identity()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], num_classes, bias=head_bias))


def convnet(
    num_classes: int, in_channels: int, widths: Sequence[int] = (32, 64, 128), dropout: float = 0.1
) -> nn.Module:
    """Has a conv-BatchNorm-ReLU stage for each width, with pooling between them. It takes any image size."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([in_channels, *widths]):
        if layers:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout), nn.Linear(widths[-1], num_classes)]
    return nn.Sequential(*layers, *head)


def fastnet(
    num_classes: int,
    input_shape: Sequence[int],
    widths: Sequence[int] = (32, 64, 128),
    depths: Sequence[int] = (1, 1, 1),
    pools: int = 2,
    dropout: float = 0.2,
) -> nn.Module:
    """For small images on little compute. The first `pools` stages halve the image right after their first
    convolution, which leaves BatchNorm and ReLU a quarter of the work. The head sees every position."""
    if len(depths) != len(widths):
        raise ValueError("give one depth for each width")
    channels, height, width = input_shape
    layers: list[nn.Module] = []
    for stage, (outputs, depth) in enumerate(zip(widths, depths, strict=True)):
        for layer in range(depth):
            layers.append(nn.Conv2d(channels, outputs, 3, padding=1, bias=False))
            if layer == 0 and stage < pools:
                layers.append(nn.MaxPool2d(2, ceil_mode=True))
                height, width = math.ceil(height / 2), math.ceil(width / 2)
            layers += [nn.BatchNorm2d(channels := outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(dropout), nn.Linear(channels * height * width, num_classes))
