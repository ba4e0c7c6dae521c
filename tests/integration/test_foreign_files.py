"""No command replaces or removes a file that it did not write."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save

import trainer
from support.formats import png
from support.runs import ROOT, config_for, contents, cut_at, difference, in_this_process, saved_steps, summary
from trainer import UserError

NAMES = ["run.json", "config.yaml", "metrics.jsonl", "summary.json", "model.safetensors", "model-ema.safetensors"]
NAMES += ["environment.json", "unreadable.json", "cell.json", "val-answers.json", "report.html", ".lease"]
NAMES += ["checkpoints/last.ckpt", "checkpoints/step-00000002/notes.txt", "checkpoints/step-00000009/checkpoint.json"]
NAMES += ["cell.json/inner", "wandb/settings", "samples.png", "model.onnx", "model.pt2", "trace.json"]
SHORT = ["train.steps=4", "checkpoint.every_steps=2", "checkpoint.keep=9", "checkpoint.best=null"]


@pytest.fixture(scope="module")
def finished(pictures, tmp_path_factory):
    return Path(trainer.fit(config_for(pictures), SHORT, f"run.dir={tmp_path_factory.mktemp('run')}").dir)


@pytest.fixture
def config(pictures):
    Path("own.yaml").write_text(json.dumps(config_for(pictures)))
    return ["own.yaml", *SHORT]


def foreign_content(rng):
    return rng.choice(
        [
            b'{"steps": 3, "step": 1, "format_version": 1, "seed": 0}',
            b"seed: 1\nlr: 0.1\n",
            b"<html>mine</html>",
            save({"weight": torch.ones(2)}, {"format": "pt"}),
            png(np.zeros((190, 160), np.uint8)),
            rng.randbytes(64),
        ]
    )


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_foreign_files_under_our_names_outlive_every_command_that_writes(finished, config, seed):
    rng, planted = random.Random(seed), {}
    if seed % 3:
        shutil.copytree(finished, "run") if seed % 3 == 1 else cut_at(2, finished, "run")
    for path in (Path("run", name) for name in rng.sample(NAMES, rng.choice([1, 2, 3, 8]))):
        if not (path.is_dir() or path.parent.is_file()):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(planted.setdefault(path, foreign_content(rng)))
    commands = [["train", *config, "run.dir=run", "train.steps=6", "checkpoint.keep=1"], ["report", "run"]]
    commands.append(["train", *config, "run.dir=run", "train.steps=8", "ema.decay=0.5", "run.accept_changes=true"])
    for path in planted:
        commands += [["export", finished, "--format=onnx", "--out", path], ["report", finished, "--out", path]]
        commands += [["data", "show", *config, "--count=1", "--out", path], ["profile", *config, "--trace", path]]
    for words in commands:
        status, _, errors = in_this_process(*words)
        assert status in (0, 2) and {path: path.read_bytes() for path in planted} == planted, (words, errors)


def test_another_tools_checkpoints_folder_does_not_pass_for_ours(pictures):
    for name in ("checkpoints/step-00000002/state.pt", "config.yaml"):
        Path("run", name).parent.mkdir(parents=True, exist_ok=True)
        Path("run", name).write_text("theirs")
    before = contents("run")
    with pytest.raises(UserError, match=r"not a run's folder, but has config\.yaml, checkpoints/"):
        trainer.fit(config_for(pictures), "run.dir=run")
    assert contents("run") == before


def test_a_run_goes_on_beside_side_files_of_the_users(pictures, finished):
    cut_at(2, finished, "run")
    mine = [Path("run", name) for name in ("cell.json", "unreadable.json", "model-ema.safetensors", "job.log")]
    for path in (*mine, note := Path("run/checkpoints/step-00000002/notes.txt")):
        path.write_text("mine")
    trainer.fit(config_for(pictures), SHORT, "checkpoint.keep=1", "run.dir=run")
    assert difference("run", finished) == 0 and list(note.parent.iterdir()) == [note]
    assert {path.read_text() for path in (*mine, note)} == {"mine"}


@pytest.mark.slow
def test_our_own_output_may_be_written_again_but_not_the_weights_or_a_photo(finished, config, pictures):
    shutil.copy(ROOT / "tests/stored/export-v1.onnx", "a.onnx")
    assert in_this_process("export", finished, "--out=a.onnx")[0] == 0
    for words in 2 * [
        ["data", "show", *config, "--count=11"],
        ["report", finished, "--out=a.html"],
        ["profile", *config, "--steps=1", "--warmup=1", "--trace=a.json"],
    ]:
        assert in_this_process(*words)[0] == 0
    for words in (
        ["export", finished, "--format=onnx", "--out", finished / "model.safetensors"],
        ["data", "show", *config, "--out", f"{pictures}/train/ant/000.png"],
    ):
        status, _, errors = in_this_process(*words)
        assert status == 2 and "this command did not write it" in errors


def test_final_weights_that_were_kept_alone_are_not_trained_over(pictures, finished):
    shutil.copytree(finished, "run", ignore=shutil.ignore_patterns("checkpoints", "summary.json"))
    with pytest.raises(UserError, match="holds the final weights of a run"):
        trainer.fit(config_for(pictures), SHORT, "seed=1", "run.dir=run")
    assert difference("run", finished) == 0


def test_the_old_best_stays_when_checkpoint_best_changes(pictures):
    base = [config_for(pictures), "eval.every_steps=2", "checkpoint.keep=1", "run.dir=run"]
    worst = ["checkpoint.best=val/loss", "checkpoint.best_mode=max"]
    old = trainer.fit(base, worst, "train.steps=8").summary["best"]
    trainer.fit(base, "checkpoint.best=null", "train.steps=10")
    trainer.fit(base, "checkpoint.best=val/loss", "train.steps=12")
    assert old["step"] < 8 and saved_steps("run") == [old["step"], 12]
    trainer.fit(base, worst, "train.steps=14")
    assert summary("run")["best"] == old
