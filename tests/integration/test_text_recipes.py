"""The recipes for text from the command line, and what comes out of their runs."""

import csv
import io
import json
import math
import random
import re
import shlex
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import trainer
from support import language, text
from support.runs import ROOT, answer, cut_at, difference, in_this_process, rows, succeed, summary

PROMPT = [{"role": "user", "content": "red cat x=2?"}]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    text.checkpoint(folder / "tiny", hidden_size=64, intermediate_size=256, dtype=torch.bfloat16)
    text.encoder(folder / "bert")
    asked = [row["messages"][0]["content"] for row in text.conversations(64)]
    text.write_rows(folder / "chats.jsonl", [{"question": one, "answer": "<b>blue</b> bird"} for one in asked])
    text.write_rows(folder / "pairs.jsonl", text.pairs(64, seed=1))
    text.write_rows(folder / "texts.jsonl", text.labelled(120))
    return folder


def train(root, recipe, source, *settings, model="tiny", folder="run"):
    named = f"model.name={root / model}", f"data.source={root / source}", f"run.dir={folder}", "backend.precision=fp32"
    return answer("train", *recipe.split(), *named, *settings)


def printed(*words):
    status, output, errors = in_this_process(*words)
    assert status == 0, errors
    return output


def refusal(*words):
    status, _, errors = in_this_process(*words)
    assert status == 2, errors
    return errors


@pytest.fixture(scope="module")
def tuned(root):
    settings = "optim.lr=0.02", "lora.rank=2", "train.epochs=6", "checkpoint.every_steps=20", "checkpoint.keep=9"
    train(root, "sft lora", "chats.jsonl", *settings, folder=root / "tuned")
    return root / "tuned", settings


def generated(model, folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = words.apply_chat_template(PROMPT, add_generation_prompt=True, return_tensors="pt")
    written = model.generate(**inputs, max_new_tokens=30)[0, inputs["input_ids"].shape[1] :]
    return words.decode(written, skip_special_tokens=True)


def test_a_lora_run_learns_to_answer_and_stop_and_its_exports_generate_what_predict_does(root, tuned):
    run, load = tuned[0], transformers.AutoModelForCausalLM.from_pretrained
    said = printed("predict", run, PROMPT[0]["content"])
    assert said == "<b>blue</b> bird\n" == trainer.load(run).predict(PROMPT)[0].text + "\n"
    assert answer("export", run, "--format", "hf", "--out", "out", "--json")["holds"] == "adapter"
    assert (
        generated(peft.PeftModel.from_pretrained(load(root / "tiny", dtype=torch.float32), "out"), "out") + "\n" == said
    )
    printed("export", run, "--format", "hf", "--merge", "--out", "out")
    assert not Path("out/adapter_config.json").exists()
    assert generated(load("out"), "out") + "\n" == said == printed("predict", "./out", PROMPT[0]["content"])
    assert "which no export wrote" in refusal("export", run, "--format", "hf", "--out", root / "tiny")


def test_the_tutorial_and_the_readmes_example(root):
    """The commands run as they stand, but for two steps and on a tiny model in place of the download."""
    tutorial = (ROOT / "docs/text-tutorial.md").read_text()
    commands = re.findall(r"^trainer (.+)", tutorial, re.MULTILINE)
    write_rows, load_export = re.findall(r"```python\n(.+?)```", tutorial, re.DOTALL)
    exec(write_rows, {})
    readme = re.findall(r"^trainer (.*runs/chat.*)", (ROOT / "README.md").read_text(), re.MULTILINE)
    assert len(commands) >= 6 and len(readme) >= 3
    for command in dict.fromkeys(commands + readme):
        words = [word for word in shlex.split(command, comments=True) if not word.startswith("model.name=")]
        if words[0] in ("data", "train") and "model.weights=" not in command:
            words.append(f"model.name={root / 'tiny'}")
        printed(*words, *["train.steps=2"] * (words[0] == "train"))
    exec(load_export, names := {})
    assert isinstance(names["model"], transformers.LlamaForCausalLM)


def test_a_lora_run_holds_no_copy_of_its_base_and_resumes_from_it(root, tuned):
    run, settings = tuned
    stored = {name.partition("/")[0] for path in run.rglob("*.safetensors") for name in load_file(path)}
    assert stored and all(".lora_" in name for name in stored)
    shutil.copytree(root / "tiny", "moved")
    train(root, "sft lora", "chats.jsonl", *settings, model=Path("moved").absolute(), folder=cut_at(20, run, "cut"))
    assert difference(run, "cut") == 0
    assert Path("cut/val-answers.json").read_text() == (run / "val-answers.json").read_text()

    Path("moved").rename("again")
    assert "set model.name" in refusal("predict", "cut", "red")
    assert printed("predict", "cut", "red", "model.name=again") == printed("predict", run, "red")
    text.checkpoint("moved", hidden_size=64, intermediate_size=256)
    assert "other weights" in refusal("predict", "cut", "red")
    named = "model.name=./moved", f"data.source={root / 'chats.jsonl'}", f"run.dir={cut_at(20, run, 'other')}"
    assert "the model that it started from" in refusal(
        "train", "sft", "lora", *named, *settings, "run.accept_changes=true"
    )


def test_eval_gives_the_runs_figures_and_those_of_a_plain_checkpoint(root, tuned):
    found, logged = answer("eval", tuned[0]), summary(tuned[0])
    assert found == pytest.approx(
        {key: logged[key] for key in ("val_loss", "val_token_accuracy", "val_perplexity", "val_samples")}, rel=1e-4
    )
    assert found["val_perplexity"] == pytest.approx(math.exp(found["val_loss"]))
    own = text.conversations(6, seed=5)
    model, words = (
        transformers.AutoModelForCausalLM.from_pretrained(root / "tiny", dtype=torch.float32),
        text.tokenizer(),
    )
    made = [text.by_hand(words, row["messages"]) for row in own]
    logits, labels = (
        torch.cat([model(ids[None]).logits[0, :-1] for ids, _ in made]),
        torch.cat([one[1:] for _, one in made]),
    )
    found = answer("eval", root / "tiny", f"data.source={text.write_rows('new.jsonl', own)}")
    assert found["val_loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits, labels).item(), abs=1e-5)
    assert found["val_token_accuracy"] == (logits.argmax(1) == labels).sum().item() / (labels != -100).sum().item()


def test_the_report_shows_the_same_prompts_before_and_after_as_text(tuned):
    page, answers = (
        (tuned[0] / "report.html").read_text(),
        json.loads((tuned[0] / "val-answers.json").read_text())["answers"],
    )
    assert len(answers) == 3 and all(one["before"] != one["after"] == "<b>blue</b> bird" for one in answers)
    assert page.count("<td>&lt;b&gt;blue&lt;/b&gt; bird</td>") == 3 and "<b>blue" not in page
    assert Path(printed("report", tuned[0], "--out", "again.html").strip()).read_text().count("blue&lt;") == 3


def test_predict_answers_the_rows_of_a_file_without_their_answers(tuned):
    text.write_rows(
        "asked.jsonl", [{"messages": [*PROMPT, {"role": "assistant", "content": "no"}]}, {"question": "=1+1"}]
    )
    table = list(csv.reader(io.StringIO(printed("predict", tuned[0], "asked.jsonl"))))
    assert [row[0] for row in table] == ["prompt", PROMPT[0]["content"], "'=1+1"] and table[1][1] == "<b>blue</b> bird"
    [cut] = answer("predict", tuned[0], "red", "--format", "json", "--max-new-tokens", 2)
    assert cut["is_cut"] and "<b>blue".startswith(cut["text"])
    assert "does not exist" in refusal("predict", tuned[0], "askd.jsonl")
    assert "Shorten it" in refusal("predict", tuned[0], "red " * 200)


@pytest.mark.parametrize("recipe", ["dpo", "dpo lora"])
def test_dpo_goes_on_from_an_sft_run_which_is_then_its_reference(root, tuned, recipe):
    found = answer(
        "train",
        *recipe.split(),
        f"model.weights={tuned[0]}",
        f"data.source={root / 'pairs.jsonl'}",
        "run.dir=run",
        "optim.lr=1e-3",
        "train.epochs=2",
        "log.every_steps=1",
        "backend.precision=fp32",
    )
    assert (
        rows("run")[0]["train/loss"] == pytest.approx(math.log(2))
        and found["val_margin"] > 0
        and found["train_accuracy"] > 0.7
    )
    assert json.loads(Path("run/val-answers.json").read_text())["answers"][0]["before"] == "<b>blue</b> bird"
    assert not any("reference" in name for path in Path("run").rglob("model*.safetensors") for name in load_file(path))
    scored = answer("eval", "run")
    assert scored == pytest.approx({key: found[key] for key in scored}, abs=1e-4)
    assert answer("export", "run", "--format", "hf", "--merge", "--out", "out", "--json")["largest_difference"] < 1e-4


def test_dpo_with_lora_holds_the_model_once(root):
    from trainer.distributed.world import alone
    from trainer.engine.objects import UserObjects
    from trainer.engine.resolve import resolve_run

    def copies(*recipe):
        config = trainer.load_config(recipe, f"model.name={root / 'tiny'}", f"data.source={root / 'pairs.jsonl'}")
        return sum(
            isinstance(one, torch.nn.Embedding)
            for one in resolve_run(config, UserObjects(), alone()).task.model.modules()
        )

    assert (copies("dpo"), copies("dpo", "lora")) == (2, 1)


def test_pretrain_starts_from_a_config_alone_and_its_run_needs_no_base(root):
    shutil.copytree(root / "tiny", "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    Path("book.txt").write_text("".join(f"one two three {text.words(random.Random(at), 1, 1)}\n" for at in range(900)))
    named = (
        "model.name=bare",
        "data.source=book.txt",
        "text.max_tokens=32",
        "run.dir=run",
        "model.args.num_hidden_layers=1",
    )
    assert "model.pretrained=false" in refusal("train", "pretrain", *named)
    found = answer("train", "pretrain", *named, "model.pretrained=false", "train.epochs=8", "optim.lr=5e-3")
    assert found["val_loss"] < 1.0 < rows("run")[0]["train/loss"]
    shutil.rmtree("bare")
    assert printed("predict", "run", "one two", "--max-new-tokens", 1) == " three\n"
    printed("export", "run", "--format", "hf", "--out", "out")
    assert transformers.AutoModelForCausalLM.from_pretrained("out").config.num_hidden_layers == 1


@pytest.mark.parametrize("recipe", ["text-classification", "text-classification lora"])
def test_a_classifier_learns_labels_texts_and_exports(root, recipe):
    found = train(root, recipe, "texts.jsonl", "optim.lr=0.005", "train.epochs=25", model="bert")
    assert found["val_top1"] == 1 and found["classes"] == ["blue", "green", "red"]
    assert answer("eval", "run")["val_loss"] == pytest.approx(found["val_loss"], abs=1e-5)
    Path("asked.txt").write_text("red cat\n\nblue dog sits\n")
    table = list(csv.reader(io.StringIO(printed("predict", "run", "green bird", "asked.txt"))))
    assert [row[:2] for row in table] == [
        ["text", "label"],
        ["green bird", "green"],
        ["red cat", "red"],
        ["blue dog sits", "blue"],
    ]
    printed("export", "run", "--format", "hf", "--out", "adapter")
    printed("export", "run", "--format", "hf", "--merge", "--out", "out")
    [theirs] = transformers.pipeline("text-classification", "out")("green bird")
    assert theirs == {"label": "green", "score": pytest.approx(float(table[1][2]), abs=1e-5)}
    assert trainer.load("./out").predict("red cat")[0].label == "red"


def test_values_tags_pairs_and_folds_of_texts(root):
    own = text.labelled(40)
    text.write_rows(
        "values.jsonl",
        [{"sentence1": row["text"], "sentence2": "cat", "score": 100.5 + at % 3} for at, row in enumerate(own)],
    )
    assert (
        train(root, "text-classification", Path("values.jsonl").absolute(), model="bert", folder="values")["task"]
        == "regression"
    )
    printed("export", "values", "--format", "hf", "--out", "out")
    inputs = transformers.AutoTokenizer.from_pretrained("out")(
        "red", "cat", return_tensors="pt", return_token_type_ids=True
    )
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained("out")(**inputs).logits.item()
    assert 100 < theirs == pytest.approx(trainer.load("values").predict(("red", "cat"))[0].scores[0], abs=1e-4)

    text.write_rows("tags.jsonl", [row | {"label": [row["label"], *["even"] * (at % 2)]} for at, row in enumerate(own)])
    found = train(
        root, "text-classification", Path("tags.jsonl").absolute(), "data.folds=2", model="bert", folder="tags"
    )
    assert (found["task"], found["classes"], found["val_samples"]) == (
        "multilabel",
        ["blue", "even", "green", "red"],
        40,
    )
    assert "<blockquote>" in Path("tags/report.html").read_text()


def test_a_mix_is_drawn_by_its_weights(root):
    text.write_rows("short.jsonl", [{"prompt": f"cat {at}", "completion": "red"} for at in range(8)])
    mix = {"data": {"mix": {str(root / "chats.jsonl"): 1, "short.jsonl": 3}}, "model": {"name": str(root / "tiny")}}
    seen = []

    def step(model, batch):
        seen.append(((batch[1] != -100).sum(1) < 5).tolist()) if model.training and torch.is_grad_enabled() else None
        return model(**batch[0], labels=batch[1]).loss

    trainer.fit("sft", mix, "train.epochs=1", "data.holdout=0", "task.measure=false", "run.dir=own", step=step)
    assert sum(map(sum, seen[-9:])) == 54
    found = trainer.fit("sft", mix, "train.steps=1", "run.dir=run").summary
    assert answer("eval", "run")["val_loss"] == pytest.approx(found["val_loss"], abs=1e-4)


def test_data_check_and_show_mark_the_trained_tokens(root):
    named = f"model.name={root / 'tiny'}", f"data.source={root / 'chats.jsonl'}"
    found = answer("data", "check", *named, "text.max_tokens=30", "--json")["splits"]["train"]
    assert (
        found["lengths"]["max"] == 30
        and found["cut"] > 0
        and found["forms"] == ["prompts in question, answers in answer"]
    )
    assert printed("data", "show", "sft", *named, "--count", 3).count("⟦<b>blue</b> bird<|done|>⟧") == 3
    assert "⟦red " in printed("data", "check", named[0], f"data.source={root / 'pairs.jsonl'}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["sft", "model.name={root}/bert", "text.template=simple"], "looks at later tokens"),
        (["dpo"], "no chosen and rejected answer"),
        (["sft", "data.source={root}/pairs.jsonl", "task.kind=auto"], "Name the recipe dpo"),
        (["sft", "train.label_smoothing=0.1"], "train.label_smoothing does not apply"),
        (["sft", "text.max_tokens=129"], "the model takes 128 tokens"),
        (["sft", "train.batch_tokens=10"], "train.batch_tokens is 10"),
        (["sft", "lora", "lora.targets=[q_proj,query]"], "lora.targets has query"),
        (["sft", "lora", "model.pretrained=false"], "model.pretrained=true"),
        (["sft", "model.args.hidden_size=32"], "would start at random"),
        (["sft", "model.args.hidden_sise=32"], "Did you mean hidden_size"),
        (["sft", "model.name={root}/nothing"], "There is no folder"),
        (["sft", "augment.flip=true"], "augment is for images"),
        (["lora", "model.name=resnet18"], "lora is for text"),
    ],
)
def test_what_cannot_work_is_refused_before_any_folder_is_made(root, words, message):
    named = f"model.name={root / 'tiny'}", f"data.source={root / 'chats.jsonl'}", "run.dir=run"
    assert message in refusal("train", *named, *(word.format(root=root) for word in words))
    assert not Path("run").exists()


def test_the_rate_follows_the_task_and_the_adapter_unless_it_is_given():
    def optim(*layers):
        return (own := trainer.load_config(*layers).optim).name, own.lr

    assert optim("sft") == optim("model.name=some/model") == optim("sft", "optim.name=adamw") == ("adamw", 2e-5)
    assert optim("sft", "lora") == optim("sft", "lora.rank=4") == ("adamw", 2e-4)
    assert optim("dpo")[1] < optim("dpo", "lora")[1] < optim("pretrain", "model.pretrained=false")[1]
    assert optim("sft", "lora", "optim.lr=0.5") == ("adamw", 0.5) and optim("sft", "optim.name=sgd") == ("sgd", 0.1)


@pytest.mark.parametrize(("settings", "name"), [([], "adamw"), (["optim.name=sgd"], "sgd"), (["optim.lr=0.1"], "sgd")])
def test_a_transformers_model_with_no_optimizer_key_gets_adamw(settings, name):
    objects = {"model": language.gpt2(), "train_data": language.rows(8), "collate": language.causal_collator()}
    assert trainer.fit("train.steps=1", "train.batch_size=8", settings, **objects).config.optim.name == name


def test_a_run_that_began_with_sgd_by_default_resumes_with_it():
    def fit(*settings):
        objects = {"model": language.gpt2(), "train_data": language.rows(8), "collate": language.causal_collator()}
        return trainer.fit("train.steps=2", "train.batch_size=8", "checkpoint.every_steps=1", settings, **objects).dir

    whole = fit("optim.name=sgd", "run.dir=whole")
    assert difference(whole, fit(f"run.dir={cut_at(1, whole, 'cut')}")) == 0


def test_a_model_that_is_passed_to_fit_trains_on_a_source_of_text(root):
    model = transformers.AutoModelForCausalLM.from_pretrained(root / "tiny", dtype=torch.float32)
    settings = "sft", f"data.source={root / 'chats.jsonl'}", "train.steps=2", "backend.precision=fp32"
    given, named = (
        trainer.fit(settings, "run.dir=given", model=model),
        trainer.fit(settings, f"model.name={root / 'tiny'}"),
    )
    assert given.model is model and difference(given.dir, named.dir) == 0
    assert printed("predict", "given", "red") == printed("predict", named.dir, "red")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "source", "counts"),
    [
        ("sft", "gsm8k", (2000, 1319)),
        ("sft", "chat", (449, 0)),
        ("sft", "sharegpt", (500, 0)),
        ("dpo", "preferences", (284, 0)),
        ("text-classification", "banking77", (10003, 3080)),
    ],
)
def test_the_real_sets_load_whole(real_data, recipe, source, counts):
    model = text.checkpoint("long", max_position_embeddings=16384)
    named = (
        f"model.name={model}",
        f"data.source={real_data / 'text' / source}",
        "data.holdout=0",
        "text.max_tokens=16384",
    )
    splits = answer("data", "check", recipe, *named, "--json")["splits"]
    assert (
        tuple(splits[name]["rows"] + splits[name]["left_out"] if name in splits else 0 for name in ("train", "val"))
        == counts
    )


def test_a_stored_lora_run_resumes_with_its_base_in_another_place(messages):
    """Never make it again: it stands for users' runs."""
    shutil.copytree(ROOT / "tests/stored/run-v5-text", ".", dirs_exist_ok=True)
    trainer.fit("run/config.yaml", "run.dir=run", "model.name=./tiny")
    assert "Resuming from step 3." in messages.text
    assert difference(load_file(ROOT / "tests/stored/run-v5-text-unbroken.safetensors"), "run") < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "source"),
    [("dpo lora --backends fsdp", "pairs"), ("sft train.batch_tokens=200 --backends zero3", "chats")],
)
def test_verify_takes_text(root, words, source):
    named = f"model.name={root / 'tiny'}", f"data.source={root / source}.jsonl"
    found = answer("verify", *words.split(), *named, "--steps", 2, "--json")
    assert [row["verdict"] for row in found["layouts"]] == ["same", "same"]


@pytest.mark.slow
def test_rows_are_shown_in_utf_8_under_any_locale(root):
    named = f"model.name={root / 'tiny'}", f"data.source={root / 'chats.jsonl'}"
    done = succeed(
        "-m", "trainer", "data", "show", "sft", *named, program=[sys.executable], env={"PYTHONIOENCODING": "ascii"}
    )
    assert "⟦<b>blue</b> bird<|done|>⟧" in done.stdout


@pytest.mark.parametrize("name", ["more.xlsx", "more.txt"])
def test_a_file_that_would_not_be_read_is_refused_until_it_is_excluded(root, name):
    text.write_rows("set/chats.jsonl", text.conversations(8))
    Path("set", name).write_text("red cat")
    words = "data", "show", "sft", f"model.name={root / 'tiny'}", "data.source=./set"
    assert f"also has {name}" in refusal(*words)
    assert "⟦" in printed(*words, f"data.exclude=[{name}]")
