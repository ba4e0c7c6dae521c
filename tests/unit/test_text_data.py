"""Rows of text in the forms and files that people have."""

import csv
import gzip
import json
import random
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow
import pytest
from pyarrow import parquet

from support import text
from trainer import UserError, load_config
from trainer.config.plan import make_plan
from trainer.data.sampler import MixSampler, ShuffledSampler
from trainer.data.splits.opening import open_splits
from trainer.text import token_cache
from trainer.text.encoding import FLAG
from trainer.text.modality import Text
from trainer.text.reading import files, json_rows
from trainer.text.steps import EvenTokens, TokenSteps

DRAWS = random.Random(0)
QA = [(f'{text.words(DRAWS)}, "caf\xe9"; {at}', f"{text.words(DRAWS)}\n{at}") for at in range(30)]
TURNS = [[{"role": "user", "content": asked}, {"role": "assistant", "content": said}] for asked, said in QA]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return text.checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def opened(tiny):
    def splits(source, *settings, recipe="sft"):
        config = load_config(recipe, f"model.name={tiny}", f"data.source={source}", "data.holdout=0", *settings)
        return open_splits(config, Text().formats(config, "checking"))

    return splits


def sides(records):
    return [[((one & ~FLAG).tolist(), (one >= FLAG).tolist()) for one in records.row(at)] for at in range(len(records))]


def by_hand(*conversations, first=0):
    own = (text.by_hand(WORDS, turns, first) for turns in conversations)
    return [(ids.tolist(), (labels != -100).tolist()) for ids, labels in own]


WORDS = text.tokenizer()
FORMS = {
    "messages": lambda asked, said, turns: {"messages": turns, "id": 1},
    "a bare list": lambda asked, said, turns: turns,
    "parts": lambda asked, said, turns: {
        "messages": [one | {"content": [{"type": "text", "text": one["content"]}]} for one in turns]
    },
    "sharegpt": lambda asked, said, turns: {
        "conversations": [{"from": "human", "value": asked}, {"from": "GPT", "value": said}]
    },
    "alpaca": lambda asked, said, turns: {"instruction": asked, "input": "", "output": said, "text": "the whole"},
    "completion": lambda asked, said, turns: {"prompt": asked, "completion": said},
    "turns and completion": lambda asked, said, turns: {"prompt": turns[:1], "completion": turns[1:]},
    "question": lambda asked, said, turns: {"Question": asked, "Answer": said},
    "input and output": lambda asked, said, turns: {"input": asked, "output": said},
    "the chosen of a pair": lambda asked, said, turns: {"prompt": asked, "chosen": said, "rejected": "no"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_a_conversation_gives_the_same_tokens(opened, form):
    rows = [FORMS[form](*own, turns) for own, turns in zip(QA, TURNS, strict=True)]
    assert sides(opened(text.write_rows("a.jsonl", rows)).train) == [by_hand(turns) for turns in TURNS]


def test_a_system_a_history_and_an_input_become_turns(opened):
    row = {"system": "cat", "history": [["one", "two"]], "instruction": "red", "input": "dog", "output": "blue"}
    said = zip(
        ("system", "user", "assistant", "user", "assistant"), ("cat", "one", "two", "red\n\ndog", "blue"), strict=True
    )
    turns = [{"role": role, "content": content} for role, content in said]
    assert sides(opened(text.write_rows("a.jsonl", [row])).train) == [by_hand(turns, first=4)]


def test_tool_calls_are_the_same_in_each_form_and_from_parquet(opened):
    def openai(arguments):
        call = {"type": "function", "function": {"name": "get", "arguments": arguments}}
        return {
            "messages": [
                TURNS[0][0],
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "red"},
                TURNS[0][1],
            ]
        }

    def sharegpt(arguments):
        said = QA[0][0], json.dumps({"name": "get", "arguments": arguments}), "red", QA[0][1]
        return {
            "conversations": [
                {"from": role, "value": one}
                for role, one in zip(("human", "function_call", "observation", "gpt"), said, strict=True)
            ]
        }

    calls = [{"x": 1}, {"y": "two"}]
    parquet.write_table(pyarrow.Table.from_pylist(list(map(openai, calls))), "c.parquet")
    first = opened(text.write_rows("a.jsonl", map(openai, map(json.dumps, calls)))).train
    assert (
        sides(first)
        == sides(opened(text.write_rows("b.jsonl", map(sharegpt, calls))).train)
        == sides(opened("c.parquet").train)
    )
    [row] = first.row(0)
    assert WORDS.decode((row[row >= FLAG] & ~FLAG).tolist()).startswith(
        '{"name": "get", "arguments": {"x": 1}}<|done|>'
    )


NO = {"role": "assistant", "content": "no"}
PAIRS = {
    "trl": lambda turns: {"prompt": turns[:1], "chosen": turns[1:], "rejected": [NO]},
    "implicit": lambda turns: {"chosen": turns, "rejected": [turns[0], NO]},
    "ultrafeedback": lambda turns: {
        "prompt": turns[0]["content"],
        "messages": turns,
        "chosen": turns,
        "rejected": [turns[0], NO],
    },
    "texts": lambda turns: {
        "system": "",
        "question": turns[0]["content"],
        "chosen": turns[1]["content"],
        "rejected": "no",
    },
    "openai": lambda turns: {
        "input": {"messages": turns[:1]},
        "preferred_output": turns[1:],
        "non_preferred_output": [NO],
    },
    "sharegpt": lambda turns: {
        "conversations": turns[:1],
        "chosen": turns[1],
        "rejected": {"from": "gpt", "value": "no"},
    },
}


@pytest.mark.parametrize("form", PAIRS)
def test_every_form_of_a_pair_gives_the_same_tokens(opened, form):
    records = opened(text.write_rows("a.jsonl", map(PAIRS[form], TURNS)), recipe="dpo").train
    assert sides(records) == [by_hand(turns, [turns[0], NO]) for turns in TURNS]


def test_without_a_template_a_prompt_and_its_completion_are_joined_as_they_are(opened):
    def shown(records):
        return [
            [WORDS.decode([one for one, own in zip(*side, strict=True) if own == trains]) for trains in (False, True)]
            for side in sides(records)[0]
        ]

    text.write_rows("a.jsonl", [{"prompt": "red cat", "completion": " sits"}])
    assert shown(opened("a.jsonl", "text.template=none").train) == [["red cat", " sits<|done|>"]]
    text.write_rows("b.jsonl", [{"chosen": "Human: one Assistant: red", "rejected": "Human: one Assistant: runs"}])
    assert shown(opened("b.jsonl", recipe="dpo").train) == [
        ["Human: one Assistant:", f" {one}<|done|>"] for one in ("red", "runs")
    ]


def _table(name, delimiter=",", above=(), header=("question", "answer"), **settings):
    with Path(name).open("w", newline="", **settings) as file:
        csv.writer(file, delimiter=delimiter).writerows([*above, header, *QA[:9], (), ("", ""), *QA[9:]])


ROWS = [{"question": asked, "answer": said} for asked, said in QA]
FILES = {
    "list.json": lambda name: Path(name).write_text(json.dumps(ROWS, indent=2)),
    "one-line.JSON": lambda name: Path(name).write_text(json.dumps(ROWS)),
    "wrapped.json": lambda name: Path(name).write_text(json.dumps({"version": 1, "data": ROWS})),
    "lines.json": lambda name: Path(name).write_text("\r\n\r\n".join(map(json.dumps, ROWS)), "utf-8-sig"),
    "wide.jsonl": lambda name: Path(name).write_text(
        "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS), "utf-16"
    ),
    "packed.jsonl.gz": lambda name: Path(name).write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "plain.csv": _table,
    "excel.csv": lambda name: _table(name, ";", [("Questions",), ()], ("QUESTION", "Answer"), encoding="cp1252"),
    "tabs.tsv": lambda name: _table(name, "\t", encoding="utf-16"),
    "rows.parquet": lambda name: parquet.write_table(pyarrow.Table.from_pylist(ROWS), name, row_group_size=7),
    "turns.csv": lambda name: _write_cells(name, [["messages"], *([json.dumps(turns)] for turns in TURNS)]),
    "pandas.csv": lambda name: _write_cells(name, [["", "messages"], *([at, turns] for at, turns in enumerate(TURNS))]),
}


def _write_cells(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@pytest.mark.parametrize("name", FILES)
def test_every_kind_of_file_gives_the_same_tokens(opened, name, monkeypatch):
    monkeypatch.setattr(json_rows, "_BLOCK", 50)  # rows then reach across the blocks that are read
    FILES[name](name)
    assert sides(opened(name).train) == [by_hand(turns) for turns in TURNS]


def test_columns_are_named_by_their_titles_or_their_numbers(opened):
    _table("a.csv", header=("Frage", "Antwort"))
    _table("b.csv", header=())
    with pytest.raises(UserError, match=r"a.csv, line 2: it has Frage, Antwort.*data.prompt"):
        opened("a.csv")
    expected = [by_hand(turns) for turns in TURNS]
    assert sides(opened("a.csv", "data.prompt=frage", "data.response=Antwort").train) == expected
    assert sides(opened("b.csv", "data.prompt=1", "data.response=2").train) == expected


def test_a_folder_a_saved_set_and_a_store_give_their_splits(opened, bucket):
    import datasets

    text.write_rows("set/train-1.jsonl", ROWS[:9]), text.write_rows("set/train-2.jsonl", ROWS[9:20])
    text.write_rows("set/test.jsonl", ROWS[20:]), Path("set/README.md").write_text("About")
    splits = {"train": datasets.Dataset.from_list(ROWS[:20]), "test": datasets.Dataset.from_list(ROWS[20:])}
    datasets.DatasetDict(splits).save_to_disk("saved")
    for path in Path("set").iterdir():
        bucket.upload_file(str(path), str(path))
    for source in ("set", "saved", f"s3://{bucket.name}/set"):
        found = opened(source).sources
        assert (
            sides(found["train"]) + sides(found["val"]) == [by_hand(turns) for turns in TURNS]
            and len(found["val"]) == 10
        )


GOOD = json.dumps({"messages": TURNS[0]})


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (GOOD[:-9], "not valid JSON"),
        (GOOD.replace("assistant", "narrator"), "turn 2 of messages has the role 'narrator'"),
        ('{"messages": [{"role": "user"}]}', "the content of turn 1 of messages is missing"),
        ('{"messages": "red"}', "messages is not a list of turns"),
        ('{"question": "red", "answer": null}', "it has question, and so no conversation"),
        ('{"question": "red", "answer": "1", "solution": "2"}', "both answer and solution. Set data.response"),
        ('{"prompt": "red", "chosen": "1"}', "not the other answer"),
        ('{"prompt": "red \\ud83d", "completion": "1"}', "bytes that are not text"),
        ('{"prompt": "<|turn|>user red<|done|>", "completion": "1"}', "text.template=none"),
        ('{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "a part of the type image"),
    ],
)
def test_a_bad_row_is_refused_by_its_file_and_line(opened, bad, cause):
    Path("a.jsonl").write_text(f"{GOOD}\n\n{bad}\n{GOOD}\n")
    with pytest.raises(UserError, match=f"a.jsonl, line 3: .*{cause}"):
        opened("a.jsonl")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps(ROWS, indent=1)[:-2].encode(), "cut short"),
        ("a.csv", b'question,answer\n"one\ntwo",red\nthree,blue,cat\n', "line 4: it has 3 cells"),
        ("a.csv", b'question,answer\n"one,red\nthree,"blue" cat\n', "line 2: .*quotation"),
        ("a.txt", "caf\xe9\nred\n".encode() + b"\xff cat", "line 3: .*not text"),
        ("a.xlsx", b"PK", "save it as JSON"),
        ("a.jsonl", b"\n", "has no rows"),
    ],
)
def test_a_damaged_file_is_refused(opened, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        opened(name)


def test_a_conversation_needs_a_template(opened):
    text.write_rows("a.jsonl", [{"messages": TURNS[0]}])
    bare = text.checkpoint("bare", words=text.tokenizer(None))
    with pytest.raises(UserError, match=r"no chat template\. Set text\.template"):
        opened("a.jsonl", f"model.name={bare}")
    Path("own.jinja").write_text(text.TEMPLATE)
    assert sides(opened("a.jsonl", f"model.name={bare}", "text.template=own.jinja").train) == [by_hand(TURNS[0])]
    [row] = opened("a.jsonl", f"model.name={bare}", "text.template=simple").train.row(0)
    assert WORDS.decode((row[row >= FLAG] & ~FLAG).tolist()) == f" {QA[0][1]}<|done|>"


def test_long_rows_are_cut_and_those_with_nothing_to_train_are_left_out(opened):
    rows = [("red", "cat " * 40), ("cat " * 40, "red"), ("red", " "), ("red", "cat")]
    records = opened(
        text.write_rows("a.jsonl", [{"prompt": a, "response": b} for a, b in rows]), "text.max_tokens=24"
    ).train
    assert records.column("is_cut").tolist() == [True, False] and records.lengths[0] == 24
    assert records.caches[0].facts.left_out == 2 and records.name(1) == "a.jsonl, line 4"
    assert WORDS.eos_token_id not in (records.row(0)[0][-10:] & ~FLAG)  # a cut answer must not teach an early end


def test_a_text_file_is_cut_into_pieces_of_the_tokens_that_it_has_as_a_whole(opened, monkeypatch):
    monkeypatch.setattr(files, "_PASSAGE", 301)
    monkeypatch.setattr(files, "_CONTEXT", 40)
    whole = "\n\n".join(text.words(DRAWS) + " caf\xe9" for _ in range(200))
    Path("a.txt").write_text(whole, newline="\r\n")
    ids = [*WORDS.encode(whole), WORDS.eos_token_id]
    pieces = [ids[at : at + 50] for at in range(0, len(ids) - 1, 50)]
    assert [side[0][0] for side in sides(opened("a.txt", "text.max_tokens=50", recipe="pretrain").train)] == pieces


def test_workers_write_what_one_process_does_and_a_second_start_reads_no_row(opened, monkeypatch):
    rows = text.conversations(60)
    monkeypatch.setattr(token_cache, "_ROWS_IN_A_CHUNK", 7)
    monkeypatch.setattr(token_cache, "usable_cores", lambda: 2)
    first = opened(text.write_rows("a.jsonl", rows)).train
    assert sides(first) == [by_hand(row["messages"]) for row in rows]
    with monkeypatch.context() as patch:
        patch.delattr(files.Source, "rows")
        assert opened("a.jsonl").train.fingerprint == first.fingerprint
    assert len(opened(text.write_rows("a.jsonl", rows[1:])).train) == 59


def test_copies_of_a_prompt_stay_on_one_side_and_a_common_greeting_trains(opened):
    asked = [*(one for at in range(40) for one in (f"red {at}", f"Red  {at} ")), *["hello"] * 40]
    splits = opened(
        text.write_rows("a.jsonl", [{"prompt": one, "completion": f"cat {at}"} for at, one in enumerate(asked)]),
        "data.holdout=0.3",
    )
    train, val = (
        {" ".join(asked[at].lower().split()) for at in splits.sources[split].places} for split in ("train", "val")
    )
    assert len(val) == 12 and not train & val and "hello" in train


def test_a_mix_gives_each_source_its_share_and_all_its_rows_in_turn():
    sources = np.repeat([0, 1], [90, 10])
    orders = [MixSampler(0, sources, [1, 3]).epoch_order(epoch) for epoch in range(4)]
    assert all(np.bincount(sources[order % 100]).tolist() == [25, 75] and len(set(order)) == 100 for order in orders)
    drawn = np.bincount(np.concatenate(orders) % 100)
    assert set(drawn[:90]) == {1, 2} and set(drawn[90:]) == {30}


@pytest.mark.parametrize("seed", range(4))
def test_steps_by_tokens_are_full_and_take_each_row_once_an_epoch(seed):
    lengths = np.random.default_rng(seed).integers(2, 60, 80)
    sampler = TokenSteps(ShuffledSampler(seed, 80), lengths, 100)
    plan = make_plan(load_config(f"train.steps={sampler.steps_in(3)}", "train.batch_size=4"), 80, 1, 1)
    requests = list(sampler.requests(plan, plan.local_micro_batches(0, 1)))
    steps = [np.concatenate([one.indices for one in requests[at : at + 4]]) for at in range(0, len(requests), 4)]
    assert np.concatenate(steps).tolist() == [at for epoch in range(3) for at in sampler.epoch_order(epoch)]
    assert max(lengths[step].sum() for step in steps) <= 100
    assert sum(lengths[step].sum() + lengths[after[0]] <= 100 for step, after in pairwise(steps)) <= 2
    assert [one.indices.tolist() for one in sampler.requests(plan, plan.local_micro_batches(0, 1), 30)] == [
        one.indices.tolist() for one in requests[120:]
    ]


def test_a_steps_rows_are_dealt_out_evenly_by_their_tokens():
    lengths, base = np.random.default_rng(0).integers(20, 500, 320), ShuffledSampler(0, 320)
    plan = make_plan(load_config("train.batch_size=32", "train.micro_batch_size=8", "train.epochs=1"), 320, 1)
    dealt, plain = (
        np.array([one.indices for one in sampler.requests(plan, plan.local_micro_batches(0, 1))]).reshape(10, 4, 8)
        for sampler in (EvenTokens(base, lengths), base)
    )
    assert np.array_equal(np.sort(dealt.reshape(10, -1)), np.sort(plain.reshape(10, -1)))
    uneven = [(tokens.max(1) / tokens.mean(1)).mean() for tokens in (lengths[dealt].sum(2), lengths[plain].sum(2))]
    assert uneven[0] < 1.02 < 1.1 < uneven[1]
