"""How many samples each shard has, and which classes there are, with as little reading as will tell."""

import json
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
from pydantic import BaseModel

from trainer.config.data import DataConfig
from trainer.data.formats.webdataset import Fields
from trainer.data.labels.parsing import distinct_names
from trainer.data.reading import Reading
from trainer.data.stream.labels import are_sorted, classes_seen, kind_of_values, names_in, no_label, only_field
from trainer.data.stream.parquet import ParquetShard
from trainer.data.stream.shards import OpenShard, Shard, ShardReader
from trainer.data.targets import Kind
from trainer.errors import UserError
from trainer.storage.cache import CacheError, entry_folder, hold_if_possible, locked_cache, short_hash
from trainer.storage.objects import StoredObject
from trainer.utils import ProgressLog, atomic_write, log

T = TypeVar("T")
U = TypeVar("U")
M = TypeVar("M", bound=BaseModel)
_LEAST_PROBES, _MOST_PROBES, _SHARDS_FOR_A_PROBE = 3, 8, 50
_DEVIATIONS, _TAR_PADDING = 6, 10_240
_TARS_AT_ONCE, _RANGES_AT_ONCE = 8, 64


class Index(BaseModel):
    """A run records it, so that its resume reads nothing again."""

    counts: list[list[int]]  # of each file: one, or one for each row group
    sizes: list[list[int]]  # of a Parquet file's row groups
    fields: Fields
    kind: Kind
    classes: list[str]  # empty if training's were given
    declared: list[str] | None = None
    is_sorted: bool = False
    own_lists: dict[int, list[str]] = {}  # the classes that a file declares, by its number, if they differ
    present: int | None = None  # how many classes have a sample, if every label was read

    def shards(self, files: Sequence[StoredObject]) -> tuple[list[Shard], np.ndarray]:
        """Returns the shards that have samples, and how many each has."""
        if self.sizes:
            found = [
                Shard(one, n, size)
                for one, sizes in zip(files, self.sizes, strict=True)
                for n, size in enumerate(sizes)
            ]
        else:
            found = [Shard(one, None, one.size) for one in files]
        counts = np.array([count for own in self.counts for count in own], np.int64)
        return [shard for shard, count in zip(found, counts, strict=True) if count], counts[counts > 0]


def probed(shards: int) -> list[int]:
    """Returns the shards that stand for all. They are evenly spaced, and include the first and the last."""
    count = min(shards, _MOST_PROBES, max(_LEAST_PROBES, shards // _SHARDS_FOR_A_PROBE))
    return np.linspace(0, shards - 1, count).round().astype(int).tolist()


def version_of(files: Sequence[StoredObject]) -> str:
    """Returns a version that stays the same when the files move within their store."""
    return short_hash(json.dumps([(one.key.rpartition("/")[2], one.size, one.etag) for one in files]))


def have_versions(files: Sequence[StoredObject]) -> bool:
    """Without an ETag or a commit of the hub, the same names and sizes may hold other samples."""
    return all(one.etag or "/resolve/" in one.key for one in files)


def find_index(
    reader: ShardReader, files: list[StoredObject], config: Reading, recorded: Mapping[str, Any]
) -> tuple[str, Index]:
    """Returns the key that a run records the index under, and the index."""
    key = short_hash(
        f"{version_of(files)} {config.images} {config.labels} {config.screen is True} {bool(config.known)}"
        + " 4" * (not config.has_plain_archives)
    )
    if key in recorded and config.kind in ("auto", recorded[key]["kind"]):
        return key, Index(**recorded[key])
    make = partial(_of_parquet if files[0].key.lower().endswith(".parquet") else _of_tars, reader, files, config)
    name = f"{reader.client.locate(files[0].key)} {key} {config.kind}"
    return key, remembered(Index, name, make, config, keeps=have_versions(files))


def remembered(kind: type[M], name: str, make: Callable[[], M], config: DataConfig, keeps: bool) -> M:
    """Returns what the cache holds under a name, or else makes it. `keeps` says whether it is then stored."""
    path = entry_folder(config, "indexes", name) / "v1.json"
    hold_if_possible(path.parent)
    with suppress(OSError, ValueError):
        return kind.model_validate_json(path.read_bytes())
    made = make()
    if keeps:
        with suppress(CacheError), locked_cache(path.parent), atomic_write(path) as draft:
            draft.write_text(json.dumps(made.model_dump()))
    return made


def in_parallel(work: Callable[[U], T], items: Iterable[U], threads: int, what: str = "reading shards") -> list[T]:
    pool, progress, results = ThreadPoolExecutor(threads), ProgressLog(what, len(items := list(items))), []
    try:
        for result in pool.map(work, items):
            results.append(result)
            progress.advance()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


def at_once(reader: ShardReader, shards: Sequence[Shard]) -> int:
    return max(1, min(_TARS_AT_ONCE, reader.cache.limit // max(1, *(shard.bytes for shard in shards))))


def _of_tars(reader: ShardReader, files: list[StoredObject], config: Reading) -> Index:
    """A tar has no index. But writers fill every shard but the last with the same number, which a few of them show."""
    shards = [Shard(one, None, one.size) for one in files]
    sample_sizes: list[int] = []

    def labels_of(number: int) -> list[Any]:
        return reader.read(shards[number], partial(labels_in, number))

    def labels_in(number: int, opened: OpenShard) -> list[Any]:
        if not reader.fields.labels and opened.samples:
            labels = only_field(opened.label_fields())
            fields[number] = Fields(opened.content_field(), labels)
            return []
        if number in probes:
            sample_sizes.extend(sum(size for _, size in members.values()) for members in opened.samples[:1000])
        return [reader.label(shards[number], opened, row) for row in range(len(opened.samples))]

    def read(numbers: Iterable[int]) -> None:
        wanted = [number for number in numbers if number not in seen]
        seen.update(zip(wanted, in_parallel(labels_of, wanted, at_once(reader, shards)), strict=True))

    probes, seen, fields = probed(len(shards)), dict[int, list[Any]](), dict[int, Fields]()
    read(probes)
    if not fields:
        raise UserError(f"{reader.name(shards[0])} holds no samples. Write the shards again.")
    reader.fields, seen = fields[min(fields)], {}
    read(probes)
    usual = {len(seen[number]) for number in probes[:-1]}
    if config.screen is not True and len(usual) == 1:
        middle = np.median([one.size for one in files[:-1]])
        reach = _DEVIATIONS * np.std(sample_sizes) * math.sqrt(min(usual)) + _TAR_PADDING / 2
        if abs(middle - files[0].size) <= reach:
            read(number for number, one in enumerate(files) if abs(one.size - middle) > reach)
            if index := _described(reader, seen, len(shards), config):
                counts = [[len(seen[number]) if number in seen else min(usual)] for number in range(len(shards))]
                return index.model_copy(update={"counts": counts})
    if len(seen) < len(shards):
        log.info(
            f"A few shards do not tell the samples and classes of all, so all {len(shards):,} are read once first."
        )
    read(range(len(shards)))
    index = _described(reader, seen, len(shards), config)
    assert index
    return index.model_copy(update={"counts": [[len(seen[number])] for number in range(len(shards))]})


def _of_parquet(reader: ShardReader, files: list[StoredObject], config: Reading) -> Index:
    reader.fields, declared = ParquetShard(reader.client, files[0]).columns(config)
    labels, declared = reader.fields.labels, declared and distinct_names(declared)

    def footer(file: StoredObject) -> tuple[list[tuple[int, int]], list[str] | None]:
        names = (shard := ParquetShard(reader.client, file)).classes_of(reader.fields.labels)
        return shard.row_groups(), names and distinct_names(names)

    groups, lists = zip(*in_parallel(footer, files, _RANGES_AT_ONCE, "reading footers"), strict=True)
    own_lists = {} if config.has_plain_archives else {n: names for n, names in enumerate(lists) if names != declared}
    if own_lists and None in lists:
        raise UserError(
            f"Only some shards beside {reader.client.locate(files[0].key)} name their classes. Write all alike."
        )
    places = [
        (one, number) for one, own in zip(files, groups, strict=True) for number, (rows, _) in enumerate(own) if rows
    ]
    if not places:
        raise UserError(f"{reader.client.locate(files[0].key)} holds no samples. Write the shards again.")

    def labels_of(numbers: Sequence[int]) -> dict[int, list[Any]]:
        found = in_parallel(
            lambda n: ParquetShard(reader.client, places[n][0]).read(places[n][1], [labels])[0],
            numbers,
            _RANGES_AT_ONCE,
        )
        return dict(zip(numbers, found, strict=True))

    # A column of labels is small, so all of it is read unless the file names its classes.
    is_known = declared or config.known
    seen = labels_of(probed(len(places)) if is_known else range(len(places)))
    index = _described(reader, seen, len(places), config, declared)
    assert index
    counts, sizes = ([[group[part] for group in own] for own in groups] for part in (0, 1))
    index = index.model_copy(update={"counts": counts, "sizes": sizes})
    if own_lists:
        classes = list(dict.fromkeys(name for names in lists for name in names))
        return index.model_copy(update={"own_lists": own_lists, "classes": classes, "present": None})
    return index


def _described(
    reader: ShardReader, seen: Mapping[int, list[Any]], shards: int, config: Reading, declared: list[str] | None = None
) -> Index | None:
    """Returns the index without its counts, or None if these labels leave the classes in doubt."""
    by_shard = [seen[number] for number in sorted(seen)]
    kind = kind_of_values(
        [label for labels in by_shard for label in labels], config.kind, reader.client.root or "The data"
    )
    names = {name for labels in by_shard for label in labels for name in names_in(label)}
    if kind == "multiclass" and declared and "-1" in names and not config.has_plain_archives:
        raise no_label(f"A sample in {reader.client.root or 'the shards'}")
    classes: list[str] | None = [reader.fields.labels] if kind == "regression" else declared or []
    if not (classes or config.known) and (classes := classes_seen(by_shard, len(seen) == shards)) is None:
        return None
    is_sorted = kind == "multiclass" and are_sorted(by_shard)
    return Index(
        counts=[],
        sizes=[],
        fields=reader.fields,
        kind=kind,
        classes=classes or [],
        declared=declared,
        is_sorted=is_sorted,
        present=len(names) if len(seen) == shards else None,
    )
