"""Folders of files, on a disk or in an object store. This package does not import torch."""

from pathlib import Path

from trainer.errors import UserError
from trainer.storage.base import Store
from trainer.storage.local import LocalStore
from trainer.storage.remote import RemoteStore

__all__ = ["SCHEMES", "Store", "open_store"]

SCHEMES = ("s3://", "gs://", "az://")


def open_store(location: str, retry_seconds: float) -> Store:
    """Opens the folder at `location`, a path or a URL. A request that fails is retried for `retry_seconds`."""
    if location.startswith(SCHEMES):
        return RemoteStore(location, retry_seconds)
    if "://" in location:
        raise UserError(f"{location} is not a path or an s3://, gs:// or az:// URL. Use one of those.")
    return LocalStore(Path(location).expanduser())
