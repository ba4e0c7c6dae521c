import random
import re
from pathlib import Path

import pytest

from trainer import Config, UserError, load_config
from trainer.config import to_yaml
from trainer.config.files import shipped_configs
from trainer.utils.text import decode_text


def file(text, name="own.yaml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def test_later_files_win_then_variables_then_overrides(monkeypatch):
    first = file("seed: 1\noptim: {lr: 1e-3, weight_decay: 0.1, momentum: 0.1, clip_norm: 1}", "first.yaml")
    second = file("optim: {weight_decay: 0.2, momentum: 0.2, clip_norm: 2}", "second.yaml")
    monkeypatch.setenv("TRAINER__OPTIM__MOMENTUM", "0.3")
    monkeypatch.setenv("TRAINER__OPTIM__CLIP_NORM", "3")
    config = load_config("optim.clip_norm=4", first, second)
    assert (config.seed, config.optim.lr, config.optim.weight_decay) == (1, 0.001, 0.2)
    assert (config.optim.momentum, config.optim.clip_norm) == (0.3, 4)


def test_a_file_reads_variables_and_other_keys(monkeypatch):
    monkeypatch.setenv("DATA", "/data/sets")
    text = "data.source: ${oc.env:DATA}/cats\nrun.dir: ${oc.env:UNSET,out}/${seed}\noptim.lr: ${oc.env:UNSET,0.5}"
    config = load_config(file(text), "seed=3")
    assert (config.data.source, config.run.dir, config.optim.lr) == ("/data/sets/cats", "out/3", 0.5)


def test_a_key_replaces_its_alternative():
    assert load_config("digits", "train.steps=5").train.epochs is None
    assert load_config("train.steps=5", "train.epochs=2").train.steps is None
    assert load_config("digits", "schedule.warmup_steps=0").schedule.warmup_epochs is None


def test_a_new_variant_drops_what_only_the_old_one_read():
    optim = load_config("digits", "optim.name=adamw").optim
    assert (optim.momentum, optim.betas, optim.weight_decay) == (None, (0.9, 0.999), 5e-4)
    assert load_config("optim.name=adamw").optim.lr == 1e-3
    assert not load_config("backend/zero3-offload", "backend/ddp").backend.offload_optimizer
    assert load_config({"model": {"name": "mlp", "args": {"hidden": [3]}}}, "model.name=convnet").model.args == {}
    assert load_config("model.args.hidden=[3]", "model.name=mlp").model.args == {"hidden": [3]}
    assert load_config({"augment": {"preset": "cifar", "pad": 2}}, "augment.preset=none").augment.pad is None


@pytest.mark.parametrize("text", ["007", "no", "1e3", "a b=c", "C:\\sets\\new", "été: 2", "#1", "1,2"])
def test_a_text_override_stays_as_typed_and_survives_being_written(text):
    config = load_config(f"data.source={text}")
    assert config.data.source == text
    assert load_config(file(to_yaml(config))) == config


def test_model_arguments_survive_being_written():
    args = {"none": None, "text": "\\${not_a_key}", "nested": {"a": [1, 2]}, "empty": {}, "number_text": "1e-3"}
    config = load_config({"model": {"args": args}})
    assert config.model.args == args | {"text": "${not_a_key}"}
    assert load_config(file(to_yaml(config))) == load_config(config) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_saved_on_windows(encoding):
    assert load_config(file("data:\r\n  source: été\r\n", encoding=encoding)).data.source == "été"


def test_dotted_keys_empty_sections_and_empty_files(messages):
    assert load_config(file("optim.lr: 0.5\ntrain:\n")).optim.lr == 0.5
    assert load_config(file("# nothing\n")) == Config() and "is empty" in messages.text


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("optim.weight_deacy", "optim.weight_decay"),
        ("train.epoch", "train.epochs"),
        ("train.lr", "optim.lr"),
        ("batch_size", "train.batch_size"),
        ("optimizer.lr", "optim.lr"),
        ("log.wandb.projet", "log.wandb.project"),
        ("Seed", "seed"),
    ],
)
def test_a_misspelt_key_gets_the_nearest_with_its_file(wrong, right):
    with pytest.raises(UserError, match=re.escape(f"Unknown key {wrong} in own.yaml. Did you mean {right}?")):
        load_config("digits", file(f"{wrong}: 1"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("optimizer: {lr: 1}", "Did you mean optim?"),
        ("optim: {lr: fast}", "optim.lr (own.yaml) is 'fast': it should be a valid number."),
        ("optim: {lr: .nan}", "finite"),
        ("optim: {name: adamw, momentum: 0.9}", "momentum does not apply to adamw"),
        ("optim: {name: adamw, momentum: 0}", "momentum does not apply to adamw"),
        ("optim: sgd", "optim (own.yaml) is a section"),
        ("train: {epochs: 1, steps: 2}", "give epochs or steps, not both"),
        ("train: {epochs: yes}", "not a switch"),
        ("train: {batch_size: 10, micro_batch_size: 4}", "must be a multiple"),
        ("train: {micro_batch_size: 0}", "it should be 'auto', or greater than 0"),
        ("schedule: {name: step}", "needs every_epochs or every_steps"),
        ("schedule: {milestone_epochs: [3]}", "does not apply to cosine"),
        ("backend: {strategy: zero2, offload_params: true}", "set strategy to"),
        ("backend: {precision: int8}", "'fp32', 'bf16' or 'fp16'"),
        ("data: {source: 007}", "put it in quotes"),
        ("data:\n  source: ${oc.env:UNSET}", "data.source (own.yaml): Environment variable 'UNSET' not found"),
        ("data:\n  source: ${HOME}", "write ${oc.env:NAME}"),
        ("data:\n  source: ${oc.env:HOME", "own.yaml"),
        ("seed: 1\nseed: 2", "line 2 is not valid YAML: found duplicate key seed"),
        ("optim:\n\tlr: 1", "Use spaces, not tabs"),
        ('data: {source: "C:\\data"}', "single quotes"),
        ("seed: 1\noptim:\n\xa0\xa0lr: 1", "line 3 has a non-breaking space"),
        ("seed:\xa01", "line 1 has a non-breaking space"),
        ("```yaml\nseed: 1\n```", "Markdown fence"),
        ("- seed", "must hold `key: value` lines"),
    ],
)
def test_a_mistake_gets_one_message(text, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(file(text))


def test_a_wrong_name_lists_the_shipped_configs():
    with pytest.raises(UserError, match=r"Did you mean backend/zero3\?.*digits"):
        load_config("backend/zero33")


def test_each_backend_file_changes_the_backend_alone():
    names = [name for name in shipped_configs() if name.startswith("backend/")]
    assert {name[8:] for name in names} >= {"ddp", "zero1", "zero2", "zero3", "zero3-offload", "bf16", "fp16"}
    plain = load_config("digits")
    for name in names:
        torch_flags = load_config("digits", name)
        assert torch_flags.backend != plain.backend
        assert torch_flags.model_dump(exclude={"backend"}) == plain.model_dump(exclude={"backend"})


def test_an_optimizer_may_be_named_in_any_letter_case():
    assert load_config("digits", "optim.name=AdamW").optim == load_config("digits", "optim.name=adamw").optim


def test_a_later_batch_drops_a_micro_batch_that_does_not_divide_it():
    assert [load_config("digits", f"train.batch_size={n}").train.micro_batch_size for n in (32, 8)] == [16, "auto"]


@pytest.mark.parametrize(
    "text",
    [
        "model: {args: {a: " + "[" * 5000 + "]" * 5000 + "}}",
        "a0: &a0 [1, 1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "# " + "x" * (1 << 20),
    ],
    ids=["nesting", "aliases", "size"],
)
def test_yaml_past_the_limits_is_refused(text):
    Path("big.yaml").write_text(text)
    with pytest.raises(UserError, match=r"past the limits of 20 levels and 10,000 values|more than 1 MB"):
        load_config("big.yaml")


def test_text_comes_back_as_it_was_saved_and_other_bytes_are_refused():
    rng = random.Random(0)
    western, others = ["café", "€5", "°C", "é", "“x”", "Ærø", "007"], ["猫", "кот", "🐱", "قط"]
    for _ in range(500):
        encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
        text = "path " + " ".join(rng.sample(western + others * (encoding != "cp1252"), 2))
        assert decode_text(text.encode(encoding)) == text
    assert decode_text(b"\xfe\xff\0a") == "a" and decode_text(b"") == ""
    with pytest.raises(UnicodeError):
        decode_text("path,label\n猫、犬.png,a".encode("shift_jis"))


def test_a_leading_zero_is_not_octal():
    Path("c.yaml").write_text("seed: 010\nschedule: {name: multistep, milestone_epochs: [010, 020, 30]}")
    config = load_config("c.yaml", "train.steps=0100")
    assert (config.seed, config.schedule.milestone_epochs, config.train.steps) == (10, (10, 20, 30), 100)


def test_references_that_multiply_are_refused():
    args = {"k0": "x" * 10} | {f"k{n}": f"${{model.args.k{n - 1}}}" * 10 for n in range(1, 9)}
    with pytest.raises(UserError, match="would expand past"):
        load_config({"model": {"args": args}})


def test_braces_that_the_shell_expanded_are_refused():
    with pytest.raises(UserError, match="in quotes"):
        load_config("data.source=train-000.tar", "data.source=train-001.tar")
    assert load_config("data.source=set1", "data.source=set2").data.source == "set2"
