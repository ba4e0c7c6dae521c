"""Chooses the objects that a source in an object store needs, and copies them into the node's cache."""

import posixpath
from pathlib import Path

from trainer.errors import UserError
from trainer.storage.connections import split_url
from trainer.storage.copies import files_below, locked_copy
from trainer.storage.objects import ObjectClient, StoredObject
from trainer.vision.formats.idx import is_idx_images
from trainer.vision.formats.image_index import folded
from trainer.vision.formats.listing import IMAGE_EXTENSIONS
from trainer.vision.formats.naming import is_clutter
from trainer.vision.formats.reading import Reading
from trainer.vision.formats.table_text import JSON_LINES, NoListError, read_table


def copy_from_store(url: str, config: Reading, retry_seconds: float) -> Path:
    """Returns the local path that stands for `url`. A request that fails is retried for `retry_seconds`."""
    root, key = split_url(url)
    bucket = root.partition("://")[2]
    if not bucket or is_clutter(bucket) or ".." in key.split("/"):
        raise UserError(f"{url} is not of the form {root.removesuffix(bucket)}bucket/path. Correct it.")
    client = ObjectClient(root, retry_seconds)
    with locked_copy(client, key, config) as copy:
        # The likelier of a file and a folder is asked for first, because the credentials may not allow the other.
        single = client.described(key) if Path(key).suffix else None
        wanted = [] if single else _data_below(client, key)
        if key and not wanted and (single := single or client.described(key)):
            copy.fetch([single])
            wanted = [single, *_companions(client, key, copy.root / key, config)]
        if not wanted:
            raise UserError(f"There is nothing at {url}. Check the bucket and the path.")
        copy.keep_only(wanted)
        copy.fetch(wanted)
    return copy.root / key


def _data_below(client: ObjectClient, folder: str) -> list[StoredObject]:
    """Returns the files below a folder, without hidden ones and other clutter."""
    files = files_below(client, folder)
    return [one for one in files if not any(map(is_clutter, one.key.removeprefix(folder).lstrip("/").split("/")))]


def _companions(client: ObjectClient, key: str, local: Path, config: Reading) -> list[StoredObject]:
    """Returns what a single file is of no use without: an IDX file's labels, or the images that a table lists."""
    folder = posixpath.dirname(key)
    if is_idx_images(local):
        prefix = key[: key.lower().rindex("images")]
        beside = [name.removeprefix(prefix) for name in client.children(folder) if name.startswith(prefix)]
        return [
            one for name in beside if name.lower().startswith("labels") and (one := client.described(prefix + name))
        ]
    if local.suffix.lower() not in (".csv", ".tsv", ".txt", *JSON_LINES):
        return []
    try:
        table = read_table(local, config)
        written = [name.replace("\\", "/") for name in table.column(table.images)]
    except NoListError:
        written = []
    listed = {posixpath.normpath(posixpath.join(folder, name)) for name in written}
    inside = [path for path in listed if not path.startswith(("/", "../"))]
    shared = posixpath.commonpath([folder, *inside])
    spellings = set(map(folded, inside))
    objects = [found for found in _data_below(client, shared) if found.key != key]
    named = [found for found in objects if folded(found.key) in spellings]
    # A table may give ids in place of paths, and those are looked up among all the images.
    return named or [found for found in objects if found.key.lower().endswith(IMAGE_EXTENSIONS)]
