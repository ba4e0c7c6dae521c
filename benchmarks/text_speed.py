"""Tokens a second and peak memory of fine-tuning beside TRL, in alternating rounds, and the digests of backend/exact.

Usage: python benchmarks/text_speed.py [--only sft,lora,dpo,exact,profile] [--model NAME --data FILE] [--small]

Without a model and data it makes its own, and needs no network. FILE has `messages`, or `question` and `answer`.
TRL is left out where it is not installed. It runs at its fastest: no gradient checkpointing, and for SFT no padding.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
import transformers

import trainer
from made_up_text import write_chats, write_model
from trainer.backend.hardware import has_fast_bf16, peak_memory
from trainer.backend.timing import settled_time
from trainer.distributed.launch.spawn import spawn

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WARM_UP, LEAST_ROWS = 1, 64


def conversations(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [
        row.get("messages")
        or [{"role": "user", "content": row["question"]}, {"role": "assistant", "content": row["answer"]}]
        for row in rows
    ]


def rows_for(kind, chats):
    """A pair rejects the answer of the row before it."""
    if kind != "dpo":
        return [{"prompt": own[:-1], "completion": own[-1:]} for own in chats]
    return [{"prompt": own[:-1], "chosen": own[-1:], "rejected": chats[at - 1][-1:]} for at, own in enumerate(chats)]


def ours(kind, model, rows, batch, work, callbacks=()):
    """Both take the rows in one order, that of the seed."""
    moments = []

    class Clock:
        def on_step(self, run):
            moments.append(settled_time(DEVICE))
            if len(moments) == len(rows) // batch:  # before the last save
                moments.append(peak_memory(DEVICE))

    (source := work / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = {"sft": ["sft"], "lora": ["sft", "lora"], "dpo": ["dpo"]}[kind]
    settings = f"model.name={model}", f"data.source={source}", f"train.batch_size={batch}", f"run.dir={work / 'run'}"
    trainer.fit(
        recipe, settings, "train.epochs=1", "data.holdout=0", "log.report=false", callbacks=[Clock(), *callbacks]
    )
    return moments[-2] - moments[WARM_UP - 1], moments[-1]


def profiled(model, rows, batch, work):
    """The shares of an SFT step on a CPU, and its arithmetic against that of one large product in its precision."""
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True)

    class Switch:
        def on_step(self, run):
            if run.step == WARM_UP:
                profiler.start()
            elif run.step == len(rows) // batch:
                profiler.stop()

    # The profiler's records break up the heap, which slows every copy. So the arithmetic is timed without it.
    seconds, _ = ours("sft", model, rows, batch, work)
    ours("sft", model, rows, batch, Path(tempfile.mkdtemp(dir=work)), [Switch()])
    operations = profiler.key_averages()

    def share(*endings):
        own = sum(one.self_cpu_time_total for one in operations if one.key.endswith(endings))
        return round(own / sum(one.self_cpu_time_total for one in operations), 2)

    square = torch.randn(2048, 2048, dtype=torch.bfloat16 if has_fast_bf16(DEVICE) else torch.float32)
    times = [settled_time(DEVICE)]
    for _ in range(10):
        torch.mm(square, square)
        times.append(settled_time(DEVICE))
    return {
        "products": share("mm", "mm_"),
        "attention": share("attention_for_cpu", "attention_for_cpu_backward"),
        "gflops": round(sum(one.flops for one in operations) / seconds / 1e9),
        "peak_gflops": round(2 * 2048**3 / min(end - start for start, end in pairwise(times)) / 1e9),
    }


def trls(padding_free, kind, model, rows, batch, work):
    import datasets
    import peft
    import trl

    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):  # or it would look for a launcher
        os.environ.pop(name, None)
    moments = []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_arguments, **_named):
            moments.append(settled_time(DEVICE))

    settings = {
        "per_device_train_batch_size": batch,
        "num_train_epochs": 1,
        "bf16": has_fast_bf16(DEVICE),
        "use_cpu": DEVICE.type == "cpu",
    }
    settings |= {"gradient_checkpointing": False, "padding_free": padding_free, "max_length": None, "report_to": []}
    settings |= {"save_strategy": "no", "train_sampling_strategy": "sequential", "disable_tqdm": True}
    dtype = torch.bfloat16 if kind == "lora" and has_fast_bf16(DEVICE) else torch.float32
    loaded = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    loaded.config.use_cache = False
    adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if kind == "lora" else None
    own, config = (trl.DPOTrainer, trl.DPOConfig) if kind == "dpo" else (trl.SFTTrainer, trl.SFTConfig)
    data = datasets.Dataset.from_list(in_order(rows))
    with redirect_stdout(sys.stderr):
        own(
            loaded, args=config(str(work), **settings), train_dataset=data, peft_config=adapter, callbacks=[Clock()]
        ).train()
    return moments[-1] - moments[WARM_UP - 1], peak_memory(DEVICE)


def in_order(rows):
    from trainer.data.sampler import ShuffledSampler

    return [rows[at] for at in ShuffledSampler(0, len(rows)).epoch_order(0)]


def compared(kind, model, chats, options):
    rows = rows_for(kind, chats)
    words = transformers.AutoTokenizer.from_pretrained(model)
    timed = (
        row["prompt"] + side
        for row in in_order(rows)[WARM_UP * options.batch :]
        for name, side in row.items()
        if name != "prompt"
    )
    tokens = sum(len(words.apply_chat_template(turns)["input_ids"]) for turns in timed)
    contenders = {"ours": ours}
    if find_spec("trl"):
        contenders |= {"trl": partial(trls, False)} if kind == "dpo" or options.padded else {}
        contenders |= {} if kind == "dpo" else {"trl without padding": partial(trls, True)}
    found = {name: [] for name in contenders}
    for _ in range(options.rounds):
        for name, contender in contenders.items():
            with tempfile.TemporaryDirectory() as work:
                found[name].append(spawn(partial(contender, kind, model, rows, options.batch, Path(work)), 1))
    return {
        name: {
            "tokens_per_second": round(tokens / median(one for one, _ in own)),
            "peak_mb": round(max(one for _, one in own) / 1e6),
        }
        for name, own in found.items()
    }


def digests(model, data, layouts, work):
    def digest(strategy):
        settings = (
            f"model.name={model}",
            f"data.source={data}",
            f"backend.strategy={strategy}",
            f"run.dir={work / strategy}",
        )
        return trainer.fit("sft", "backend/exact", settings, "train.steps=3", "log.report=false").summary[
            "weights_sha256"
        ]

    found = {"auto": spawn(partial(digest, "auto"), 1)}
    found |= spawn(lambda: {one: digest(one) for one in layouts}, min(2, torch.cuda.device_count()) or 2)
    return {"digests": found, "are_the_same": len(set(found.values())) == 1}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="sft,lora,exact,dpo")
    parser.add_argument("--model")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--small", action="store_true", help="a short form, with a tiny model")
    parser.add_argument("--padded", action="store_true", help="also time TRL's SFT with padding")
    for name, default in (("rounds", 2), ("steps", 8), ("batch", 16)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options, found = parser.parse_args(), {}
    os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_TELEMETRY="1")
    with tempfile.TemporaryDirectory() as folder:
        work, count = Path(folder), (options.steps + WARM_UP) * options.batch
        model = options.model or write_model(work / "model", *((64, 2, 512) if options.small else (1024, 24, 49152)))
        data = options.data or write_chats(work / "chats.jsonl", max(LEAST_ROWS, count), 10 if options.small else 250)
        for kind in options.only.split(","):
            layouts = ["fsdp"] if options.small else ["ddp", "zero2", "zero3", "fsdp"]
            if kind == "exact":
                found[kind] = digests(model, data, layouts, work)
            elif kind == "profile":
                rows = rows_for("sft", conversations(data)[:count])
                found[kind] = spawn(partial(profiled, model, rows, options.batch, work), 1)
            else:
                found[kind] = compared(kind, model, conversations(data)[:count], options)
            print(kind, found[kind], file=sys.stderr, flush=True)
    print(json.dumps(found))
    sys.exit(not found.get("exact", {}).get("are_the_same", True))


if __name__ == "__main__":
    main()
