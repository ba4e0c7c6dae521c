"""What `backend.exact` gives and what it costs: one digest on every layout, and a step beside an ordinary one.

Usage: python benchmarks/exact.py [--only resnet,transformer,cost,checks] [--steps 200]
It needs the `examples` extra, and the project's folder as its working folder.
"""

import argparse
import logging
import tempfile
import time
from collections import defaultdict
from functools import partial
from statistics import median
from typing import Any

import trainer
from trainer.backend.torch_flags import torch_flags
from trainer.commands.verify.runs import measure_speed
from trainer.distributed.launch.spawn import spawn
from trainer.distributed.world import join
from trainer.engine import loop
from trainer.engine.cross_check import CrossCheck

BACKENDS = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
QUIET = {"log": {"wandb": {"mode": "disabled"}, "report": False}, "eval.every_epochs": 1000}
RESNET = {
    "data": {"source": "uci-digits", "image_size": 32},
    "augment": {"pad": 2, "mixup": 0.2},
    "model.name": "resnet18",
    "optim": {"lr": 0.02, "clip_norm": 1, "weight_decay": 5e-4},
    "ema.decay": 0.99,
    "train": {"batch_size": 32, "micro_batch_size": 8},
    "backend.precision": "fp32",
}
TRANSFORMER = ["examples/causal_lm.yaml", "task.args.width=32", "train.batch_size=8", "train.micro_batch_size=2"]
COST = [RESNET, "data.image_size=64", "train.batch_size=128", "train.micro_batch_size=32", "train.steps=3"]


def digests(settings: list, strategies: list[str]) -> list[str]:
    logging.getLogger("trainer").setLevel(logging.ERROR)
    found = []
    for strategy in strategies:
        with tempfile.TemporaryDirectory() as folder:
            result = trainer.fit(settings, QUIET, "backend/exact", f"backend.strategy={strategy}", f"run.dir={folder}")
        found.append(result.summary["weights_sha256"])
    return found


def compare_layouts(settings: list) -> bool:
    found = set()
    for processes, strategies in ((1, ["auto"]), (2, BACKENDS), (3, BACKENDS)):
        for strategy, digest in zip(strategies, spawn(partial(digests, settings, strategies), processes), strict=True):
            print(f"{digest}  {strategy} on {processes}", flush=True)
            found.add(digest)
    return len(found) == 1


def speed_of(*settings: str) -> float:
    logging.getLogger("trainer").setLevel(logging.ERROR)
    config = trainer.load_config(COST, QUIET, "backend.threads=1", settings)
    with torch_flags(config):
        return measure_speed(config, join(config.backend))[0]


def costs_of(strategies: list[str], rounds: int) -> dict[str, list[float]]:
    """Returns an exact step's time over an ordinary one's, for each of some alternating rounds."""
    named = {one: f"backend.strategy={one}" for one in strategies}
    return {one: [speed_of(key) / speed_of(key, "backend/exact") for _ in range(rounds)] for one, key in named.items()}


def cost(rounds: int) -> None:
    for strategies, processes in ((BACKENDS, 2), (["auto"], 1)):
        for strategy, ratios in spawn(partial(costs_of, strategies, rounds), processes).items():
            print(
                f"{strategy} on {processes}: {median(ratios):.2f}x, from {min(ratios):.2f} to {max(ratios):.2f}",
                flush=True,
            )


def seconds_of_checks(strategy: str) -> tuple[float, float]:
    """Returns those of a step and of one check, both timed within the loop."""
    logging.getLogger("trainer").setLevel(logging.ERROR)
    config = trainer.load_config(COST, QUIET, f"backend.strategy={strategy}", "backend.check_every_steps=2")
    found: dict[Any, list[float]] = defaultdict(list)

    def timed(owner: Any, name: str) -> None:
        def call(*arguments: Any) -> Any:
            began, result = time.perf_counter(), function(*arguments)
            found[name].append(time.perf_counter() - began)
            return result

        function = getattr(owner, name)
        setattr(owner, name, call)

    for owner, name in ((loop, "take_step"), (CrossCheck, "_compare_state"), (CrossCheck, "_compare_passes")):
        timed(owner, name)
    with torch_flags(config):
        measure_speed(config, join(config.backend))
    step, state, passes = map(median, found.values())
    return step, state + passes


def checks() -> None:
    for strategy in ("ddp", "zero3"):
        step, check = spawn(partial(seconds_of_checks, strategy), 2)
        print(f"{strategy} on 2: a check every 100 steps costs {check / step / 100:.2%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="resnet,transformer,cost,checks")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    asked = parser.parse_args()
    chosen, length = asked.only.split(","), f"train.steps={asked.steps}"
    recipes = {"resnet": RESNET, "transformer": TRANSFORMER}
    same = [compare_layouts([recipes[name], length]) for name in chosen if name in recipes]
    if "cost" in chosen:
        cost(asked.rounds)
    if "checks" in chosen:
        checks()
    if not all(same):
        raise SystemExit("The digests DIFFER.")


if __name__ == "__main__":
    main()
