"""`backend.exact`: the same bits on every backend and number of processes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchmetrics import MeanSquaredError

import trainer
from support import language
from support.groups import in_group
from support.runs import Run, Runs, command, config_for, cut_at, difference, quick_where, summary, untimed_rows
from trainer.backend.exact.norm import exact_norm
from trainer.config.plan import make_plan
from trainer.distributed.world import alone

BASE = ["backend/exact", "optim.clip_norm=0.2", "ema.decay=0.8", "train.steps=4", "checkpoint.every_steps=2"]
BASE += ["log.every_steps=1", "eval.every_steps=4", "log.report=false"]
ADAMW = ["optim.name=adamw", "optim.lr=0.003"]
RECIPES = {
    "awkward": ["model.args.awkward=true", "augment.mixup=0.4", *ADAMW],
    "resnet": ["model.name=resnet18", "augment.mixup=0.4", "optim.lr=0.01", "train.steps=2"],
    "tangled": ["model.name=support.nets:Tangled", "optim.lr=0.02", "optim.nesterov=true", "train.steps=2"],
    "bf16": ["model.args.awkward=true", "backend/bf16", "optim.name=rmsprop", "optim.lr=0.001", "optim.momentum=0.5"],
    "skipping": ["model.name=support.nets:Skipping", "optim.name=lamb", "optim.lr=0.01"],
    "muon": ["model.args.awkward=true", "optim.name=timm/muon", "optim.lr=0.01"],
    "lamb": ["model.args.awkward=true", "optim.name=lamb", "optim.lr=0.01", "optim.args.max_grad_norm=0.1"],
}
BACKENDS = ["ddp", "zero1", "zero2", "zero3", "fsdp"]
QUICK = [("awkward", backend, processes) for backend in BACKENDS for processes in (2, 3)]
QUICK += [("bf16", "zero3", 2), ("bf16", "fsdp", 3), ("skipping", "ddp", 3), ("tangled", "fsdp", 2)]
QUICK += [("muon", "zero3", 3), ("muon", "fsdp", 2), ("muon", "zero1", 2), ("lamb", "zero2", 3), ("lamb", "fsdp", 3)]
EVERY = [(recipe, backend, 3) for recipe in list(RECIPES)[:4] for backend in BACKENDS]
CASES = quick_where(lambda recipe, _, processes: (recipe == "awkward") != (processes == 2), QUICK) + [
    pytest.param(*case, marks=pytest.mark.slow) for case in EVERY if case not in QUICK
]


@pytest.fixture(scope="module")
def root(tmp_path_factory, pictures):
    runs = {recipe: Run(1, settings) for recipe, settings in RECIPES.items()}
    runs |= {f"{r}-{b}-{n}": Run(n, [RECIPES[r], f"backend/{b}"]) for r, b, n in (*QUICK, *EVERY)}
    awkward = RECIPES["awkward"]
    runs |= {
        "recomputed": Run(2, [awkward, "backend/zero3", "backend.activation_checkpointing=true"]),
        "workers": Run(1, [awkward, "data.workers=2", "data.resident_mb=0"]),
        "hybrid": Run(4, [awkward, "backend/fsdp", "backend.shard_size=2"]),
        "zero3-then-fsdp": Run(2, [awkward, "backend/fsdp"], ("awkward-zero3-3", 2)),
        "fsdp-then-zero1": Run(3, [awkward, "backend/zero1"], ("awkward-fsdp-2", 2)),
        "zero2-then-single": Run(1, awkward, ("awkward-zero2-2", 2)),
        "ordinary": Run(1, [awkward, "backend.exact=false", "optim.eps=1e-5"]),
        "ordinary-zero2": Run(3, [awkward, "backend.exact=false", "optim.eps=1e-5", "backend/zero2"]),
        "calm": Run(1, [awkward, "optim.eps=1e-5"]),
    }
    return Runs(tmp_path_factory.mktemp("exact"), [config_for(pictures), BASE], runs)


def everything(folder):
    """The bytes of the weights, their average and the optimizer's state, and each logged figure."""
    files = [
        *Path(folder).glob("model*.safetensors"),
        *max(Path(folder).glob("checkpoints/step-*")).glob("optimizer-*"),
    ]
    tensors = {f"{file.name[:9]}/{name}": value for file in files for name, value in load_file(file).items()}
    return {name: value.numpy().tobytes() for name, value in tensors.items()}, untimed_rows(folder)


def assert_identical(first, second):
    (tensors, logged), (expected, expected_rows) = everything(second), everything(first)
    assert [name for name in expected | tensors if tensors.get(name) != expected.get(name)] == []
    assert logged == expected_rows and summary(first)["weights_sha256"] == summary(second)["weights_sha256"]


@pytest.mark.parametrize(("recipe", "backend", "processes"), CASES)
def test_every_layout_has_the_bits_of_one_process(root, recipe, backend, processes):
    assert_identical(root / recipe, folder := root / f"{recipe}-{backend}-{processes}")
    assert (summary(folder)["strategy"], summary(folder)["processes"]) == (backend, processes)


@pytest.mark.parametrize(
    "name", ["recomputed", "workers", "hybrid", "zero3-then-fsdp", "fsdp-then-zero1", "zero2-then-single"]
)
@pytest.mark.slow
def test_neither_a_resume_nor_a_setting_for_speed_changes_a_bit(root, name):
    assert_identical(root / "awkward", root / name)


def test_without_the_mode_the_bits_differ_and_with_it_the_run_is_the_ordinary_one(root):
    assert summary(root / "ordinary")["weights_sha256"] != summary(root / "ordinary-zero2")["weights_sha256"]
    assert difference(root / "ordinary", root / "calm") < 1e-5
    calm = [{key: value for key, value in row.items() if key != "digest"} for row in untimed_rows(root / "calm")]
    assert calm == [pytest.approx(row, abs=1e-5) for row in untimed_rows(root / "ordinary")]


class Encoder(nn.Module):
    """torch's attention takes another path if its three inputs are one object."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(language.VOCABULARY, 18), nn.Linear(18, language.VOCABULARY)
        self.layer = nn.TransformerEncoderLayer(18, 2, 21, batch_first=True)

    def forward(self, input_ids, attention_mask):
        return self.head(self.layer(self.embed(input_ids), src_key_padding_mask=attention_mask == 0)).transpose(1, 2)


class ErrorOfScores(MeanSquaredError):
    def update(self, scores, labels):
        super().update(scores.flatten(), torch.zeros(scores.numel()))


MODELS = {"gpt2": lambda: language.gpt2(0.1), "bert": lambda: language.bert("ForMaskedLM", 0.1), "torch": Encoder}


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.slow
def test_a_transformer_on_unequal_token_counts(kind):
    def train(*layout):
        torch.manual_seed(0)
        data = {"train_data": language.rows(40), "val_data": language.rows(9, seed=1)}
        settings = [BASE, ADAMW, "train.batch_size=10", "train.micro_batch_size=2", "backend.device=cpu", *layout]
        return trainer.fit(
            settings, model=MODELS[kind](), collate=language.causal_collator(), metrics={"e": ErrorOfScores()}, **data
        ).dir

    reference = train()
    for backend, processes in (("zero2", 2), ("zero3", 3), ("fsdp", 2)):
        assert_identical(reference, in_group(processes, lambda: train(f"backend/{backend}")))  # noqa: B023


@pytest.mark.parametrize("size", [1e-15, 1e-3, 1e15])
def test_the_norm_is_that_of_float64_whatever_the_order(size):
    values = size * torch.randn(300_001, generator=torch.Generator().manual_seed(0)) ** 3
    norms = [
        exact_norm({"a": each, "b": torch.zeros(3)}, {"a": len(each), "b": 3, "c": 1}, alone())
        for each in (values, values.flip(0))
    ]
    assert norms[0] == norms[1] and norms[0].item() == pytest.approx(values.double().norm().item(), rel=1e-6, abs=0)
    assert exact_norm({"a": torch.tensor([1, torch.nan])}, {"a": 2}, alone()).isinf()


def test_an_automatic_micro_batch_does_not_follow_the_layout():
    config = trainer.load_config("backend/exact", "train.batch_size=96")
    assert {make_plan(config, 999, processes).micro_batch_size for processes in (1, 2, 5, 128)} == {12}


def test_a_resume_says_what_has_changed(root, pictures, messages):
    settings = [config_for(pictures), BASE, RECIPES["awkward"], "run.dir=run"]
    cut_at(2, root / "awkward", "run")
    trainer.fit(settings, "backend.threads=2")
    assert "these have changed: threads 1 -> 2." in messages.text


@pytest.mark.parametrize(
    "setting", ["backend.precision=fp16", "backend.compile=true", "backend.reduce_dtype=bf16", "optim.args.fused=true"]
)
def test_what_cannot_be_exact_is_refused_by_name(pictures, setting):
    with pytest.raises(trainer.UserError, match=f"exact cannot go with .*{setting.partition('=')[0].split('.')[-1]}"):
        trainer.fit(config_for(pictures), "backend/exact", setting)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["Net", "RankDependent"])
def test_verify_compares_digests_and_names_the_first_difference(pictures, model):
    Path("own.yaml").write_text(json.dumps(config_for(pictures)))
    done = command(
        "verify", "own.yaml", "backend/exact", f"model.name=support.nets:{model}", "--backends=zero3", "--json"
    )
    single, sharded = json.loads(done.stdout)["layouts"]
    assert (single["weights_sha256"] == sharded["weights_sha256"]) == (model == "Net") == (done.returncode == 0)
    assert model == "Net" or "first after step 1, in features.0.weight" in sharded["reason"]
