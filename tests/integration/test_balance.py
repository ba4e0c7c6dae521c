"""Class-balanced sampling and class weights."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainer
from support.formats import open_images
from support.runs import config_for, cut_at, difference, fit_all
from trainer import UserError, load_config
from trainer.config.plan import make_plan
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images

LABELS = np.repeat([0, 1, 2], [48, 12, 4])


@pytest.fixture(scope="module")
def skewed(tmp_path_factory):
    path = tmp_path_factory.mktemp("skewed") / "set.npz"
    images = np.random.default_rng(0).integers(0, 256, (64, 8, 8, 3), dtype=np.uint8)
    np.savez(path, x_train=images, y_train=LABELS, x_val=images[::5], y_val=LABELS[::5], classes=["ant", "bee", "007"])
    return str(path)


def test_a_repeated_sample_is_augmented_anew(skewed):
    config = load_config(f"data.source={skewed}", "train.sampling=balanced", "train.batch_size=64", "augment.pad=3")
    data = prepare_images(config, open_images(config), torch.device("cpu"), 1, InputDefaults())
    plan = make_plan(config, 64, 1)
    inputs, targets = next(data.train.batches(data.sampler.requests(plan, plan.local_micro_batches(0, 1))))
    assert targets.bincount().tolist() == [22, 21, 21] and len(inputs[targets == 2].unique(dim=0)) > 15


@pytest.mark.parametrize(
    ("setting", "weights"),
    [("balanced", [1, 4, 12]), ("[1,0,3]", [1, 0, 3]), ("{'007': 5}", [1, 1, 5])],
)
def test_a_weighted_step_is_pytorchs_on_the_whole_set_whatever_the_micro_batch(setting, weights):
    torch.manual_seed(0)
    data, start = TensorDataset(torch.randn(64, 5), torch.from_numpy(LABELS)), torch.nn.Linear(5, 3)
    data.classes = ["ant", "bee", "007"]
    functional.cross_entropy(start(data.tensors[0]), data.tensors[1], torch.tensor(weights).float()).backward()
    for micro in (64, 4):
        model = torch.nn.Linear(5, 3)
        model.load_state_dict(start.state_dict())
        settings = ["train.steps=1", "train.batch_size=64", f"train.micro_batch_size={micro}", "optim.lr=1"]
        result = trainer.fit(settings, f"train.class_weights={setting}", model=model, train_data=data, val_data=data)
        assert torch.allclose(model.weight, start.weight - start.weight.grad, atol=1e-6)
        plain = functional.cross_entropy(model(data.tensors[0]), data.tensors[1])
        assert result.summary["val_loss"] == pytest.approx(plain.item(), abs=1e-6)


def test_both_keep_the_promise(skewed, tmp_path):
    base = [config_for(skewed), "checkpoint.every_steps=7", "checkpoint.keep=9"]
    cases = {"sampled": ["train.sampling=balanced"], "weighted": ["train.class_weights=balanced"], "neither": []}
    alone = fit_all(1, tmp_path, base, cases)
    del cases["neither"]
    for name, folder in fit_all(2, tmp_path, [base, "backend/zero2"], cases).items():
        assert difference(alone[name], folder) < 1e-5 < 1e-2 < difference(alone["neither"], folder)
        resumed = trainer.fit(base, cases[name], f"run.dir={cut_at(7, alone[name], name)}")
        assert difference(alone[name], resumed.dir) == 0


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.class_weights=[1,2]"], "2 values for 3 classes"),
        (["train.class_weights={bees: 2}"], "Did you mean bee"),
        (["train.class_weights=[0,0,0]"], "is 0 for every class"),
        (["train.class_weights=balanced", "train.sampling=balanced"], "would correct twice"),
    ],
)
def test_weights_that_cannot_be_meant(skewed, overrides, message):
    with pytest.raises(UserError, match=message):
        trainer.fit(config_for(skewed), overrides)
