"""Any optimizer of torch or timm by name."""

from copy import deepcopy

import pytest
import timm.optim
import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from support.runs import Run, Runs, config_for, difference
from trainer import UserError, load_config
from trainer.optim.probe import probe_optimizer

# Each keeps another kind of state: plain numbers, a count in the group, factors, or none until its second step.
ELEMENTWISE = ["nadam", "adagrad", "rmsproptf", "laprop", "asgd"]
WHOLE = ["lamb", "adafactor", "timm/adafactor", "timm/muon", "adan", "lars"]
LAYOUTS = dict(zip(ELEMENTWISE, ["zero3", "zero1", "zero2", "zero3", "zero2"], strict=True))
LAYOUTS |= {"lamb": "ddp", "adafactor": "fsdp", "timm/adafactor": "zero2", "adan": "zero3", "lars": "zero1"}
SHORT = ["optim.lr=0.002", "train.steps=6", "checkpoint.every_steps=3", "optim.weight_decay=0.1"]


def abilities(name, *overrides):
    return probe_optimizer(load_config(f"optim.name={name}", "optim.weight_decay=0.01", *overrides).optim)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "make"),
    [
        (["optim.name=Adam", "optim.args.amsgrad=true"], lambda p: torch.optim.Adam(p, amsgrad=True, weight_decay=0.1)),
        (["optim.name=adadelta"], lambda p: torch.optim.Adadelta(p, weight_decay=0.1)),
        (
            ["optim.name=lion", "optim.betas=[0.8,0.9]"],
            lambda p: timm.optim.Lion(p, betas=(0.8, 0.9), weight_decay=0.1),
        ),
        (["optim.name=lambc", "optim.lr=0.02"], lambda p: timm.optim.Lamb(p, 0.02, weight_decay=0.1, trust_clip=True)),
    ],
    ids=["adam", "adadelta", "lion", "lambc"],
)
def test_a_run_equals_a_plain_loop_with_that_optimizer(settings, make):
    torch.manual_seed(0)
    inputs, targets, model = torch.randn(8, 5), torch.arange(8) % 3, nn.Linear(5, 3)
    optimizer = make((plain := deepcopy(model)).parameters())
    for _ in range(5):
        optimizer.zero_grad()
        nn.functional.cross_entropy(plain(inputs), targets).backward()
        optimizer.step()
    base = {"train": {"steps": 5, "batch_size": 8}, "schedule.name": "constant", "optim.weight_decay": 0.1}
    trainer.fit(base, settings, model=model, train_data=TensorDataset(inputs, targets))
    assert difference(plain.state_dict(), model.state_dict()) < 1e-6


def test_what_needs_whole_tensors_is_found_by_trial():
    flat = ["adam", "adamax", "radam", "adadelta", "lion", "adabelief", "adopt", "nadamw", "sgdw", *ELEMENTWISE]
    whole = ["adamp", "sgdp", "novograd", "mars", "cadamw", "adafactorbv", "muon", *WHOLE]
    assert [name for name in flat + whole if abilities(name).elementwise] == flat
    assert all(abilities(name).tensorwise for name in whole)
    assert not abilities("lion", "optim.args.caution=true").elementwise


def test_every_name_of_timm_is_usable_or_says_why_not():
    refused = set()
    # Kron is refused too, but compiles itself for half a minute first.
    for name in timm.optim.list_optimizers(exclude_filters=["fused*", "bnb*", "kron*"]):
        try:
            abilities(f"timm/{name}")
        except UserError:
            refused.add(name)
    assert refused == {"adahessian"}


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    runs = {}
    for name in ELEMENTWISE + WHOLE:
        runs[f"{name}/one"] = Run(1, f"optim.name={name}")
        runs[f"{name}/resumed"] = Run(1, f"optim.name={name}", resumes=(f"{name}/one", 3))
    for name, layout in LAYOUTS.items():
        settings = [f"optim.name={name}", f"backend/{layout}", "checkpoint.every_steps=5"]
        runs[f"{name}/two"] = Run(2, settings, resumes=(f"{name}/one", 3))
        runs[f"{name}/back"] = Run(1, f"optim.name={name}", resumes=(f"{name}/two", 5))
    return Runs(tmp_path_factory.mktemp("optimizers"), [config_for(pictures), SHORT], runs)


@pytest.mark.parametrize("name", ELEMENTWISE + WHOLE)
@pytest.mark.slow
def test_its_state_resumes_here_and_on_other_layouts(root, name):
    assert difference(root / f"{name}/one", root / f"{name}/resumed") == 0
    for folder in ["two", "back"] if name in LAYOUTS else []:
        assert difference(root / f"{name}/one", root / f"{name}/{folder}") < 1e-5


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["optim.name=lamb", "optim.muon_precision=fp32"], "muon_precision is for timm/muon"),
        (["optim.name=adamww"], "Did you mean adamw"),
        (["optim.name=lbfgs", "optim.weight_decay=0", "optim.decay_bias_and_norm=true"], "lbfgs cannot be used"),
        (["optim.name=lion", "optim.eps=1e-8"], "lion has no setting eps"),
        (["optim.args.lr=1"], "Set optim.lr instead"),
        (["optim.name=muon"], "timm/muon also takes biases"),
        (["optim.architecture_lr=0.1"], "no architecture weights"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run_begins(pictures, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        trainer.fit(config_for(pictures), overrides, "run.dir=run")
    assert not (tmp_path / "run").exists()
