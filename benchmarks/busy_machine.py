"""A run's speed alone, and beside a job that starts later and takes half of the cores.

Usage: python benchmarks/busy_machine.py [--rounds 3]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from statistics import median

import trainer
from trainer.distributed.launch.spawn import spawn
from trainer.utils import usable_cores

CASES = {"convnet, 8 px": [], "resnet18, 32 px": ["model.name=resnet18", "data.image_size=32"]}
BATCH, WARM_UP, SECONDS = 64, 1, 4


class OtherWork(ExitStack):
    """Counts the steps of some seconds alone, starts the other job, and counts again."""

    def on_start(self, _run):
        self.rates, self.began, self.first_step = [], time.perf_counter(), 0

    def on_step(self, run):
        if (seconds := time.perf_counter() - self.began) < (SECONDS if self.rates else WARM_UP):
            return
        self.rates.append(BATCH * (run.step - self.first_step) / seconds)
        for _ in range(max(1, usable_cores() // 2) if len(self.rates) == 2 else 0):
            self.callback(self.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"])).kill)
        if len(self.rates) == 3:
            self.close()
            run.stop()
        self.began, self.first_step = time.perf_counter(), run.step


def speeds(settings):
    with tempfile.TemporaryDirectory() as folder, OtherWork() as other:
        own = f"train.batch_size={BATCH}", "train.steps=100000", "eval.every_steps=100000", "log.report=false"
        trainer.fit("digits", settings, own, f"run.dir={folder}", "optim.lr=0.01", callbacks=[other])
    return other.rates[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds, os.environ["WANDB_MODE"] = parser.parse_args().rounds, "disabled"
    print("| Model | Spinning | Alone | Beside other work | Share kept |\n" + "|---" * 5 + "|")
    for name, settings in CASES.items():
        for title, spins in (("The trainer's", None), ("OpenMP's own", "300000")):
            os.environ.update({"GOMP_SPINCOUNT": spins}) if spins else os.environ.pop("GOMP_SPINCOUNT", None)
            found = [spawn(partial(speeds, settings), 1) for _ in range(rounds)]
            alone, beside = map(median, zip(*found, strict=True))
            print(f"| {name} | {title} | {alone:,.0f} | {beside:,.0f} | {beside / alone:.0%} |", flush=True)
