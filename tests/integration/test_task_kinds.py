"""Multi-label and regression from training to export, and metrics by name, against torch and scikit-learn."""

import csv
import io
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainer
from support.images import CLASSES, write_table_set
from support.runs import answer, difference, in_this_process, rows, weights
from trainer import UserError

BASE = ["model.name=convnet", "train.batch_size=8", "train.epochs=12", "data.holdout=0.3", "backend.precision=fp32"]


@pytest.fixture(scope="module", params=["multilabel", "regression"])
def run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp(request.param)
    truth = write_table_set(root / "set", request.param)
    kind = "multilabel" if request.param == "multilabel" else "auto"
    return trainer.fit(BASE, f"data.source={root}/set", f"task.kind={kind}", f"run.dir={root}/run"), truth


def read(text):
    return list(csv.DictReader(io.StringIO(text)))


def validation(result, truth):
    """The held-out images' paths, and their labels as the table has them."""
    paths = [row["path"] for row in read(Path(result.dir, "val-predictions.csv").read_text())]
    cells = [truth[Path(path).stem] for path in paths]
    if result.summary["task"] == "regression":
        return paths, np.array(cells, float)[:, None]
    return paths, np.array([[name in cell.split() for name in CLASSES] for cell in cells])


def test_the_metrics_are_scikit_learns_of_what_predict_says(run):
    result, truth = run
    paths, labels = validation(result, truth)
    scores = np.stack([one.scores for one in trainer.load(result).predict(paths)])
    if result.summary["task"] == "regression":
        expected = {"mae": metrics.mean_absolute_error(labels, scores), "r2": metrics.r2_score(labels, scores)}
        expected["rmse"] = np.sqrt(np.mean((labels - scores) ** 2))
    else:
        expected = {
            "map": metrics.average_precision_score(labels, scores),
            "auc": metrics.roc_auc_score(labels, scores),
        }
        expected["f1"] = metrics.f1_score(labels, scores > 0.5, average="macro")
    scored = answer("eval", result.dir)
    for found in (result.summary, scored):
        assert {name: found[f"val_{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert expected.get("map", expected.get("r2")) > 0.85 and list(scored["per_class"]) == result.summary["classes"]
    losses = [float(row["loss"]) for row in read(Path(result.dir, "val-predictions.csv").read_text())]
    assert [np.mean(losses), scored["val_loss"]] == pytest.approx([result.summary["val_loss"]] * 2, rel=1e-3)


def test_every_way_to_a_prediction_gives_the_same(run):
    result, truth = run
    paths = validation(result, truth)[0][:4]
    classifier = trainer.load(result)
    expected, is_values = (
        np.stack([one.scores for one in classifier.predict(paths)]),
        classifier.target.kind == "regression",
    )
    outputs = result.model(torch.stack(list(map(classifier.preprocess, paths)))).detach()
    np.testing.assert_allclose(outputs if is_values else outputs.sigmoid(), expected, rtol=1e-5)
    table = read(in_this_process("predict", result.dir, *paths)[1])
    np.testing.assert_allclose(
        [[float(row[name]) for name in classifier.classes] for row in table], expected, atol=1e-3
    )
    objects = answer("predict", result.dir, *paths, "--format", "json")
    found = [list(one["values" if is_values else "probabilities"].values()) for one in objects]
    np.testing.assert_allclose(found, expected, atol=1e-3)
    if not is_values:
        tags = [[name for name, share in zip(CLASSES, own, strict=True) if share > 0.5] for own in expected]
        assert [one["labels"] for one in objects] == [row["label"].split() for row in table] == tags


@pytest.mark.parametrize("suffix", ["onnx", pytest.param("pt2", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_an_int8_export_keeps_the_task_and_the_units(run, suffix):
    result, truth = run
    trained, exported, int8 = answer("export", result.dir, "--int8", "--out", f"m.{suffix}", "--json")["models"]
    key = "val_r2" if "val_r2" in trained else "val_map"
    assert exported[key] == pytest.approx(result.summary[key], abs=1e-4) and int8[key] > trained[key] - 0.03
    paths = validation(result, truth)[0]
    own, rounded = (np.stack([one.scores for one in trainer.load(m).predict(paths)]) for m in (result, f"m.{suffix}"))
    assert np.abs(own - rounded).mean() < 0.05 * own.std()


@pytest.mark.slow
def test_quantized_training_goes_on_in_the_same_units(run):
    result, _ = run
    kept = (
        f"data.source={result.config.data.source}",
        f"task.kind={result.summary['task']}",
        f"model.weights={result.dir}",
    )
    tuned = trainer.fit(BASE, kept, "quantize.mode=qat", "train.epochs=1", "optim.lr=1e-4", "run.dir=qat")
    key = "val_r2" if "val_r2" in tuned.summary else "val_map"
    assert answer("export", "qat", "--out", "m.onnx", "--json")["models"][-1][key] > 0.8 < tuned.summary[key]


def test_the_report_and_the_data_commands(run):
    result, truth = run
    page, source = Path(result.dir, "report.html").read_text(), f"data.source={result.config.data.source}"
    assert ("predicted against true" if "val_r2" in result.summary else "average precision") in page
    checked = answer(
        "data", "check", source, f"task.kind={result.summary['task']}", BASE[1], "data.holdout=0", "--json"
    )
    cells = list(truth.values())[:60]
    if "val_r2" in result.summary:
        assert checked["splits"]["train"]["values"]["answer"]["max"] == max(map(float, cells))
        worst = max(read(Path(result.dir, "val-predictions.csv").read_text()), key=lambda row: float(row["loss"]))
        assert re.search(r'<figure title="(.*?)"', page)[1] == worst["path"]
    else:
        assert checked["splits"]["train"]["counts"] == {name: sum(name in cell for cell in cells) for name in CLASSES}
    for command in (("check", BASE[1]), ("show", "augment.mixup=1", "--out", "a.png")):
        assert in_this_process("data", command[0], source, f"task.kind={result.summary['task']}", *command[1:])[0] == 0


def test_a_trained_model_keeps_its_units_when_it_is_passed_back(run):
    result, _ = run
    settings = [*BASE[1:], f"data.source={result.config.data.source}", f"task.kind={result.summary['task']}"]
    model, key = trainer.load(result).model, "val_mae" if "val_mae" in result.summary else "val_map"
    again = trainer.fit(settings, "optim.lr=0", "train.epochs=1", "model.freeze=backbone", "run.dir=again", model=model)
    assert again.summary[key] == pytest.approx(result.summary[key], rel=1e-4)
    scored = trainer.evaluate(BASE[0], settings, f"model.weights={result.dir}")
    assert scored[key] == pytest.approx(result.summary[key], rel=1e-4)


@pytest.mark.parametrize(
    ("kind", "extra", "loss"),
    [
        ("multilabel", [], functional.binary_cross_entropy_with_logits),
        ("regression", [], functional.huber_loss),
        ("regression", ["train.loss=torch.nn:L1Loss"], functional.l1_loss),
    ],
)
def test_a_step_on_ones_own_data_is_the_plain_loops(kind, extra, loss):
    inputs, targets = torch.randn(8, 3), (torch.randn(8) > 0).float() if kind == "multilabel" else 3 * torch.randn(8)
    model, plain = nn.Linear(3, 1), nn.Linear(3, 1)
    plain.load_state_dict(model.state_dict())
    settings = [
        f"task.kind={kind}",
        "train.steps=1",
        "train.batch_size=8",
        "train.micro_batch_size=2",
        "schedule.name=constant",
    ]
    trainer.fit(
        settings, extra, model=model, train_data=TensorDataset(inputs, targets), val_data=TensorDataset(inputs, targets)
    )
    loss(plain(inputs)[:, 0], targets).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert difference(model.state_dict(), plain.state_dict()) < 1e-6


def test_metrics_by_name_are_of_the_whole_set_and_can_choose_the_best():
    torch.manual_seed(0)
    inputs, model = torch.randn(101, 4), nn.Linear(4, 4)
    labels = (inputs + torch.randn(101, 4) + torch.tensor([1, 0, 0, -1])).argmax(1)
    data, names = TensorDataset(inputs, labels), "eval.metrics=[F1,balanced_accuracy,auc,kappa]"
    result = trainer.fit(
        names,
        "train.batch_size=7",
        "train.epochs=3",
        "checkpoint.best=val/kappa",
        model=model,
        train_data=data,
        val_data=data,
    )
    shares = model(inputs).softmax(1).detach().numpy()
    expected = {
        "val_f1": metrics.f1_score(labels, shares.argmax(1), average="macro"),
        "val_balanced_accuracy": metrics.balanced_accuracy_score(labels, shares.argmax(1)),
        "val_auc": metrics.roc_auc_score(labels, shares, multi_class="ovr"),
        "val_kappa": metrics.cohen_kappa_score(labels, shares.argmax(1), weights="quadratic"),
    }
    assert {key: result.summary[key] for key in expected} == pytest.approx(expected)
    assert result.summary["best"]["value"] == max(row.get("val/kappa", -1) for row in rows(result.dir))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("eval.metrics=[kappa]", "a regression task has mae, rmse, r2"),
        ("train.sampling=balanced", "needs one class for each sample"),
        ("train.class_weights=balanced", "needs one class for each sample"),
        ("distill.model=resnet18", "Distillation is for a multiclass task"),
        ("train.loss=l1", "names no factory"),
        ("train.loss=torch.nn.functional:l1_loss", "takes arguments"),
    ],
)
def test_settings_that_do_not_fit(setting, message, tmp_path):
    write_table_set(tmp_path / "set", "regression", 16)
    with pytest.raises(UserError, match=message):
        trainer.fit(BASE, "data.source=set", setting, "run.dir=run")
    assert not Path("run").exists()


def test_a_regression_learns_the_same_in_any_unit(tmp_path):
    write_table_set(tmp_path / "set", "regression", 24)
    first = trainer.fit(BASE, "data.source=set", "train.epochs=1", "run.dir=a")
    table = Path("set/train.csv")
    table.write_text(re.sub(r",([\d.]+)", lambda cell: f",{float(cell[1]) / 2**20!r}", table.read_text()))
    second = trainer.fit(BASE, "data.source=set", "train.epochs=1", "run.dir=b")
    assert difference(weights("a"), weights("b")) < 1e-5
    assert first.summary["val_mae"] == pytest.approx(second.summary["val_mae"] * 2**20, rel=1e-4)
    assert json.loads(Path("a/run.json").read_text())["target"]["mean"][0] > 5000
