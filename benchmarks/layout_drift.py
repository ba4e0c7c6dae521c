"""The largest difference in any weight or buffer between one process and several.

Usage: python benchmarks/layout_drift.py
"""

import logging
import tempfile
from functools import partial

import torch
import torchvision

import trainer
from trainer.distributed.launch.spawn import spawn

RECIPE = ["digits", "augment.pad=1", "optim.clip_norm=1", "backend.precision=fp32", "log.wandb.mode=disabled"]
LARGER = ["data.image_size=28", "data.channels=3"]
MODELS = {"convnet": [], "resnet18": [*LARGER, "model.name=resnet18"], "resnet18 in float64": LARGER}
CASES = [(model, steps) for model in MODELS for steps in (1, 20)]
STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
SEEDS = range(10)


def in_float64() -> torch.nn.Module:
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10).double()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].double())
    return model


def train_all(strategies: list[str], root: str) -> dict:
    logging.getLogger("trainer").setLevel(logging.ERROR)
    states = {}
    for name, steps in CASES:
        exact = "float64" in name
        for strategy in strategies[:1] if exact else strategies:  # DeepSpeed takes no float64
            layout = [f"train.steps={steps}", f"backend.strategy={strategy}", f"run.dir={root}/{name}{steps}{strategy}"]
            result = trainer.fit(RECIPE, MODELS[name], layout, model=in_float64() if exact else None)
            states[name, steps, strategy] = result.model.state_dict()
    return states


def gap(first: dict, second: dict | None) -> str:
    return f"{max((first[name] - second[name]).abs().max().item() for name in first):.1e}" if second else ""


def train_by_default(root: str) -> list[dict]:
    """With no key for the micro-batch, so that several processes share the batch of 256."""
    logging.getLogger("trainer").setLevel(logging.ERROR)
    settings = ["data.source=uci-digits", "model.name=convnet", "train.steps=10", *RECIPE[3:], "log.report=false"]
    return [trainer.fit(settings, f"seed={seed}", f"run.dir={root}/{seed}").model.state_dict() for seed in SEEDS]


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        one = train_by_default(f"{root}/1")
        for processes in (2, 3):
            others = spawn(partial(train_by_default, f"{root}/{processes}"), processes)
            print(f"By default on {processes} processes, for each seed:", *map(gap, one, others))
        states = train_all(["auto"], root) | spawn(partial(train_all, STRATEGIES, root), 2)
    print("| Model | Steps | " + " | ".join(STRATEGIES) + " |\n|---|---" + "|---" * len(STRATEGIES) + "|")
    for name, steps in CASES:
        gaps = (gap(states[name, steps, "auto"], states.get((name, steps, strategy))) for strategy in STRATEGIES)
        print(f"| {name} | {steps} | " + " | ".join(gaps) + " |")


if __name__ == "__main__":
    main()
