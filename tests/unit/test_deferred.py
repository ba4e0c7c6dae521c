"""Models that are built without storage, against those that transformers loads whole."""

import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from support import text
from support.runs import answer, difference
from trainer import UserError
from trainer.checkpoint import tensor_files
from trainer.checkpoint.pretrained import find_checkpoint
from trainer.models.placeholders import is_placeholder, load_all
from trainer.models.state import weights_sha256
from trainer.text.checkpoints import describe
from trainer.text.encoding import Encoder
from trainer.text.models import built

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
load = transformers.AutoModelForCausalLM.from_pretrained


def deferred_model(folder, with_weights=True, **settings):
    checkpoint = find_checkpoint(folder, None, with_weights)
    return built(Encoder(describe(checkpoint, {}), None, 64, "auto"), checkpoint if with_weights else None, **settings)[
        0
    ]


def _in_several_files(folder):
    model = load(text.checkpoint(folder))
    Path(folder, "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="10KB")


def _pickled(folder):
    torch.save(load_file(path := Path(text.checkpoint(folder), "model.safetensors")), Path(folder, "pytorch_model.bin"))
    path.unlink()


def _without_the_prefix(folder):
    path = Path(text.checkpoint(folder, "GPT2", "LMHeadModel"), "model.safetensors")
    save_file({name.removeprefix("transformer."): one.clone() for name, one in load_file(path).items()}, path)


CHECKPOINTS = {
    "tied in bf16": lambda folder: text.checkpoint(folder, "Gemma", dtype=torch.bfloat16, hidden_size=24),
    "experts, which are stored apart": lambda folder: text.checkpoint(folder, "Mixtral", **EXPERTS),
    "several files": _in_several_files,
    "earlier names": _without_the_prefix,
    "a pickle": _pickled,
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_model_holds_no_matrix_until_it_reads_those_that_transformers_would(kind):
    CHECKPOINTS[kind]("tiny")
    ours, theirs = deferred_model("tiny"), load("tiny", dtype=torch.float32)
    assert kind == "a pickle" or all(is_placeholder(one) for one in ours.parameters() if one.ndim > 1)
    assert difference(load_all(ours).state_dict(), theirs.state_dict()) == 0
    assert len(list(ours.parameters())) == len(list(theirs.parameters()))
    assert all(a.equal(b) for a, b in zip(ours.buffers(), theirs.buffers(), strict=True))


@pytest.mark.parametrize("kind", ["Llama", "GPT2", "Mixtral"])
def test_from_a_config_each_matrix_is_drawn_as_transformers_draws_it_and_the_same_in_any_order(kind):
    text.checkpoint(
        "tiny", kind, "LMHeadModel" if kind == "GPT2" else "ForCausalLM", hidden_size=64, intermediate_size=64
    )
    ours = deferred_model("tiny", with_weights=False)
    parts = {
        name: one.recipe.part(3, 50).clone() for name, one in reversed(list(ours.named_parameters())) if one.ndim > 1
    }
    theirs = dict(transformers.AutoModelForCausalLM.from_config(ours.config).named_parameters())
    for name, one in load_all(ours).named_parameters():
        assert one.std().item() == pytest.approx(theirs[name].std().item(), rel=0.2, abs=1e-9), name
        assert name not in parts or parts[name].equal(one.flatten()[3:53])
        assert (one == 0).sum() == (theirs[name] == 0).sum()  # such as the padding's row
    assert len({one.sum().item() for one in parts.values()}) == len(parts)


def test_a_file_that_changes_before_it_is_read_is_refused():
    model = deferred_model(text.checkpoint("tiny"))
    os.utime("tiny/model.safetensors", (0, 0))
    with pytest.raises(UserError, match="has changed or gone"):
        load_all(model)
    os.truncate("tiny/model.safetensors", 5000)
    with pytest.raises(UserError, match="cut short"):
        deferred_model("tiny")


def test_a_written_file_is_one_that_safetensors_reads():
    tensors = {
        "a": torch.ones(3, dtype=torch.bool),
        "b": torch.randn(3, 2).T,
        "c": torch.randn(3).bfloat16(),
        "d": torch.tensor(7),
        "e": torch.zeros(0, 2),
    }
    digest = tensor_files.write_file(Path("a.safetensors"), tensors, {"about": "caf\xe9"})
    read, (unread, metadata) = load_file("a.safetensors"), tensor_files.open_file(Path("a.safetensors"))
    assert all(read[name].equal(one) and read[name].dtype == one.dtype for name, one in tensors.items())
    assert (
        digest == weights_sha256(read) == weights_sha256(unread) == metadata["sha256"]
        and metadata["about"] == "caf\xe9"
    )


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("Mixtral", EXPERTS, []),
        ("Qwen2Moe", {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}, []),
        ("GPT2", {}, []),
        ("Llama", {"tie_word_embeddings": True}, ["lora.targets=[lm_head,q_proj]"]),
    ],
)
def test_a_merged_export_is_pefts_merge_under_the_names_of_its_base(kind, sizes, settings, monkeypatch):
    monkeypatch.setattr("trainer.text.writing._FILE_BYTES", 20_000)
    text.checkpoint("tiny", kind, "LMHeadModel" if kind == "GPT2" else "ForCausalLM", **sizes)
    named = "model.name=tiny", f"data.source={text.write_rows('a.jsonl', text.conversations(10))}", "run.dir=run"
    answer("train", "sft", "lora", *named, "train.steps=2", "optim.lr=0.02", "log.report=false", *settings)
    for out, more in (("adapter", []), ("merged", ["--merge"]), ("half", ["--merge", "--dtype", "bf16"])):
        answer("export", "run", "--format", "hf", "--out", out, "--json", *more)
    ids = torch.tensor([[5, 9, 2, 7]])
    expected = peft.PeftModel.from_pretrained(load("tiny"), "adapter")(ids).logits
    assert (
        (load("merged")(ids).logits - expected).abs().max() < 1e-5 < (load("tiny")(ids).logits - expected).abs().max()
    )
    written = {name for path in Path("merged").glob("*.safetensors") for name in load_file(path)}
    assert written - {"lm_head.weight"} == load_file("tiny/model.safetensors").keys() - {"lm_head.weight"}
    assert load("half").dtype == torch.bfloat16
