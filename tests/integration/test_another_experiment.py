"""Another experiment in a run's folder is never taken for the run."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim import SGD, lr_scheduler
from torch.utils.data import TensorDataset

import trainer
from support.runs import cut_at, rows
from trainer.engine import folder_name
from trainer.errors import UserError

DATA = TensorDataset(torch.linspace(-1, 1, 128).view(32, 4), torch.arange(32) % 3)


def net(activation=nn.Tanh, dropout=0.0):
    return nn.Sequential(nn.Linear(4, 5), activation(), nn.Dropout(dropout), nn.Linear(5, 3))


def fit(*settings, model=net, **objects):
    config = {"train": {"steps": 8, "batch_size": 8}, "log.every_steps": 1, "checkpoint.every_steps": 4}
    return trainer.fit(config, "run.dir=run", settings, model=model(), train_data=DATA, **objects)


def focal(gamma):
    return lambda outputs, y: (
        (1 - (-(loss := functional.cross_entropy(outputs, y, reduction="none"))).exp()) ** gamma * loss
    )


def groups(first):
    return lambda model: SGD(
        [{"params": model[first].parameters(), "lr": 0.01}, {"params": model[3 - first].parameters()}], 0.1
    )


CHANGES = {
    "another function": ("loss", functional.cross_entropy, functional.multi_margin_loss),
    "a number in a closure": ("loss", focal(2), focal(2.1)),
    "a module's setting": ("loss", nn.CrossEntropyLoss(), nn.CrossEntropyLoss(label_smoothing=0.01)),
    "class weights": ("loss", nn.CrossEntropyLoss(), nn.CrossEntropyLoss(torch.tensor([1, 1, 1.5]))),
    "the default loss": ("loss", None, focal(2)),
    "a switch": ("optimizer", *(lambda m, on=on: SGD(m.parameters(), 0.1, 0.9, nesterov=on) for on in (False, True))),
    "the groups": ("optimizer", groups(0), groups(3)),
    "a scheduler's setting": ("scheduler", *(lambda o, _, g=g: lr_scheduler.StepLR(o, 100, g) for g in (0.1, 0.5))),
    "a scheduler's function": (
        "scheduler",
        *(lambda o, _, g=g: lr_scheduler.LambdaLR(o, lambda n: g**n) for g in (0.9, 0.8)),
    ),
    "an activation": ("model", net, partial(net, nn.ReLU)),
    "dropout": ("model", net, partial(net, dropout=0.1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_object_is_refused_and_the_same_one_is_not(change, messages):
    key, first, second = CHANGES[change]
    fit(**{key: first})
    with pytest.raises(UserError, match=f"(?s)differs from this one.*the {key}"):
        fit(**{key: second})
    fit(**{key: first})
    assert "is finished, so nothing is done" in messages.text


def test_a_loss_that_is_rewritten_or_reads_the_models_weights_is_the_same_loss(messages):
    for name in ("cross_entropy", "nll_loss"):
        model = net()

        def loss(outputs, y, name=name, model=model):
            return getattr(functional, name)(outputs.log_softmax(1), y) + model[0].weight.square().sum()

        fit(model=lambda model=model: model, loss=loss)
    assert "is finished, so nothing is done" in messages.text


def plain_rates(make, steps):
    scheduler = make(optimizer := SGD([nn.Parameter(torch.zeros(1))], 0.1, 0.9), steps)
    return [(optimizer.param_groups[0]["lr"], optimizer.step(), scheduler.step())[0] for _ in range(steps)]


@pytest.mark.parametrize(
    "make", [lr_scheduler.CosineAnnealingLR, lambda optimizer, steps: lr_scheduler.OneCycleLR(optimizer, 0.1, steps)]
)
def test_a_longer_run_follows_the_users_scheduler_for_the_new_length_also_after_a_kill(make):
    fit(scheduler=make)
    fit("train.steps=16", scheduler=make)
    expected = plain_rates(make, 8) + plain_rates(make, 16)[8:]
    assert [row["lr"] for row in rows("run")] == pytest.approx(expected)
    fit("train.steps=16", f"run.dir={cut_at(12, 'run', 'killed')}", scheduler=make)
    assert [row["lr"] for row in rows("killed")] == pytest.approx(expected)


def test_a_longer_run_is_refused_if_the_scheduler_keeps_the_old_length():
    fit(scheduler=(make := lambda optimizer, _: lr_scheduler.CosineAnnealingLR(optimizer, 8)))
    with pytest.raises(UserError, match="ends after 8 of the run's 16 steps"):
        fit("train.steps=16", scheduler=make)
    assert len(rows("run")) == 8


def test_an_accepted_change_of_the_scheduler_takes_effect():
    _, first, second = CHANGES["a scheduler's function"]
    fit(scheduler=first)
    fit(f"run.dir={cut_at(4, 'run', 'changed')}", "run.accept_changes=true", scheduler=second)
    assert [row["lr"] for row in rows("changed")] == pytest.approx(
        plain_rates(first, 8)[:4] + plain_rates(second, 8)[4:]
    )


def test_a_restart_by_torchrun_finds_each_calls_folder_again_and_another_launch_does_not(monkeypatch):
    def folders(launch, attempt):
        monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", f"logs/{launch}/attempt_{attempt}/0/error.json")
        monkeypatch.setattr(folder_name, "_calls", iter(range(2)))  # as in a new process
        return [fit("run.dir=null").dir for _ in range(2)]

    first = folders("none_a", 0)
    assert folders("none_a", 1) == first and len({*first, *folders("none_b", 0)}) == 4


def test_a_requeued_job_without_a_folder_is_refused(monkeypatch):
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    with pytest.raises(UserError, match=r"started this job again.*Set run\.dir"):
        fit("run.dir=null")
