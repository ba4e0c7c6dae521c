"""What the recipes for text reach on real data, beside other loops, and what preparing the rows costs.

Usage: python benchmarks/text_quality.py DATA [--only gsm8k,banking77,shakespeare,preparing]

DATA has gsm8k/train.jsonl, banking77/{train,test}.csv and shakespeare/input.txt. The models are downloaded.
"""

import argparse
import csv
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

import trainer

CHAT, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "google/bert_uncased_L-2_H-128_A-2"


def command(*words):
    done = subprocess.run(
        [sys.executable, "-m", "trainer", *map(str, words)], stdout=subprocess.PIPE, text=True, check=True
    )
    return done.stdout


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def gsm8k(data, work):
    from huggingface_hub import snapshot_download

    source, run, out = f"data.source={data / 'gsm8k/train.jsonl'}", work / "run", work / "tuned"
    after = json.loads(
        command("train", "sft", "lora", f"model.name={CHAT}", source, "train.steps=20", f"run.dir={run}")
    )
    before = json.loads(command("eval", CHAT, source, "data.val=holdout", "data.holdout=0.05"))
    command("export", run, "--format", "hf", "--merge", "--out", out)
    model, words = (
        transformers.AutoModelForCausalLM.from_pretrained(out),
        transformers.AutoTokenizer.from_pretrained(out),
    )
    asked = [json.loads(line)["question"] for line in (data / "gsm8k/test.jsonl").read_text().splitlines()[:3]]
    same = []
    for question, ours in zip(
        asked, json.loads(command("predict", run, *asked, "--format", "json", "--max-new-tokens", 80)), strict=True
    ):
        inputs = words.apply_chat_template(
            [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
        )
        written = model.generate(**inputs, max_new_tokens=80)[0, inputs["input_ids"].shape[1] :]
        same.append(words.decode(written, skip_special_tokens=True) == ours["text"])
    base = Path(snapshot_download(CHAT, allow_patterns="model.safetensors"), "model.safetensors")
    losses = {
        "val_loss_before": before["val_loss"],
        "val_loss_after": after["val_loss"],
        "rows": [before["val_samples"], after["val_samples"]],
    }
    return losses | {"same_answers": same, "run_mb": size_of(run) / 1e6, "base_mb": base.stat().st_size / 1e6}


def banking77(data, work):
    """Both get the recipe's settings, with a batch of 32 and a rate at which so small an encoder converges."""
    settings = (
        "text-classification",
        f"model.name={ENCODER}",
        f"data.source={data / 'banking77'}",
        "eval.every_epochs=4",
    )
    settings += "train.batch_size=32", "optim.lr=1e-3", "train.epochs=4"
    ours, words = trainer.fit(settings, f"run.dir={work}"), transformers.AutoTokenizer.from_pretrained(ENCODER)
    classes, optim = ours.summary["classes"], ours.config.optim

    def rows(name):
        with (data / "banking77" / name).open(newline="") as file:
            return [
                words(row["text"].strip()) | {"label": classes.index(row["category"])} for row in csv.DictReader(file)
            ]

    arguments = transformers.TrainingArguments(
        str(work / "theirs"),
        per_device_train_batch_size=ours.config.train.batch_size,
        per_device_eval_batch_size=64,
        num_train_epochs=ours.config.train.epochs,
        learning_rate=optim.lr,
        weight_decay=optim.weight_decay,
        warmup_steps=math.ceil(ours.config.schedule.warmup_share * ours.summary["steps"]),
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    transformers.set_seed(0)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(ENCODER, num_labels=len(classes))
    theirs = transformers.Trainer(model, arguments, train_dataset=rows("train.csv"), processing_class=words)
    theirs.train()
    found = theirs.predict(rows("test.csv"))
    return {
        "top1": ours.summary["val_top1"],
        "trainers_top1": float((found.predictions.argmax(1) == found.label_ids).mean()),
    }


def shakespeare(data, work, length=128, batch=16, epochs=2):
    """A Llama of a million parameters, with a tokenizer of 1,024 tokens. The last tenth of the text validates."""
    text = (data / "shakespeare/input.txt").read_text()
    parts = {"train": text[: len(text) * 9 // 10], "val": text[len(text) * 9 // 10 :]}
    words = transformers.AutoTokenizer.from_pretrained(CHAT).train_new_from_iterator(
        [parts["train"]], 1024, show_progress=False
    )
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=len(words), max_position_embeddings=length, **sizes)
    for part in (words, config):
        part.save_pretrained(work / "model")
    for split, own in parts.items():
        (work / f"{split}.txt").write_text(own)
    named = f"model.name={work / 'model'}", f"data.source={work / 'train.txt'}", f"data.val={work / 'val.txt'}"
    ours = trainer.fit("pretrain", named, "model.pretrained=false", f"train.epochs={epochs}", f"run.dir={work / 'run'}")

    def blocks(own):
        ids = torch.tensor(words.backend_tokenizer.encode(own).ids)
        return ids[: len(ids) // length * length].view(-1, length)

    torch.manual_seed(0)
    model, (train, val) = transformers.LlamaForCausalLM(config), map(blocks, parts.values())
    decayed = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == is_matrix], "weight_decay": 0.1 * is_matrix}
        for is_matrix in (True, False)
    ]
    optimizer, steps = torch.optim.AdamW(decayed, ours.config.optim.lr), epochs * (len(train) // batch)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, math.ceil(0.05 * steps), steps)
    for _ in range(epochs):
        for rows in train[torch.randperm(len(train))][: len(train) // batch * batch].split(batch):
            model(rows, labels=rows).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step(), schedule.step(), optimizer.zero_grad()
    with torch.no_grad():
        theirs = sum(model.eval()(rows, labels=rows).loss.item() * len(rows) for rows in val.split(batch)) / len(val)
    return {"val_loss": ours.summary["val_loss"], "plain_loops_val_loss": theirs}


def preparing(data, work):
    """The time of `trainer data show` beyond that with a full cache, and the private memory of all its processes."""
    lines, found = (data / "gsm8k/train.jsonl").read_text().splitlines(), {}
    for count in (10_000, 100_000):
        with (source := work / f"{count}.jsonl").open("w") as file:
            file.writelines(
                lines[at % len(lines)].replace('"question": "', f'"question": "{at}. ') + "\n" for at in range(count)
            )
        words = ["-m", "trainer", "data", "show", "sft", f"data.source={source}", f"data.cache_dir={work / 'cache'}"]
        (cold, memory), (warm, _) = _watched(words), _watched(words)
        found[count] = {"seconds": cold - warm, "peak_mb": memory / 1e6}
    return found


def _private(pid):
    """Mapped files are left out, and a page that processes share counts once."""
    return 1024 * int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss_Anon:")[1].split()[0])


def _watched(words):
    began, peak, process = time.perf_counter(), 0, psutil.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
    while process.poll() is None:
        try:
            peak = max(peak, sum(_private(one.pid) for one in (process, *process.children())))
        except (psutil.Error, OSError, IndexError):
            continue
        time.sleep(0.5)
    assert process.returncode == 0
    return time.perf_counter() - began, peak


if __name__ == "__main__":
    trials = {one.__name__: one for one in (gsm8k, banking77, shakespeare, preparing)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", default=",".join(trials))
    options = parser.parse_args()
    os.environ.update(WANDB_MODE="disabled", HF_HUB_DISABLE_TELEMETRY="1")
    for name in options.only.split(","):
        with tempfile.TemporaryDirectory() as folder:
            print(json.dumps({name: trials[name](options.data, Path(folder))}), flush=True)
