"""`trainer.fit` with the user's own objects."""

import pickle
import random
import re
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainer
from support.nets import Net
from support.runs import ROOT, config_for, difference, rows, succeed
from trainer import RunError, UserError

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(223, 3, generator=GENERATOR)
Y = X @ torch.tensor([[2.0], [-1.0], [0.5]]) + 3 + 0.1 * torch.randn(223, 1, generator=GENERATOR)
TRAIN, VAL = TensorDataset(X[:200], Y[:200]), TensorDataset(X[200:], Y[200:])
CONFIG = {"train": {"steps": 20, "batch_size": 20, "micro_batch_size": 5}, "optim": {"lr": 0.02}}


def regress(*overrides, **objects):
    torch.manual_seed(0)
    return trainer.fit(
        CONFIG, *overrides, **{"model": nn.Linear(3, 1), "train_data": TRAIN, "loss": nn.MSELoss()} | objects
    )


def test_a_regression_finds_the_least_squares_solution():
    metrics = {"mae": lambda out, y: (out - y).abs(), "as_float": lambda out, y: float((out - y).abs().mean())}
    result = regress("train.steps=300", val_data=VAL, metrics=metrics)
    solution = np.linalg.lstsq(np.c_[X[:200], np.ones(200)], Y[:200].numpy(), rcond=None)[0][:, 0]
    assert np.allclose([*result.model.weight[0].tolist(), result.model.bias.item()], solution, atol=2e-3)
    errors = (result.model(X[200:]) - Y[200:]).detach()
    assert result.summary["val_loss"] == pytest.approx(errors.square().mean().item(), abs=1e-6)
    assert result.summary["val_mae"] == pytest.approx(errors.abs().mean().item(), abs=1e-6)
    assert result.summary["val_as_float"] == pytest.approx(result.summary["val_mae"], abs=1e-6)
    assert "train/mae" in rows(result.dir)[0] and "val_top1" not in result.summary


def test_the_example_in_the_manual_runs():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python-api.md").read_text(), re.DOTALL)[1]
    Path("example.py").write_text(code)
    assert float(succeed(script="example.py").stdout.split()[0]) < 0.1


def test_local_objects_train_on_several_processes_and_own_augmentation_keeps_the_promise():
    class Noisy:
        def __len__(self):
            return 200

        def __getitem__(self, index):
            noise = torch.randn(3) + random.random() + np.random.rand()  # noqa: NPY002
            return {"left": X[index] + 0.1 * noise, "right": X[index]}, Y[index]

    class TwoInputs(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(6, 1)

        def forward(self, left, right):
            return {"value": self.linear(torch.cat([left, right], 1))}

    models = [TwoInputs()]
    models += [deepcopy(models[0]), deepcopy(models[0])]
    layouts = [[], ["data.workers=2"], ["backend/zero3", "backend.processes=2"]]
    for model, layout in zip(models, layouts, strict=True):
        result = regress(*layout, model=model, train_data=Noisy(), loss=lambda out, y: (out["value"] - y).square())
        assert result.model is model
    alone, with_workers, on_two = (dict(model.state_dict()) for model in models)
    assert difference(alone, with_workers) == 0
    assert difference(alone, on_two) < 1e-5


@pytest.mark.parametrize("layout", ["backend/bf16", "backend/ddp", "backend/zero2", "backend/zero3"])
def test_the_model_comes_back_plain_and_can_be_trained_again(pictures, layout):
    model = Net(awkward=True)
    attributes = {name: set(vars(module)) for name, module in model.named_modules()}
    result = trainer.fit(config_for(pictures), layout, "train.steps=2", model=model)
    assert difference(dict(model.state_dict()), result.dir) == 0
    assert {name: set(vars(module)) for name, module in model.named_modules()} == attributes
    assert all(p.is_contiguous() and p.grad is None and not vars(p) for p in model.parameters())
    assert model.training and not model.extra[0].training and model.extra[1].weight is model.extra[3].weight

    copy = pickle.loads(pickle.dumps(model))
    again = [trainer.fit(config_for(pictures), "train.steps=2", model=each).dir for each in (model, copy)]
    assert difference(*again) == 0 < difference(again[0], result.dir)


def test_a_config_model_on_a_dataset_with_classes_and_a_collate_function():
    class Points(list):
        classes = ("low", "high")

    points = Points({"x": x, "y": int(y > 3)} for x, y in zip(X, Y, strict=True))

    def collate(samples):
        return torch.stack([sample["x"] for sample in samples]), torch.tensor([sample["y"] for sample in samples])

    result = trainer.fit(
        CONFIG, "model.name=mlp", "train.steps=100", train_data=points, val_data=points, collate=collate
    )
    assert result.summary["classes"] == ["low", "high"] and result.summary["val_top1"] > 0.95


def test_the_callers_random_state_is_left_alone():
    model = nn.Linear(3, 1)
    before = torch.get_rng_state(), random.getstate()
    trainer.fit(CONFIG, model=model, train_data=TRAIN, loss=nn.MSELoss())
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_no_step_reads_a_tensor_back_to_the_host(pictures, monkeypatch):
    monkeypatch.setattr("trainer.backend.guard._is_worth_deferring", lambda _: True)  # as on a GPU

    def reads(steps):
        settings = [f"train.steps={steps}", "log.every_steps=100", "eval.every_steps=100", "optim.clip_norm=1"]
        counted = []

        class Counting(torch.overrides.TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if function.__name__ in ("item", "tolist", "cpu", "nonzero", "__bool__", "__float__", "__int__"):
                    counted.append(function.__name__)
                return function(*args, **kwargs or {})

        with Counting():
            trainer.fit(config_for(pictures), *settings)
        return len(counted)

    assert 0 < reads(2) == reads(12)


@pytest.mark.parametrize("layout", [[], ["backend/zero2"]], ids=str)
def test_a_loss_that_is_not_finite_stops_the_run_at_a_named_step(layout):
    calls = iter(range(1000))

    def loss(out, y):
        return (out - y).square().mean() * (float("nan") if next(calls) >= 4 * 6 else 1)

    with pytest.raises(RunError, match="not finite at step 7"):
        regress(*layout, "train.max_bad_steps=0", loss=loss)
    calls = iter(range(1000))
    with pytest.raises(RunError, match=r"not finite at step 8.*diverged"):
        regress(*layout, loss=loss)


@pytest.mark.parametrize(
    ("overrides", "objects", "message"),
    [
        ([], {"train_data": DataLoader(TRAIN)}, r"its \.dataset"),
        ([], {"train_data": TensorDataset(X)}, "must be a pair"),
        ([], {"val_data": []}, "val_data is empty"),
        ([], {"train_data": None}, "There is no data"),
        ([], {"model": nn.Linear(3, 1).requires_grad_(False)}, "no parameter to train"),
        ([], {"model": nn.Linear(3, 1).half()}, "must be float32"),
        ([], {"model": nn.Linear}, "Pass a torch.nn.Module"),
        (["task.measure=false"], {"loss": nn.MSELoss(reduction="sum")}, "summed loss"),
        ([], {"loss": nn.Bilinear(1, 1, 1)}, "trainable parameters"),
        ([], {"metrics": {"loss": max}}, "cannot be named loss"),
        (["train.label_smoothing=0.1"], {}, "built-in loss alone"),
        (["augment.flip=true"], {}, "its own reading and augmentation"),
    ],
)
def test_objects_that_cannot_work_are_refused(overrides, objects, message):
    with pytest.raises(UserError, match=message):
        regress(*overrides, **objects)
