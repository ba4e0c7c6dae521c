"""Start-up time and memory against the number of files, and what loader workers add.

python benchmarks/listing_scale.py [--counts 100000 1000000] [--folder SCRATCH]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

CLASSES = 100
WATCHED_STEPS = 200


def write_set(root: Path, count: int) -> None:
    """Real files in class folders, and a table that lists them. They differ, and many have one size."""
    rng = np.random.default_rng(0)
    with (root / "table.csv").open("w") as table:
        table.write("path,label\n")
        for label in range(CLASSES):
            (root / f"folders/n{label:08}").mkdir(parents=True)
            for index in range(count // CLASSES):
                name = f"folders/n{label:08}/n{label:08}_{index:07}.JPEG"
                Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8)).save(root / name, "JPEG")
                table.write(f"{name},n{label:08}\n")


def measure(source: Path, scratch: Path) -> dict[str, float]:
    """Seconds to the first step, the peak memory by then, and a worker's private memory some steps later."""
    run = Path(tempfile.mkdtemp(dir=scratch))
    settings = [f"data.source={source}", f"data.cache_dir={scratch / 'cache'}", f"run.dir={run}", "model.name=mlp"]
    settings += [
        "data.workers=2",
        "data.resident_mb=0",
        "data.pack=false",
        "log.every_steps=1",
        "log.wandb.mode=disabled",
    ]
    command = [sys.executable, "-m", "trainer", "train", *settings, "train.batch_size=64", "eval.every_epochs=99"]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:

        def wait_for(steps: int) -> None:
            metrics = run / "metrics.jsonl"
            while not (metrics.exists() and metrics.read_text().count("\n") >= steps):
                if process.poll() is not None:
                    sys.exit(process.communicate()[1])
                time.sleep(0.05)

        try:
            wait_for(1)
            seconds = time.perf_counter() - began
            peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
            wait_for(WATCHED_STEPS)
            private = max(worker.memory_full_info().uss for worker in psutil.Process(process.pid).children())
        finally:
            process.terminate()
    return {"seconds": round(seconds, 1), "peak_mb": round(int(peak) / 1024), "worker_mb": round(private / 2**20)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    parser.add_argument("--folder", help="where the files are written: a million take 4 GB")
    arguments = parser.parse_args()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as name:
            write_set(root := Path(name), count)
            os.sync()
            for source in ("folders", "table.csv"):
                for start in ("first", "later"):
                    figures = {"files": count, "source": source, "start": start, **measure(root / source, root)}
                    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
