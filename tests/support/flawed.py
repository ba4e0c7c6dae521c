"""A small regression with BatchNorm and dropout, and the flaws that a run on it may have."""

import os

import torch
from torch import nn
from torch.utils.data import TensorDataset

SAMPLES, CULPRIT = 2300, 1234
CONFIG = {
    "task.factory": "support.flawed:objects",
    "optim": {"name": "adamw", "lr": 0.01, "eps": 1e-3},
    "ema.decay": 0.9,
    "train": {"steps": 20, "batch_size": 230, "micro_batch_size": 46},
    "backend": {"precision": "fp32", "device": "cpu", "timeout_seconds": 60},
    "log": {"every_steps": 2, "report": False},
    "checkpoint": {"every_steps": 1, "keep": 99},
}


class Line(nn.Module):
    """The variable FLAW says what is wrong with this machine, so that no config knows of it."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 9), nn.BatchNorm1d(9), nn.Tanh(), nn.Dropout(0.1))
        self.head, self.root = nn.Linear(9, 1), nn.Parameter(torch.ones(1))

    def forward(self, x):
        # Where the last input is 0, this is finite and its gradient is not.
        output = self.head(self.body(x)) + (self.root * x[:, 3:]).abs().sqrt()
        flaw = os.environ.get("FLAW")
        if flaw == f"a bit on {os.environ.get('RANK')}":
            output.data.view(torch.int32)[0] ^= 1 << 12
        return output * (1 + 2e-7) if flaw == "rounding" else output * 1.01 if flaw == "gross" else output


def objects(flaw=None, at=(CULPRIT,)):
    x = torch.randn(SAMPLES, 4, generator=torch.Generator().manual_seed(0))
    y = x[:, :1] - 2 * x[:, 1:2]
    for index in at:
        if flaw == "nan":
            x[index, 0] = torch.nan
        elif flaw == "gradient":
            x[index, 3] = 0
        elif flaw == "outlier":
            y[index] = 1e5
    if os.environ.get("FLAW") == "swapped":
        x[CULPRIT] = x[0]
    torch.manual_seed(0)
    return {"model": Line(), "train_data": TensorDataset(x, y), "loss": nn.MSELoss()}
