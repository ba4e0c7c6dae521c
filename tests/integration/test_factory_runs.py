"""The examples of steps, and what the commands do with a run that a `task.factory` has made."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from support.runs import ROOT, answer, difference, in_this_process, rows, succeed, summary, weights

QUIET = ["log.report=false", "backend.precision=fp32"]


@pytest.fixture(autouse=True)
def _examples_are_importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)


def example(name, *settings):
    return trainer.fit(ROOT / f"examples/{name}.yaml", QUIET, settings).dir


def images():
    from examples.digits import digits

    return digits()[0]


def lines(*arguments):
    status, output, errors = in_this_process(*arguments)
    assert status == 0, errors
    return list(map(json.loads, output.splitlines()))


def test_the_contrastive_example_matches_halves_and_its_run_is_scored_predicted_and_exported():
    run = example("contrastive", "train.epochs=10")
    assert summary(run)["val_matched"] > 8 / 256
    assert answer("eval", run)["val_loss"] == pytest.approx(summary(run)["val_loss"], abs=1e-6)

    halves = {"left": torch.rand(3, 32), "right": torch.rand(3, 32)}
    Path("rows.jsonl").write_text(
        "".join(json.dumps({k: v[n].tolist() for k, v in halves.items()}) + "\n\n" for n in range(3))
    )
    wanted = torch.nn.functional.normalize(trainer.load(run).model.right(halves["right"]))
    assert torch.tensor([one["right"] for one in lines("predict", run, "rows.jsonl")]).allclose(wanted, atol=1e-6)
    assert answer("export", run, "--out", "towers.pt2")["inputs"] == ["left", "right"]
    assert torch.export.load("towers.pt2").module()(*halves.values())["right"].allclose(wanted, atol=1e-6)


@pytest.mark.slow
def test_the_gan_example_learns_the_mean_digit():
    run = example("gan", "train.epochs=15")
    with torch.no_grad():
        made = trainer.load(run).model["generator"](torch.randn(500, 16)).tanh()
    wanted = images().flatten(1).mean(0)
    assert (made.mean(0) - wanted).abs().mean() < wanted.abs().mean() / 2
    assert {"train/critic_real", "train/critic_fake", "train/generator_loss", "train/fooled"} <= rows(run)[-1].keys()
    status, _, errors = in_this_process("export", run, "--out", "gan.pt2")
    assert status == 2 and "trainer.load(run).model" in errors


@pytest.mark.slow
def test_the_diffusion_example_samples_from_its_average():
    run = example("diffusion", "train.epochs=20", "train.micro_batch_size=32")
    averaged = trainer.load(run, "ema").model
    assert difference(averaged.state_dict(), weights(run)) > 0
    assert (averaged.sample(500).mean(0) - images().mean(0)).abs().mean() < 0.1
    assert answer("eval", run, "--weights", "ema")["val_loss"] == pytest.approx(summary(run)["val_ema_loss"], abs=1e-6)


def classes():
    torch.manual_seed(0)
    (data := torch.utils.data.TensorDataset(x := torch.randn(32, 4), x.argmax(1))).classes = list("abcd")
    return {"model": torch.nn.Linear(4, 4), "train_data": data, "val_data": data}


def model_for_images():
    return {"model": torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))}


@pytest.mark.slow
def test_a_run_on_pairs_predicts_from_an_array_and_exports_to_onnx():
    from trainer.inference.runtimes import onnx_session

    result = trainer.fit(QUIET, "task.factory=test_factory_runs:classes", "train.batch_size=8", "train.epochs=20")
    np.save("x.npy", 3 * np.eye(4))
    assert [one["label"] for one in lines("predict", result.dir, "x.npy")] == list("abcd")
    answer("export", result.dir, "--out", "model.onnx")
    [scores] = onnx_session(Path("model.onnx")).run(None, {"input": np.eye(4, dtype=np.float32)})
    assert np.allclose(scores, result.model(torch.eye(4)).detach(), atol=1e-6)
    for text, message in {
        "[1, 2, 3, 4]\rnot JSON": "line 2",
        "\n": "no samples",
        "[NaN, 0, 0, 0]": "NaN for bad",
    }.items():
        Path("bad.jsonl").write_text(text)
        assert message in in_this_process("predict", result.dir, "bad.jsonl")[2]


def test_a_factorys_model_for_a_source_is_loaded_and_scored_as_any_other():
    run = trainer.fit(
        QUIET, "task.factory=test_factory_runs:model_for_images", "data.source=uci-digits", "train.steps=20"
    )
    assert answer("eval", run.dir)["val_top1"] == run.summary["val_top1"]
    assert trainer.load(run).predict(np.zeros((8, 8), np.uint8))[0].label in "0123456789"


@pytest.mark.slow
def test_a_language_models_run_is_scored_on_two_processes_and_exported():
    run = example("causal_lm", "task.args={width: 16, length: 32}", "train.steps=4", "train.epochs=null")
    Path("examples").symlink_to(ROOT / "examples")
    found = json.loads(succeed("eval", run, "backend.processes=2").stdout)
    assert found["val_perplexity"] == pytest.approx(summary(run)["val_perplexity"], rel=1e-5)
    assert answer("export", run, "--out", "model.pt2")["inputs"] == ["input_ids", "attention_mask"]
