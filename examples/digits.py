"""UCI's handwritten digits, which come with scikit-learn."""

import torch
from sklearn.datasets import load_digits
from torch import Tensor


def digits() -> tuple[Tensor, Tensor]:
    """Returns 8x8 images from -1 to 1, for training and for validation."""
    images = torch.tensor(load_digits().images, dtype=torch.float32) / 8 - 1
    return images[256:], images[:256]
