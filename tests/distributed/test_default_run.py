"""With no key but the backend, a run is the same on any layout, and is the plain loop's on one process."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainer
from support.groups import in_group
from support.runs import Run, Runs, config_for, difference, rows, summary
from trainer.backend.batch_norm import batch_norm
from trainer.engine import batch_size, micro_batch
from trainer.errors import UserError

MIXED = ["augment.mixup=0.4", "ema.decay=0.9"]
RUNS = {
    "one": Run(1, []),
    "ddp-2": Run(2, []),
    "ddp-3": Run(3, []),
    "zero2-2": Run(2, ["backend/zero2"]),
    "zero3-3": Run(3, ["backend/zero3"]),
    "fsdp-2": Run(2, ["backend/fsdp", "backend.activation_checkpointing=true"]),
    "resumed on more": Run(3, [], ("one", 5)),
    "resumed on fewer": Run(1, [], ("zero3-3", 5)),
    "one, mixed": Run(1, MIXED),
    "ddp-3, mixed": Run(3, MIXED),
    "one, in halves": Run(1, ["train.micro_batch_size=8"]),
    "ddp-3, in halves": Run(3, ["train.micro_batch_size=8"], ("one, in halves", 5)),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, pictures):
    base = [config_for(pictures), {"train": {"steps": 10, "micro_batch_size": "auto"}, "checkpoint.every_steps": 5}]
    return Runs(tmp_path_factory.mktemp("default"), base, RUNS)


@pytest.mark.parametrize("name", [name for name in RUNS if not name.startswith("one")])
@pytest.mark.slow
def test_a_net_with_batchnorm_and_dropout_is_the_same_after_ten_steps(runs, name):
    one, other = runs / f"one{''.join(name.partition(',')[1:])}", runs / name
    assert difference(one, other) < 1e-5
    for key in ("train/loss", "train/top1", "grad_norm", "val/loss"):
        assert rows(other)[-1][key] == pytest.approx(rows(one)[-1][key], rel=1e-4)


def fitted(make, *settings, **objects):
    torch.manual_seed(0)
    model, inputs = make(), torch.randn(24, 6, 8)
    labels = torch.randint(0, 3, (24,)).where(torch.arange(24) % 5 > 0, -100 if objects.pop("ignores", 0) else 0)
    config = {"train": {"steps": 4, "batch_size": 12}, "optim.lr": 0.05, "backend.precision": "fp32"}
    return trainer.fit(config, settings, model=model, train_data=TensorDataset(inputs, labels), **objects)


class Noisy(nn.Module):
    """It draws for each sample, each value and the whole batch, and has attention's own dropout."""

    def __init__(self):
        super().__init__()
        self.block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.2, activation="gelu", batch_first=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        if self.training:
            x = x * x.new_empty(len(x), 1, 1).bernoulli_(0.8) + torch.randn_like(x) * torch.rand(())
            x = x + torch.rand(len(x), 1, 8)
        return self.head(self.block(x).mean(1))


class Centring(nn.Linear):
    """Its own statistics of the batch are none that processes could share."""

    def __init__(self):
        super().__init__(48, 3)

    def forward(self, x):
        return super().forward((x - x.mean(0) * self.training).flatten(1))


def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 3))


def with_norm():
    return nn.Sequential(nn.BatchNorm1d(6, affine=False, momentum=None), nn.Flatten(), nn.Dropout(), nn.Linear(48, 3))


@pytest.mark.parametrize(
    ("make", "objects", "micro", "is_idle"),
    [
        (Noisy, {}, 12, False),
        (with_norm, {"ignores": True}, 12, False),
        (
            with_norm,
            {
                "collate": lambda rows: (
                    torch.stack([x for x, _ in rows]) + torch.rand(()),
                    torch.stack([y for _, y in rows]),
                )
            },
            12,
            False,
        ),
        (Centring, {}, 12, True),
        (plain, {}, 6, False),
        (lambda: nn.Sequential(nn.Flatten(), nn.utils.parametrizations.weight_norm(nn.Linear(48, 3))), {}, 6, False),
    ],
    ids=["draws", "ignored labels", "collator", "own statistics", "plain", "parametrized"],
)
def test_any_model_is_the_same_on_two_processes_which_share_its_batch_where_they_can(make, objects, micro, is_idle):
    def on_two():
        from trainer.utils import log

        said = []
        log.addFilter(note := lambda record: said.append(record.getMessage()) or True)
        result = fitted(make, **objects)
        log.removeFilter(note)
        return result.dir, result.config.train.micro_batch_size, "stand idle" in str(said)

    two, *chosen = in_group(2, on_two)
    one = fitted(make, **objects).dir
    assert difference(one, two) < 1e-5 and chosen == [micro, is_idle]
    assert summary(two)["train_loss"] == pytest.approx(summary(one)["train_loss"], rel=1e-5)


def test_a_loss_across_samples_is_the_same_run_on_several_processes():
    def folder():
        return fitted(plain, loss=lambda outputs, _: (outputs @ outputs.T).logsumexp(1).mean()).dir

    assert difference(in_group(2, folder), folder()) < 1e-5


def test_where_memory_would_change_the_run_it_is_refused_with_the_size_that_fits(monkeypatch):
    monkeypatch.setattr(batch_size, "usable_memory", lambda: batch_size.LIBRARIES + 4000)
    with pytest.raises(UserError, match=r"would be another run.*train\.micro_batch_size=\d"):
        fitted(with_norm)
    assert fitted(plain).config.train.micro_batch_size < 12


def test_a_batch_beyond_the_budget_is_cut_alike_on_any_layout():
    def chosen(*settings):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(micro_batch, "_BUDGET", 1500)
            return (result := fitted(with_norm, *settings)).dir, result.config.train.micro_batch_size

    (one, size), (three, same) = chosen(), in_group(3, partial(chosen, "backend/fsdp"))
    assert size == same == 6 and difference(one, three) < 1e-5


@pytest.mark.parametrize("affine", [True, False])
def test_batchnorm_on_one_process_is_nearer_to_float64_than_pytorchs_own(affine):
    torch.manual_seed(0)
    x, grad = (torch.randn(32, 8, 30, 30).add(0.5).contiguous(memory_format=torch.channels_last) for _ in range(2))
    first = [torch.zeros(8), torch.ones(8), *(torch.rand(8).requires_grad_() if affine else None for _ in range(2))]

    def results(function, dtype):
        given = [
            one if one is None else one.detach().to(dtype).requires_grad_(one.requires_grad)
            for one in copy.deepcopy(first)
        ]
        outputs = function(inputs := x.to(dtype, copy=True).requires_grad_(), *given, True)
        return [outputs, *given[:2], *torch.autograd.grad(outputs, [inputs, *given[2:] * affine], grad.to(dtype))]

    exact, own = results(functional.batch_norm, torch.float64), results(partial(batch_norm, None), torch.float32)
    torch.testing.assert_close([one.double() for one in own], exact, rtol=1e-4, atol=1e-4)
    errors = [(one[0] - exact[0]).abs().max() for one in (own, results(functional.batch_norm, torch.float32))]
    assert errors[0] < 1e-6 and errors[0] < errors[1]
