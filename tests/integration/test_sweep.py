"""`trainer sweep` and `trainer runs`."""

import shutil
from pathlib import Path

import pytest

import trainer
from support.runs import answer, cut_at, difference, in_this_process, summary
from trainer.commands.sweep_space import Range, parsed

BASE = ["digits", "model.name=mlp", "train.steps=12", "eval.every_steps=3", "checkpoint.every_steps=3"]
BASE += ["checkpoint.keep=9", "log.report=false", "backend.device=cpu"]


def sweep(*words, folder="sweep"):
    return answer("sweep", *BASE, f"run.dir={folder}", "--json", *words)


def test_a_grid_has_ordinary_runs_and_its_best_goes_by_validation():
    found = sweep("--grid", "optim.lr=1e-4, 0.1,1e30", "--grid", "optim.momentum=0.5")
    assert [one["state"] for one in found["trials"]] == ["finished", "finished", "failed"]
    assert "has diverged" in found["trials"][2]["cause"]
    assert found["best"] == found["trials"][1]["run"] and Path(found["best"]).parent == Path("sweep")
    plain = trainer.fit(BASE, "optim.lr=0.1", "optim.momentum=0.5", "run.dir=plain")
    assert difference(found["best"], plain.dir) == 0 and found["trials"][1]["score"] == plain.summary["val_top1"]
    assert trainer.load_config(f"{found['best']}/config.yaml").log.wandb.group == "sweep"
    assert sweep("--grid", "optim.momentum=0.5", "--grid", "optim.lr=0.1")["best"] == found["best"]


def test_a_trial_that_passes_the_limit_of_bad_steps_is_not_said_to_have_diverged():
    words = "optim.lr=1e30", "run.dir=sweep", "--grid", "train.max_bad_steps=0"
    status, output, _ = in_this_process("sweep", *BASE, *words)
    assert status == 1 and "more than train.max_bad_steps=0 allows" in output and "diverged" not in output


def test_trials_with_other_validation_data_have_no_best():
    assert sweep("--grid", "data.holdout=0.1,0.2")["best"] is None


def test_a_search_prunes_and_gives_the_same_table_after_a_kill():
    words = "--search", "optim.lr=0.0001:0.3", "--search", "optim.momentum=0.5,0.9", "--trials", "8"
    whole = sweep(*words)
    states = [one["state"] for one in whole["trials"]]
    assert states[:3] == ["finished"] * 3 and "stopped early" in states
    shutil.move("sweep", "whole")
    for name in ("trial-001", "trial-002", "trial-003"):
        shutil.copytree(f"whole/{name}", f"sweep/{name}")
    cut_at(3, "whole/trial-004", "sweep/trial-004")
    assert sweep(*words) == whole


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Give either"),
        (["--grid", "optim.lr=0.1,fast"], "optim.lr"),
        (["--grid", "optim.rate=0.1,0.2"], "Did you mean"),
        (["--grid", "optim.lr=0.1:1"], "A range goes with --search"),
        (["--search", "optim.momentum=0.5:2"], "optim.momentum"),
        (["--grid", "optim.lr"], "lacks a value"),
        (
            [
                word
                for key in ("seed", "train.steps", "optim.lr")
                for word in ("--grid", f"{key}={str(list(range(1, 31)))[1:-1]}")
            ],
            "may have",
        ),
    ],
)
def test_a_mistake_is_refused_before_any_trial(words, message):
    status, _, errors = in_this_process("sweep", *BASE, "run.dir=sweep", *words)
    assert status == 2 and message in errors and not Path("sweep").exists()


def test_values_may_be_lists_and_ranges_whole_numbers():
    assert parsed("--search", ["a=[1,2], {b: 1,c: 2},'x,y'", "b=8:64", "c = 1e-3 : 1"]) == {
        "a": ["[1,2]", "{b: 1,c: 2}", "'x,y'"],
        "b": Range(8, 64, True),
        "c": Range(0.001, 1, False),
    }


def test_runs_are_listed_with_their_state_and_the_keys_that_differ():
    first = trainer.fit(BASE, "run.dir=runs/a").dir
    cut_at(6, trainer.fit(BASE, "optim.lr=0.01", "run.dir=other").dir, "runs/deep/[red]b")
    Path(shutil.copytree(first, "runs/c"), "run.json").write_text("{")
    Path("runs/notes.txt").touch()
    found = answer("runs", "--json")
    assert [(one["run"], one["state"], one["step"]) for one in found] == [
        ("runs/a", "finished", 12),
        ("runs/c", "damaged", None),
        ("runs/deep/[red]b", "unfinished", 6),
    ]
    assert found[0]["score"] == summary(first)["val_top1"] and found[2]["keys"] == {"optim.lr": 0.01}
    lines = in_this_process("runs")[1].splitlines()
    assert lines[0].split() == ["run", "state", "step", "score", "optim.lr"] and lines[3].startswith("runs/deep/[red]b")
    assert in_this_process("runs", "missing")[0] == 2
