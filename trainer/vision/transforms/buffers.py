"""Memory for a batch on the host."""

import math

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

_ALIGNMENT = 64  # in bytes, as torch's own


def empty_batch(shape: tuple[int, ...], dtype: DTypeLike) -> Tensor:
    """Uses plain malloc. Before glibc 2.38, torch's aligned block may not fit the hole that the last batch left."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    block = np.empty(size + _ALIGNMENT, np.uint8)
    start = -block.ctypes.data % _ALIGNMENT
    return torch.from_numpy(block[start : start + size].view(dtype).reshape(shape))
