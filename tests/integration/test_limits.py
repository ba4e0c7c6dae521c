"""Odd sizes stay within memory, and a broken worker, terminal or output ends the run cleanly."""

import os
import pty
import signal
import subprocess
import time
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch import nn

import trainer
from support.forks import ForkedPython
from support.processes import faulty_config, wait_until
from support.runs import BIN, command, saved_steps
from trainer import RunError
from trainer.vision.transforms import geometry
from trainer.vision.transforms.geometry import Geometry

STALLING = """
import os, time, torch, trainer

class Stalling:
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            open(f"worker-{os.getpid()}", "w").close()
            time.sleep(600)
        return torch.zeros(2), 0

trainer.fit("train.batch_size=4", "data.workers=1", model=torch.nn.Linear(2, 2), train_data=Stalling())
"""

MANY_CLASSES = """
import resource, torch, trainer

def pairs(count):
    return torch.utils.data.TensorDataset(torch.randn(count, 8), torch.arange(count) % 10_000)

for count in (1000, 30_000):
    model = torch.nn.Linear(8, 10_000)
    trainer.fit("train.steps=1", "train.batch_size=64", model=model, train_data=pairs(64), val_data=pairs(count))
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""


@pytest.mark.parametrize("shape", [(1, 40_000, 3), (40_001, 2, 3)])
def test_a_thin_image_is_cropped_before_it_is_enlarged(shape, monkeypatch):
    image = np.random.default_rng(0).integers(0, 255, shape, dtype=np.uint8)
    tracemalloc.start()
    try:
        Geometry((224, 224), 3, 0.875).apply(image, [])
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
    small = Geometry((6, 6), 3, 0.75)
    enlarged_first = small.apply(image, [])
    monkeypatch.setattr(geometry, "_MOST_PIXELS", 0)
    assert (small.apply(image, []).int() - enlarged_first).abs().max() <= 1


def test_evaluating_more_batches_of_many_classes_takes_no_more_memory():
    Path("many.py").write_text(MANY_CLASSES)
    few, many = map(int, command(script="many.py").stdout.split())
    assert many - few < 100


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", ["Ctrl-C twice", "SIGKILL"])
@pytest.mark.slow
def test_a_stalled_worker_does_not_outlive_the_run(ending):
    Path("stalling.py").write_text(STALLING)
    with ForkedPython(["stalling.py"], env=dict(os.environ), stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: list(Path().glob("worker-*")))
            worker = int(next(Path().glob("worker-*")).name[7:])
            if ending != "SIGKILL":
                os.kill(process.pid, signal.SIGINT)
                time.sleep(1.5)
                os.kill(process.pid, signal.SIGINT)
                process.wait(40)
        finally:
            process.kill()
    wait_until(lambda: not is_alive(worker), 20)
    assert process.returncode != 0


class Dying:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if torch.utils.data.get_worker_info():
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.zeros(2), 0


def test_a_killed_worker_is_named():
    with pytest.raises(RunError, match=r"DataLoader worker.*lower data\.workers"):
        trainer.fit("train.batch_size=4", "data.workers=1", model=nn.Linear(2, 2), train_data=Dying())


def test_a_full_stdout_gets_one_message():
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([BIN / "trainer", "--help"], stdout=full, stderr=subprocess.PIPE, text=True, check=False)
    assert done.returncode == 1 and done.stderr.startswith("error: Cannot write the output: No space left")
    assert done.stderr.count("\n") == 1


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run(pictures):
    window, terminal = pty.openpty()
    words = [BIN / "trainer", "train", faulty_config(pictures)]
    env = os.environ | {"FAULT": "0:3:pause", "TERM": "xterm"}
    with subprocess.Popen(
        words,
        env=env,
        stdout=terminal,
        stderr=terminal,
        preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL),
    ) as process:
        try:
            os.close(terminal)
            wait_until(Path("paused").exists)
            os.close(window)
            process.send_signal(signal.SIGHUP)
            Path("paused").unlink()
            assert process.wait(60) == 75
        finally:
            process.kill()
    assert saved_steps("run") == [3]
