"""Chooses the objects that a source in an object store needs, and copies them into the node's cache."""

from pathlib import Path

from trainer.data.formats.naming import is_clutter
from trainer.data.reading import Reading
from trainer.errors import UserError
from trainer.storage.connections import split_url
from trainer.storage.copies import files_below, locked_copy
from trainer.storage.objects import ObjectClient, StoredObject


def copy_from_store(url: str, reading: Reading) -> Path:
    """Returns the local path that stands for `url`."""
    root, key = split_url(url)
    bucket = root.partition("://")[2]
    if not bucket or is_clutter(bucket) or ".." in key.split("/"):
        raise UserError(f"{url} is not of the form {root.removesuffix(bucket)}bucket/path. Correct it.")
    client = ObjectClient(root, reading.retry_seconds)
    with locked_copy(client, key, reading) as copy:
        # The likelier of a file and a folder is asked for first, because the credentials may not allow the other.
        single = client.described(key) if Path(key).suffix else None
        wanted = [] if single else data_below(client, key)
        if key and not wanted and (single := single or client.described(key)):
            copy.fetch([single])
            wanted = [single, *reading.formats.companions(client, key, copy.root / key, reading)]
        if not wanted:
            raise UserError(f"There is nothing at {url}. Check the bucket and the path.")
        copy.keep_only(wanted)
        copy.fetch(wanted)
    return copy.root / key


def data_below(client: ObjectClient, folder: str) -> list[StoredObject]:
    """Returns the files below a folder, without hidden ones and other clutter."""
    files = files_below(client, folder)
    return [one for one in files if not any(map(is_clutter, one.key.removeprefix(folder).lstrip("/").split("/")))]
