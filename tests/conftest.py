import gc
import os
import secrets
import socket
from pathlib import Path

import pytest

from support.images import write_folders
from support.s3 import Relay, s3_server

# Nothing leaves this machine, and no setting of the developer's shell reaches a run.
for name in [
    name
    for name in os.environ
    if name.startswith(
        ("WANDB_", "TRAINER__", "ACCELERATE_", "AWS_", "FSSPEC_", "AZURE_", "GOOGLE_", "STORAGE_EMULATOR")
    )
]:
    del os.environ[name]
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", ORT_DISABLE_TELEMETRY="1")
# New interpreters find `support` and `sitecustomize` in this folder, and the same trainer as this process does.
_inherited = [str(Path(path).absolute()) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys([str(Path(__file__).parent), *_inherited]))

os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_CONFIG_FILE=os.devnull, AWS_SHARED_CREDENTIALS_FILE=os.devnull)
os.environ.update(NO_GCE_CHECK="true")

# A store that a test has not started is a port of ours that refuses. Azure's client opens nothing without an account.
_closed = socket.socket()
_closed.bind(("127.0.0.1", 0))
_nowhere = f"127.0.0.1:{_closed.getsockname()[1]}"
os.environ.update(AWS_ENDPOINT_URL=f"http://{_nowhere}", STORAGE_EMULATOR_HOST=f"http://{_nowhere}")
os.environ.update(GCE_METADATA_HOST=_nowhere, GCE_METADATA_IP=_nowhere)

# Tests run side by side, and an OpenMP thread that spins while it waits would hold up the others tenfold.
os.environ["OMP_WAIT_POLICY"] = "passive"
os.environ["OMP_NUM_THREADS"] = "1"

# The tests that need a hub start their own, and name it to a new process.
os.environ.update(HF_HUB_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1")


def pytest_configure(config):
    config.pluginmanager.import_plugin("support.network_guard")


@pytest.fixture(autouse=True, scope="session")
def _keep_caches_apart(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WANDB_DATA_DIR"] = os.environ["WANDB_CACHE_DIR"] = str(tmp_path_factory.mktemp("wandb"))


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _fork_spawned_processes(request, monkeypatch):
    from support.forks import fork_spawned_processes

    if not request.node.get_closest_marker("gpu"):
        fork_spawned_processes(monkeypatch.setattr)


def pytest_collection_finish():
    gc.freeze()  # or each collection, of which DeepSpeed asks for many, would walk through all of torch


@pytest.fixture(scope="session")
def pictures(tmp_path_factory):
    """Class folders of 12x12 colour images: 96 to train on, 23 to validate."""
    return str(write_folders(tmp_path_factory.mktemp("pictures"), train=96, val=23))


@pytest.fixture(scope="session")
def real_data():
    if "TRAINER_TEST_DATA" not in os.environ:
        pytest.skip("TRAINER_TEST_DATA does not name the folder of real data")
    return Path(os.environ["TRAINER_TEST_DATA"])


@pytest.fixture
def messages(caplog):
    """What the trainer tells the user."""
    from trainer.utils.messages import log

    log.addHandler(caplog.handler)
    yield caplog
    log.removeHandler(caplog.handler)


@pytest.fixture(scope="session")
def s3_port():
    with s3_server() as port:
        yield port


@pytest.fixture
def relay(s3_port, monkeypatch):
    with Relay(s3_port) as relay:
        keys = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_DEFAULT_REGION": "us-east-1"}
        for name, value in (keys | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.server_port}"}).items():
            monkeypatch.setenv(name, value)
        yield relay
        relay.shutdown()


@pytest.fixture
def bucket(relay, s3_port):
    import boto3

    bucket = boto3.resource("s3", endpoint_url=f"http://127.0.0.1:{s3_port}").Bucket(f"test-{secrets.token_hex(4)}")
    bucket.create()
    yield bucket
    bucket.objects.delete()
    bucket.delete()
