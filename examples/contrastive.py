"""Two towers that learn to match the left half of a digit with its right half, against the whole batch."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from examples.digits import digits


class Towers(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(32, width), nn.GELU(), nn.Linear(width, 32)) for _ in range(2))
        self.log_scale = nn.Parameter(torch.tensor(2.0))


def embed(model: Towers, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    left, right = (functional.normalize(model.get_submodule(side)(batch[side])) for side in ("left", "right"))
    return {"left": left * model.log_scale.exp(), "right": right}


def info_nce(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
    scores = outputs["left"] @ outputs["right"].T
    wanted = torch.arange(len(scores), device=scores.device)
    loss = (functional.cross_entropy(scores, wanted) + functional.cross_entropy(scores.T, wanted)) / 2
    return {"loss": loss, "matched": scores.argmax(1) == wanted}


def task(width: int = 128) -> dict[str, Any]:
    train, val = ([{"left": one[:, :4].flatten(), "right": one[:, 4:].flatten()} for one in part] for part in digits())
    return {"model": Towers(width), "train_data": train, "val_data": val, "step": embed, "batch_loss": info_nce}
