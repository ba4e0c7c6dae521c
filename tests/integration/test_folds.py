"""Folds, their out-of-fold predictions, averages of models, submissions and embeddings."""

import csv
import io
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import metrics

import trainer
from support.images import CLASSES, write_table_set
from support.runs import ROOT, contents, cut_at, in_this_process, summary
from trainer import UserError

BASE = [
    "model.name=convnet",
    "train.batch_size=8",
    "train.epochs=4",
    "backend.precision=fp32",
    "checkpoint.every_steps=7",
]
FOLDS = ["data.folds=3", "eval.metrics=[auc,f1]", "optim.lr=0.02"]
WRONG = ("0004", "0031")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("folds")
    write_table_set(root / "set", "multiclass")
    table = root / "set/train.csv"
    table.write_text(re.sub(f"({'|'.join(WRONG)}),bee", r"\1,cow", table.read_text()))
    trainer.fit(BASE, FOLDS, f"data.source={root}/set", f"run.dir={root}/run")
    return root


def read(text):
    return list(csv.DictReader(io.StringIO(text)))


def printed(*words):
    status, output, errors = in_this_process(*words)
    assert status == 0, errors
    return output


def scores(model, paths):
    return np.stack([one.scores for one in trainer.load(model).predict(paths)])


def test_each_image_is_scored_by_the_fold_that_never_saw_it(root):
    table = read((root / "run/oof.csv").read_text())
    assert list(table[0]) == ["path", "label", "probability", "true_label", "fold", "loss"]
    assert sorted(row["path"] for row in table) == sorted(map(str, root.glob("set/train_images/*")))
    shares = np.concatenate(
        [scores(root / f"run/fold-{k}", [r["path"] for r in table if r["fold"] == k]) for k in "012"]
    )
    labels = np.array([CLASSES.index(row["true_label"]) for row in table])
    assert [row["label"] for row in table] == [CLASSES[best] for best in shares.argmax(1)]
    expected = {
        "val_top1": metrics.accuracy_score(labels, shares.argmax(1)),
        "val_f1": metrics.f1_score(labels, shares.argmax(1), average="macro"),
        "val_auc": metrics.roc_auc_score(labels, shares, multi_class="ovr"),
        "val_loss": metrics.log_loss(labels, shares),
        "val_samples": 60,
    }
    assert {key: summary(root / "run")[key] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert summary(root / "run/fold-1")["train_samples"] == 40


def test_the_changed_labels_come_first_in_the_report(root):
    for page in (
        (root / "run/report.html").read_text(),
        Path(printed("report", root / "run", "--out", "a.html").strip()).read_text(),
    ):
        flagged = re.findall(r'<figure title=".*?(\d+).png">\s*<img', page)
        assert sorted(flagged[:2]) == list(WRONG)


def test_the_same_command_resumes_among_the_folds_and_then_does_nothing(root):
    shutil.copytree(root / "run/fold-0", "run/fold-0")
    cut_at(14, root / "run/fold-1", "run/fold-1")
    first = contents("run/fold-0")
    assert trainer.fit(BASE, FOLDS, f"data.source={root}/set", "run.dir=run").summary == summary(root / "run")
    assert Path("run/oof.csv").read_text() == (root / "run/oof.csv").read_text() and contents("run/fold-0") == first
    finished = contents("run")
    trainer.fit(BASE, FOLDS, f"data.source={root}/set", "run.dir=run")
    assert contents("run") == finished


def test_one_fold_alone_is_that_of_all_and_is_evaluated_on_its_own_images(root):
    alone = trainer.fit(BASE, FOLDS, f"data.source={root}/set", "data.fold=2", "run.dir=alone").summary
    assert alone["weights_sha256"] == summary(root / "run/fold-2")["weights_sha256"]
    assert f'"val_auc": {alone["val_auc"]}' in printed("eval", "alone")


def test_folds_overwrite_nothing_of_others(root):
    Path("mine").mkdir(), Path("mine/oof.csv").write_text("mine")
    for folder, more, message in (
        ("mine", FOLDS, "has oof.csv, which the folds would overwrite"),
        (root / "run/fold-0", FOLDS, "holds a single run"),
        (root / "run", [], "holds a run of several folds"),
        (root / "run", [*FOLDS, "data.folds=4"], "data.folds: 3 -> 4"),
    ):
        before = contents(folder)
        with pytest.raises(UserError, match=message):
            trainer.fit(BASE, more, f"data.source={root}/set", f"run.dir={folder}")
        assert contents(folder) == before
    assert "holds 3 folds" in in_this_process("eval", root / "run")[2]


def test_predict_averages_folds_or_runs_and_flips(root):
    paths, folds = sorted(map(str, root.glob("set/test_images/*"))), [root / f"run/fold-{k}" for k in range(3)]
    each = [scores(fold, paths) for fold in folds]
    np.testing.assert_allclose(scores(root / "run", paths), np.mean(each, 0), atol=1e-6)
    for models, expected in (([root / "run"], np.mean(each, 0)), (folds[:2], np.mean(each[:2], 0))):
        found = [float(row["probability"]) for row in read(printed("predict", *models, *paths))]
        np.testing.assert_allclose(found, expected.max(1), atol=1e-5)
    classifier = trainer.load(folds[0])
    with Image.open(paths[0]) as image:
        logits = classifier(
            torch.stack([classifier.preprocess(one) for one in (image, image.transpose(Image.FLIP_LEFT_RIGHT))])
        )
    [row] = read(printed("predict", folds[0], paths[0], "--tta"))
    assert float(row["probability"]) == pytest.approx(logits.mean(0).softmax(0).max().item(), abs=1e-6)


def test_shifted_views_repeat_the_edge_and_come_with_their_mirror_images(root):
    path, classifier = min(root.glob("set/test_images/*")), trainer.load(root / "run/fold-0")
    with Image.open(path) as image:
        pixels = classifier.preprocess(image).numpy()
    padded, (height, width) = np.pad(pixels, [(0, 0), (1, 1), (1, 1)], "edge"), pixels.shape[1:]
    views = [one[:, at : at + height, at : at + width] for one in (padded, padded[..., ::-1]) for at in range(3)]
    expected = classifier(torch.from_numpy(np.stack(views))).mean(0).softmax(0).max().item()
    for tta, is_same in (("shift", True), ("true", False)):
        [row] = read(printed("predict", root / "run/fold-0", path, f"eval.tta={tta}"))
        assert (float(row["probability"]) == pytest.approx(expected, abs=1e-6)) == is_same


@pytest.mark.parametrize("tta", ["all", "shift"])
def test_validation_with_tta_is_what_eval_and_predict_give(root, tta):
    result = trainer.fit(
        BASE, f"data.source={root}/set", f"eval.tta={tta}", "train.epochs=1", "optim.lr=0.003", "run.dir=run"
    )
    held = read(Path("run/val-predictions.csv").read_text())
    for settings, is_same in (([], True), (["eval.tta=false"], False)):
        found = read(printed("predict", "run", *(row["path"] for row in held), *settings))
        shares = [[float(row["probability"]) for row in table] for table in (held, found)]
        assert np.allclose(*shares, rtol=0, atol=3e-6) == is_same
    assert f'"val_loss": {result.summary["val_loss"]:.8f}'[:-4] in printed("eval", "run")


def test_a_submission_has_the_samples_order_and_columns(root):
    sample, ids = Path("sample.csv"), ["63", "60", "65"]
    expected = scores(root / "run", [f"{root}/set/test_images/00{id}.png" for id in ids])
    sample.write_text("Cow;Usage;Image Id;Ant;Bee\n" + "".join(f"0;public;{id};0;0\n" for id in ids))
    header, *found = csv.reader(
        printed("predict", root / "run", root / "set/test_images", "--submission", sample).splitlines(), delimiter=";"
    )
    assert header == ["Cow", "Usage", "Image Id", "Ant", "Bee"] and [row[1:3] for row in found] == [
        ["public", id] for id in ids
    ]
    np.testing.assert_allclose(np.array(found)[:, [3, 4, 0]].astype(float), expected, atol=1e-6)
    for text, message in (
        ("id,label\n63,0\n60,0\n99,0\n", "not in .*: 99"),
        ("id,a,b\n63,0,0\n", "has the columns a, b"),
    ):
        sample.write_text(text)
        status, output, errors = in_this_process(
            "predict", root / "run", root / "set/test_images", "--submission", sample
        )
        assert (status, output) == (2, "") and re.search(message, errors)


@pytest.mark.parametrize("kind", ["binary", "multilabel", "regression"])
def test_a_submission_of_each_other_kind(kind, tmp_path):
    write_table_set(tmp_path / "set", "multiclass" if kind == "binary" else kind, 24)
    if kind == "binary":
        for path, old, new in (("set/train.csv", "cow", "ant"), ("set/sample_submission.csv", ",0", ",0.5")):
            Path(path).write_text(Path(path).read_text().replace(old, new))
    trainer.fit(BASE, "data.source=set", f"task.kind={kind.replace('binary', 'auto')}", "data.folds=2", "run.dir=run")
    filled = read(printed("predict", "run", "--submission", "set/sample_submission.csv"))
    expected = trainer.load("run").predict([f"set/test_images/{row['id']}.png" for row in filled])
    if kind == "multilabel":
        assert [row["answer"] for row in filled] == [" ".join(one.labels) for one in expected]
    else:
        assert [float(row["answer"]) for row in filled] == pytest.approx([one.scores[-1] for one in expected])
    assert len(read(Path("run/oof.csv").read_text())) == 24


def test_embeddings_are_what_the_head_gets(root):
    fold, images = root / "run/fold-0", root / "set/test_images"
    for _ in range(2):
        printed("predict", fold, images, "--embeddings", "out.npz")
    with np.load("out.npz") as file:
        paths, embeddings = file["paths"].tolist(), torch.from_numpy(file["embeddings"])
    head = [layer for layer in trainer.load(fold).model.modules() if isinstance(layer, torch.nn.Linear)][-1]
    np.testing.assert_allclose(head(embeddings).softmax(1).detach(), scores(fold, paths), atol=1e-6)
    np.savez("mine.npz", paths=[1])
    assert "did not write it" in in_this_process("predict", fold, images, "--embeddings", "mine.npz")[2]
    assert "Name one run or fold" in in_this_process("predict", root / "run", images, "--embeddings", "b.npz")[2]


def test_the_competition_tutorial(tmp_path):
    truth = write_table_set(tmp_path / "download", "multiclass", 100)
    commands = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tasks.md").read_text(), re.DOTALL)[-3:]
    offline = ["model.name=convnet", "model.pretrained=false", "train.epochs=3", "augment.policy=none"]
    for command in commands:
        line, _, target = command.replace("\\\n", "").partition(" > ")
        _, *words = shlex.split(line)
        output = printed(*words, *offline * (words[0] == "train"))
    assert target.strip() == "submission.csv"
    assert [list(row.values()) for row in read(output)] == [[id, truth[id]] for id in list(truth)[:99:-1]]
