"""A step's gradient is the whole batch's, whatever the loss is a mean of. The reference is a plain loop."""

import math
import sys
from functools import cache, partial

import pytest
import torch
import transformers
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch import nn
from torch.nn import functional
from torch.utils.data import default_collate

import trainer
from support import language
from support.groups import in_group
from support.runs import ROOT, difference, rows

sys.path.append(str(ROOT))
BATCH, STEPS, RATE = 8, 5, 0.05
CONFIG = {
    "optim": {"lr": RATE, "momentum": 0.9, "clip_norm": 1.5},
    "schedule.name": "constant",
    "train": {"steps": STEPS, "batch_size": BATCH},
    "backend": {"precision": "fp32", "device": "cpu"},
    "log": {"every_steps": 1, "report": False},
    "eval.every_steps": STEPS,
}


def text(model, labels=None, collate=None):
    collate = collate or transformers.DataCollatorForSeq2Seq(language.tokenizer())
    return {
        "model": model,
        "train_data": language.rows(BATCH, labels),
        "val_data": language.rows(7, labels, 1),
        "collate": collate,
    }


def lora():
    settings = LoraConfig(task_type="CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
    return text(get_peft_model(language.gpt2(), settings), collate=language.causal_collator())


def prompt():
    model = get_peft_model(language.gpt2(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    model.prompt_encoder["default"].embedding.weight.data.mul_(0.02)  # the size of the model's own embeddings
    return text(model, collate=language.causal_collator())


def example(name, **sizes):
    torch.manual_seed(0)
    objects = __import__(f"examples.{name}", fromlist=["task"]).task(width=8, samples=BATCH * 3, **sizes)
    return objects | {"train_data": objects["train_data"][:BATCH], "metrics": None}


def pixels(**objects):
    made = example("segmentation")
    made["train_data"][3][1].fill_(255)  # at a micro-batch of 1, it has no term
    return made | objects


def masked_mean(outputs, targets):
    errors = (outputs[:, 0] - targets % 3).square() * (targets != 255)
    return errors.sum() / (targets != 255).sum()


def with_the_usual_index():
    made = pixels(loss=None)
    return made | {
        key: [(x, y.masked_fill(y == 255, -100)) for x, y in made[key]] for key in ("train_data", "val_data")
    }


class GivingItsLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = language.gpt2()

    def forward(self, **batch):
        return {"loss": self.inner(**batch).loss}


KINDS = {
    "causal": lambda: text(language.gpt2(), collate=language.causal_collator()),
    "lora": lora,
    "sequence": lambda: text(
        language.bert("ForSequenceClassification", num_labels=3),
        lambda ids: ids[0] % 3,
        transformers.DataCollatorWithPadding(language.tokenizer()),
    ),
    "segmentation": pixels,
    "detection": partial(example, "detection"),
    "masked": lambda: text(language.bert("ForMaskedLM"), lambda ids: [i if i % 5 == 0 else -100 for i in ids]),
    "token": lambda: text(language.bert("ForTokenClassification", num_labels=3), lambda ids: [i % 3 for i in ids]),
    "seq2seq": lambda: text(language.t5(), lambda ids: ids[::2]),
    "prompt": prompt,
    "wrapped": lambda: text(GivingItsLoss(), collate=language.causal_collator()),
    "weighted": lambda: pixels(
        loss=partial(functional.cross_entropy, weight=torch.tensor([0.2, 1, 3]), ignore_index=255)
    ),
    "measured": lambda: pixels(loss=masked_mean),
    "built-in": with_the_usual_index,
    "counted": lambda: pixels(loss=masked_mean, count=lambda targets: (targets != 255).sum()),
}
EXAMPLES = list(KINDS)[:5]
LAYOUTS = ["ddp", "zero2", "zero3", "fsdp"]


def loss_of(objects, samples):
    batch, model = objects.get("collate", default_collate)(samples), objects["model"]
    if objects.get("loss") == "model":
        return sum(model(*batch).values())
    return (
        model(**batch)["loss"]
        if hasattr(batch, "keys")
        else (objects["loss"] or functional.cross_entropy)(model(batch[0]), batch[1])
    )


@cache
def plain_loop(kind):
    """The data is one batch, so its order does not matter."""
    objects, losses, norms = KINDS[kind](), [], []
    model = objects["model"].train()
    optimizer = torch.optim.SGD(model.parameters(), RATE, 0.9)
    for _ in range(STEPS):
        optimizer.zero_grad()
        (loss := loss_of(objects, objects["train_data"])).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.5).item())
        optimizer.step()
        losses.append(loss.item())
    model.eval()
    return (
        model.state_dict(),
        losses,
        norms,
        None if kind == "detection" else loss_of(objects, objects["val_data"]).item(),
    )


def check(kind, micro, layout):
    def work():
        result = trainer.fit(CONFIG, f"train.micro_batch_size={micro}", f"backend.strategy={layout}", **KINDS[kind]())
        return result.model.state_dict(), rows(result.dir)

    state, logged = in_group(1 if layout == "auto" else 2, work)
    expected, losses, norms, val_loss = plain_loop(kind)
    assert difference(state, expected) < 1e-5 < difference(state, KINDS[kind]()["model"].state_dict()) / 100
    assert [row["train/loss"] for row in logged] == pytest.approx(losses, abs=1e-5)
    assert [row["grad_norm"] for row in logged] == pytest.approx(norms, rel=1e-4)
    assert logged[-1].get("val/loss") == pytest.approx(val_loss, abs=1e-5)
    assert ("val/perplexity" in logged[-1]) == (kind in ("causal", "lora", "masked", "seq2seq", "prompt", "wrapped"))
    assert "val/perplexity" not in logged[-1] or logged[-1]["val/perplexity"] == pytest.approx(math.exp(val_loss), 1e-5)


@pytest.mark.parametrize(("kind", "micro"), [*((kind, 1) for kind in KINDS), ("causal", 8)])
def test_on_one_process(kind, micro):
    check(kind, micro, "auto")


QUICK = [("causal", 1, "zero3"), ("lora", 2, "fsdp"), ("segmentation", 1, "zero2"), ("detection", 4, "ddp")]
EVERY = [(kind, micro, layout) for kind in EXAMPLES for micro in (1, 2, 4) for layout in ("auto", *LAYOUTS)]


@pytest.mark.parametrize(
    ("kind", "micro", "layout"),
    [pytest.param(*case, marks=() if case in QUICK else pytest.mark.slow) for case in EVERY],
)
def test_on_every_layout(kind, micro, layout):
    check(kind, micro, layout)


def test_the_causal_model_agrees_with_transformers_own_trainer():
    objects = KINDS["causal"]()
    objects["model"].loss_type = "ForCausalLM"  # GPT-2 names none, and the Trainer then counts each first token too
    settings = {"max_steps": STEPS, "per_device_train_batch_size": BATCH, "max_grad_norm": 1.5, "use_cpu": True}
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "lr_scheduler_type": "constant"}
    optimizer = torch.optim.SGD(objects["model"].parameters(), RATE, 0.9)
    transformers.Trainer(
        objects["model"],
        transformers.TrainingArguments("theirs", **settings, **quiet),
        objects["collate"],
        objects["train_data"],
        optimizers=(optimizer, None),
    ).train()
    ours = trainer.fit(CONFIG, "train.micro_batch_size=2", **KINDS["causal"]()).model
    assert difference(ours.state_dict(), objects["model"].state_dict()) < 1e-5


def test_a_step_with_no_term_at_all_changes_nothing_and_logs_no_loss_and_a_run_of_those_fails():
    objects = text(language.gpt2(), lambda ids: [-100] * len(ids)) | {"val_data": None}
    with pytest.raises(trainer.RunError, match="nothing was trained"):
        trainer.fit(CONFIG, "train.micro_batch_size=2", "run.dir=run", **objects)
    assert difference(objects["model"].state_dict(), language.gpt2().state_dict()) == 0
    assert rows("run")[-1]["train/loss"] is None


def test_torchs_loss_takes_the_logits_of_a_transformer():
    own, given = (trainer.fit(CONFIG, **KINDS["sequence"](), loss=loss).dir for loss in (None, nn.CrossEntropyLoss()))
    assert difference(own, given) < 1e-6
