"""Muon and LAMB, which need whole tensors, where ZeRO and FSDP have cut them."""

import pytest
import timm.optim
import torch
from torch import nn

import trainer
from support.groups import in_group
from support.runs import Run, Runs, config_for, difference

BASE = ["model.args.awkward=true", "train.steps=4", "checkpoint.every_steps=2", "log.report=false"]
BASE += ["optim.lr=0.005", "optim.weight_decay=0.1", "optim.decay_bias_and_norm=false", "ema.decay=0.8"]
# The large epsilons keep Adam's step from enlarging the rounding of a gradient that should be zero.
OPTIMIZERS = {
    "muon": ["optim.name=timm/muon", "optim.muon_precision=fp32", "optim.clip_norm=0.2", "optim.eps=1e-4"],
    "lamb": ["optim.name=lamb", "optim.args.max_grad_norm=0.1", "optim.eps=1e-4"],
}
LAYOUTS = {
    "zero1": (2, "backend/zero1"),
    "zero2": (3, "backend/zero2"),
    "zero3": (3, "backend/zero3"),
    "fsdp": (2, "backend/fsdp"),
    "offloaded": (2, ["backend/zero3", "backend.offload_optimizer=true"]),
    "hybrid": (4, ["backend/fsdp", "backend.shard_size=2"]),
}


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    runs = {}
    for name, settings in OPTIMIZERS.items():
        runs[name] = Run(1, settings)
        runs |= {f"{name}-{layout}": Run(count, [settings, own]) for layout, (count, own) in LAYOUTS.items()}
        runs[f"{name}-zero3-then-fsdp"] = Run(2, [settings, "backend/fsdp"], (f"{name}-zero3", 2))
        runs[f"{name}-hybrid-then-single"] = Run(1, settings, (f"{name}-hybrid", 2))
    return Runs(tmp_path_factory.mktemp("whole"), [config_for(pictures), BASE], runs)


@pytest.mark.parametrize("layout", [*LAYOUTS, "zero3-then-fsdp", "hybrid-then-single"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.slow
def test_every_layout_and_resume_gives_the_run_of_one_process(root, name, layout):
    assert difference(root / name, root / f"{name}-{layout}") < 1e-5


def start():
    torch.manual_seed(0)
    return torch.randn(8, 5), torch.arange(8) % 3, nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


@pytest.mark.parametrize("backend", ["zero3", "fsdp"])
def test_a_users_own_lamb_equals_a_plain_loop(backend):
    def make(model):
        return timm.optim.Lamb(model.parameters(), 0.02, weight_decay=0.1, max_grad_norm=0.05)

    def train():
        inputs, targets, model = start()
        settings = ["train.steps=4", "train.batch_size=8", "schedule.name=constant", "backend.device=cpu"]
        data = torch.utils.data.TensorDataset(inputs, targets)
        trainer.fit(settings, f"backend/{backend}", "run.dir=run", model=model, train_data=data, optimizer=make)
        return model.state_dict()

    inputs, targets, model = start()
    optimizer = make(model)
    for _ in range(4):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(in_group(2, train), model.state_dict(), rtol=0, atol=1e-6)
