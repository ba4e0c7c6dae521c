"""Which shards a location has, and whether they are to be streamed."""

import fnmatch
import glob
import os
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from trainer.data.formats import hugging_face
from trainer.data.formats.exclusion import is_left_out, is_left_out_below
from trainer.data.formats.naming import expanded, files_by_split, is_clutter, split_in
from trainer.data.reading import Reading
from trainer.data.records import Split
from trainer.errors import UserError
from trainer.storage import SCHEMES
from trainer.storage.cache import cache_folder
from trainer.storage.connections import split_url
from trainer.storage.eviction import entries, free_bytes
from trainer.storage.objects import CHECK_THE_URL, ObjectClient, StoredObject
from trainer.utils import first_line, some_of

_SHARD = re.compile(r"\.(tar|tar\.gz|tgz|parquet)$", re.IGNORECASE)
_REQUESTS_AT_ONCE = 64


@dataclass(frozen=True)
class Listing:
    client: ObjectClient
    by_split: dict[Split, list[StoredObject]]


def shards_to_stream(location: str, config: Reading) -> Listing | None:
    """Returns the shards, or None if the location is to be read whole."""
    is_pattern = glob.has_magic(location) or len(expanded(location)) > 1
    has_no_other_reader = location.startswith(("http://", "https://")) or (location.startswith(SCHEMES) and is_pattern)
    if not (must := config.stream is True or has_no_other_reader) and config.stream is False:
        return None
    try:
        listing = _listed(location, config, is_pattern, must)
    except UserError:
        if must:
            raise
        return None  # a location that cannot be listed may still be read whole, and that reader names any fault
    if listing is None or must:
        return listing
    # Read whole, it is fetched and then copied to Arrow's format.
    needed = sum(one.size for shards in listing.by_split.values() for one in shards) * (2 if listing.client.root else 1)
    if config.cache_mb != "auto":
        return listing if needed > config.cache_mb * 2**20 else None
    if needed < (free := free_bytes(config)):
        return None
    return listing if needed > free + sum(entry.bytes for entry in entries(cache_folder(config))) else None


def _listed(location: str, config: Reading, is_pattern: bool, must: bool) -> Listing | None:
    path, retry_seconds = Path(location).expanduser(), config.retry_seconds
    if hugging_face.may_be_on_the_hub(location) and not (path.exists() or is_pattern):
        client, found, folder = _on_the_hub(location, config, retry_seconds)
    elif "://" not in location:
        names = _local_shards(path, is_pattern, must, config.formats.extensions)
        if not names:
            return None
        client, folder = ObjectClient("", retry_seconds), split_url(location)[1]
        # A copy on another node has other times, so the size alone is their version.
        found = [StoredObject(split_url(str(name))[1], name.stat().st_size, "") for name in names]
    elif location.startswith((*SCHEMES, "http://", "https://")):
        root, folder = split_url(location)
        found = _in_store(client := ObjectClient(root, retry_seconds), folder, is_pattern, must)
    else:
        return None
    shards = [
        one
        for one in found
        if _SHARD.search(one.key)
        and not any(map(is_clutter, one.key.removeprefix(folder).split("/")))
        and not is_left_out_below(one.key, folder)
    ]
    # Some sets have a Parquet file of facts beside each tar.
    shards = [one for one in shards if not one.key.lower().endswith(".parquet")] or shards
    if not shards or (len(shards) == 1 and not must):  # one archive, such as CIFAR's, is no stream
        return None
    by_path = {Path(one.key): one for one in shards}
    is_folder = not is_pattern and shards[0].key != folder
    groups = files_by_split(list(by_path), Path(folder) if is_folder else None)
    return Listing(client, {split: [by_path[one] for one in paths] for split, paths in groups.items()})


def _local_shards(path: Path, is_pattern: bool, must: bool, extensions: tuple[str, ...]) -> list[Path]:
    if is_pattern and not path.exists():
        names = [Path(name) for one in expanded(str(path)) for name in (sorted(glob.glob(one)) or [one])]  # noqa: PTH207
        if absent := [name for name in names if not name.is_file()]:
            raise UserError(f"{absent[0]} does not exist. Correct the pattern.")
        return names
    if not path.is_dir():
        return [path] * path.is_file()
    found = []
    for folder, inner, files in os.walk(path):
        inner[:] = [name for name in inner if not is_left_out(f"{folder}/{name}", is_folder=True)]
        if not must and any(name.lower().endswith(extensions) for name in files):
            return []  # a folder of samples may have millions
        found += [file for name in files if _SHARD.search(name) and (file := Path(folder, name)).is_file()]
    return sorted(found)


def _in_store(client: ObjectClient, key: str, is_pattern: bool, must: bool) -> list[StoredObject]:
    names = expanded(key)
    if client.root.startswith("http") or (_SHARD.search(key) and not is_pattern):
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            described = dict(zip(names, pool.map(client.described, names), strict=True))
    else:
        folder = re.split(r"[{*?\[]", key)[0].rpartition("/")[0] if is_pattern else key
        try:
            if not (must or client.has_any(folder, _SHARD.search)):
                return []
            listed = list(client.listed(folder))
        except FileNotFoundError:
            listed = []
        if not is_pattern or glob.has_magic(key):
            return [
                one for one in listed if not is_pattern or any(fnmatch.fnmatchcase(one.key, name) for name in names)
            ]
        by_key = {one.key: one for one in listed}
        described = {name: by_key.get(name) for name in names}
    if absent := [name for name, one in described.items() if one is None]:
        fix = CHECK_THE_URL if client.root.startswith("http") else "Check the URL."
        raise UserError(f"There is nothing at {client.locate(absent[0])}. {fix}")
    return [one for one in described.values() if one]


def _on_the_hub(location: str, config: Reading, retry_seconds: float) -> tuple[ObjectClient, list[StoredObject], str]:
    """Lists the files at one commit, which is then the version of each."""
    from huggingface_hub import HfApi, constants, get_token

    name, revision = hugging_face.name_and_revision(location)
    try:
        commit = HfApi().dataset_info(name, revision=revision).sha
        files = [
            one
            for one in HfApi().list_repo_tree(name, recursive=True, revision=commit, repo_type="dataset")
            if hasattr(one, "size")
        ]
    except Exception as error:  # the hub's client has many of its own
        raise UserError(
            f"Hugging Face cannot list {name}: {first_line(error)}. Check the name, the network and HF_TOKEN."
        ) from None
    folders = {one.path.rpartition("/")[0].split("/")[0] for one in files if _SHARD.search(one.path)}
    subsets = sorted(folder for folder in folders if folder not in ("", "data") and not split_in(folder))
    if config.subset in subsets:
        files = [one for one in files if one.path.startswith(f"{config.subset}/")]
    elif (len(folders) > 1 and subsets) or config.subset not in (None, "default", *subsets):
        raise UserError(
            f"To stream {name}, set data.subset to one of its folders: {some_of(subsets) or 'it has none'}."
        )
    server, start = split_url(constants.ENDPOINT)
    folder, token = f"{start}/datasets/{name}/resolve/{commit}".strip("/"), get_token()
    client = ObjectClient(server, retry_seconds, {"Authorization": f"Bearer {token}"} if token else {})
    return client, sorted(StoredObject(f"{folder}/{one.path}", one.size, "") for one in files), folder
