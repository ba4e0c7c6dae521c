"""Each sample's label, digest and group, from one pass over a stream. A hold-out is then drawn as for a whole copy."""

import json
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

import numpy as np
import PIL
from pydantic import BaseModel

from trainer.config.schema import DataConfig
from trainer.storage.cache import CacheError, entry_folder, hold_if_possible, locked_cache
from trainer.utils import atomic_write, log
from trainer.vision.decode import Decoding, UnreadableError, decode
from trainer.vision.formats.webdataset import EvictedError
from trainer.vision.groups import columns_beside
from trainer.vision.partition import check_columns
from trainer.vision.screening import mode_for
from trainer.vision.source import Source, digest_of
from trainer.vision.stream.index import at_once, have_versions, in_parallel
from trainer.vision.stream.parquet import ParquetShard
from trainer.vision.stream.shards import OpenShard, Shard, ShardReader


class ShardFacts(BaseModel):
    """Each list has an item for each of a shard's samples."""

    labels: list[Any]  # as they are stored
    digests: list[int]  # of the stored image. 0 for one that is missing or unreadable
    pixels: list[int]  # the digest of the decoded image, where a whole copy would be screened. Otherwise the same
    columns: dict[str, list[str]]


class _Stored(BaseModel):
    shards: list[ShardFacts]


def read_catalogue(
    reader: ShardReader, shards: Sequence[Shard], decoding: Decoding, config: DataConfig
) -> list[ShardFacts]:
    """The cache keeps it for shards that have a version."""
    decodes = mode_for(0, sum(shard.bytes for shard in shards), config) is True
    versions = json.dumps([reader.version(shard) for shard in shards])
    settings = f"{reader.fields} {decodes and (decoding, PIL.__version__)} {config.group} {config.is_lenient}"
    path = entry_folder(config, "indexes", f"catalogue {versions} {settings}") / "v1.json"
    hold_if_possible(path.parent)
    with suppress(OSError, ValueError):
        return _Stored.model_validate_json(path.read_bytes()).shards
    log.info(f"All {len(shards):,} shards are read once, to know their images. With data.val, a run needs no hold-out.")

    def read(shard: Shard) -> ShardFacts:
        while True:
            with closing(reader.open(shard)) as opened, suppress(EvictedError):
                return _facts(reader, shard, opened, decoding if decodes else None, config)

    found = in_parallel(read, shards, at_once(reader, shards))
    if not reader.client.root or have_versions([shard.stored for shard in shards]):  # a disk has times of change
        with suppress(CacheError), locked_cache(path.parent), atomic_write(path) as draft:
            draft.write_text(json.dumps({"shards": [one.model_dump() for one in found]}))
    return found


def _facts(
    reader: ShardReader, shard: Shard, opened: OpenShard, decoding: Decoding | None, config: DataConfig
) -> ShardFacts:
    rows, digests, pixels = range(len(opened.samples)), [], []
    for content in map(partial(reader.image, shard, opened), rows):
        stored = decoded = digest_of(content) if content else 0
        if content and decoding:
            try:
                decoded = digest_of(decode(content, None, decoding).tobytes())
            except UnreadableError:
                stored = decoded = 0
        digests.append(stored)
        pixels.append(decoded)
    if shard.group is None:
        beside = columns_beside([name for name in opened.other_fields() if name != reader.fields.labels], config)
        values = [[opened.value(row, name) for row in rows] for name in beside.values()]
    else:
        file = ParquetShard(reader.client, shard.stored)
        beside = columns_beside([name for name in file.column_names if name not in reader.fields], config)
        values = file.read(shard.group, list(beside.values())) if beside else []
    columns = {key: list(map(str, own)) for key, own in zip(beside, values, strict=True)}
    labels = [reader.label(shard, opened, row) for row in rows]
    return ShardFacts(labels=labels, digests=digests, pixels=pixels, columns=columns)


class Catalogue(Source):
    """Has a stream's readable samples, in the order that a whole copy has them."""

    def __init__(
        self, stream: Source, facts: list[ShardFacts], labels: list[Any], own: np.ndarray | None, config: DataConfig
    ) -> None:
        """`labels` are those of all the shards' samples, and `own` the ones among them that the stream has."""
        digests, pixels = (
            np.array([n for one in facts for n in getattr(one, key)], "u8") for key in ("digests", "pixels")
        )
        own = np.arange(len(labels)) if own is None else own
        self._stream, self.classes = stream, stream.classes
        self._places = np.flatnonzero([bool(digests[row]) and labels[row] is not None for row in own.tolist()])
        self.labels = np.array([labels[row] for row in own[self._places].tolist()], stream.labels.dtype)
        if self.kind == "multiclass":
            order = np.argsort(self.labels, kind="stable")
            self._places, self.labels = self._places[order], self.labels[order]
        rows = own[self._places]
        self._digests, self._pixels = digests[rows], pixels[rows]
        self.columns = {
            key: np.array([cell for one in facts for cell in one.columns.get(key, [""] * len(one.labels))])[rows]
            for key in dict.fromkeys(key for one in facts for key in one.columns)
        }
        check_columns(self, config)

    def image(self, index: int) -> np.ndarray:
        return self._stream.image(int(self._places[index]))

    def shape(self, index: int) -> tuple[int, ...]:
        return self._stream.shape(int(self._places[index]))

    def name(self, index: int) -> str:
        return self._stream.name(int(self._places[index]))

    def content(self) -> bytes:
        return self._digests.astype("<u8").tobytes()

    def digests(self, indices: np.ndarray) -> np.ndarray:
        return self._digests[indices]

    def pixel_digests(self) -> np.ndarray:
        return self._pixels

    def in_source(self, marks: np.ndarray) -> np.ndarray:
        """Samples that cannot be read stay unmarked."""
        (found := np.zeros(len(self._stream), bool))[self._places] = marks
        return found
