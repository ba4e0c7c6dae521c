"""The trainer beside a plain loop, that loop tuned by hand, Lightning, timm's loader and the bare step. Linux only.

Usage: python benchmarks/speed.py FASHION_MNIST PHOTOS [--only mlp,resnet,...] [--rounds 3] [--length N]
PHOTOS is any folder with JPEG photos, which are copied until there are enough. It needs the `bench` extra, takes a
GPU if there is one, and should have the machine to itself. benchmarks/README.md has the method.
"""

import argparse
import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median

import torch

from contenders import bare, peers
from contenders.product import product, rows, settings
from contenders.running import Contender, Run, run
from contenders.work import CLASSES, Work, device
from trainer.backend.environment import describe, headline
from trainer.backend.hardware import has_fast_bf16
from trainer.utils.resources import usable_cores

PEERS = {"plain": peers.plain, "tuned": peers.tuned, "Lightning": peers.lightning_loop, "timm": peers.timm_loader}
EPOCH = 120  # in steps of 64 photos


@dataclass
class Bench:
    fashion_mnist: Path
    originals: list[Path]
    scratch: Path
    rounds: int
    length: int
    verdicts: list[str] = field(default_factory=list)

    def fashion_root(self) -> Path:
        if not (raw := self.scratch / "FashionMNIST" / "raw").exists():
            raw.mkdir(parents=True)
            for path in self.fashion_mnist.glob("*-ubyte*"):
                content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
                (raw / path.name.removesuffix(".gz")).write_bytes(content)
        return self.scratch

    def photos(self, steps: int) -> Path:
        if not (root := self.scratch / f"photos-{steps}").exists():
            for number, path in enumerate(islice(cycle(self.originals), 64 * steps)):
                (root / str(number % CLASSES)).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, root / str(number % CLASSES) / f"{number}.jpg")
            os.sync()
        return root

    def with_best_workers(
        self, names: Sequence[str], work: Work, trial: Work, rate: str = "later_rate"
    ) -> dict[str, tuple[Contender, Work]]:
        cores, entries = usable_cores(), {}
        counts = sorted({0, cores // 4, cores // 2, cores, 2 * cores})
        for name in names:
            rates = {n: getattr(run(PEERS[name], replace(trial, workers=n), self.scratch), rate) for n in counts}
            print(f"{name} by workers: { ({n: round(value, 1) for n, value in rates.items()}) }", file=sys.stderr)
            entries[name] = PEERS[name], replace(work, workers=max(counts, key=rates.__getitem__))
        return entries

    def race(self, entries: Mapping[str, tuple[Contender, Work]], processes: int = 1) -> dict[str, list[Run]]:
        runs: dict[str, list[Run]] = {name: [] for name in entries}
        for number in range(self.rounds):
            for name in reversed(list(entries)) if number % 2 else entries:
                runs[name].append(run(*entries[name], self.scratch, processes))
        return runs

    def judge(self, what: str, ratio: float, target: float, at_most: bool = False, note: str = "") -> None:
        met = "met" if (ratio <= target if at_most else ratio >= target) else "missed"
        self.verdicts.append(f"| {what} | {ratio:.2f}x | {'at most ' * at_most}{target:g}x | {met}{note} |")


def table(title: str, runs: Mapping[str, list[Run]], rate: str = "later_rate") -> dict[str, float]:
    """Prints it, and gives the medians."""
    rates = {name: [getattr(one, rate) for one in own] for name, own in runs.items()}
    medians = {name: median(values) for name, values in rates.items()}
    print(f"\n{title}\n\n| Loop | Workers | Images/s | Range | Peak private MB | The first against it |")
    print("|---" * 6 + "|")
    for name, own in runs.items():
        memory = f"{median(one.private_bytes for one in own) / 1e6:,.0f}"
        memory += f" and {own[0].device_bytes / 1e6:,.0f} on the GPU" if own[0].device_bytes else ""
        spread = f"{min(rates[name]):,.1f} to {max(rates[name]):,.1f}"
        cells = [name, own[0].work.workers if name in PEERS else "", f"{medians[name]:,.1f}", spread, memory]
        print(
            "| " + " | ".join(map(str, cells)) + f" | {next(iter(medians.values())) / medians[name]:.2f}x |", flush=True
        )
    return medians


def mlp(bench: Bench) -> None:
    work = Work("mlp", bench.fashion_root(), 28, 128, 600 * bench.length, 100)
    entries = bench.with_best_workers(["plain", "Lightning"], work, replace(work, steps=120, mark_every=20))
    long = replace(work, steps=4 * work.steps)  # or these two would be timed for under a second
    runs = bench.race({"trainer": (product, long), **entries, "ceiling": (bare.ceiling, long)})
    rates = table("MLP on Fashion-MNIST, batch 128", runs)
    bench.judge("MLP, against the plain loop", rates["trainer"] / rates["plain"], 3.5)
    bench.judge("MLP, against Lightning", rates["trainer"] / rates["Lightning"], 4)


def resnet(bench: Bench) -> None:
    work = Work("resnet18", bench.photos(EPOCH // 10 * bench.length), 128, 64, 24 * bench.length, 4 * bench.length)
    entries = bench.with_best_workers(
        list(PEERS), work, replace(work, steps=6 * bench.length, mark_every=2 * bench.length)
    )
    runs = bench.race({"trainer": (product, work), **entries, "ceiling": (bare.ceiling, work)})
    rates = table("ResNet-18 on photos at 128 px, batch 64", runs)
    note = "" if has_fast_bf16(device()) else ", but the target is for hardware with bf16"
    for name, target in (("plain", 2.5), ("tuned", 1.2), ("ceiling", 0.92)):
        against = "the ceiling" if name == "ceiling" else f"the {name} loop"
        bench.judge(f"ResNet-18, against {against}", rates["trainer"] / rates[name], target, note=note)
    bench.judge("ResNet-18, against timm's loop", rates["trainer"] / rates["timm"], 1.5)


def input_bound(bench: Bench) -> None:
    work = Work("glance", bench.photos(EPOCH), 224, 64, 2 * EPOCH, EPOCH)
    entries = bench.with_best_workers(["plain", "timm"], work, replace(work, steps=32, mark_every=8))
    runs = bench.race({"trainer": (product, replace(work, steps=5 * EPOCH)), **entries})
    for epochs, rate, target in (("first epoch", "first_rate", 1.5), ("later epochs", "later_rate", 6)):
        rates = table(f"Input-bound, random resized crop to 224, {epochs}", runs, rate)
        ratio = rates["trainer"] / max(rates["plain"], rates["timm"])
        bench.judge(f"Input-bound, {epochs}, against the faster peer", ratio, target)
    parts = {"from the third": slice(1, None), "the second, which may read the pack from the disk": slice(2)}
    apart = {name: [replace(one, marks=one.marks[part]) for one in runs["trainer"]] for name, part in parts.items()}
    table("The trainer's later epochs", apart)


def one_epoch(bench: Bench) -> None:
    work = Work("glance", bench.photos(EPOCH), 224, 64, EPOCH, EPOCH)
    entries = bench.with_best_workers(["plain"], work, replace(work, steps=32, mark_every=8), "cpu_rate")
    runs = bench.race({"trainer": (product, work), **entries})
    rates = table("Input-bound, a run of one epoch, for each CPU second", runs, "cpu_rate")
    bench.judge("One epoch for each CPU second, against ImageFolder", rates["trainer"] / rates["plain"], 2)


def two_processes(bench: Bench) -> None:
    if torch.cuda.device_count() == 1:
        print("\nTwo processes need two GPUs, and are left out.")
        return
    work = Work("resnet18", bench.photos(EPOCH // 10 * bench.length), 64, 64, 48 * bench.length, 4 * bench.length)
    for strategy, script in (("ddp", bare.bare_ddp), ("zero2", bare.bare_zero2)):
        # The bare script gives each process a BatchNorm of its own, as this key does.
        apart = partial(product, strategy=strategy, overrides=(f"train.micro_batch_size={work.batch // 2}",))
        entries = {
            "trainer": partial(product, strategy=strategy),
            "trainer, micro-batches of 32": apart,
            "bare": script,
        }
        runs = bench.race({name: (contender, work) for name, contender in entries.items()}, 2)
        rates = table(f"ResNet-18 at 64 px, batch 64, {strategy} on 2 processes", runs)
        bench.judge(f"{strategy} on 2 processes, against the bare script", rates["trainer"] / rates["bare"], 0.95)


def more_images(bench: Bench) -> None:
    sets = {steps: Work("glance", bench.photos(steps), 224, 64, 6 * EPOCH, EPOCH) for steps in (EPOCH, EPOCH // 10)}
    runs = bench.race({f"{64 * steps:,} photos": (product, work) for steps, work in sets.items()})
    many, few = table("Ten times the images, input-bound, later epochs", runs).values()
    bench.judge("Ten times the images, against one time", many / few, 0.9)


def importing() -> float:
    began = time.time()
    code = "import torch, torchvision, accelerate, wandb, time; print(time.time())"
    return float(subprocess.check_output([sys.executable, "-c", code])) - began


def first_step(work: Work, model: str, afresh: bool, *overrides: str) -> float:
    for folder in ("run", "cache")[: 1 + afresh]:
        shutil.rmtree(folder, ignore_errors=True)
    Path("run.yaml").write_text(json.dumps(settings(work) | {"model.name": model}))
    began, command, log = (
        time.time(),
        [sys.executable, "-m", "trainer", "train", "run.yaml", *overrides],
        Path("run/metrics.jsonl"),
    )
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        while not (log.exists() and "\n" in log.read_text()):
            if process.poll():
                sys.exit(process.communicate()[1])
            time.sleep(0.2)
        process.terminate()
        process.communicate()
    return rows()[0]["time"] - began


def start(bench: Bench) -> None:
    photos = Work("glance", bench.photos(EPOCH), 224, 64, 1, 1), "contenders.work:Glance"
    cases: dict[str, Callable[[], float]] = {
        "Fashion-MNIST": partial(first_step, Work("mlp", bench.fashion_root(), 28, 128, 1, 1), "mlp", True),
        f"{64 * EPOCH:,} photos, first start": partial(first_step, *photos, True),
        f"{64 * EPOCH:,} photos, later start": partial(first_step, *photos, False),
        "the same, first start with data.screen=true": partial(first_step, *photos, True, "data.screen=true"),
    }
    time_starts(bench, cases)


def time_starts(bench: Bench, cases: dict[str, Callable[[], float]]) -> None:
    cases = {"the imports alone": importing, **cases}
    with chdir(bench.scratch):
        rounds = [[measure() for measure in cases.values()] for _ in range(bench.rounds)]
    print("\nCommand to the end of the first step\n\n| Case | Seconds | Range |\n|---|---|---|")
    for name, seconds in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {median(seconds):.1f} | {min(seconds):.1f} to {max(seconds):.1f} |", flush=True)
        if cases[name] is not importing:
            ratio = median(seconds) / median(each[0] for each in rounds)
            bench.judge(f"First step on {name}, against the imports", ratio, 1.5, at_most=True)


PARTS = {part.__name__: part for part in (mlp, resnet, input_bound, one_epoch, two_processes, start, more_images)}


def prepare_environment() -> None:
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), *sys.path[1:]])
    print(headline(describe(device(), try_deepspeed=False)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fashion_mnist", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--only", default=",".join(PARTS), help="some of %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--length", type=int, default=30 if torch.cuda.is_available() else 1, help="times the steps")
    parser.add_argument("--folder", type=Path, help="for the copies and the packs, which take some GB")
    asked = parser.parse_args()
    originals = sorted(path for path in asked.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))
    if not originals or not any(asked.fashion_mnist.glob("train-images*")):
        parser.error("give the folder of Fashion-MNIST's four files, and then a folder with JPEG photos")
    if unknown := set(asked.only.split(",")) - PARTS.keys():
        parser.error(f"--only takes some of {','.join(PARTS)}, and not {unknown.pop()}")
    prepare_environment()
    with tempfile.TemporaryDirectory(dir=asked.folder) as scratch:
        bench = Bench(asked.fashion_mnist, originals, Path(scratch).resolve(), asked.rounds, asked.length)
        for name in asked.only.split(","):
            PARTS[name](bench)
    print("\n| Work | Ratio | Target | |\n|---|---|---|---|", *bench.verdicts, sep="\n")


if __name__ == "__main__":
    main()
