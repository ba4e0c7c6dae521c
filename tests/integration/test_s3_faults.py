"""What the store does about a slow, broken or refusing service."""

import os
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from support.nodes import need
from support.s3 import Relay
from trainer import RunError, UserError
from trainer.config.schema import DataConfig
from trainer.storage import connections, objects, open_store
from trainer.storage.copies import locked_copy
from trainer.storage.objects import ObjectClient


@pytest.fixture
def store(bucket):
    return open_store(f"s3://{bucket.name}", 1)


def test_a_service_that_never_answers_is_given_up_on(bucket, relay, monkeypatch):
    monkeypatch.setattr(connections, "SILENT_SECONDS", 0.3)
    store, released = open_store(f"s3://{bucket.name}", 1), threading.Event()
    relay.fault = lambda method, path: "drop" if released.wait(50) else None
    try:
        for call in (lambda: store.read("a"), lambda: store.write("a", b"x"), store.entries):
            with pytest.raises(RunError, match=r"no answer in time.*run\.retry_seconds \(1\)"):
                call()
    finally:
        released.set()


def test_a_large_object_moves_in_parts_and_a_fault_costs_one(bucket, relay):
    store, sent = open_store(f"s3://{bucket.name}", 30), []
    content, faults = os.urandom(2 * objects.PART + 5), [500]
    relay.fault = lambda method, path: (
        sent.append(method) or (faults.pop() if faults and "partNumber=2" in path else None)
    )
    store.write("large", content)
    assert relay.largest_body < objects.PART * 1.01 and not faults and sent.count("PUT") == 4
    assert bucket.Object("large").get()["Body"].read() == content == store.read("large")
    assert store.read("large", 7) == content[:7]
    store.write("empty", b"")
    assert store.read("empty") == store.read("empty", 7) == b""


def test_an_upload_that_fails_leaves_no_parts_to_be_billed(store, bucket, relay):
    relay.fault = lambda method, path: 403 if "partNumber=2" in path else None
    with pytest.raises(UserError, match="s3:PutObject"):
        store.write("large", bytes(objects.PART + 5))
    assert not list(bucket.multipart_uploads.all()) and store.entries() == []


def test_a_part_on_a_slow_line_gets_more_time_than_a_small_request(bucket, relay, monkeypatch):
    monkeypatch.setattr(connections, "SILENT_SECONDS", 0.2)
    relay.fault = lambda method, path: threading.Event().wait(0.4) or None
    open_store(f"s3://{bucket.name}", 0).write("slow", bytes(2 << 20))
    assert bucket.Object("slow").content_length == 2 << 20


def test_a_download_goes_on_where_it_broke_off(bucket, relay, monkeypatch):
    monkeypatch.setattr(objects, "PART", 1000)
    monkeypatch.setattr(objects, "_PARTS_AT_ONCE", 1)
    bucket.put_object(Key="shard", Body=(content := os.urandom(3500)))
    found = (client := ObjectClient(f"s3://{bucket.name}", 1)).described("shard")
    relay.fault = lambda method, path: 503 if relay.ranges[-1] == "bytes=2000-2999" else None
    with pytest.raises(RunError, match="Gave up"), locked_copy(client, "shard", DataConfig()) as copy:
        copy.fetch([found])
    relay.fault, relay.ranges = lambda method, path: None, []
    with locked_copy(client, "shard", DataConfig()) as copy:
        copy.fetch([found])
    assert (copy.root / "shard").read_bytes() == content and relay.ranges == ["bytes=2000-2999", "bytes=3000-3499"]


def test_a_stream_that_is_cut_goes_on_where_it_was(bucket, relay):
    bucket.put_object(Key="shard", Body=(content := os.urandom(6 << 20)))
    found, faults = (client := ObjectClient(f"s3://{bucket.name}", 5)).described("shard"), ["cut"]
    relay.fault = lambda method, path: faults.pop() if faults else None
    with Path("shard").open("wb") as file:
        client.download(found, file)
    assert Path("shard").read_bytes() == content and int(relay.ranges[-1][6:].partition("-")[0]) >= 1 << 20


@pytest.mark.skipif("TRAINER_TEST_S3_PORT" in os.environ, reason="only moto's pages can be made short")
def test_a_fault_in_a_long_listing_costs_one_page(bucket, relay, monkeypatch):
    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    monkeypatch.setattr(objects, "_PAGE", 2)
    client, keys, asked = ObjectClient(f"s3://{bucket.name}", 5), ["set/0", "set/1", "set/2"], []
    for key in keys:
        client.upload(key, b"x")
    relay.fault = lambda method, path: asked.append(path) or (503 if len(asked) == 2 else None)
    assert [found.key for found in client.listed("set")] == keys and len(asked) == 3


@pytest.mark.parametrize("redirect", [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_each_kind_of_request_follows_the_redirect_to_the_buckets_region(bucket, relay, redirect, messages):
    relay.region, relay.redirect, url = "eu-north-1", redirect, f"s3://{bucket.name}"
    open_store(url, 0).write("a", b"x")
    open_store(url, 0).write("large", bytes(objects.PART + 1))
    assert open_store(url, 0).entries() == ["a", "large"] and ObjectClient(url, 0).described("a").size == 1
    open_store(url, 0).remove("large")
    store, relay.failed = open_store(url, 0), 0
    assert (store.read("a"), store.read("large"), store.entries()) == (b"x", None, ["a"])
    assert relay.failed == 2, "only the first request and the question for the region go astray"
    assert "Trying again" not in messages.text


def test_a_redirect_that_names_no_region_is_an_error_at_once(store, relay):
    relay.fault = lambda method, path: (301, "PermanentRedirect")
    with pytest.raises(UserError, match=r"redirect.*region.*AWS_ENDPOINT_URL"):
        store.entries()
    assert relay.failed == 3


def test_a_profile_gives_the_keys_the_region_and_the_endpoint_and_is_read_again_on_expiry(bucket, relay, monkeypatch):
    def write_profile(token):
        keys = f"aws_access_key_id=testing\naws_secret_access_key=testing\naws_session_token={token}"
        Path("config").write_text(f"[profile lab]\n{keys}\nregion=eu-west-2\nendpoint_url={endpoint}\n")

    endpoint = os.environ["AWS_ENDPOINT_URL"]
    bucket.put_object(Key="a", Body=b"x")
    write_profile("old")
    with monkeypatch.context() as patch:
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION", "AWS_ENDPOINT_URL"):
            patch.delenv(name)
        patch.setenv("AWS_CONFIG_FILE", "config")
        patch.setenv("AWS_PROFILE", "lab")
        store = open_store(f"s3://{bucket.name}", 0)
        write_profile("")
        relay.signatures.clear()
        relay.fault = lambda method, path: (400, "ExpiredToken") if "security-token" in relay.signatures[-1] else None
        assert store.read("a") == b"x" and relay.failed == 1
        assert "Credential=testing/" in relay.signatures[0] and "/eu-west-2/s3/" in relay.signatures[0]
        patch.setenv("AWS_PROFILE", "absent")
        with pytest.raises(UserError, match=r"profile \(absent\) could not be found"):
            open_store(f"s3://{bucket.name}", 0)


def test_a_private_authority_is_trusted_by_aws_ca_bundle(bucket, s3_port, monkeypatch):
    need("openssl")
    request = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out own.pem -subj /CN=tests"
    extensions = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    subprocess.run(f"{request} {extensions}".split(), check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("own.pem", "key.pem")
    with Relay(s3_port, tls) as relay:
        relay.region = "eu-north-1"
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://127.0.0.1:{relay.server_port}")
        with pytest.raises(UserError, match=r"certificate.*AWS_CA_BUNDLE"):
            open_store(f"s3://{bucket.name}", 30).write("a", b"x")
        monkeypatch.setenv("AWS_CA_BUNDLE", "own.pem")
        open_store(f"s3://{bucket.name}", 0).write("a", bytes(2 << 20))
        relay.shutdown()
    assert bucket.Object("a").content_length == 2 << 20


def test_a_profile_may_put_the_bucket_into_the_host_name(relay, monkeypatch):
    """The relay acts as a proxy here, and so sees the whole URL without a look-up of its host."""
    Path("config").write_text("[default]\ns3 =\n  addressing_style = virtual\n")
    monkeypatch.setenv("http_proxy", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("HTTP_PROXY", os.environ["AWS_ENDPOINT_URL"])
    for name, value in {"AWS_CONFIG_FILE": "config", "AWS_ENDPOINT_URL": "http://localhost:1"}.items():
        monkeypatch.setenv(name, value)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name)
    asked = []
    relay.fault = lambda method, path: asked.append(path) or (404, "NoSuchKey")
    assert open_store("s3://photos/run", 0).read("a") is None and asked == ["http://photos.localhost:1/run/a"]


def test_keys_in_the_environment_need_no_extra(bucket, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "botocore.session", None)
        patch.delenv("AWS_DEFAULT_REGION")
        open_store(f"s3://{bucket.name}", 0).write("a", b"x")
        patch.delenv("AWS_ACCESS_KEY_ID")
        with pytest.raises(UserError, match=r'pip install "portable-trainer\[s3\]"'):
            open_store(f"s3://{bucket.name}", 0)
    assert bucket.Object("a").get()["Body"].read() == b"x"


def test_a_key_that_is_no_path_is_named(bucket):
    with pytest.raises(UserError, match=r"runs//a/b.*Rename it"):
        open_store(f"s3://{bucket.name}/runs//a", 30).read("b")


def test_each_refusal_has_its_own_message(store, relay):
    relay.fault = lambda method, path: 403
    calls = {"GetObject": lambda: store.read("a"), "PutObject": lambda: store.write("a", b"")}
    for permission, call in (calls | {"ListBucket": store.entries, "DeleteObject": lambda: store.remove("a")}).items():
        with pytest.raises(UserError, match=f"Grant these keys s3:{permission}"):
            call()
    relay.fault = lambda method, path: (400, "ExpiredToken")
    with pytest.raises(RunError, match="token has expired"):
        store.read("a")
    relay.fault = lambda method, path: (403, "SignatureDoesNotMatch")
    with pytest.raises(UserError, match=r"SignatureDoesNotMatch.*AWS_SECRET_ACCESS_KEY"):
        store.entries()


def test_a_public_bucket_is_read_without_keys(bucket, relay, monkeypatch, messages):
    if "TRAINER_TEST_S3_PORT" in os.environ:
        pytest.skip("that server is set up with keys")
    bucket.put_object(Key="a", Body=b"open", ACL="public-read")
    with monkeypatch.context() as without:
        without.delenv("AWS_ACCESS_KEY_ID")
        without.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(UserError, match="no credentials were found"):
            open_store(f"s3://{bucket.name}", 1).write("b", b"")
        store = open_store(f"s3://{bucket.name}", 1)
        assert store.read("a") == b"open"
        assert "read as a public bucket" in messages.text
        relay.fault = lambda method, path: 403
        with pytest.raises(UserError, match="not open to all"):
            store.read("a")
