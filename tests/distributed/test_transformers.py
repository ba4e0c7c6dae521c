"""Hugging Face's models and data as they come, and the examples on tiny models."""

import os
import signal
from pathlib import Path
from types import SimpleNamespace

import datasets
import peft
import pytest
import torch
import torchmetrics
import transformers

import trainer
from support import language
from support.groups import in_group
from support.processes import started, wait_until
from support.runs import ROOT, command, difference, rows, saved_steps, summary, weights

CONFIG = {
    "optim": {"name": "adamw", "lr": 0.01, "eps": 1e-5},
    "train": {"steps": 3, "batch_size": 8, "micro_batch_size": 2},
    "backend": {"device": "cpu"},
    "log.report": False,
    "eval.every_steps": 3,
}
TRAIN = datasets.Dataset.from_list([row | {"text": "unused"} for row in language.rows(32)])


def fit(*overrides, **objects):
    return trainer.fit(CONFIG, *overrides, **{"train_data": TRAIN, "collate": language.causal_collator()} | objects)


def adapted(folder, **options):
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    root = tmp_path_factory.mktemp("tiny")
    for name, model in (("gpt2", language.gpt2(dropout=0.1)), ("bert", language.bert("Model"))):
        model.save_pretrained(root / name)
        language.tokenizer().save_pretrained(root / name)
    return root


@pytest.mark.parametrize("strategy", ["zero2", "zero3", "fsdp"])
def test_from_pretrained_reads_what_the_result_saves(strategy):
    def work():
        result = fit(f"backend/{strategy}", "backend.activation_checkpointing=true", model=language.gpt2(dropout=0.1))
        result.model.save_pretrained(f"saved-{os.environ['RANK']}")
        return result.dir

    folder, alone = in_group(2, work), fit(model=language.gpt2(dropout=0.1))
    loaded = transformers.AutoModelForCausalLM.from_pretrained("saved-0")
    assert difference(loaded.state_dict(), alone.model.state_dict()) < 1e-5
    assert loaded.lm_head.weight is loaded.transformer.wte.weight and "lm_head.weight" not in weights(folder)
    assert difference(trainer.load(folder, model=language.gpt2()).model.state_dict(), loaded.state_dict()) == 0


def test_the_log_counts_samples_and_real_tokens(messages):
    result = fit("train.steps=4", model=language.gpt2())
    tokens = sum(map(len, TRAIN["input_ids"]))
    assert result.summary["tokens_per_second"] / result.summary["samples_per_second"] == pytest.approx(tokens / 32)
    assert "images" not in str(rows(result.dir)) and "tokens/s" in messages.text
    assert "which are left out: text." in messages.text


def test_a_peft_model_trains_with_its_dropout_and_gradient_checkpointing(tiny):
    model, calls = adapted(tiny / "gpt2"), []
    model.gradient_checkpointing_enable()
    block = model.get_base_model().transformer.h[1]
    block.ln_1.register_forward_hook(lambda *_: calls.append(block.mlp.dropout.training))
    fit("train.steps=1", model=model, callbacks=[SimpleNamespace(on_start=lambda _: calls.clear())])
    assert calls.count(True) == 2 * 4 and not block.training


@pytest.mark.parametrize("strategy", ["ddp", "zero2", "zero3", "fsdp"])
def test_a_frozen_base_stays_in_bf16(tiny, strategy):
    def train(*settings):
        return fit(*settings, model=adapted(tiny / "gpt2", dtype=torch.bfloat16)).dir

    alone, start = weights(train("optim.eps=1e-2")), adapted(tiny / "gpt2", dtype=torch.bfloat16).state_dict()
    found = weights(in_group(2, lambda: train("optim.eps=1e-2", f"backend/{strategy}")))
    assert difference(alone, found) < 1e-3
    for name, value in found.items():
        assert value.dtype == start[name].dtype and torch.equal(value, start[name]) != ("lora_" in name), name


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_generate_in_an_evaluation_finishes_on_uneven_shares(strategy):
    def train(*settings):
        model = language.gpt2()

        def continued(_outputs, labels):
            starts = [row[row >= 0][None] for row in labels]
            return torch.tensor([model.generate(start, max_new_tokens=start.numel())[0, -1] for start in starts])

        metrics = {"last": continued, "ppl": torchmetrics.text.Perplexity()}
        return fit(
            *settings, "backend.timeout_seconds=60", model=model, val_data=language.rows(5, seed=1), metrics=metrics
        ).summary

    found, alone = in_group(2, lambda: train(f"backend/{strategy}")), train()
    assert found["val_last"] == alone["val_last"] and found["val_ppl"] == pytest.approx(alone["val_perplexity"], 1e-5)


SMALL = {
    "causal_lm": ["task.args.width=16", "task.args.length=24"],
    "lora": ["task.args.model={}/gpt2", "task.args.length=16"],
    "text_classification": ["task.args.model={}/bert", "task.args.length=8"],
    "segmentation": ["task.args.width=8", "task.args.samples=32"],
    "detection": ["task.args.width=8", "task.args.samples=32"],
}


@pytest.mark.parametrize("name", SMALL)
def test_each_example_runs_and_learns(tiny, monkeypatch, name):
    monkeypatch.syspath_prepend(ROOT)
    settings = [word.format(tiny) for word in SMALL[name]]
    short = ["train.steps=12", "eval.every_steps=12", "log.every_steps=4", "log.report=false"]
    short += [] if name == "detection" else ["optim.lr=0.01"]
    result = trainer.fit(ROOT / f"examples/{name}.yaml", settings, short)
    assert rows(result.dir)[-1]["train/loss"] < rows(result.dir)[0]["train/loss"] and result.summary["best"]


@pytest.mark.slow
def test_the_lora_example_is_killed_under_zero3_and_finishes_under_fsdp(tiny, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}:{os.environ['PYTHONPATH']}")
    words = [ROOT / "examples/lora.yaml", f"task.args.model={tiny}/gpt2", "train.steps=60", "train.micro_batch_size=8"]
    words += ["optim.eps=1e-4", "checkpoint.every_steps=5", "backend.precision=fp32"]
    Path("examples").symlink_to(ROOT / "examples")
    with started(*words, "run.dir=run", "backend/zero3", "backend.processes=2", start_new_session=True) as process:
        wait_until(lambda: saved_steps("run"))
        os.killpg(process.pid, signal.SIGKILL)
    done = command("train", *words, "run.dir=run", "backend/fsdp", "backend.processes=2")
    assert "Resuming from step" in done.stderr and summary("run")["strategy"] == "fsdp"
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained("runs/adapter")
    assert difference(loaded.state_dict(), trainer.fit(words, "run.dir=whole").model.state_dict()) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("counted", [False, True])
def test_verify_finds_a_loss_whose_count_is_unknown(counted):
    Path("own.py").write_text("""if True:
        import torch

        def task(counted):
            targets = torch.rand(16, 9).where(torch.rand(16, 9) < torch.rand(16, 1) + 0.3, -1)
            return {
                "model": torch.nn.Linear(3, 9),
                "train_data": torch.utils.data.TensorDataset(torch.randn(16, 3), targets),
                "loss": lambda outputs, targets: (outputs - targets)[targets >= 0.3].square().mean(),
                "count": (lambda targets: (targets >= 0.3).sum()) if counted else None,
            }
    """)
    settings = ["task.factory=own:task", f"task.args.counted={counted}", "train.batch_size=8"]
    done = command("verify", *settings, "--backends=ddp", "--json")
    assert done.returncode == (0 if counted else 2), done.stderr
    assert ("is not the mean of its parts" in done.stderr) != counted
    assert command("profile", *settings, "--steps=1").returncode == 0
