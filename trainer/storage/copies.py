"""A whole copy of a location in an object store, in the node's cache. A later start fetches only what has changed."""

import hashlib
import json
import os
import posixpath
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from trainer.config.data import DataConfig
from trainer.storage.cache import entry_folder, locked_cache
from trainer.storage.eviction import make_room
from trainer.storage.objects import ObjectClient, StoredObject
from trainer.utils import ProgressLog, log

_OBJECTS_AT_ONCE, _QUEUED = 32, 4096


@contextmanager
def locked_copy(client: ObjectClient, key: str, config: DataConfig) -> Iterator["CachedCopy"]:
    """Yields the copy of `key` in the client's bucket. Each location has its own, so runs on others never wait."""
    (scheme, bucket), settings = client.root.split("://"), client.store.config
    # Two services may each have a bucket of this name.
    account = [str(settings.get(name)) for name in ("account_name", "endpoint", "base_url")]
    service = settings.get("endpoint_url_s3") or " ".join([scheme, *account])
    with locked_cache(entry := entry_folder(config, "s3", f"{service} {bucket}/{key}")):
        yield CachedCopy(client, entry, config)


def files_below(client: ObjectClient, folder: str) -> list[StoredObject]:
    """Returns the objects below a folder, without the empty ones that stand for folders."""
    objects = list(client.listed(folder))
    # obstore drops the slash that ends such a marker's key. So a marker has no extension, or has objects below it.
    parents = map(Path, {folder, *(posixpath.dirname(one.key) for one in objects)})
    folders = {str(path) for parent in parents for path in (parent, *parent.parents)}
    return [one for one in objects if one.size or (Path(one.key).suffix and one.key not in folders)]


class CachedCopy:
    """Keeps objects under `root` by their keys, with a journal of the version in which each was fetched."""

    def __init__(self, client: ObjectClient, entry: Path, config: DataConfig) -> None:
        self._client, self._entry, self._config = client, entry, config
        self.root, self._journal = entry / client.root.partition("://")[2], entry / ".fetched.jsonl"
        self._versions: dict[str, str] = {}
        with suppress(FileNotFoundError), self._journal.open() as lines:
            for line in lines:
                with suppress(ValueError):  # a kill may have left half a line
                    self._versions.update([json.loads(line)])

    def keep_only(self, objects: list[StoredObject]) -> None:
        """Removes the files of all other objects."""
        wanted = {str(self.root / found.key) for found in objects}
        for folder, _, names in os.walk(self.root, topdown=False):
            for path in {f"{folder}/{name}" for name in names} - wanted:
                Path(path).unlink()
            with suppress(OSError):  # it is not empty
                Path(folder).rmdir()

    def fetch(self, objects: list[StoredObject]) -> None:
        """Downloads the objects whose files are missing or of another version."""
        stale = [found for found in objects if not self._has(found)]
        if not stale:
            return
        make_room(self._config, size := sum(found.size for found in stale))
        if size > (free := shutil.disk_usage(self._entry).free):
            raise OSError(f"the data needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
        log.info(f"Fetching {len(stale):,} objects, {size / 1e6:,.1f} MB, from {self._client.root} into {self.root}.")
        work = ProgressLog("fetching objects", len(stale))
        with ThreadPoolExecutor(_OBJECTS_AT_ONCE) as pool, self._journal.open("a", buffering=1) as journal:
            journal.write("\n")
            for start in range(0, len(stale), _QUEUED):
                for found in pool.map(self._fetch_one, stale[start : start + _QUEUED]):
                    self._versions[found.key] = found.etag
                    journal.write(json.dumps([found.key, found.etag]) + "\n")
                    work.advance()
        for outdated in self._entry.glob(".draft-*"):
            outdated.unlink()

    def _has(self, found: StoredObject) -> bool:
        with suppress(OSError):
            version, size = self._versions.get(found.key, "?"), (self.root / found.key).stat().st_size
            return (version.strip('"'), size) == (found.etag, found.size)  # an ETag is the same in quotes
        return False

    def _fetch_one(self, found: StoredObject) -> StoredObject:
        path = self.root / found.key
        path.parent.mkdir(parents=True, exist_ok=True)
        # The draft is named by the version, so that the next start goes on with a download that broke off.
        draft = self._entry / f".draft-{hashlib.sha256(repr(found).encode()).hexdigest()[:32]}"
        with draft.open("ab") as file:
            file.writelines(self._client.parts(found, file.tell()))
        draft.replace(path)
        return found
