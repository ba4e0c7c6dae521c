"""The memory and the start of runs on language models of up to a billion parameters, which it makes itself.

Usage: python benchmarks/large_models.py [--only adapter,full,start,estimate,paper]

Private memory is the most that a process alone has had in use, sampled from its start to its exit.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import transformers

from made_up_text import write_chats, write_model
from trainer import load_config
from trainer.checkpoint.tensor_files import open_file
from trainer.engine.memory import Footprint
from trainer.models.placeholders import values_of

# The width, layers and vocabulary of each Llama.
TINY, SMALL, MEDIUM, FULL = (64, 2, 512), (768, 10, 32000), (1024, 12, 16000), (1024, 16, 16000)
LARGE, BILLION = (2048, 16, 32000), (2048, 20, 32000)
GIGABYTE = 1e9


def watched(*words):
    """Returns the command's output, and the peaks of its training processes: private, and all that is resident."""
    with tempfile.TemporaryFile("w+") as output:
        parent, peaks = psutil.Popen([sys.executable, "-m", "trainer", *map(str, words)], stdout=output), {}
        while parent.poll() is None:
            with suppress(psutil.Error, OSError, KeyError):
                for one in (parent, *parent.children()):
                    status = dict(
                        line.split()[:2]
                        for line in Path(f"/proc/{one.pid}/status").read_text().splitlines()
                        if "kB" in line
                    )
                    now = 1024 * (int(status["RssAnon:"]) + int(status["RssShmem:"])), 1024 * int(status["VmHWM:"])
                    peaks[one.pid] = list(map(max, now, peaks.get(one.pid, now)))
            time.sleep(0.02)
        assert parent.returncode == 0
        output.seek(0)
        return output.read(), *(max(column) for column in zip(*peaks.values(), strict=True))


def training(work, sizes, *more, run="run", steps=2, rows=4):
    model = work / "-".join(map(str, sizes))
    if not model.exists():
        write_model(model, *sizes)
    named = f"model.name={model}", f"data.source={write_chats(work / 'chats.jsonl', 40, 24)}", f"run.dir={work / run}"
    return "train", "sft", *named, f"train.steps={steps}", f"train.batch_size={rows}", "log.report=false", *more


def size_of(work, sizes):
    return (work / "-".join(map(str, sizes)) / "model.safetensors").stat().st_size


def adapter(work):
    """The rise above a tiny model's run, over the size of the model in bf16."""
    for strategy in ("fsdp", "zero3"):
        more = "lora", f"backend/{strategy}", "backend.processes=4"
        base, peak = (
            watched(*training(work, sizes, *more, run=f"{strategy}-{sizes[0]}"))[1] for sizes in (TINY, LARGE)
        )
        yield {
            "strategy": strategy,
            "model_gb": size_of(work, LARGE) / GIGABYTE,
            "rise": (peak - base) / size_of(work, LARGE),
        }


def full(work):
    """The rise over a process's share of 16 bytes a parameter, in a run, a resume elsewhere, and the export."""
    constant = "schedule.name=constant", "schedule.warmup_steps=0", "checkpoint.keep=1"
    peaks = []
    for sizes in (TINY, FULL):
        shutil.rmtree(work / "run", ignore_errors=True)
        starts = [
            training(work, sizes, *constant, f"backend/{own}", "backend.processes=4", steps=steps)
            for own, steps in (("fsdp", 2), ("zero3", 4))
        ]
        peaks.append(
            [
                watched(*words)[1]
                for words in (*starts, ("export", work / "run", "--format", "hf", "--out", work / "out"))
            ]
        )
    share = size_of(work, FULL) * 8 / 4
    rises = dict(
        zip(
            ("fsdp", "resumed_under_zero3", "export"),
            ((large - tiny) / share for tiny, large in zip(*peaks, strict=True)),
            strict=True,
        )
    )
    watched(*training(work, FULL, *constant, run="one", steps=4))
    ours, one = (open_file(work / name / "model.safetensors")[0] for name in ("out", "one"))
    gaps = torch.stack([(values_of(ours[name]) - values_of(own)).abs().max() for name, own in one.items()])
    yield {"share_gb": share / GIGABYTE, **rises, "from_one_process": gaps.max().item()}


_START = """
import sys, time, os, psutil, trainer
class Stop:
    def on_start(self, run):
        print(time.time() - psutil.Process().create_time(), flush=True)
        os._exit(0)
trainer.fit(sys.argv[2:], "log.report=true", callbacks=[Stop()])
"""
_FLOOR = """
import sys, time, psutil, torch, accelerate, peft, transformers.models.llama.modeling_llama
content = open(sys.argv[1], "rb").read()
print(time.time() - psutil.Process().create_time())
"""


def start(work):
    """The seconds up to step 1, beside those of the imports and one read of the model's file."""

    def seconds(script, *words):
        return float(subprocess.check_output([sys.executable, "-c", script, *map(str, words)]))

    for more in (["lora"], []):
        words, file = (
            training(work, BILLION, *more, "run.checks=false"),
            work / "-".join(map(str, BILLION)) / "model.safetensors",
        )
        rounds = [(seconds(_FLOOR, file), seconds(_START, *words)) for _ in range(2)]
        yield {"recipe": ["sft", *more], "parameters": file.stat().st_size // 2, "floor_and_start": rounds}
        shutil.rmtree(work / "run")


def estimate(work):
    for sizes, more in ((SMALL, []), (MEDIUM, ["backend.activation_checkpointing=true"]), (LARGE, ["lora"])):
        for strategy in ("ddp", "zero3", "fsdp"):
            shutil.rmtree(work / "run", ignore_errors=True)
            output, _, peak = watched(
                *training(work, sizes, *more, f"backend/{strategy}", "backend.processes=2", rows=8)
            )
            estimated = json.loads(output)["estimated_memory_bytes"]
            yield {
                "model": sizes,
                "more": more,
                "strategy": strategy,
                "estimated_gb": estimated / GIGABYTE,
                "peak_gb": peak / GIGABYTE,
            }


def paper(_work):
    """Llama 3's sizes, in bf16 with one row of 2,048 tokens and activation checkpointing, by the same estimate."""
    for name, width, inner, layers, heads in (("8B", 4096, 14336, 32, 32), ("70B", 8192, 28672, 80, 64)):
        sizes = {
            "hidden_size": width,
            "intermediate_size": inner,
            "num_hidden_layers": layers,
            "num_attention_heads": heads,
        }
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(
                transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, **sizes)
            )
        count, largest = sum(map(torch.numel, model.parameters())), 128256 * width
        adapted = (
            4 * 16 * sum(sum(one.weight.shape) for one in model.model.modules() if isinstance(one, torch.nn.Linear))
        )
        # Each block's input is kept, and one block's activations at a time.
        kept = 2048 * (4 * layers * width + 2 * (12 * width + 4 * inner))
        kinds = {
            "full": Footprint(4 * count, 4 * count, 4 * largest, 2, kept=kept),
            "lora": Footprint(2 * count + adapted, adapted, 2 * largest, 2, kept=kept),
        }
        for kind, footprint in kinds.items():
            needs = {
                f"{strategy} on {gpus}": footprint.total(load_config(f"backend/{strategy}").backend, gpus, 1)
                for strategy in ("ddp", "zero2", "fsdp")
                for gpus in (8, 64)
            }
            yield {"model": name, "kind": kind} | {layout: round(size / GIGABYTE) for layout, size in needs.items()}


if __name__ == "__main__":
    parts = {one.__name__: one for one in (adapter, full, start, estimate, paper)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default=",".join(parts))
    os.environ.update(WANDB_MODE="disabled", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as folder:
        for part in parser.parse_args().only.split(","):
            for row in parts[part](Path(folder)):
                print(json.dumps({"part": part} | row), flush=True)
