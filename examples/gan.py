"""A generator of digits and its critic, each with an optimizer of its own."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.digits import digits

NOISE = 16


def mlp(inputs: int, width: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, width),
        nn.LeakyReLU(0.2),
        nn.Linear(width, outputs),
    )


def generate(model: nn.ModuleDict, like: Tensor) -> Tensor:
    return model["generator"](torch.randn(len(like), NOISE, device=like.device)).tanh()


def critic(model: nn.ModuleDict, real: Tensor) -> dict[str, Any]:
    # In this phase the generator is frozen, so its images need no detach().
    of_real, of_fake = model["critic"](real), model["critic"](generate(model, real))
    loss = {"real": functional.softplus(-of_real).mean(), "fake": functional.softplus(of_fake).mean()}
    return {"loss": loss, "fooled": of_fake > 0}


def generator(model: nn.ModuleDict, real: Tensor) -> Tensor:
    return functional.softplus(-model["critic"](generate(model, real))).mean()


def task(width: int = 128) -> dict[str, Any]:
    return {
        "model": nn.ModuleDict({"generator": mlp(NOISE, width, 64), "critic": mlp(64, width, 1)}),
        "train_data": list(digits()[0].flatten(1)),
        "step": {"critic": critic, "generator": generator},
        "optimizer": lambda model: {
            name: torch.optim.Adam(part.parameters(), 1e-3, (0.5, 0.99)) for name, part in model.items()
        },
    }
