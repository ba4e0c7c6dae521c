"""Packed rows and the fused head against a model's own forward pass, with real weights."""

from contextlib import nullcontext
from copy import deepcopy
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from support import text
from trainer import load_config
from trainer.backend.torch_flags import deterministic
from trainer.config.text import LoraConfig
from trainer.data import Batch
from trainer.distributed.world import alone
from trainer.engine.batch_size import kept_for_a_sample
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import resolve_run
from trainer.models.cheap_activations import remaking_cheap_activations
from trainer.models.placeholders import load_all
from trainer.text import attention, head, scoring
from trainer.text.models import with_adapter
from trainer.text.packing import Document
from trainer.text.scoring import Shortcuts
from trainer.text.shortcuts import proven_shortcuts

BOTH, HEAD = Shortcuts(True, True), Shortcuts(False, True)
NO_DROPOUT = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "Llama": ({"tie_word_embeddings": True}, BOTH),
    "Qwen2": ({"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}, BOTH),
    "Qwen3": ({}, BOTH),
    "Mistral": ({"sliding_window": 9}, BOTH),
    "Gemma2": (
        {
            "sliding_window": 9,
            "final_logit_softcapping": 0.5,
            "attn_logit_softcapping": 0.2,
            "query_pre_attn_scalar": 2,
        },
        BOTH,
    ),
    "Cohere": ({"logit_scale": 0.3}, BOTH),
    "Granite": ({"logits_scaling": 3.0}, BOTH),
    "Phi": ({}, BOTH),  # its head has a bias
    "GPT2": (NO_DROPOUT, BOTH),
    "Mixtral": (EXPERTS, BOTH),
    "Mamba": ({"state_size": 4}, HEAD),
    "Lfm2": ({"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}, HEAD),
}


def resolved(recipe, kind, *settings, **sizes):
    text.checkpoint("tiny", kind, "LMHeadModel" if kind == "GPT2" else "ForCausalLM", **sizes)
    text.write_rows("rows.jsonl", text.pairs(8))
    config = load_config(
        recipe, "model.name=tiny", "data.source=rows.jsonl", "data.holdout=0", "backend.precision=fp32", *settings
    )
    return resolve_run(config, UserObjects(), alone())


def own_scores(model, batch):
    """Each row goes through the model alone."""
    lengths = batch.inputs["attention_mask"].sum(1)
    rows = zip(batch.inputs["input_ids"], batch.targets, lengths, strict=True)
    return torch.stack(
        [
            -functional.cross_entropy(
                model(ids[None, :n], use_cache=False).logits[0, :-1], labels[1:n], reduction="sum"
            )
            for ids, labels, n in rows
        ]
    )


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
@pytest.mark.parametrize("kind", MODELS)
def test_the_scores_and_gradients_are_the_models_own(kind, recipe, monkeypatch):
    monkeypatch.setattr(head, "_SCORES_AT_A_TIME", 1)
    spec = resolved(recipe, kind, **MODELS[kind][0])
    task, batch = spec.task, spec.data.train.batch(torch.arange(8).numpy())
    assert task.model.shortcuts == MODELS[kind][1]
    load_all(task.model)
    plain = transformers.AutoModelForCausalLM.from_pretrained("tiny", attn_implementation="eager")
    found, expected = task.forward(lambda inputs: task.model(**inputs), batch)["scores"], own_scores(plain, batch)
    weights = torch.linspace(-1, 1, len(found)) if recipe == "dpo" else torch.ones(len(found))
    for scores in (found, expected):
        (scores @ weights / (batch.targets != -100).sum()).backward()
    assert found.tolist() == pytest.approx(expected.tolist(), rel=1e-5)
    theirs = dict(plain.named_parameters())
    assert max((one.grad - theirs[name].grad).abs().max() for name, one in spec.model.named_parameters()) < 1e-5


def test_a_pair_computes_its_prompt_once():
    spec = resolved("dpo", "Llama")
    batch, seen = spec.data.train.batch(torch.arange(1).numpy()), {}
    spec.task.forward(seen.update, batch)
    prompt = int((batch.targets[0] != -100).int().argmax())
    assert seen["input_ids"].numel() == batch.inputs["attention_mask"].sum() - prompt


def test_rows_compute_a_common_system_prompt_once_and_get_their_own_scores():
    spec, system = resolved("sft", "Mistral", sliding_window=9), {"role": "system", "content": "red green blue cat dog"}
    chats = [[system, *row["messages"]] for row in text.conversations(3)]
    rows = [text.by_hand(text.tokenizer(), turns) for turns in (*chats, chats[-1])]
    ids, labels = (pad_sequence(own, True, pad) for own, pad in zip(zip(*rows, strict=True), (-1, -100), strict=True))
    batch, seen = Batch({"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long()}, labels), {}
    spec.task.forward(seen.update, batch)
    assert seen["input_ids"].numel() < (ids[:3] >= 0).sum() - 2 * len(text.by_hand(text.tokenizer(), [system])[0])
    expected = own_scores(transformers.AutoModelForCausalLM.from_pretrained("tiny"), batch)
    assert load_all(spec.task.model)(**seen)["scores"].tolist() == pytest.approx(expected.tolist(), rel=1e-5)


@pytest.mark.parametrize("shared", [10, 150])
def test_a_row_with_a_shared_start_attends_as_a_whole_one_does_and_keeps_a_mask_only_if_that_is_smaller(shared):
    torch.manual_seed(0)
    query, key, value = given = [torch.randn(1, heads, 300, 4, requires_grad=True) for heads in (4, 2, 2)]
    kept, places = [], [*range(shared), *range(200, 300)]
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one.shape[-2:]) or one, lambda one: one):
        found = attention._one_by_one(*given, [Document(200), Document(100, 0, shared)], 0, None)[:, 200:]
    whole = query[:, :, places], key[:, :, places], value[:, :, places]
    expected = functional.scaled_dot_product_attention(*whole, is_causal=True, enable_gqa=True)[:, :, shared:]
    results = [(one, *torch.autograd.grad(one.square().sum(), given)) for one in (found, expected.transpose(1, 2))]
    torch.testing.assert_close(*results)
    assert ((100, len(places)) in kept) == (shared > 100)


def test_the_head_is_proven_whatever_new_memory_holds():
    with deterministic():  # which fills it with NaN
        assert resolved("sft", "Llama").task.model.shortcuts == BOTH


@pytest.mark.parametrize("kind", ["Qwen2", "GPT2"])
def test_an_adapter_computes_what_pefts_own_does(kind):
    text.checkpoint("tiny", kind, "LMHeadModel" if kind == "GPT2" else "ForCausalLM")
    base, ids = transformers.AutoModelForCausalLM.from_pretrained("tiny"), torch.randint(9, (2, 7))
    ours = with_adapter(deepcopy(base), LoraConfig(rank=4, alpha=12, dropout=0.2), (), False)
    theirs, found = peft.get_peft_model(base, deepcopy(ours.active_peft_config)).train(), []
    for model in (ours, theirs):
        torch.manual_seed(0)
        trained = [torch.nn.init.normal_(one, std=0.1) for one in model.parameters() if one.requires_grad]
        output = model(input_ids=ids, labels=ids)
        with model.disable_adapter():
            without = model(input_ids=ids).logits
        found.append((output.logits, without, *torch.autograd.grad(output.loss, trained)))
    torch.testing.assert_close(*found)


def test_an_adapter_on_a_base_in_bf16_has_its_head_fused_however_large_that_is(monkeypatch):
    monkeypatch.setattr(head, "_WIDENED_AT_A_TIME", 16 * 7)
    assert resolved(["sft", "lora"], "Llama", dtype=torch.bfloat16).task.model.shortcuts == BOTH


@pytest.mark.parametrize("kind", ["Llama", "Gemma2"])
def test_remade_activations_give_the_same_bits_from_less_memory(kind, monkeypatch):
    spec = resolved("sft", kind, intermediate_size=64)
    task, batch, found = spec.task, spec.data.train.batch(torch.arange(8).numpy()), []
    load_all(task.model)
    for _ in range(2):
        scores = task.forward(lambda inputs: task.model(**inputs), batch)["scores"]
        found.append((kept_for_a_sample(task.trial(batch)), torch.autograd.grad(scores.sum(), task.model.parameters())))
        monkeypatch.setattr(scoring, "remaking_cheap_activations", nullcontext)
    assert 0 < found[0][0] < 0.75 * found[1][0] and all(map(torch.equal, found[0][1], found[1][1]))


def test_a_tensor_that_is_changed_before_the_backward_pass_is_still_refused():
    with remaking_cheap_activations():
        result = torch.ones(2, 2, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="changed in place"):
        result.add_(1).sum().backward()


def test_a_model_that_differs_takes_the_ordinary_path_and_the_run_says_so(messages):
    assert resolved("sft", "GPT2").task.model.shortcuts == HEAD and "because dropout" in messages.text
    assert resolved("sft", "Llama", "text.shortcuts=false").task.model.shortcuts == Shortcuts()
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    model.model.norm.register_forward_hook(lambda _module, _inputs, hidden: hidden + hidden.cumsum(1) / 100)
    shortcuts, [note] = proven_shortcuts(model, draws=False)
    assert shortcuts == HEAD and "if they were packed" in note
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: logits * 1.01)
    assert proven_shortcuts(model, draws=False)[0] == Shortcuts()
    assert model.config._attn_implementation == "sdpa"


def test_a_micro_batch_without_labels_gives_zeros():
    spec = resolved("sft", "Llama")
    task, ids = spec.task, torch.tensor([[4, 5]])
    load_all(task.model)
    batch = Batch({"input_ids": ids, "attention_mask": torch.ones_like(ids)}, torch.full_like(ids, -100))
    task.losses(task.forward(lambda inputs: task.model(**inputs), batch), batch)["loss"].backward()
    assert not any(one.grad.any() for one in spec.model.parameters())


def test_in_bf16_the_fused_heads_gradient_is_that_of_cross_entropy(monkeypatch):
    monkeypatch.setattr(head, "_IN_THE_CACHE", 16 * 7)  # several blocks, and a shorter last one
    torch.manual_seed(0)
    layer, hidden, labels = torch.nn.Linear(16, 50), torch.randn(1, 30, 16), torch.randint(50, (30,))
    [expected] = torch.autograd.grad(functional.cross_entropy(layer(hidden)[0], labels), layer.weight)
    model = SimpleNamespace(get_output_embeddings=lambda: layer, config=SimpleNamespace())
    with torch.autocast("cpu"), head.fused_head(model, torch.arange(30), labels, is_uniform=True):
        [found] = torch.autograd.grad(-layer(hidden)[:, 0].mean(), layer.weight)
    assert 0 < (found - expected).abs().max() < 0.01 * expected.abs().max()
