"""A shard in the cache, and its samples and labels. A Parquet row group counts as one, and is cached as a tar."""

import io
import json
import os
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple, TypeVar

from trainer.data.formats.tar_members import as_tar
from trainer.data.formats.tars import unzipped
from trainer.data.formats.webdataset import EvictedError, Fields, Tar
from trainer.data.reading import Reading
from trainer.data.stream.parquet import ParquetShard
from trainer.errors import UserError
from trainer.storage.cache import unlock
from trainer.storage.objects import ObjectClient, StoredObject
from trainer.storage.shard_cache import ShardCache

T = TypeVar("T")


class Shard(NamedTuple):
    stored: StoredObject
    group: int | None  # in a Parquet file
    bytes: int  # in the cache, or about that


class OpenShard(Tar):
    def __init__(self, descriptor: int, where: str, config: Reading) -> None:
        try:
            super().__init__(descriptor, where, config)
        except (UserError, EvictedError):
            unlock(descriptor)
            raise

    def close(self) -> None:
        os.utime(self._descriptor)
        unlock(self._descriptor)


_NOT_YET_KNOWN = Fields(None, "")


@dataclass
class ShardReader:
    client: ObjectClient
    cache: ShardCache
    config: Reading
    fields: Fields = _NOT_YET_KNOWN

    def name(self, shard: Shard) -> str:
        where = self.client.locate(shard.stored.key)
        return where if shard.group is None else f"{where}:{shard.group}"

    def version(self, shard: Shard) -> str:
        local = "" if self.client.root else os.stat(f"/{shard.stored.key}").st_mtime_ns  # noqa: PTH116
        return f"{self.name(shard)} {shard.stored} {local}"

    def open(self, shard: Shard, is_urgent: bool = True, cancel: threading.Event | None = None) -> OpenShard:
        cancel = cancel or threading.Event()
        key = f"{self.version(shard)} {(*self.fields, 'json') if shard.group is not None else ''}"
        while True:
            descriptor = self.cache.opened(key, shard.bytes, partial(self._write, shard, cancel), is_urgent, cancel)
            try:
                return OpenShard(descriptor, self.name(shard), self.config)
            except EvictedError:
                continue

    def read(self, shard: Shard, work: Callable[[OpenShard], T]) -> T:
        """Opens a shard for some work, which starts again if the cache evicts the shard meanwhile."""
        while True:
            with closing(self.open(shard)) as opened, suppress(EvictedError):
                return work(opened)

    def _write(self, shard: Shard, cancel: threading.Event, file: BinaryIO, resize: Callable[[int], None]) -> None:
        if not shard.stored.size:
            raise UserError(f"{self.name(shard)} is empty. Write it again.")
        if shard.group is None and shard.stored.key.lower().endswith(".tar"):
            return self.client.download(shard.stored, file, cancel)
        content = self._unzipped(shard, cancel) if shard.group is None else self._row_group(shard, shard.group, cancel)
        resize(len(content))
        file.write(content)
        return None

    def _unzipped(self, shard: Shard, cancel: threading.Event) -> memoryview:
        self.client.download(shard.stored, packed := io.BytesIO(), cancel)
        packed.seek(0)
        with unzipped(packed, self.name(shard)) as stream:
            return memoryview(stream.read() or b"\0")

    def _row_group(self, shard: Shard, group: int, cancel: threading.Event) -> memoryview:
        images, labels = ParquetShard(self.client, shard.stored, cancel).read(
            group, [str(self.fields.images), self.fields.labels]
        )
        contents = ((image.get("bytes") if isinstance(image, dict) else image) or b"" for image in images)
        return as_tar(
            file
            for row, (content, label) in enumerate(zip(contents, labels, strict=True))
            for file in ((f"{row}.image", content), (f"{row}.json", json.dumps(label, default=str).encode()))
        )

    def content(self, shard: Shard, opened: OpenShard, row: int) -> bytes | None:
        ending = "image" if shard.group is not None else opened.content_ending(row, self.fields.images)
        return opened.read(opened.samples[row], ending)

    def label(self, shard: Shard, opened: OpenShard, row: int) -> Any:
        """As JSON would hold it. None if there is none."""
        return opened.value(row, "json" if shard.group is not None else self.fields.labels)
