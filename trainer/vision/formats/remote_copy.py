"""Data in an object store, copied into the node's cache. A later start fetches only what has changed."""

import hashlib
import json
import os
import posixpath
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

from trainer.errors import UserError
from trainer.storage import open_remote
from trainer.storage.cache import entry_folder, locked_cache
from trainer.storage.connections import split_url
from trainer.storage.eviction import make_room
from trainer.storage.remote import RemoteStore, StoredObject
from trainer.storage.s3_client import CONNECTIONS
from trainer.utils import ProgressLog, log
from trainer.vision.formats.idx import is_idx_images
from trainer.vision.formats.image_index import folded
from trainer.vision.formats.listing import IMAGE_EXTENSIONS
from trainer.vision.formats.naming import is_clutter
from trainer.vision.formats.reading import Reading
from trainer.vision.formats.table_text import JSON_LINES, NoListError, read_table

_QUEUED = 4096


def copy_from_store(url: str, config: Reading, retry_seconds: float) -> Path:
    """The local path that stands for the URL."""
    root, key = split_url(url)
    bucket = root.partition("://")[2]
    if not bucket or is_clutter(bucket) or ".." in key.split("/"):
        raise UserError(f"{url} is not of the form {root.removesuffix(bucket)}bucket/path. Correct it.")
    store = open_remote(root, retry_seconds)
    # One folder for each location, so that runs on different ones never wait for each other or remove each other's.
    home = entry_folder(config, "s3", f"{store.endpoint()} {bucket}/{key}")
    with locked_cache(home):
        copy = _Copy(store, home, bucket, config)
        # A listing is sorted, so an object with exactly this key comes first.
        single = [found for found in islice(store.objects(key), 1) if found.key == key]
        wanted = single or list(_usable(store.objects(f"{key}/" if key else ""), key))
        if not wanted:
            raise UserError(f"There is nothing at {url}. Check the bucket and the path.")
        if single:
            copy.fetch(single)
            wanted = [*single, *_companions(store, key, copy.root / key, config)]
        copy.keep_only(wanted)
        copy.fetch(wanted)
    return copy.root / key


def _usable(objects: Iterator[StoredObject], prefix: str) -> Iterator[StoredObject]:
    """Leaves out folder markers, clutter, and keys whose `..` would lead out of the cache."""
    work = ProgressLog(f"listing {prefix or 'the bucket'}")
    for found in objects:
        work.advance()
        if all(part and not is_clutter(part) for part in found.key.removeprefix(prefix).removeprefix("/").split("/")):
            yield found


def _companions(store: RemoteStore, key: str, local: Path, config: Reading) -> list[StoredObject]:
    """What one file is of no use without: an IDX file's labels, or the images that a table lists."""
    folder = posixpath.dirname(key)
    if is_idx_images(local):
        prefix = key[: key.lower().rindex("images")]
        return [found for found in store.objects(prefix) if found.key[len(prefix) :].lower().startswith("labels")]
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
    objects = [found for found in _usable(store.objects(f"{shared}/" if shared else ""), shared) if found.key != key]
    named = [found for found in objects if folded(found.key) in spellings]
    # Ids are looked up among all the images.
    return named or [found for found in objects if found.key.lower().endswith(IMAGE_EXTENSIONS)]


class _Copy:
    """The objects, and a journal of the version that each was fetched in."""

    def __init__(self, store: RemoteStore, home: Path, bucket: str, config: Reading) -> None:
        self._config = config
        self._store, self.root, self._home, self._journal = store, home / bucket, home, home / ".fetched.jsonl"
        self._versions: dict[str, str] = {}
        with suppress(FileNotFoundError), self._journal.open() as lines:
            for line in lines:
                with suppress(ValueError):  # the half line that a kill leaves
                    self._versions.update([json.loads(line)])

    def keep_only(self, objects: list[StoredObject]) -> None:
        wanted = {str(self.root / found.key) for found in objects}
        for folder, _, names in os.walk(self.root, topdown=False):
            for path in {f"{folder}/{name}" for name in names} - wanted:
                Path(path).unlink()
            with suppress(OSError):  # it is not empty
                Path(folder).rmdir()

    def fetch(self, objects: list[StoredObject]) -> None:
        stale = [found for found in objects if not self._has(found)]
        if not stale:
            return
        make_room(self._config, size := sum(found.size for found in stale))
        if size > (free := shutil.disk_usage(self._home).free):
            raise OSError(f"the data needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
        log.info(
            f"Fetching {len(stale):,} objects, {size / 1e6:,.1f} MB, from {self._store.location} into {self.root}."
        )
        work, pool = ProgressLog("fetching objects", len(stale)), ThreadPoolExecutor(CONNECTIONS)
        try:
            with self._journal.open("a", buffering=1) as journal:
                journal.write("\n")
                for start in range(0, len(stale), _QUEUED):
                    for found in pool.map(self._fetch_one, stale[start : start + _QUEUED]):
                        self._versions[found.key] = found.etag
                        journal.write(json.dumps([found.key, found.etag]) + "\n")
                        work.advance()
        finally:
            pool.shutdown(cancel_futures=True)
        for outdated in self._home.glob(".draft-*"):
            outdated.unlink()

    def _has(self, found: StoredObject) -> bool:
        with suppress(OSError):
            return self._versions.get(found.key) == found.etag and (self.root / found.key).stat().st_size == found.size
        return False

    def _fetch_one(self, found: StoredObject) -> StoredObject:
        path = self.root / found.key
        path.parent.mkdir(parents=True, exist_ok=True)
        # Named by the version, so that the next attempt goes on with a download that broke off.
        draft = self._home / f".draft-{hashlib.sha256(repr(found).encode()).hexdigest()[:32]}"
        self._store.download(found, draft)
        draft.replace(path)
        return found
