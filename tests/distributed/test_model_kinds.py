"""Each kind of model gives what its plain twin gives, on any layout."""

import copy
import re
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import trainer
from support import kinds
from support.groups import in_group
from support.runs import answer, config_for, difference, in_this_process, summary
from trainer import UserError

PAIRS = TensorDataset(torch.randn(32, 5, generator=torch.Generator().manual_seed(0)), torch.arange(32) % 3)
TINY = {"train": {"steps": 2, "batch_size": 8}, "backend": {"device": "cpu"}}


@pytest.fixture
def train(pictures, tmp_path):
    base, folders = config_for(pictures) | {"schedule": {"name": "constant"}}, iter(range(99))

    def train(kind, *settings, on=None):
        layers = [base, "train.steps=4", f"model.name=support.kinds:{kind}", *settings]
        layers += [f"run.dir={tmp_path}/{next(folders)}", f"backend.strategy={on or 'auto'}"]
        return in_group(2 if on else 1, lambda: trainer.fit(layers).dir)

    return train


def test_lazy_modules_are_loaded(train):
    run = train("lazy")
    assert answer("eval", run)["val_loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-6)


@pytest.mark.parametrize("on", [None, "fsdp"])
def test_the_average_of_a_spectral_norm_has_norm_one(train, on):
    run = train("spectral", "ema.decay=0.9", "train.steps=20", "optim.lr=0.5", on=on)
    for source, choice in ((f"{run}/model-ema.safetensors", "last"), (f"{run}/checkpoints/step-00000020", "ema")):
        model = trainer.load(source, choice).model
        model(torch.zeros(2, 3, 12, 12))
        assert [torch.linalg.matrix_norm(model[n].weight, 2).item() for n in (1, 3)] == pytest.approx([1, 1], abs=1e-4)
    assert answer("eval", run, "--weights=ema")["val_loss"] == pytest.approx(summary(run)["val_ema_loss"], abs=1e-5)


def test_wrapped_logits_train_score_and_predict_as_plain_ones(train, pictures):
    plain, photo = train("Wrapping"), f"{pictures}/val/ant/000.png"
    for kind, on in (("tuple", None), ("named", "zero3"), ("dict", "fsdp"), ("dataclass", "ddp")):
        run = train("Wrapping", f"model.args.kind={kind}", on=on)
        assert difference(run, plain) < 1e-5
        assert answer("eval", run)["val_loss"] == pytest.approx(summary(plain)["val_loss"], abs=1e-5)
    assert in_this_process("export", run, "--out=wrapped.pt2")[0] == 0
    scores = [trainer.load(model).predict(photo)[0].top[0] for model in (plain, run, "wrapped.pt2")]
    assert scores == [(scores[0][0], pytest.approx(scores[0][1], abs=1e-5))] * 3


def test_batchnorm_over_single_values_never_gets_one_sample(train):
    odd = ["train.batch_size=7", "train.micro_batch_size=auto"]
    alone = train("norm_in_head", *odd)
    for on in ("ddp", "zero2"):
        run = train("norm_in_head", *odd, on=on)
        assert difference(run, alone) < 1e-4
        assert summary(run)["train_loss"] == pytest.approx(summary(alone)["train_loss"], abs=1e-4)
    with pytest.raises(UserError, match="BatchNorm cannot train on one sample in 1"):
        train("norm_in_head", "train.micro_batch_size=1")


def test_activation_checkpointing_changes_nothing(train):
    plain = train("Recomputed")
    for reentrant, on in ((False, None), (True, None), (False, "ddp"), (True, "ddp"), (True, "zero2"), (True, "fsdp")):
        assert difference(train("Recomputed", f"model.args.reentrant={reentrant}", on=on), plain) < 1e-5, on
    one_each = "train.micro_batch_size=8"
    assert (
        difference(train("Recomputed", one_each, "model.args.reentrant=true", on="ddp"), train("Recomputed", one_each))
        < 1e-5
    )


def test_sparse_gradients_are_right_or_refused(train):
    dense = train("Embedded")
    for on in (None, "ddp", "zero3"):
        assert difference(train("Embedded", "model.args.sparse=true", on=on), dense) < 1e-6
    with pytest.raises(UserError, match="sparse gradients, in EmbeddingBackward"):
        train("Embedded", "model.args.functional=true")


def test_a_parameter_that_is_unfrozen_is_named(pictures):
    with pytest.raises(UserError, match=r"trunk\.0\.bias.* got requires_grad in step 1"):
        trainer.fit(config_for(pictures), model=kinds.Thawing(3))


@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_a_forward_pass_that_changes_a_weight_gets_a_warning(messages, max_norm):
    model = nn.Sequential(nn.Embedding(3, 4, max_norm=max_norm), nn.LazyLinear(3))
    trainer.fit(TINY, model=model, train_data=TensorDataset(*[PAIRS.tensors[1]] * 2))
    assert re.findall("The forward pass changes (.*), which ties", messages.text) == (["0.weight"] if max_norm else [])


def test_gradients_from_before_the_run_do_not_enter_it():
    used = copy.deepcopy(clean := nn.Linear(5, 3))
    used(torch.ones(1, 5)).sum().backward()
    for model in (clean, used):
        trainer.fit(TINY, model=model, train_data=PAIRS)
    assert difference(clean.state_dict(), used.state_dict()) == 0


def test_a_run_with_its_own_dataset_is_loaded():
    data = TensorDataset(torch.randn(16, 3, 8, 8), torch.arange(16) % 3)
    data.classes = ["a", "b", "c"]
    result = trainer.fit(TINY, "model.name=support.nets:Viewing", train_data=data)
    assert torch.equal(trainer.load(result.dir)(data.tensors[0]), result.model(data.tensors[0]))


class OwnNoise:
    def __init__(self):
        self.generator = np.random.default_rng()


class Seedable(OwnNoise):
    """With the method that each of Albumentations' transforms has."""

    def set_random_state(self, random_generator, py_random):
        self.generator = random_generator


class FreshNoise:
    @property
    def generator(self):
        return np.random.default_rng()


class Noisy:
    def __init__(self, transform):
        self.transforms = {"train": [transform]}

    def __len__(self):
        return len(PAIRS)

    def __getitem__(self, index):
        return PAIRS[index][0] + self.transforms["train"][0].generator.random(), PAIRS[index][1]


def test_a_generator_of_the_datasets_own_is_seeded_or_warned_of(monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "albumentations", types.ModuleType("albumentations"))
    second = copy.deepcopy(first := nn.Linear(5, 3))
    for model, workers in ((first, 0), (second, 2)):
        trainer.fit(TINY, f"data.workers={workers}", model=model, train_data=Noisy(Seedable()))
    assert difference(first.state_dict(), second.state_dict()) == 0 and "of its own" not in messages.text
    unseeded = Noisy(FreshNoise())
    trainer.fit(TINY, model=first, train_data=unseeded)
    assert "a random generator of its own" in messages.text
    with pytest.raises(trainer.UserError, match="a random generator of its own"):
        trainer.fit(TINY, "backend/exact", model=first, train_data=unseeded)
