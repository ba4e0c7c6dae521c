"""Each sample's label, digest and group, from one pass over a stream. A hold-out is then drawn as for a whole copy."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from trainer.config.data import DataConfig
from trainer.data.records import Records, digest_of
from trainer.data.splits.groups import columns_beside
from trainer.data.splits.partition import check_columns
from trainer.data.stream.index import at_once, have_versions, in_parallel, remembered
from trainer.data.stream.parquet import ParquetShard
from trainer.data.stream.shards import OpenShard, Shard, ShardReader
from trainer.data.unreadable import UnreadableError, screening_mode
from trainer.utils import log


class ShardFacts(BaseModel):
    """Each list has an item for each of a shard's samples."""

    labels: list[Any]  # as they are stored
    digests: list[int]  # of the stored sample. 0 for one that is missing or unreadable
    decoded_values: list[
        int
    ]  # the digest of the decoded sample, where a whole copy would be screened. Otherwise the same
    columns: dict[str, list[str]]


class _Stored(BaseModel):
    shards: list[ShardFacts]


class Decoder(NamedTuple):
    """Decodes a sample, so that copies are found in any encoding."""

    version: str
    decode: Callable[[bytes], bytes]


def read_catalogue(reader: ShardReader, shards: Sequence[Shard], decoder: Decoder | None) -> list[ShardFacts]:
    """The cache keeps the catalogue of shards that have a version."""
    config = reader.config
    decoder = decoder if screening_mode(0, sum(shard.bytes for shard in shards), config) is True else None

    def read_all() -> _Stored:
        log.info(
            f"All {len(shards):,} shards are read once, to know their samples. With data.val, a run needs no hold-out."
        )
        facts = in_parallel(
            lambda one: reader.read(one, partial(_facts, reader, one, decoder)), shards, at_once(reader, shards)
        )
        return _Stored(shards=facts)

    versions = json.dumps([reader.version(shard) for shard in shards])
    name = f"catalogue {versions} {reader.fields} {decoder and decoder.version} {config.group} {config.split_by}"
    keeps = not reader.client.root or have_versions([shard.stored for shard in shards])  # a disk has times of change
    return remembered(_Stored, f"{name} {config.archives}", read_all, config, keeps).shards


def _facts(reader: ShardReader, shard: Shard, decoder: Decoder | None, opened: OpenShard) -> ShardFacts:
    rows, digests, decoded_values = range(len(opened.samples)), [], []
    for content in map(partial(reader.content, shard, opened), rows):
        stored = decoded = digest_of(content) if content else 0
        if content and decoder:
            try:
                decoded = digest_of(decoder.decode(content))
            except UnreadableError:
                stored = decoded = 0
        digests.append(stored)
        decoded_values.append(decoded)
    if shard.group is None:
        beside = opened.fields_beside([reader.fields.labels])
        values = [[opened.value(row, name) for row in rows] for name in beside.values()]
    else:
        file = ParquetShard(reader.client, shard.stored)
        beside = columns_beside([name for name in file.column_names if name not in reader.fields], reader.config)
        values = file.read(shard.group, list(beside.values())) if beside else []
    columns = {key: list(map(str, own)) for key, own in zip(beside, values, strict=True)}
    labels = [reader.label(shard, opened, row) for row in rows]
    return ShardFacts(labels=labels, digests=digests, decoded_values=decoded_values, columns=columns)


class Catalogue(Records):
    """Has a stream's readable samples, in the order that a whole copy has them."""

    def __init__(
        self, stream: Records, facts: list[ShardFacts], labels: list[Any], own: np.ndarray | None, config: DataConfig
    ) -> None:
        """`labels` are those of all the shards' samples, and `own` the ones among them that the stream has."""
        digests, decoded_values = (
            np.array([n for one in facts for n in getattr(one, key)], "u8") for key in ("digests", "decoded_values")
        )
        own = np.arange(len(labels)) if own is None else own
        self._stream, self.classes = stream, stream.classes
        self.places = np.flatnonzero([bool(digests[row]) and labels[row] is not None for row in own.tolist()])
        self.labels = np.array([labels[row] for row in own[self.places].tolist()], stream.labels.dtype)
        if self.kind == "multiclass":
            order = np.argsort(self.labels, kind="stable")
            self.places, self.labels = self.places[order], self.labels[order]
        rows = own[self.places]
        self._digests, self._decoded = digests[own], decoded_values[own]
        self.columns = {
            key: np.array([cell for one in facts for cell in one.columns.get(key, [""] * len(one.labels))])[rows]
            for key in dict.fromkeys(key for one in facts for key in one.columns)
        }
        check_columns(self, config)

    def row(self, index: int) -> Any:
        return self._stream.row(int(self.places[index]))

    def name(self, index: int) -> str:
        return self._stream.name(int(self.places[index]))

    def content(self) -> bytes:
        return self._digests[self.places].astype("<u8").tobytes()

    def digests(self, indices: np.ndarray) -> np.ndarray:
        return self._digests[self.places[indices]]

    def decoded_digests(self) -> np.ndarray:
        return self._decoded[self.places]

    def in_source(self, marks: np.ndarray) -> np.ndarray:
        """Samples that cannot be read stay unmarked."""
        (found := np.zeros(len(self._stream), bool))[self.places] = marks
        return found
