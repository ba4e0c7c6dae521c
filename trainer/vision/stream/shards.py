"""A shard in the cache, and its images and labels. A Parquet row group counts as one, and is cached as a tar."""

import gzip
import io
import json
import os
import threading
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, NamedTuple

from trainer.errors import UserError
from trainer.storage.cache import unlock
from trainer.storage.objects import ObjectClient
from trainer.storage.remote import StoredObject
from trainer.storage.shard_cache import ShardCache
from trainer.utils import first_line
from trainer.vision.formats.webdataset import EvictedError, Fields, Tar
from trainer.vision.limits import FREE_EXPANSION, MOST_EXPANSION
from trainer.vision.stream.parquet import ParquetShard
from trainer.vision.stream.tars import as_tar


class Shard(NamedTuple):
    stored: StoredObject
    group: int | None  # in a Parquet file
    bytes: int  # in the cache, or about that


class OpenShard(Tar):
    def __init__(self, descriptor: int, where: str, leniently: bool) -> None:
        try:
            super().__init__(descriptor, where, leniently)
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
    leniently: bool = False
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
                return OpenShard(descriptor, self.name(shard), self.leniently)
            except EvictedError:
                continue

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
        most, unpacked = max(FREE_EXPANSION, MOST_EXPANSION * shard.stored.size), io.BytesIO()
        try:
            with gzip.open(packed) as file:
                while unpacked.write(file.read(1 << 22)):
                    if unpacked.tell() > most:
                        raise UserError(
                            f"{self.name(shard)} would unpack to over {most:,} bytes. Store it uncompressed."
                        )
        except (OSError, EOFError, zlib.error) as error:
            raise UserError(
                f"{self.name(shard)} is cut short or damaged ({first_line(error)}). Write it again."
            ) from None
        return unpacked.getbuffer() if unpacked.tell() else memoryview(b"\0")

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

    def image(self, shard: Shard, opened: OpenShard, row: int) -> bytes | None:
        ending = "image" if shard.group is not None else opened.image_ending(row, self.fields.images)
        return opened.read(opened.samples[row], ending)

    def label(self, shard: Shard, opened: OpenShard, row: int) -> Any:
        """As JSON would hold it. None if there is none."""
        return opened.value(row, "json" if shard.group is not None else self.fields.labels)
