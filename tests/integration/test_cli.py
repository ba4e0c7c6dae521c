import json
import os
import pty
import re
import subprocess
import sys

import pytest
import torch

import trainer
from support.forks import ForkedPython
from support.runs import BIN, command, difference, rows, succeed, summary

SHORT = ["train", "digits", "train.steps=20", "backend.device=cpu"]


@pytest.mark.slow
def test_the_digits_reach_97_percent_and_the_run_folder_is_whole(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    done = succeed("train", "digits", "run.dir=run", program=[BIN / "trainer"])
    result = json.loads(done.stdout)
    assert result == summary("run")
    assert result["val_top1"] >= 0.97
    assert (result["steps"], result["train_samples"], result["val_samples"]) == (330, 1438, 359)
    assert {"parameters", "classes", "strategy", "processes", "precision", "val_loss", "val_top5"} < result.keys()
    assert result["images_per_second"] > 0
    steps = [row["step"] for row in rows("run")]
    assert steps == sorted({*range(20, 330, 20), *range(22, 331, 22)})
    assert {"time", "train/loss", "lr", "val/top1"} < rows("run")[-1].keys()
    assert "\x1b" not in done.stderr
    assert re.search(
        r"step 330/330 .* loss \S+ +top1 \S+% +lr \S+ +\S+ images/s +data wait \d+% +\S+ left", done.stderr
    )


def test_the_resolved_config_repeats_the_run(pictures):
    first = trainer.fit(
        f"data.source={pictures}",
        "model.name=convnet",
        "train.steps=5",
        "train.batch_size=8",
        "augment.preset=imagenet",
    )
    second = trainer.fit(f"{first.dir}/config.yaml", "run.dir=again")
    assert first.config.train.micro_batch_size == 8 and len(first.config.data.mean) == 3
    assert difference(first.dir, second.dir) == 0


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        (["--help"], 0, "train"),
        (["train", "--help"], 0, "key=value"),
        (
            ["train", "digits", "optim.lrr=1"],
            2,
            "error: Unknown key optim.lrr in the command line. Did you mean optim.lr?\n",
        ),
        (["train"], 2, "There is no data"),
    ],
)
def test_help_and_config_errors_answer_without_torch(arguments, status, text):
    done = command(*arguments, program=[sys.executable, "-X", "importtime", "-m", "trainer"])
    assert done.returncode == status and text in done.stdout + done.stderr
    imported = re.findall(r"\| +(\S+)\n", done.stderr)
    assert "pydantic" in imported and not {"torch", "numpy", "accelerate", "wandb"} & set(imported)


@pytest.mark.slow
def test_a_mistake_that_every_process_meets_is_shown_once():
    done = command(*SHORT, "data.source=absent", "backend.processes=2", program=[BIN / "trainer"])
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: data.source=absent does not exist") and done.stderr.count("\n") == 1


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_missing_device_is_an_error(device):
    if torch.get_device_module(device).is_available():
        pytest.skip(f"this machine has {device}")
    with pytest.raises(trainer.UserError, match=f"backend.device is {device}"):
        trainer.fit("digits", f"backend.device={device}")


def test_a_terminal_gets_the_live_display():
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with ForkedPython([BIN / "trainer", *SHORT], stderr=terminal, stdout=subprocess.PIPE, env=env) as process:
        os.close(terminal)
        shown = b""
        try:
            while chunk := os.read(screen, 4096):
                shown += chunk
        except OSError:  # how Linux reports that the other end closed
            pass
        assert json.loads(process.stdout.read())["steps"] == 20
    os.close(screen)
    for part in ("━", "step 20/20", "loss", "top1", "lr", "images/s", "data wait", "left"):
        assert part in shown.decode()
