"""Streamed runs from stores on loopback that fail, and runs that live in Google's and Azure's."""

import json
import os
import secrets
from pathlib import Path

import pytest

import trainer
from support.groups import in_group
from support.runs import BIN, answer, command, saved_steps, succeed, summary
from support.s3 import s3_server
from support.shards import write_shards
from support.web import hub, serving
from trainer import RunError, UserError
from trainer.storage import open_store

BASE = ["model.name=support.nets:Net", "train.batch_size=8", "train.micro_batch_size=2", "train.epochs=2"]
BASE += ["backend.exact=true", "backend.precision=fp32", "checkpoint.every_steps=20", "checkpoint.keep=9"]
BASE += ["data.stream=true", "data.mean=0.5", "data.std=0.25", "augment.flip=true"]
SMALL_CACHE = "data.cache_mb=0.15"


def write_set(root, kind="tar"):
    write_shards(root, [12] * 24, kind), write_shards(root, [12, 5], kind, name="val", start=288)
    return Path(root)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    root = tmp_path_factory.mktemp("streamed")
    trainer.fit(BASE, f"data.source={write_set(root / 'set')}", f"run.dir={root}/run")
    return root


def upload(folder, url):
    store = open_store(url, 5)
    for path in Path(folder).iterdir():
        store.write(path.name, path.read_bytes())
    return url


@pytest.fixture
def remote(local, bucket):
    return [
        *BASE,
        f"data.source={upload(local / 'set', f's3://{bucket.name}/set')}",
        SMALL_CACHE,
        "data.cache_dir=cache",
    ]


@pytest.mark.slow
def test_a_streamed_run_is_scored_exported_and_shown(local):
    result = summary(local / "run")
    assert (result["train_samples"], result["val_samples"], result["val_top1"]) == (288, 17, 1.0)
    assert answer("eval", local / "run")["val_loss"] == pytest.approx(result["val_loss"], rel=1e-4)
    assert answer("export", local / "run", "--out", "a.onnx", "--int8", "--json")["models"][1]["val_samples"] == 17
    assert len((local / "run/val-predictions.csv").read_text().splitlines()) == 18


def test_a_kill_and_a_resume_on_another_layout_and_cache_give_the_same_bits(local, remote):
    remote = [*remote, "model.name=support.faults:Faulty"]
    unbroken = trainer.fit(remote, "run.dir=whole").summary
    killed = command("train", *remote, "run.dir=cut", env={"FAULT": "0:50:SIGKILL"})
    assert killed.returncode == -9 and saved_steps("cut")
    settings = (
        remote,
        "run.dir=cut",
        "data.cache_dir=other",
        "data.cache_mb=0.3",
        "backend.strategy=zero3",
        "data.workers=1",
    )
    resumed = in_group(2, lambda: trainer.fit(*settings).summary)
    assert resumed["weights_sha256"] == unbroken["weights_sha256"] == summary(local / "run")["weights_sha256"]
    assert resumed["val_loss"] == unbroken["val_loss"]


def test_a_hold_out_of_parquet_is_whole_row_groups(bucket):
    url = upload(write_shards("set", [24] * 5, "parquet"), f"s3://{bucket.name}/a b")
    result = trainer.fit(
        BASE, f"data.source={url}/train-*.parquet", "data.stream=auto", "train.epochs=1", "run.dir=run"
    ).summary
    assert (result["train_samples"], result["val_samples"]) == (108, 12)
    assert answer("eval", "run")["val_loss"] == pytest.approx(result["val_loss"], rel=1e-4)


@pytest.mark.slow
def test_a_store_that_drops_throttles_and_cuts_short_costs_only_time(local, remote, relay):
    faults = iter([None, "drop", None, 503, "cut", None, 500, "cut", "cut", None] * 3)
    relay.fault = lambda method, path: next(faults, None) if method == "GET" and ".tar" in path else None
    assert (
        trainer.fit(remote).summary["weights_sha256"] == summary(local / "run")["weights_sha256"] and relay.failed == 18
    )


def test_a_store_that_stays_down_ends_the_run_with_one_message_and_a_whole_checkpoint(local, remote, relay):
    relay.fault = lambda method, path: 503 if saved_steps("run") else None
    done = command("train", *remote, "run.dir=run", "run.retry_seconds=0.5", "checkpoint.best=null")
    errors = [line for line in done.stderr.splitlines() if line.startswith(("error", "Traceback"))]
    assert done.returncode == 1 and len(errors) == 1 and "Gave up after run.retry_seconds" in errors[0]
    relay.fault = lambda method, path: None
    assert trainer.fit(remote, "run.dir=run").summary["weights_sha256"] == summary(local / "run")["weights_sha256"]


def test_a_shard_that_has_changed_before_a_resume_is_noticed(remote, bucket):
    trainer.fit(remote, "run.dir=run", "train.steps=2")
    changed = write_shards("new", [12] * 6, label=lambda number: (number + 1) % 3) / "train-005.tar"
    bucket.put_object(Key="set/train-005.tar", Body=changed.read_bytes())
    with pytest.raises(UserError, match="the train data has other contents"):
        trainer.fit(remote, "run.dir=run", "train.steps=4")


@pytest.mark.slow
def test_a_set_on_the_hub_is_streamed():
    with serving(hub("lab/trees", write_set("hub/data", "parquet").parent)) as (address, asked):
        env = {"HF_ENDPOINT": address, "HF_HUB_OFFLINE": "0", "HF_HOME": str(Path("home").absolute())}
        done = succeed("train", *BASE, "data.source=lab/trees", "train.epochs=1", program=[BIN / "trainer"], env=env)
    assert (json.loads(done.stdout)["train_samples"], json.loads(done.stdout)["val_samples"]) == (288, 17)
    assert all(f"/resolve/{'c' * 40}/" in path for path in asked if path.endswith(".parquet"))


@pytest.fixture(params=["gs", "az"])
def container(request, monkeypatch):
    """Google's XML API is S3's, so moto stands in for it. Azure's is Azurite, if TRAINER_TEST_AZURE has its address."""
    name = f"test{secrets.token_hex(4)}"
    if request.param == "az":
        if "TRAINER_TEST_AZURE" not in os.environ:
            pytest.skip("TRAINER_TEST_AZURE has no connection string of an emulator")
        from azure.storage.blob import BlobServiceClient

        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", os.environ["TRAINER_TEST_AZURE"])
        BlobServiceClient.from_connection_string(
            os.environ["TRAINER_TEST_AZURE"], api_version="2023-11-03"
        ).create_container(name)
        yield f"az://{name}"
        return
    import boto3

    monkeypatch.delenv("TRAINER_TEST_S3_PORT", raising=False)
    with s3_server() as port:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", address := f"http://127.0.0.1:{port}")
        keys = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing", "region_name": "us-east-1"}
        boto3.client("s3", endpoint_url=address, **keys).create_bucket(Bucket=name)
        yield f"gs://{name}"


def test_data_and_a_run_live_in_other_stores(local, container):
    settings = [
        *BASE,
        f"data.source={upload(local / 'set', f'{container}/set')}",
        "data.cache_dir=cache",
        "schedule.name=constant",
    ]
    trainer.fit(settings, f"run.dir={container}/run", "train.steps=3")
    resumed, unbroken = (
        trainer.fit(settings, f"run.dir={place}", "train.steps=6").summary for place in (f"{container}/run", "run")
    )
    assert resumed["weights_sha256"] == unbroken["weights_sha256"]
    assert answer("eval", f"{container}/run", "data.stream=false")["val_loss"] == pytest.approx(
        unbroken["val_loss"], rel=1e-4
    )
    store, large = open_store(f"{container}/files", 5), os.urandom(17 << 20)
    store.write("a/large", large), store.write("empty", b"")
    assert (store.read("a/large"), store.read("a/large", 3), store.read("empty", 3), store.read("no")) == (
        large,
        large[:3],
        b"",
        None,
    )
    store.remove("empty"), store.remove("no")
    assert (store.entries(), store.entries("a"), store.entries("no")) == (["a"], ["large"], [])
    with pytest.raises((UserError, RunError), match="absent"):
        trainer.fit(settings, f"run.dir={container}absent/run", "run.retry_seconds=1")
