"""Accuracy, size and latency in int8 against float, on Fashion-MNIST's test set in ONNX Runtime.

Usage: python benchmarks/int8.py FASHION_MNIST [--folder DIR] [--models resnet18,mobilenet_v2] [--train-only]
The runs are kept, so a second call only exports and measures. Let that one have the machine to itself.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

MODELS = {"resnet18": [], "mobilenet_v2": ["model.stem=small"]}
SHARED = ["train.batch_size=128", "optim.weight_decay=1e-4", "optim.decay_bias_and_norm=false", "augment.flip=true"]
FLOAT = ["train.epochs=2", "optim.lr=0.05", "schedule.warmup_steps=100"]
QAT = ["quantize.mode=qat", "train.steps=200", "optim.lr=0.001"]


def trainer(*words: object) -> dict:
    done = subprocess.run([sys.executable, "-m", "trainer", *map(str, words)], stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def line(model: str, way: str, row: dict, plain: dict) -> str:
    times = [f"{ms:.2f} ({plain['latency_ms'][size] / ms:.1f}x)" for size, ms in row["latency_ms"].items()]
    accuracy = f"{row['val_top1']:.2%} ({100 * (row['val_top1'] - plain['val_top1']):+.2f})"
    size = f"{row['bytes'] / 1e6:.2f} ({plain['bytes'] / row['bytes']:.2f}x)"
    convolutions = "{int8_convolutions} of {convolutions}".format(**row) if "convolutions" in row else ""
    return "| " + " | ".join([model, way, accuracy, size, *times, convolutions]) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source")
    parser.add_argument("--folder", type=Path, default=Path("runs/int8"))
    parser.add_argument("--models", default=",".join(MODELS))
    parser.add_argument("--train-only", action="store_true")
    asked = parser.parse_args()
    lines = ["| Model | Weights | Top-1 | MB | ms for 1 | ms for 32 | Convolutions in int8 |", "|---" * 7 + "|"]
    for model in asked.models.split(","):
        plain, qat = asked.folder / model, asked.folder / f"{model}-qat"
        base = [f"data.source={asked.source}", f"model.name={model}", *MODELS[model], *SHARED, "backend.precision=fp32"]
        trainer("train", *base, *FLOAT, f"run.dir={plain}")
        trainer("train", *base, *QAT, f"model.weights={plain}", f"run.dir={qat}")
        if asked.train_only:
            continue
        (_, as_float, calibrated), (_, tuned, trained) = (
            trainer("export", run, "--int8", "--json", "--out", f"{run}.onnx", "eval.batch_size=250")["models"]
            for run in (plain, qat)
        )
        lines += [line(model, "float", as_float, as_float), line(model, "int8, calibrated", calibrated, as_float)]
        lines += [line(model, "float, after QAT", tuned, as_float), line(model, "int8, after QAT", trained, as_float)]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
