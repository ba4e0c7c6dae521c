"""Finds the objects in a store that a single file of an image set refers to."""

import posixpath
from pathlib import Path

from trainer.data.formats.table import JSON_LINES, NoListError, read_table
from trainer.data.reading import Reading
from trainer.data.remote_copy import data_below
from trainer.storage.objects import ObjectClient, StoredObject
from trainer.utils.text import folded
from trainer.vision.formats.idx import is_idx_images
from trainer.vision.formats.listing import IMAGE_EXTENSIONS


def companions(client: ObjectClient, key: str, local: Path, reading: Reading) -> list[StoredObject]:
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
        table = read_table(local, reading)
        written = [name.replace("\\", "/") for name in table.column(table.images)]
    except NoListError:
        written = []
    listed = {posixpath.normpath(posixpath.join(folder, name)) for name in written}
    inside = [path for path in listed if not path.startswith(("/", "../"))]
    shared = posixpath.commonpath([folder, *inside])
    spellings = set(map(folded, inside))
    objects = [found for found in data_below(client, shared) if found.key != key]
    named = [found for found in objects if folded(found.key) in spellings]
    # A table may give ids in place of paths, and those are looked up among all the images.
    return named or [found for found in objects if found.key.lower().endswith(IMAGE_EXTENSIONS)]
