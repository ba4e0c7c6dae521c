"""The top-1 of `finetune` beside a plain timm loop, `scratch` and the bare command, by set, length and seed.

Usage: python benchmarks/finetune.py SET ... [--epochs 1,2,5] [--seeds 0,1] [--only finetune,timm] [--size PIXELS]

A set is a folder with train/ and val/, as finetune_sets.py writes them. Each result is appended to --results, and is
not computed again, so several copies of this command can share the sets between them.
"""

import argparse
import json
import os
import tempfile
from itertools import product
from pathlib import Path
from statistics import fmean

import timm.data
import timm.optim
import torch
from torch.nn import functional

import trainer
from trainer.backend.allocator import keeping_freed_tensors

BATCH = 16


def by_timm(folder, epochs, seed, options):
    """It has the recipe's own backbone, timm's random crops and flips, AdamW and a cosine schedule."""
    torch.manual_seed(seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    name = trainer.load_config("finetune").model.name.removeprefix("timm/")
    sized = {"img_size": options.size} if options.size else {}
    model = timm.create_model(name, pretrained=True, num_classes=len(list((folder / "train").iterdir())), **sized)
    inputs = timm.data.resolve_model_data_config(model.to(device))
    inputs |= {"input_size": options.size} if options.size else {}

    def loader(split):
        trains = split == "train"
        transform = timm.data.create_transform(**inputs, is_training=trains, color_jitter=None)
        images = timm.data.ImageDataset(str(folder / split), transform=transform)
        return torch.utils.data.DataLoader(images, BATCH, shuffle=trains, drop_last=trains)

    train, val = loader("train"), loader("val")
    optimizer = timm.optim.create_optimizer_v2(model, "adamw", options.lr, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(train))
    with keeping_freed_tensors():
        for _ in range(epochs):
            for images, labels in train:
                functional.cross_entropy(model(images.to(device)), labels.to(device)).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
    with torch.no_grad():
        right = sum(int((model.eval()(images.to(device)).argmax(1).cpu() == labels).sum()) for images, labels in val)
    return right / len(val.dataset)


def by_trainer(recipe, folder, epochs, seed, options):
    """The keys beside the length and the size change no result."""
    keys = {"data.source": str(folder), "train.epochs": epochs, "seed": seed}
    keys |= {"data.image_size": options.size} if options.size and recipe != "scratch" else {}
    with tempfile.TemporaryDirectory() as run:
        keys |= {"run.dir": run, "eval.every_epochs": epochs, "log.report": False}
        return trainer.fit([] if recipe == "bare" else recipe, keys).summary["val_top1"]


def stored(path):
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {tuple(row["case"]): row["top1"] for row in rows}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--epochs", default="1,2,5")
    parser.add_argument("--seeds", default="0,1")
    parser.add_argument("--only", default="finetune,timm", help="also scratch and bare")
    parser.add_argument("--size", type=int, help="for the pretrained model. Default: its own")
    parser.add_argument("--lr", type=float, default=1e-4, help="of the timm loop")
    parser.add_argument("--results", type=Path, default=Path("runs/finetune.jsonl"))
    options = parser.parse_args()
    os.environ["WANDB_MODE"] = "disabled"
    options.results.parent.mkdir(parents=True, exist_ok=True)
    lengths, seeds = (list(map(int, numbers.split(","))) for numbers in (options.epochs, options.seeds))
    print("| Set | Epochs | " + " | ".join(names := options.only.split(",")) + " |\n" + "|---" * (2 + len(names)) + "|")
    for folder, epochs in product(options.sets, lengths):
        scores = {name: [] for name in names}
        for name, seed in product(names, seeds):
            case = folder.name, epochs, seed, options.size, name, options.lr if name == "timm" else None
            if (top1 := stored(options.results).get(case)) is None:
                work = folder, epochs, seed, options
                top1 = by_timm(*work) if name == "timm" else by_trainer(name, *work)
                with options.results.open("a") as file:
                    print(json.dumps({"case": case, "top1": top1}), file=file)
            scores[name].append(top1)
        cells = " | ".join(f"{fmean(own):.1%}" for own in scores.values())
        print(f"| {folder.name} | {epochs} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
