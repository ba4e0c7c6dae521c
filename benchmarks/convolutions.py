"""The forward and backward pass of 3x3 convolutions on a CPU: PyTorch's own, and as matrix products.

Usage: python benchmarks/convolutions.py
"""

import time
from functools import partial
from statistics import median

import torch
from torch.nn import functional

from trainer.backend.allocator import keeping_freed_tensors
from trainer.backend.convolution import Lowered

# The batch, the channels and the side of the maps.
SHAPES = [(64, 32, 32), (64, 64, 32), (64, 96, 16), (64, 128, 16), (64, 256, 8), (64, 512, 4), (32, 512, 4)]
SHAPES += [(16, 512, 4), (16, 64, 56), (16, 128, 28), (16, 256, 14), (16, 512, 7), (64, 256, 6), (4, 128, 16)]
SHAPES += [(16, 64, 8), (256, 64, 4)]


def seconds(convolve, x, weight):
    began = time.perf_counter()
    output = convolve(x, weight)
    torch.autograd.grad(output, (x, weight), output.detach())
    return time.perf_counter() - began


if __name__ == "__main__":
    print("| Batch, channels, side | PyTorch, ms | As products, ms | Gain |\n|---|---|---|---|")
    with keeping_freed_tensors():
        for batch, channels, side in SHAPES:
            x, weight = (
                torch.randn(shape).contiguous(memory_format=torch.channels_last).requires_grad_()
                for shape in ((batch, channels, side, side), (channels, channels, 3, 3))
            )
            ways = partial(functional.conv2d, padding=1), Lowered.apply
            own, lowered = map(median, zip(*([seconds(one, x, weight) for one in ways] for _ in range(7)), strict=True))
            print(f"| {batch}, {channels}, {side} | {1e3 * own:.0f} | {1e3 * lowered:.0f} | {own / lowered:.2f}x |")
