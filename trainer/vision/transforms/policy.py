"""RandAugment and TrivialAugment: torchvision's own, on the host, seeded for each sample."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from trainer.config.images import AugmentConfig
from trainer.utils.seeding import Stream, derive


class Policy:
    def __init__(self, config: AugmentConfig, seed: int) -> None:
        from torchvision.transforms import InterpolationMode, v2

        self._seed, smooth = seed, InterpolationMode.BILINEAR
        self._share = 1.0 if config.policy_share is None else float(config.policy_share)
        if config.policy == "randaugment":
            self._transform = v2.RandAugment(config.policy_ops, config.policy_magnitude, interpolation=smooth)
        else:
            self._transform = v2.TrivialAugmentWide(interpolation=smooth)

    def __call__(self, images: Tensor, epoch: int, keys: np.ndarray) -> Tensor:
        """Takes and gives uint8 count x height x width x 1 or 3. Pillow is faster than tensors for one image."""
        results = []
        with torch.random.fork_rng(devices=[]):
            for image, key in zip(images.numpy(), keys.tolist(), strict=True):
                torch.default_generator.manual_seed(derive(self._seed, Stream.POLICY, epoch, key))
                if self._share < 1 and torch.rand(()) >= self._share:
                    results.append(image)
                    continue
                picture = Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
                results.append(np.atleast_3d(self._transform(picture)))
        return torch.from_numpy(np.stack(results))
