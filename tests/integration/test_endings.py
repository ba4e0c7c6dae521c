"""Early stopping, and the test split that is scored once at the end."""

import pytest
import torch
from torchvision import datasets, transforms

import trainer
from support.images import write_folders
from support.nets import Net
from support.runs import config_for, cut_at, difference, fit_all, rows, saved_steps, summary
from trainer import UserError

# No later loss is better by this much, so the first evaluation stays the one to beat.
STALLED = ["eval.every_steps=2", "train.patience_steps=5", "checkpoint.best=val/loss", "train.min_improvement=9"]
STALLED += ["checkpoint.every_steps=3", "checkpoint.keep=9"]


@pytest.mark.parametrize(
    ("scores", "margin", "end"),
    [([1, 3, 2, 3, 9], 0, 4), ([1, 0, 2, 1, 3, 2, 4, 3, 5, 4], 0, 10), ([1, 1.4, 1.8, 2, 2.1, 9], 0.5, 5)],
)
def test_the_run_ends_when_patience_runs_out(pictures, scores, margin, end):
    model, steps = Net(), []
    model.register_forward_hook(lambda module, *_: steps.append(1) if module.training else None)
    settings = ["train.steps=10", "train.micro_batch_size=16", "eval.every_steps=1", "train.patience_steps=2"]
    settings += ["checkpoint.best=val/score", "checkpoint.best_mode=max", f"train.min_improvement={margin}"]
    metrics = {"score": lambda *_: scores[len(steps) - 1]}
    result = trainer.fit(config_for(pictures), settings, model=model, metrics=metrics)
    assert (result.summary["steps"], result.summary["stopped_early"]) == (end, end < 10)
    assert result.summary["best"]["value"] == pytest.approx(max(scores[:end])) and saved_steps(result.dir)[-1] == end


def test_an_early_stop_is_the_same_after_a_resume_and_on_two_processes(pictures, tmp_path, messages):
    base = [config_for(pictures), STALLED]
    [alone], [two] = (fit_all(count, tmp_path, base, {"run": []}).values() for count in (1, 2))
    assert summary(alone)["steps"] == summary(two)["steps"] == 8 and difference(alone, two) < 1e-5
    for step in (6, 8):
        resumed = trainer.fit(base, f"run.dir={cut_at(step, alone, f'cut{step}')}")
        assert resumed.summary["steps"] == 8 and difference(alone, resumed.dir) == 0
    assert trainer.fit(base, f"run.dir={alone}").summary == summary(alone) and "is finished" in messages.text
    with pytest.raises(UserError, match="Early stopping watches"):
        trainer.fit(base, "checkpoint.best=null")


def test_the_test_split_is_scored_once_with_the_last_weights(tmp_path):
    write_folders(tmp_path / "set", train=32, val=5, test=7)
    model, scored = Net(), []
    model.register_forward_hook(lambda module, inputs, _: None if module.training else scored.append(len(inputs[0])))
    settings = ["train.steps=4", "data.mean=0", "data.std=1", "eval.batch_size=8", "ema.decay=0.5"]
    result = trainer.fit(config_for("set"), settings, model=model)
    assert scored[2:] == [5, 5, 5, 5, 7, 7]  # two probes, and then the weights and their average at each evaluation
    images, labels = torch.utils.data.default_collate(list(datasets.ImageFolder("set/test", transforms.ToTensor())))
    loss = torch.nn.functional.cross_entropy(model.eval()(images), labels).item()
    assert (result.summary["test_samples"], result.summary["test_loss"]) == (7, pytest.approx(loss, abs=1e-6))
    assert "test_ema_top1" in result.summary and not any("test" in key for row in rows(result.dir) for key in row)
