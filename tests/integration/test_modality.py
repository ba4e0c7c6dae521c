"""A modality that the trainer does not know, added through its seams alone."""

import csv
import json
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import trainer
from support.groups import in_group
from support.numbers import NAME
from support.runs import answer, cut_at, difference, in_this_process, succeed, summary, weights
from trainer.errors import UserError

CENTRES = {"ant": (10, 0, 5), "bee": (14, 0, 5), "cat": (10, 4, 5)}
DISTINCT = 120


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each row is there twice, under two ids. A title stands above the header, and semicolons part the cells."""
    random, labels = np.random.default_rng(0), [*CENTRES] * (DISTINCT // 3)
    rows = [";".join([*map("{:.3f}".format, random.normal(CENTRES[label], 0.5)), label]) for label in labels] * 2
    path = tmp_path_factory.mktemp("numbers") / "rows.csv"
    path.write_text("Measurements\nid;x;y;z;Label\n" + "".join(f"{n};{row}\n" for n, row in enumerate(rows)))
    return path


@pytest.fixture(scope="module")
def settings(table):
    data = [f"data.modality={NAME}", f"data.source={table}", "data.holdout=0.25", "backend.precision=fp32"]
    return [*data, "train.steps=40", "train.batch_size=16", "train.micro_batch_size=8", "checkpoint.every_steps=20"]


@pytest.fixture(scope="module")
def run(settings, tmp_path_factory):
    return Path(trainer.fit(settings, f"run.dir={tmp_path_factory.mktemp('run')}").dir)


def test_it_trains_and_is_scored_as_plain_pytorch_scores_it(run, table):
    rows = [line.split(";") for line in table.read_text().splitlines()[2:]]
    values = torch.tensor([list(map(float, row[1:4])) for row in rows])
    labels = torch.tensor([[*CENTRES].index(row[4]) for row in rows])
    with (run / "val-predictions.csv").open(encoding="utf-8-sig") as file:
        names = [cells[0] for cells in csv.reader(file)][1:]
    held = torch.zeros(len(rows), dtype=torch.bool)
    held[[int(re.search(r"\[(\d+)\]$", name)[1]) for name in names]] = True
    assert held.sum() == 60 and held[:DISTINCT].equal(held[DISTINCT:]), "copies stay on one side"

    state = weights(run)
    hidden = ((values[held] - values[~held].mean(0)) @ state["0.weight"].T + state["0.bias"]).relu()
    loss = torch.nn.functional.cross_entropy(hidden @ state["2.weight"].T + state["2.bias"], labels[held]).item()
    assert summary(run)["classes"] == [*CENTRES] and summary(run)["val_top1"] > 0.95
    assert summary(run)["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert answer("eval", run)["val_loss"] == pytest.approx(loss, rel=1e-4)


def test_it_predicts_from_the_run_and_from_an_export(run):
    answer("export", run, "--format", "pt2", "--out", "model.pt2", "--json")
    rows = [",".join(map(str, centre)) for centre in CENTRES.values()]
    for model in (run, "model.pt2"):
        assert [found.label for found in trainer.load(model).predict(rows)] == [*CENTRES]
    status, output, _ = in_this_process("predict", run, rows[1])
    assert status == 0 and "bee" in output


@pytest.mark.slow
def test_no_command_imports_vision_for_it(settings):
    commands = [
        ["data", "check", *settings],
        ["train", *settings, "run.dir=run"],
        ["eval", "run"],
        ["predict", "run", "10,0,5"],
        ["report", "run", "--out", "report.html"],
    ]
    script = f"""
import json, sys
from support.runs import in_this_process
endings = [in_this_process(*words) for words in {commands!r}]
print(json.dumps([endings, [name for name in sys.modules if name.startswith("trainer.vision")]]))
"""
    endings, imported = json.loads(succeed("-c", script, program=[sys.executable]).stdout)
    assert [status for status, *_ in endings] == [0] * len(commands), endings
    assert imported == [] and "ant" in endings[0][1] and "bee" in Path("report.html").read_text()


def test_it_resumes_on_another_layout(run, settings, tmp_path):
    folder = cut_at(20, run, tmp_path / "cut")
    in_group(2, lambda: trainer.fit(settings, "backend.strategy=fsdp", f"run.dir={folder}").dir)
    assert difference(run, folder) < 1e-5


def test_its_folds_validate_each_row_once(settings):
    folder = Path(trainer.fit([one for one in settings if "holdout" not in one], "data.folds=3").dir)
    assert [summary(fold)["val_samples"] for fold in sorted(folder.glob("fold-*"))] == [2 * DISTINCT // 3] * 3


def test_the_keys_of_images_are_refused(settings):
    with pytest.raises(UserError, match="augment is for images"):
        trainer.fit(settings, "augment.flip=true")


def test_a_stored_file_cannot_choose_an_installed_module_as_its_modality(run, tmp_path):
    from safetensors import safe_open
    from safetensors.torch import save_file

    with safe_open(run / "model.safetensors", "pt") as file:
        metadata = {key: value.replace(NAME, "os:abort") for key, value in file.metadata().items()}
    save_file(weights(run), "other.safetensors", metadata)
    with pytest.raises(UserError, match="may not choose the code"):
        trainer.load("other.safetensors")
