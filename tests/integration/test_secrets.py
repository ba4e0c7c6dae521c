"""A URL's password or signature reaches the server and nothing else, and images reach W&B only when asked."""

import json
import shutil
from pathlib import Path

import pytest

from support.runs import command, cut_at, difference, succeed
from support.shards import write_shards
from support.web import serving
from trainer.redaction import redacted

RUN = ["model.name=mlp", "train.steps=4", "train.batch_size=8", "checkpoint.every_steps=2", "data.cache_dir=cache"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("https://me:pw@host/a.tar?sig=1&b=2", "https://host/a.tar"),
        ("See https://token@host:8080/a.tar#key=1, then stop.", "See https://host:8080/a.tar, then stop."),
        ("https://me:p/w@x@host/a-{0..3}.tar", "https://host/a-{0..3}.tar"),
        ("HTTP://host/a.tar?bare", "HTTP://host/a.tar"),
        ("az://box/a?sv=1&sig=x%2F", "az://box/a"),
        ("data.source=s3://key:secret@bucket/a", "data.source=s3://bucket/a"),
        *((same, same) for same in ("s3://bucket/train-?.tar", "hf://owner/name@main", "http://host:80/a@b", "a?b=1")),
    ],
)
def test_a_url_loses_its_secrets_and_nothing_else(text, kept):
    assert redacted({"key": [text]}) == {"key": [kept]}


def leaks(*outputs):
    files = [path for path in Path().rglob("*") if path.is_file()]
    found = [path for path in files if b"SECRET" in path.read_bytes() or "SECRET" in str(path)]
    return found + [text for done in outputs for text in (done.stdout, done.stderr) if "SECRET" in text]


def test_no_file_of_a_run_and_no_output_has_a_secret_and_a_fresh_signature_resumes():
    shards, valid = write_shards("shards", [12] * 4), ["SECRET1"]

    def answer(path, query):
        return (shards / path.strip("/")).read_bytes() if query.get("sig") == valid else None

    def url(signature):
        return f"data.source={address.replace('//', '//me:SECRET0@')}/train-{{000..003}}.tar?sig={signature}"

    logged = [*RUN, "log.wandb.artifact=true", "log.wandb.images=true", "log.trackers=tensorboard"]
    env = {"WANDB_MODE": "offline", "WANDB_DATA_DIR": str(Path("wandb-data").absolute())}
    with serving(answer) as (address, _):
        first = succeed("train", url("SECRET1"), *logged, env=env)
        [run] = Path("runs").iterdir()
        assert list(run.rglob("*.wandb")) and not leaks(first)
        cut_at(2, shutil.move(run, "unbroken"), run)
        shutil.rmtree("cache")
        valid[0] = "SECRET2"
        stale, bare = command("train", url("SECRET1"), *logged, env=env), command("eval", "unbroken")
        resumed = succeed("train", url("SECRET2"), *logged, env=env)
        scored = succeed("eval", run, url("SECRET2"))
    assert stale.returncode == bare.returncode == 2 and "signature" in bare.stderr
    assert "Resuming from step 2." in resumed.stderr and difference(run, "unbroken") == 0
    assert json.loads(scored.stdout)["val_samples"] == json.loads(first.stdout)["val_samples"]
    assert not leaks(stale, bare, resumed, scored, command("train", "data.sorce=" + url("SECRET1")))


@pytest.mark.parametrize("asked", [False, True])
def test_wandb_gets_images_and_their_names_only_when_asked(pictures, asked):
    settings = [f"data.source={pictures}", *RUN, "run.dir=run", *["log.wandb.images=true"] * asked]
    succeed("train", *settings, env={"WANDB_MODE": "offline", "WANDB_DATA_DIR": str(Path("run/wandb").absolute())})
    files = [path for path in Path("run/wandb").rglob("*") if path.is_file()]
    assert any(path.read_bytes().startswith(b"\xff\xd8") for path in files) == asked
    assert any(b"val/ant/0" in path.read_bytes() for path in files) == asked
    assert any("confusion" in path.name for path in files)
