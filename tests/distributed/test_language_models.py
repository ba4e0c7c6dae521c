"""SFT and DPO against plain loops that tokenize and mask by themselves, on every backend."""

from copy import deepcopy
from functools import cache
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from torch.nn import functional

import trainer
from support import text
from support.groups import in_group
from support.runs import cut_at, difference, quick_where, rows, summary, weights
from trainer.data.sampler import ShuffledSampler
from trainer.utils.seeding import Stream, derive, seed_globals

STEPS, BATCH, LR = 3, 8, 0.05
DATA = {"sft": text.conversations(STEPS * BATCH), "dpo": text.pairs(STEPS * BATCH)}
LAYOUTS = {"single": 1, "ddp": 2, "zero1": 2, "zero2": 2, "zero3": 2, "fsdp": 2}
WORDS = text.tokenizer()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("text")
    text.checkpoint(folder / "tiny", tie_word_embeddings=True)
    for recipe, own in DATA.items():
        text.write_rows(folder / f"{recipe}.jsonl", own)
        text.write_rows(folder / f"{recipe}-val.jsonl", own[:5])
    return folder


def run(root, recipe, layout, *settings, processes=None, name="run"):
    config = {
        "model": {"name": str(root / "tiny")},
        "data": {
            "source": str(root / f"{recipe.split()[0]}.jsonl"),
            "val": str(root / f"{recipe.split()[0]}-val.jsonl"),
        },
        "optim": {"name": "sgd", "lr": LR, "momentum": 0.9, "clip_norm": None},
        "schedule": {"name": "constant", "warmup_steps": 0},
        "train": {"steps": STEPS, "batch_size": BATCH},
        "backend": {"strategy": "auto" if layout == "single" else layout, "precision": "fp32", "device": "cpu"},
        "log": {"every_steps": 1, "report": False},
        "run": {"dir": str(Path(name).absolute())},
    }

    def work():
        with patch("trainer.text.tasks._NEW_TOKENS", 8):  # of the report's answers. Each gathers sharded weights anew
            return trainer.fit(recipe.split(), config, *settings).dir

    return in_group(processes or LAYOUTS[layout], work)


def log_probability(model, turns, first=0):
    ids, labels = text.by_hand(WORDS, turns, first)
    return -functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum"), (
        labels != -100
    ).sum()


def plain_loss(recipe, model, reference, batch):
    if recipe == "sft":
        totals, counts = zip(*(log_probability(model, row["messages"]) for row in batch), strict=True)
        return -sum(totals) / sum(counts)

    def reward(row, side):
        own, theirs = (
            log_probability(one, row["prompt"] + row[side], len(row["prompt"]))[0] for one in (model, reference)
        )
        return 0.1 * (own - theirs.detach())

    return -functional.logsigmoid(
        torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in batch])
    ).mean()


def batches(recipe):
    return [
        [DATA[recipe][at] for at in own] for own in ShuffledSampler(0, STEPS * BATCH).epoch_order(0).reshape(STEPS, -1)
    ]


@cache
def plain_loop(root, recipe):
    """Returns the trained weights, each step's loss, and the validation loss."""
    kind, model = recipe.split()[0], transformers.AutoModelForCausalLM.from_pretrained(root / "tiny")
    reference = deepcopy(model)
    if "lora" in recipe:
        seed_globals(derive(0, Stream.WEIGHTS))
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    trained = {name: one for name, one in model.named_parameters() if one.requires_grad}
    optimizer, losses = torch.optim.SGD(trained.values(), LR, 0.9), []
    for batch in batches(kind):
        optimizer.zero_grad()
        (loss := plain_loss(kind, model, reference, batch)).backward()
        optimizer.step()
        losses.append(loss.item())
    return (
        {name: one.detach() for name, one in trained.items()},
        losses,
        plain_loss(kind, model, reference, DATA[kind][:5]).item(),
    )


RECIPES = ["sft", "dpo", "sft lora", "dpo lora"]
MATRIX = [
    (recipe, layout, micro)
    for recipe in RECIPES
    for layout in LAYOUTS
    for micro in ((1, 2, 4) if " " not in recipe else (2,))
]
QUICK = {
    ("sft", "single", 4),
    ("sft", "zero3", 1),
    ("dpo", "fsdp", 2),
    ("dpo lora", "zero3", 2),
    ("sft lora", "fsdp", 2),
}


@pytest.mark.parametrize(("recipe", "layout", "micro"), quick_where(lambda *case: case in QUICK, MATRIX))
def test_three_steps_are_those_of_a_plain_loop(root, recipe, layout, micro):
    folder, (expected, losses, val_loss) = (
        run(root, recipe, layout, f"train.micro_batch_size={micro}"),
        plain_loop(root, recipe),
    )
    assert difference(folder, expected) < 2e-6
    assert [row["train/loss"] for row in rows(folder)] == pytest.approx(losses, abs=1e-5)
    assert summary(folder)["val_loss"] == pytest.approx(val_loss, abs=1e-5)


EXACT = ["backend.exact=true", "optim.name=adamw", "optim.lr=0.01", "optim.clip_norm=1", "checkpoint.every_steps=1"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("sft", []),
        ("dpo", []),
        ("sft lora", ["lora.dropout=0.1", "train.batch_tokens=200"]),
        ("dpo lora", ["backend.precision=bf16"]),
    ],
)
def test_exact_gives_one_digest_on_every_backend_and_after_a_resume_on_another(root, recipe, settings):
    folders = [run(root, recipe, layout, *EXACT, *settings, name=layout) for layout in LAYOUTS]
    folders.append(run(root, recipe, "fsdp", *EXACT, *settings, processes=3, name=cut_at(1, "zero3", "cut")))
    assert len({summary(folder)["weights_sha256"] for folder in folders}) == 1
    assert all(one.any() for one in weights(folders[0]).values())


@pytest.mark.parametrize(
    ("recipe", "layout"),
    quick_where(
        lambda *case: case == ("dpo lora", "zero3"), [("dpo", "fsdp"), ("dpo", "zero3"), ("dpo lora", "zero3")]
    ),
)
def test_the_references_scores_are_computed_once_and_are_in_the_checkpoint(root, recipe, layout, monkeypatch):
    from trainer.text.reference_scores import ReferenceScores
    from trainer.text.scoring import Scoring

    settings, passes, plain = (
        [*EXACT, "checkpoint.keep=9", "train.steps=6", "optim.eps=0.01"],
        [],
        Scoring._as_reference,
    )
    monkeypatch.setattr(Scoring, "_as_reference", lambda self: passes.append(self.training) or plain(self))
    one = run(root, recipe, "single", *settings, name="one")
    assert sum(passes) == STEPS * BATCH
    resumed = run(root, recipe, layout, *settings, name=cut_at(2, one, "cut"))
    assert summary(resumed)["weights_sha256"] == summary(one)["weights_sha256"]
    monkeypatch.setattr(ReferenceScores, "end_step", lambda *_: None)
    assert difference(one, run(root, recipe, "single", *settings, name="again")) < 1e-5


@pytest.mark.slow
def test_a_long_run_compiles_its_blocks_once_for_all_lengths(root, monkeypatch):
    from torch._dynamo.utils import counters

    class Graphs(list):
        def on_step(self, _run):
            self.append(counters["stats"]["unique_graphs"])

    own = "sft", "lora", f"model.name={root / 'tiny'}", f"data.source={root / 'sft.jsonl'}", "data.holdout=0"
    own += "train.steps=6", "train.batch_size=4", "optim.eps=0.01", "backend.precision=fp32", "backend.device=cpu"
    short, graphs = trainer.fit(own, "log.report=false"), Graphs([counters["stats"]["unique_graphs"]])
    monkeypatch.setattr("trainer.backend.compile._LEAST_FLOPS_A_CORE", 1)
    long = trainer.fit(own, "log.report=false", "run.dir=long", callbacks=[graphs])
    assert (short.config.backend.compile, long.config.backend.compile) == (False, True)
    assert graphs[0] < graphs[1] == graphs[-1] and difference(short.dir, long.dir) < 1e-6


@pytest.mark.parametrize(
    ("layout", "processes"), quick_where(lambda layout, _: layout == "ddp", [("ddp", 2), ("zero3", 3)])
)
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_steps_by_tokens_are_the_same_on_any_layout_even_with_fewer_rows_than_passes(root, recipe, layout, processes):
    one = run(root, recipe, "single", "train.batch_tokens=300", name="one")
    several = run(root, recipe, layout, "train.batch_tokens=300", processes=min(processes, 2))
    assert difference(one, several) < 2e-6 and "samples_per_second" not in summary(one)
    cut = run(
        root, recipe, "single", "train.batch_tokens=300", "train.micro_batch_size=1", "train.steps=12", name="cut"
    )
    assert difference(cut, run(root, recipe, "single", "train.batch_tokens=300", "train.steps=12", name="long")) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "layout"),
    quick_where(
        lambda *case: case == ("sft lora", "fsdp"), [(a, b) for a in ("sft lora", "dpo") for b in ("zero3", "fsdp")]
    ),
)
def test_the_reports_answers_are_those_of_one_process_and_leave_the_run_as_it_is(root, recipe, layout):
    one, sharded = (run(root, recipe, own, "log.report=true", name=own) for own in ("single", layout))
    assert Path(one, "val-answers.json").read_text() == Path(sharded, "val-answers.json").read_text()
    assert difference(sharded, plain_loop(root, recipe)[0]) < 2e-6


def test_a_classifier_with_dropout_is_the_same_on_two_processes_which_both_work(root, messages):
    text.encoder("bert"), text.write_rows("texts.jsonl", text.labelled(30))
    own = [f"model.name={Path('bert').absolute()}", f"data.source={Path('texts.jsonl').absolute()}", "data.val=null"]
    one, two = (run(root, "text-classification", layout, *own, name=layout) for layout in ("single", "ddp"))
    assert difference(one, two) < 2e-6
    assert in_group(2, lambda: _is_shared(own))


def _is_shared(settings):
    from trainer.distributed.world import join
    from trainer.engine.objects import UserObjects
    from trainer.engine.resolve import resolve_run

    config = trainer.load_config("text-classification", settings)
    return bool(resolve_run(config, UserObjects(), join(config.backend)).plan.sharing)


def _trls_losses(root, recipe):
    """TRL gets each step's rows in order, with the tokens and labels that were made by hand."""
    import datasets
    import trl

    own = [row for batch in batches(recipe) for row in batch]
    settings = {"per_device_train_batch_size": BATCH, "max_steps": STEPS, "logging_steps": 1, "max_grad_norm": 0}
    settings |= {
        "bf16": False,
        "use_cpu": True,
        "report_to": [],
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
    }
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "tiny")
    optimizer = torch.optim.SGD(model.parameters(), LR, 0.9)
    shared = {
        "processing_class": WORDS,
        "optimizers": (optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1)),
    }
    if recipe == "sft":
        data = [
            dict(
                zip(
                    ("input_ids", "labels"), (one.tolist() for one in text.by_hand(WORDS, row["messages"])), strict=True
                )
            )
            for row in own
        ]
        theirs = trl.SFTTrainer(
            model, trl.SFTConfig("trl", **settings), train_dataset=datasets.Dataset.from_list(data), **shared
        )
    else:
        # As texts, since TRL would also train the line break after a conversation's last turn.
        data = [
            {"prompt": WORDS.apply_chat_template(row["prompt"], add_generation_prompt=True, tokenize=False)}
            | {side: row[side][0]["content"] for side in ("chosen", "rejected")}
            for row in own
        ]
        theirs = trl.DPOTrainer(
            model,
            deepcopy(model),
            trl.DPOConfig("trl", **settings),
            train_dataset=datasets.Dataset.from_list(data),
            **shared,
        )
    theirs.train()
    return [row["loss"] for row in theirs.state.log_history if "loss" in row]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_the_losses_are_trls(root, recipe):
    from accelerate.state import AcceleratorState

    try:
        theirs = _trls_losses(root, recipe)
    finally:
        AcceleratorState._reset_state(True)
    assert [row["train/loss"] for row in rows(run(root, recipe, "single"))] == pytest.approx(theirs, abs=1e-5)
