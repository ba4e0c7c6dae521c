"""A checkpoint under ZeRO-3 and FSDP, of which no process holds more than its share, and the layout that fits."""

from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainer
from support import text
from support.groups import in_group
from support.runs import answer, cut_at, difference, quick_where, rows, summary, weights
from trainer.data.sampler import ShuffledSampler
from trainer.engine import memory
from trainer.utils.seeding import Stream, derive, seed_globals

ROWS = text.conversations(24)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharded")
    text.checkpoint(
        folder / "tiny", dtype=torch.bfloat16, tie_word_embeddings=True, hidden_size=64, intermediate_size=128
    )
    text.checkpoint(folder / "experts", "Mixtral", num_local_experts=4, num_experts_per_tok=2)
    text.encoder(folder / "bert", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    for name, own in (("sft", ROWS), ("dpo", text.pairs(24)), ("text-classification", text.labelled(24))):
        text.write_rows(folder / f"{name}.jsonl", own)
    return folder


def settings(root, recipe, *more, name="run"):
    own = [
        f"model.name={root / 'tiny'}",
        f"data.source={root / recipe.split()[0]}.jsonl",
        f"run.dir={Path(name).absolute()}",
    ]
    own += [
        "optim.name=sgd",
        "optim.lr=0.05",
        "train.steps=3",
        "train.batch_size=8",
        "data.holdout=0",
        "log.report=false",
    ]
    own += ["schedule.name=constant", "schedule.warmup_steps=0", "checkpoint.every_steps=1", "backend.precision=fp32"]
    return [*recipe.split(), *own, *(one.format(root=root) for one in more)]


def run(processes, *config):
    return in_group(processes, lambda: trainer.fit(*config).dir)


CASES = {
    "an adapter on a base in bf16": ["sft lora"],
    "from a config, with an average": ["sft", "model.pretrained=false", "ema.decay=0.5"],
    "a reference, computed again": ["dpo", "backend.activation_checkpointing=true"],
    "frozen embeddings": ["sft", "model.freeze=model.embed_tokens"],
    "experts": ["sft", "model.name={root}/experts"],
    "an adapter on experts": ["dpo lora", "model.name={root}/experts", "backend.activation_checkpointing=true"],
    "a fresh head": ["text-classification", "model.name={root}/bert"],
}
QUICK = {("from a config, with an average", "fsdp", "zero3"), ("a fresh head", "zero3", "fsdp")}


@pytest.mark.parametrize(
    ("case", "first", "second"),
    quick_where(
        lambda *case: case in QUICK, [(case, *own) for case in CASES for own in (("fsdp", "zero3"), ("zero3", "fsdp"))]
    ),
)
def test_the_weights_are_one_processs_also_after_a_resume_on_another_layout(root, case, first, second):
    config = partial(settings, root, *CASES[case])
    one = trainer.fit(config(name="one"))

    def sharded():
        result = trainer.fit(config(f"backend.strategy={first}"))
        return result.dir, difference(result.model.state_dict(), one_state)

    one_state = one.model.state_dict()
    folder, gap = in_group(2, sharded)
    resumed = run(
        3,
        config(
            f"backend.strategy={second}",
            "train.micro_batch_size=2",
            "run.accept_changes=true",
            name=cut_at(1, folder, "cut"),
        ),
    )
    assert max(gap, difference(folder, one.dir), difference(resumed, one.dir)) < 2e-6
    for path in Path(one.dir).glob("model-ema.safetensors"):
        assert difference(load_file(path), load_file(Path(resumed, path.name))) < 2e-6


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
def test_a_process_reads_only_its_share_and_gathers_nothing_at_the_end(root, strategy):
    def work():
        from trainer.checkpoint.tensor_files import InFile
        from trainer.models.placeholders import is_placeholder

        read, plain = [], InFile.part
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                InFile,
                "part",
                lambda self, *span: (read.append(span[1] * (len(self.shape) > 1)), plain(self, *span))[1],
            )
            result = trainer.fit(settings(root, "sft", f"backend.strategy={strategy}"))
        matrices = [one for one in result._model.parameters() if one.ndim > 1]
        return sum(read) / sum(map(torch.numel, matrices)), all(map(is_placeholder, matrices))

    assert in_group(2, work) == (pytest.approx(0.5, abs=0.01), True)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
@pytest.mark.parametrize("recipe", ["sft lora", "dpo"])
def test_weights_in_bf16_train_as_autocast_does_and_lose_no_bit_of_what_is_frozen(root, recipe, strategy):
    more = ["backend.precision=bf16", "model.pretrained=true", *["model.freeze=model.embed_tokens"] * (recipe == "dpo")]
    one = run(1, settings(root, recipe, *more, name="one"))
    halved = run(2, settings(root, recipe, *more, f"backend.strategy={strategy}", "backend.param_dtype=bf16"))
    assert difference(one, halved) < 2e-3
    assert all(own.equal(weights(one)[name]) for name, own in weights(halved).items() if "embed" in name)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp"])
def test_a_large_state_is_saved_without_a_copy_and_is_the_same(root, strategy):
    config = partial(settings, root, "sft", "optim.name=adamw", f"backend.strategy={strategy}")

    def without_a_copy():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("trainer.engine.saver._MOST_COPIED_VALUES", 0)
            return trainer.fit(config(name="second")).dir

    first, second = run(2, config(name="first")), in_group(2, without_a_copy)
    files = [
        [path.read_bytes() for path in sorted(Path(one).glob("checkpoints/*/*.safetensors"))] for one in (first, second)
    ]
    assert files[0] == files[1] and len(files[0]) == 6


def _fitting(root, share, *more):
    """Gives a process this share of what one needs for DDP."""
    from trainer.engine import model

    needs, plain = [], memory.fitting_layout

    def tight(config, footprint, in_blocks, processes, _memory, shares_memory):
        needs.append(footprint.total(config.backend.model_copy(update={"strategy": "ddp"}), processes, 1))
        return plain(config, footprint, in_blocks, processes, int(share * needs[0]), shares_memory)

    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in (
            (model, "LEAST_ESTIMATED", 0),
            (memory, "LIBRARIES", 0),
            (model, "fitting_layout", tight),
        ):
            patch.setattr(module, name, value)
        try:
            return trainer.fit(
                settings(root, "sft", "optim.name=adamw", "optim.lr=1e-3", *more, name=f"run-{share}")
            ).summary
        except trainer.UserError as error:
            return str(error)


def test_auto_takes_the_fastest_layout_that_fits_and_else_says_what_would(root):
    assert in_group(2, partial(_fitting, root, 1))["strategy"] == "ddp"
    found = in_group(2, partial(_fitting, root, 0.97))
    assert found["strategy"] == "zero2" and found["estimated_memory_bytes"] > 0
    refusal = in_group(2, partial(_fitting, root, 0.05))
    assert "The run needs about" in refusal and "the config lora" in refusal and not Path("run-0.05").exists()


def test_the_choices_go_from_ddp_over_zero_to_fsdp_and_then_compute_again():
    config, gigabyte = trainer.load_config("optim.name=adamw"), 10**9
    footprint = memory.Footprint(32 * gigabyte, 32 * gigabyte, gigabyte, 2, kept=20 * gigabyte)

    def chosen(gigabytes):
        return memory.fitting_layout(config, footprint, lambda: 2 * gigabyte, 8, gigabytes * gigabyte, False)[0]

    assert [chosen(size) for size in (200, 80, 55)] == [{}, {"backend.strategy": "zero2"}, {"backend.strategy": "fsdp"}]
    assert chosen(30) == {"backend.strategy": "fsdp", "backend.activation_checkpointing": True}
    with pytest.raises(trainer.UserError, match=r"would fit with backend/fsdp .* on 1[0-9] processes"):
        chosen(16)


def _plain_qlora_losses(root):
    quantized = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        root / "tiny", dtype=torch.float32, quantization_config=quantized, device_map={"": "cpu"}
    )
    seed_globals(derive(0, Stream.WEIGHTS))
    model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")).train()
    trained, words = [one for one in model.parameters() if one.requires_grad], text.tokenizer()
    optimizer, losses = torch.optim.SGD(trained, 0.05, 0.9), []
    for step in ShuffledSampler(0, 24).epoch_order(0).reshape(3, 8):
        made = [text.by_hand(words, ROWS[at]["messages"]) for at in step]
        counts = [(labels != -100).sum() for _, labels in made]
        loss = sum(
            model(ids[None], labels=labels[None]).loss * count
            for (ids, labels), count in zip(made, counts, strict=True)
        ) / sum(counts)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step(), optimizer.zero_grad(), losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("strategy", "processes"), quick_where(lambda _, count: count == 1, [("auto", 1), ("ddp", 2), ("zero2", 2)])
)
def test_qloras_losses_are_those_of_a_plain_peft_loop(root, strategy, processes):
    config = settings(
        root,
        "sft lora",
        "model.quantize_base=nf4",
        f"backend.strategy={strategy}",
        "log.every_steps=1",
        f"data.val={root / 'sft.jsonl'}",
    )
    folder = run(processes, config)
    assert [row["train/loss"] for row in rows(folder)] == pytest.approx(_plain_qlora_losses(root), abs=1e-5)
    assert answer("eval", folder)["val_loss"] == pytest.approx(summary(folder)["val_loss"], abs=1e-4)
    base_and_adapter = *weights(root / "tiny").values(), *weights(folder).values()
    assert summary(folder)["parameters"] == sum(one.numel() for one in base_and_adapter)
    answer("export", folder, "--format", "hf", "--merge", "--out", "out", "--json")
    assert answer("eval", "./out", f"data.source={root / 'sft.jsonl'}")["val_loss"] == pytest.approx(
        summary(folder)["val_loss"], abs=1e-3
    )
    assert trainer.load(folder).predict("red", 4) == trainer.load("./out").predict("red", 4)


def test_backends_that_shard_weights_refuse_a_base_in_4_bits(root):
    with pytest.raises(trainer.UserError, match="fsdp cannot hold a base in 4 bits"):
        trainer.fit(
            settings(root, "sft lora", "model.quantize_base=nf4", "backend.strategy=fsdp", "backend.processes=1")
        )
