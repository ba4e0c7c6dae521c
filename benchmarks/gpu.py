"""Tries the trainer on this machine's GPUs, and writes one JSON file to send us. It needs no network and no data.

Usage: python benchmarks/gpu.py [--only tests,verify,...] [--small] [--cifar10 FOLDER] [--out gpu-report.json]
Each part is cut off before 10 minutes, and a failure does not stop the next. A later call adds to the file.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MOST_SECONDS, PRODUCER = 570, "portable-trainer: make gpu"
CIFAR10_AIM = 0.94
ENVIRONMENT = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}


def commands(small: bool, cifar10: Path | None) -> dict[str, list[str]]:
    """The arguments of Python for each part, the most telling first."""
    device = f"backend.device={'auto' if small else 'cuda'}"
    pytest = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", str(ROOT / "tests/integration/test_gpu.py")]
    verify = ["-m", "trainer", "verify", "digits", device, "--json"]
    text = [str(ROOT / "benchmarks/text_speed.py"), *["--small", "--rounds=1", "--steps=1"] * small]
    parts = {
        "environment": ["-m", "trainer", "env", "--json"],
        "text": [*text, "--only=lora" if small else "--only=sft,lora"],
        "digests": [*text, "--only=exact"],
        "tests": [*pytest, "-k", "not compiled"],
        "benchmark": [str(ROOT / "benchmarks/resnet50.py"), *["--small"] * small],
        "verify": [*verify, "--backends=ddp", "--steps=2"] if small else verify,
        "compile": [*pytest, "-k", "compiled"],
    }
    if cifar10:
        short = ["train.steps=2", "train.batch_size=8"] * small
        parts["cifar10"] = [
            "-m",
            "trainer",
            "train",
            "cifar10-fast",
            f"data.source={cifar10.resolve()}",
            device,
            *short,
        ]
    return parts


def carry_out(arguments: list[str]) -> dict[str, Any]:
    began, path = time.monotonic(), os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder:
        output, errors = Path(folder, "stdout"), Path(folder, "stderr")
        with output.open("w") as stdout, errors.open("w") as stderr:
            place = {"cwd": folder, "env": os.environ | ENVIRONMENT | {"PYTHONPATH": path}, "start_new_session": True}
            process = subprocess.Popen([sys.executable, *arguments], stdout=stdout, stderr=stderr, **place)
        try:
            outcome = "failed" if process.wait(MOST_SECONDS) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "timed out"
        finally:
            with suppress(ProcessLookupError):  # its own workers too
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        said, complained = (file.read_text(errors="replace") for file in (output, errors))
    part = {"outcome": outcome, "seconds": round(time.monotonic() - began)}
    try:
        part["result"] = json.loads(said)
    except ValueError:
        part["output"] = said[-50_000:]
    return part if outcome == "passed" else part | {"errors": complained[-10_000:]}


def earlier_parts(path: Path) -> dict[str, Any]:
    with suppress(ValueError, KeyError, TypeError):
        if not path.exists():
            return {}
        if (report := json.loads(path.read_bytes()))["producer"] == PRODUCER:
            return report["parts"]
    sys.exit(f"{path} exists, and this command did not write it. Give --out another path.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", help=f"some of {','.join(commands(False, Path()))}")
    parser.add_argument("--cifar10", type=Path, help="the real CIFAR-10, on which cifar10-fast aims at 94%%")
    parser.add_argument("--small", action="store_true", help="a short form, which also runs on a CPU")
    parser.add_argument("--out", type=Path, default=Path("gpu-report.json"))
    asked = parser.parse_args()
    known = commands(asked.small, asked.cifar10)
    chosen = asked.only.split(",") if asked.only else list(known)
    if "cifar10" in chosen and not asked.cifar10:
        parser.error("the part cifar10 needs --cifar10 FOLDER")
    if unknown := set(chosen) - known.keys():
        parser.error(f"--only takes some of {','.join(known)}, and not {unknown.pop()}")
    parts = earlier_parts(asked.out)
    for name in chosen:
        parts[name] = carry_out(known[name]) | {"small": asked.small}
        print(f"{name}: {parts[name]['outcome']} in {parts[name]['seconds']} s", flush=True)
        if name == "cifar10" and parts[name]["outcome"] == "passed" and not asked.small:
            print(f"cifar10: {parts[name]['result']['val_top1']:.2%}, against an aim of {CIFAR10_AIM:.0%}")
        asked.out.write_text(json.dumps({"producer": PRODUCER, "parts": parts}, indent=1) + "\n")
    print(f"The report is {asked.out}.")
    sys.exit(any(parts[name]["outcome"] != "passed" for name in chosen))


if __name__ == "__main__":
    main()
