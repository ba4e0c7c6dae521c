"""Steps that are skipped, against a plain loop and against the checkpoint before them."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import trainer
from support import flawed, steps
from support.groups import in_group
from support.runs import config_for, cut_at, difference, quick_where, rows, saved_steps, summary
from trainer.data.sampler import ShuffledSampler

LAYOUTS = {"auto": 1, "ddp": 2, "zero1": 2, "zero2": 2, "zero3": 2, "fsdp": 2}
NAN = "task.args.flaw=nan"


def run(layout, *settings, name="run"):
    own = f"backend.strategy={layout}", f"run.dir={Path(name).absolute()}"
    return in_group(LAYOUTS[layout], lambda: trainer.fit(flawed.CONFIG, own, settings).dir)


def steps_with(index, epochs=2):
    orders = (ShuffledSampler(0, flawed.SAMPLES).epoch_order(epoch).tolist() for epoch in range(epochs))
    return [10 * epoch + order.index(index) // 230 + 1 for epoch, order in enumerate(orders)]


def state_at(step, folder):
    files = Path(folder, f"checkpoints/step-{step:08}").glob("*.safetensors")
    return {f"{file.name} {name}": value for file in files for name, value in load_file(file).items()}


def blamed(folder):
    return [(one["step"], one["cause"], [own["index"] for own in one["samples"]]) for one in summary(folder)["skipped"]]


BAD = steps_with(flawed.CULPRIT)
CASES = [(layout, "nan", "fp32") for layout in LAYOUTS] + [(one, "gradient", "fp32") for one in ("auto", "zero3")]
CASES += [(layout, "nan", "fp16") for layout in ("ddp", "zero2", "fsdp")]


@pytest.mark.parametrize(("layout", "flaw", "precision"), quick_where(lambda *case: case[0] == "auto", CASES))
def test_a_bad_step_changes_nothing_and_its_sample_is_named(layout, flaw, precision):
    folder = run(layout, f"task.args.flaw={flaw}", f"backend.precision={precision}")
    assert blamed(folder) == [(step, "loss" if flaw == "nan" else flaw, [flawed.CULPRIT]) for step in BAD]
    assert difference(state_at(BAD[1] - 1, folder), state_at(BAD[1], folder)) == 0
    assert difference(state_at(BAD[1] - 2, folder), state_at(BAD[1] - 1, folder)) > 0
    assert all(row["train/loss"] < 10 for row in rows(folder)) and summary(folder)["skipped_steps"] == 2


@pytest.mark.parametrize(
    ("layout", "cut"), quick_where(lambda layout, _: layout == "zero3", [("ddp", -1), ("zero3", 0), ("fsdp", 1)])
)
def test_the_run_has_one_digest_on_any_layout_and_when_killed_around_the_bad_step(layout, cut):
    one, other = (run(own, NAN, "backend/exact", name=own) for own in ("auto", layout))
    resumed = run(layout, NAN, "backend/exact", name=cut_at(BAD[0] + cut, one, "cut"))
    assert len({(summary(own)["weights_sha256"], str(blamed(own))) for own in (one, other, resumed)}) == 1
    assert [row["digest"] for row in rows(one)] == [row["digest"] for row in rows(other)]


def test_the_run_is_a_plain_loop_that_leaves_the_step_out():
    x = torch.randn(40, 3, generator=torch.Generator().manual_seed(0))
    x[7], models = torch.inf, [torch.nn.Linear(3, 1) for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    data, optimizer = torch.utils.data.TensorDataset(x, x[:, :1]), steps.sgd(models[1])
    settings = steps.CONFIG, "train.steps=5", "optim.clip_norm=null"
    trainer.fit(settings, model=models[0], train_data=data, loss=torch.nn.MSELoss(), optimizer=steps.sgd)
    for batch in (one for one in ShuffledSampler(0, 40).epoch_order(0).reshape(5, 8) if 7 not in one):
        optimizer.zero_grad()
        (models[1](x[batch]) - x[batch, :1]).square().mean().backward()
        optimizer.step()
    assert difference(*(one.state_dict() for one in models)) < 1e-6


@pytest.mark.parametrize("layout", ["auto", *(pytest.param(one, marks=pytest.mark.slow) for one in ("zero2", "fsdp"))])
def test_a_verdict_that_stays_on_the_device_gives_the_same_run(layout):
    def work():
        from trainer.backend import guard

        own = flawed.CONFIG, NAN, f"backend.strategy={layout}", "checkpoint.every_steps=10", "log.every_steps=10"
        plain = trainer.fit(own, "run.dir=plain").dir
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(guard, "_is_worth_deferring", lambda _: True)
            return plain, trainer.fit(own, "run.dir=deferred").dir

    plain, deferred = in_group(LAYOUTS[layout], work)
    assert blamed(plain) == blamed(deferred) and difference(state_at(20, plain), state_at(20, deferred)) < 1e-7


def test_several_samples_of_a_step_are_found_and_the_first_of_the_set_may_be_one():
    together = sorted(ShuffledSampler(0, flawed.SAMPLES).epoch_order(0)[[0, 1, 200]].tolist())
    folder = run("auto", NAN, f"task.args.at={[0, *together]}", "train.steps=10")
    assert blamed(folder) == [(1, "loss", together), (steps_with(0)[0], "loss", [0])]


def test_a_file_is_named_in_the_output_the_summary_and_the_report(pictures, messages):
    class Fragile(torch.nn.Linear):
        def forward(self, images):
            is_it = (images.flatten(1) == marked).all(1, keepdim=True)
            return super().forward(images.flatten(1)) * torch.where(is_it, torch.inf, 1)

    settings = config_for(pictures), "model={}", "augment.pad=0", "augment.flip=false", "train.steps=6", "run.dir=run"
    seen, marked, first = [], torch.zeros(432), torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(432, 3))
    first.register_forward_pre_hook(lambda module, given: seen.append(given[0]) if module.training else None)
    trainer.fit(settings, "run.dir=first", model=first)
    marked = seen[-1][-1].flatten()
    [skipped] = trainer.fit(settings, model=Fragile(432, 3)).summary["skipped"]
    [sample] = skipped["samples"]
    files = sorted(Path(pictures, "train").rglob("*.png"))
    assert sample["index"] == ShuffledSampler(0, 96).epoch_order(0)[-1]
    assert files[sample["index"]].as_posix().endswith(sample["name"])
    assert sample["name"] in messages.text and sample["name"] in Path("run/report.html").read_text()


@pytest.mark.parametrize("limit", ["auto", 1000])
def test_a_run_that_diverges_fails_within_a_few_steps(limit):
    with pytest.raises(trainer.RunError, match=r"not finite at step \d\..*every sample.*diverged.*Lower optim.lr"):
        run("auto", "optim.name=sgd", "optim.lr=1e12", f"train.max_bad_steps={limit}")
    assert not Path("run/summary.json").exists()


def test_past_the_limit_the_run_fails_and_a_higher_one_lets_it_go_on():
    with pytest.raises(trainer.RunError, match=r"sample 1234\. That makes 2 such steps.*max_bad_steps=1 allows"):
        run("auto", NAN, "train.max_bad_steps=1")
    assert saved_steps("run")[-1] == BAD[1] - 1
    assert summary(run("auto", NAN, "train.max_bad_steps=2"))["steps"] == 20


@pytest.mark.parametrize("layout", ["auto", *(pytest.param(one, marks=pytest.mark.slow) for one in ("zero2", "fsdp"))])
def test_a_spike_is_skipped_alike_on_any_layout_and_after_a_resume(layout):
    settings = "task.args.flaw=outlier", "train.spike_sigma=6", "train.batch_size=46", "train.micro_batch_size=23"
    settings += "train.steps=50", "checkpoint.every_steps=22", "log.every_steps=1"
    outlier = f"task.args.at=[{ShuffledSampler(0, flawed.SAMPLES).epoch_order(0)[46 * 29]}]"
    one = run("auto", *settings, outlier, name="one")
    resumed = run(layout, *settings, outlier, name=cut_at(22, one, "cut"))
    assert blamed(one) == blamed(resumed) == [(30, "spike", [])] and difference(one, resumed) < 1e-5
    assert [row["step"] for row in rows(one) if row["train/loss"] is None] == [30]


def test_a_run_that_is_stopped_as_it_diverges_is_no_success():
    class Stop:
        def on_step(self, run):
            if math.isnan(run.metrics["train/loss"]):
                run.stop()

    with pytest.raises(trainer.RunError, match=r"stopped early.*not finite"):
        trainer.fit(
            flawed.CONFIG, "optim.name=sgd", "optim.lr=1e12", "log.every_steps=1", "run.dir=run", callbacks=[Stop()]
        )
    assert not Path("run/summary.json").exists()
