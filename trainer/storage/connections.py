"""Connects obstore to a bucket, a web server or the disk, with the settings that each service's own tools use."""

import os
import ssl
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import Request, urlopen

from trainer.errors import UserError
from trainer.utils import first_line, log

CHECK_THE_SETTINGS = {
    "s3": "Check the bucket, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN and AWS_ENDPOINT_URL.",
    "gs": "Check the bucket and GOOGLE_APPLICATION_CREDENTIALS.",
    "az": "Check the container, AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or another credential.",
}
# A large body may take any time, but a request fails once the server has been silent for this long.
SILENT_SECONDS = 20.0


def split_url(url: str) -> tuple[str, str]:
    """Returns the root, which is a bucket or a server, and the key within it. A local path has an empty root."""
    scheme, found, rest = url.partition("://")
    if not found:
        return "", os.path.abspath(os.path.expanduser(url)).lstrip("/")  # noqa: PTH100, PTH111
    if scheme.startswith("http"):
        parts = urlsplit(url)
        return f"{scheme}://{parts.netloc}" + (f"?{parts.query}" if parts.query else ""), unquote(parts.path).strip("/")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket}", key.strip("/")


def connect(root: str, headers: dict[str, str], region: str | None = None) -> Any:
    """Returns obstore's store for `root`, which sends `headers`. `region` replaces the configured one in S3."""
    from obstore import exceptions, store

    scheme, _, bucket = root.partition("://")
    timeouts = {"timeout": "24h", "connect_timeout": "10s", "read_timeout": timedelta(seconds=SILENT_SECONDS)}
    client = {"allow_http": True, "default_headers": headers, **timeouts}
    # The caller retries, so that one deadline covers every kind of fault.
    settings: dict[str, Any] = {"retry_config": {"max_retries": 0}, "client_options": client}
    try:
        if scheme == "s3":
            aws = _aws(bucket, region or _variable("AWS_REGION", "AWS_DEFAULT_REGION"))
            if certificates := aws.pop("ca_bundle"):
                client["root_certificate"] = Path(certificates).expanduser().read_bytes()
            return store.S3Store(bucket, **settings, **aws, disable_bulk_delete=True)
        if scheme == "gs":
            emulator = os.environ.get("STORAGE_EMULATOR_HOST")
            google: dict[str, Any] = {"base_url": emulator, "bearer_token": "emulator"} if emulator else {}
            return store.GCSStore(bucket, **settings, **google)
        if scheme == "az":
            return store.AzureStore(bucket, **settings, **_azure())
        return store.HTTPStore(root, **settings) if root else store.LocalStore("/")
    except (exceptions.BaseError, ValueError, OSError) as error:
        fix = CHECK_THE_SETTINGS.get(scheme, "Check the URL.")
        raise UserError(f"Cannot open {root}: {first_line(error)}. {fix}") from None


def bucket_region(store: Any) -> str:
    """Asks S3 where a bucket is. Even a refusal names the region, in a header that obstore does not pass on."""
    config, certificates = store.config, store.client_options.get("root_certificate")
    bucket = "" if config.get("virtual_hosted_style_request") == "true" else config["bucket"]
    request = Request(f"{config['endpoint_url_s3'].rstrip('/')}/{bucket}", method="HEAD")
    trusted = ssl.create_default_context(cadata=certificates and certificates.decode("ascii", "ignore"))
    try:
        answer = urlopen(request, timeout=SILENT_SECONDS, context=trusted)
    except HTTPError as refusal:
        answer = refusal
    with answer:
        return answer.headers.get("x-amz-bucket-region", config["region"])


def _variable(*names: str) -> str | None:
    return next(filter(None, map(os.environ.get, names)), None)


def _aws(bucket: str, region: str | None) -> dict[str, Any]:
    """Returns S3's settings. obstore knows only the environment, so botocore finds profiles, roles and sign-ons."""
    endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
    try:
        from botocore.exceptions import BotoCoreError, ClientError
        from botocore.session import Session
    except ImportError:
        if not _variable("AWS_ACCESS_KEY_ID"):
            raise UserError(
                "AWS_ACCESS_KEY_ID is not set, and AWS profiles, roles and public buckets need botocore. "
                'Set the keys, or run: pip install "portable-trainer[s3]"'
            ) from None
        region = region or "us-east-1"
        endpoint = endpoint or f"https://s3.{region}.amazonaws.com"
        return {"region": region, "aws_endpoint_url_s3": endpoint, "ca_bundle": _variable("AWS_CA_BUNDLE")}
    try:
        keys = (session := Session()).get_credentials()
        region = region or session.get_config_variable("region") or "us-east-1"
        endpoint = endpoint or session.create_client("s3", region).meta.endpoint_url
    except (BotoCoreError, ClientError) as error:
        raise UserError(f"Cannot find S3's credentials: {first_line(error)}. {CHECK_THE_SETTINGS['s3']}") from None

    def current_keys() -> dict[str, Any]:
        now = keys.get_frozen_credentials()
        signing = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token or None}
        return signing | {"expires_at": datetime.now(UTC) + timedelta(minutes=10)}

    found = {"region": region, "aws_endpoint_url_s3": endpoint, "ca_bundle": session.get_config_variable("ca_bundle")}
    if (session.get_config_variable("s3") or {}).get("addressing_style") == "virtual":
        found |= {"aws_endpoint_url_s3": endpoint.replace("://", f"://{bucket}."), "virtual_hosted_style_request": True}
    if not keys:
        _announce_public(bucket)
    return found | ({"credential_provider": current_keys} if keys else {"skip_signature": True})


@cache
def _announce_public(bucket: str) -> None:
    log.info(f"No credentials were found, so s3://{bucket} is read as a public bucket.")


def _azure() -> dict[str, Any]:
    """Returns the settings in Azure's connection string, which obstore does not read."""
    parts = dict(
        part.split("=", 1) for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";") if "=" in part
    )
    names = {
        "AccountName": "account_name",
        "AccountKey": "account_key",
        "BlobEndpoint": "endpoint",
        "SharedAccessSignature": "sas_key",
    }
    return {name: parts[key] for key, name in names.items() if key in parts}
