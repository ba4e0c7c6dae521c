"""Sends SIGKILL to a run at seeded random moments, and checks that it still ends bit-identical to an unbroken one.

Usage: python benchmarks/kill_and_resume.py [--kills 200] [--seed 0] [--sft] [CONFIG_OR_OVERRIDE ...]
Under backend.exact, each start draws its backend and its number of processes, and the unbroken run has one process.
With a layout given, such as `backend/zero3 backend.processes=2`, all use that one.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

from safetensors.torch import load_file

import trainer
from trainer.distributed.launch.placement import RENDEZVOUS_VARIABLE, Placement

RECIPE = [
    "optim.lr=0.001",
    "optim.clip_norm=1",
    "ema.decay=0.9",
    "checkpoint.keep=2",
    "log.every_steps=2",
    "log.wandb.mode=disabled",
    "backend.device=cpu",
    "backend.precision=fp32",
]
# Wide enough that writing a checkpoint takes a good part of the time between two.
DIGITS = ["digits", "model.args.widths=[32,256,512]", "augment.pad=1", "optim.name=adamw", "checkpoint.every_steps=3"]
SFT = [
    "sft",
    "train.batch_size=6",
    "train.micro_batch_size=2",
    "eval.every_steps=500",
    "checkpoint.every_steps=2",
    "log.report=false",
]
BACKENDS = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
STEPS_A_KILL, STEPS_AFTER_THE_LAST = 4, 60
# The processes are forked with their imports done, which would otherwise take most of the time.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["preloading"])


def train(settings: list[str], place: dict[str, str], log: Path) -> None:
    os.environ.update(place, GLOO_SOCKET_IFNAME="lo")
    with log.open("a") as file:
        os.dup2(file.fileno(), 2)
    trainer.fit(settings)


@contextmanager
def started(settings: list[str], folder: Path) -> Iterator[tuple[list[BaseProcess], Path]]:
    """As a launcher does it. Gives the processes and their log."""
    count = 1 if (asked := trainer.load_config(settings).backend.processes) == "auto" else asked
    with tempfile.TemporaryDirectory() as name:
        log, meeting = Path(name, "log"), {RENDEZVOUS_VARIABLE: Path(name, "rendezvous").as_uri()}
        log.touch()
        places = [Placement(rank, count, rank, count).variables() | meeting for rank in range(count)]
        members = [CONTEXT.Process(target=train, args=([*settings, f"run.dir={folder}"], p, log)) for p in places]
        try:
            for member in members:
                member.start()
            yield members, log
        finally:
            for member in members:
                member.kill()
                member.join()


def logged_step(folder: Path, since: float) -> int:
    with suppress(OSError, ValueError, IndexError):
        row = json.loads((folder / "metrics.jsonl").read_bytes().rsplit(b"\n", 2)[-2])
        return row["step"] if row["time"] > since else 0
    return 0


def save_under_way(folder: Path) -> bool:
    with suppress(OSError):
        return any(not (path / "checkpoint.json").exists() for path in (folder / "checkpoints").iterdir())
    return False


def kill_once(settings: list[str], folder: Path, step: int, rng: random.Random) -> str:
    """Starts the run, and kills one of its processes and then the rest. Says at what kind of moment."""
    moment, began = rng.choices(["starting", "training", "saving"], [1, 2, 2])[0], time.time()
    with started(settings, folder) as (members, log):

        def wait_for(condition: Callable[[], bool]) -> None:
            while not condition():
                if not all(member.is_alive() for member in members):
                    sys.exit(f"The run ended by itself:\n{log.read_text()}")
                time.sleep(0.01)

        if moment == "starting":  # between the announcement and the first steps, the folder is read and rewritten
            wait_for(lambda: "\nrun:" in log.read_text())
        else:
            wait_for(lambda: logged_step(folder, began) >= step)
        if moment == "saving":
            wait_for(lambda: save_under_way(folder))
        time.sleep(rng.uniform(0, {"starting": 0.5, "training": 0.2, "saving": 0.02}[moment]))
        rng.choice(members).kill()
        time.sleep(rng.choice([0, 0.1]))
        if "damaged" in log.read_text():
            sys.exit(f"An earlier kill damaged a checkpoint:\n{log.read_text()}")
    return moment


def outcome(settings: list[str], folder: Path) -> tuple[str, dict, list]:
    """Finishes the run. Gives its digest, the bytes of its average and optimizer state, and its untimed rows."""
    with started(settings, folder) as (members, log):
        for member in members:
            member.join()
        if any(member.exitcode for member in members):
            sys.exit(log.read_text())
    files = [folder / "model-ema.safetensors", *max((folder / "checkpoints").iterdir()).glob("optimizer-*")]
    tensors = {name: value.numpy().tobytes() for file in files for name, value in load_file(file).items()}
    timed = ("time", "step_seconds", "data_seconds", "data_wait", "hours_left")
    timed += tuple(f"{unit}_per_second" for unit in ("images", "samples", "tokens"))
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    digest = json.loads((folder / "summary.json").read_text())["weights_sha256"]
    return digest, tensors, [{key: value for key, value in row.items() if key not in timed} for row in rows]


def of_text(folder: Path) -> list[str]:
    from made_up_text import write_chats, write_model

    model, chats = write_model(folder / "model", 64, 1, 512), write_chats(folder / "chats.jsonl", 300, 10)
    return [*SFT, f"model.name={model}", f"data.source={chats}", f"data.cache_dir={folder / 'cache'}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--sft", action="store_true", help="fine-tune a tiny language model, in place of the digits")
    parser.add_argument("layout", nargs="*")
    options = parser.parse_args()
    os.environ.update(DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1")
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)  # the server that forks does not get the path otherwise
    rng, span = random.Random(options.seed), options.kills * STEPS_A_KILL
    steps = span + STEPS_AFTER_THE_LAST

    def drawn() -> list[str]:
        return [] if options.layout else [f"backend/{rng.choice(BACKENDS)}", f"backend.processes={rng.randint(1, 3)}"]

    with tempfile.TemporaryDirectory() as scratch:
        recipe = [*(of_text(Path(scratch)) if options.sft else DIGITS), *RECIPE]
        recipe += [*(options.layout or ["backend/exact"]), f"train.steps={steps}"]
        killed, moments, layouts, torn = Path(scratch, "killed"), Counter(), set(), 0
        for number, step in enumerate(sorted(rng.sample(range(1, span + 1), options.kills)), 1):
            moment = kill_once([*recipe, *(layout := drawn())], killed, step, rng)
            moments[moment] += 1
            layouts.add(tuple(layout))
            torn += moment != "starting" and save_under_way(killed)
            print(f"kill {number}: {moment}, at step {logged_step(killed, 0)}", *layout, file=sys.stderr)
        broken, unbroken = outcome([*recipe, *drawn()], killed), outcome(recipe, Path(scratch, "unbroken"))

    print(f"{options.kills} kills in {steps} steps on {len(layouts)} layouts {dict(moments)}.")
    print(f"{torn} left a checkpoint half written or removed.\n{broken[0]}  killed\n{unbroken[0]}  unbroken")
    print(
        f"Weights, average, optimizer state and log rows are {'bit-identical' if broken == unbroken else 'DIFFERENT'}."
    )
    sys.exit(broken != unbroken)


if __name__ == "__main__":
    main()
