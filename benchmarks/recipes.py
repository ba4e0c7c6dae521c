"""A recipe's accuracy over seeds, its time from command to exit, and its arithmetic.

Usage: python benchmarks/recipes.py [--seeds 0,1,2] [--runs runs/recipes] CONFIG [key=value ...]
A finished seed is not trained again. With --seeds "" it only counts the arithmetic.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from torch.utils.flop_counter import FlopCounterMode

from trainer import load_config
from trainer.distributed.world import join
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import resolve_run


def training_flops(layers: list[str]) -> float:
    """Those of convolutions and matrix products, the optimizer's included. A multiply-add is two."""
    config = load_config(layers, "backend.device=cpu")
    parts = resolve_run(config, UserObjects(), join(config.backend))
    inputs = parts.data.example(parts.plan.batch_size).inputs
    with FlopCounterMode(display=False) as counter:
        parts.model(inputs).square().mean().backward()
        parts.optimization.optimizer.step()
    return counter.get_total_flops() * parts.plan.steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="+")
    parser.add_argument("--seeds", default="0,1,2")
    parser.add_argument("--runs", type=Path, default=Path("runs/recipes"))
    asked, scores = parser.parse_args(), []
    print(f"{training_flops(asked.layers) / 1e15:.4f} PFLOP", flush=True)
    for seed in filter(None, asked.seeds.split(",")):
        folder = asked.runs / re.sub(r"\W+", "-", " ".join([*asked.layers, seed]))[-200:]
        command = [sys.executable, "-m", "trainer", "train", *asked.layers, f"seed={seed}", f"run.dir={folder}"]
        began = time.monotonic()
        scores.append(json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)["val_top1"])
        print(f"seed {seed}: {scores[-1]:.2%} in {time.monotonic() - began:.0f} s", flush=True)
    if scores:
        print(f"mean: {statistics.fmean(scores):.2%}")


if __name__ == "__main__":
    main()
