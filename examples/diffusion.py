"""A denoising diffusion model of digits. Sample from its average: trainer.load(run, "ema").model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.digits import digits


class Denoiser(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(66, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 64))

    def forward(self, noisy: Tensor, angle: Tensor) -> Tensor:
        """Predicts the velocity of images that are turned towards noise by these angles (Salimans and Ho, 2022)."""
        return super().forward(torch.cat([noisy, angle.cos(), angle.sin()], 1))

    @torch.no_grad()
    def sample(self, count: int, steps: int = 50) -> Tensor:
        images, turn = torch.randn(count, 64), torch.tensor(torch.pi / 2 / steps)
        for step in range(steps, 0, -1):
            images = turn.cos() * images - turn.sin() * self(images, (step * turn).expand(count, 1))
        return images.view(count, 8, 8)


def step(model: Denoiser, images: Tensor) -> Tensor:
    noise, angle = torch.randn_like(images), torch.rand_like(images[:, :1]) * torch.pi / 2
    velocity = angle.cos() * noise - angle.sin() * images
    return functional.mse_loss(model(angle.cos() * images + angle.sin() * noise, angle), velocity)


def task(width: int = 256) -> dict[str, Any]:
    train, val = (list(part.flatten(1)) for part in digits())
    return {"model": lambda: Denoiser(width), "train_data": train, "val_data": val, "step": step}
