"""Reading a Parquet file's row groups from a store, by their byte ranges."""

import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from trainer.data.formats.columns import columns_of_labels, sample_column
from trainer.data.formats.hugging_face import declared_classes
from trainer.data.formats.limits import check_expansion
from trainer.data.formats.webdataset import Fields
from trainer.data.reading import Reading
from trainer.data.stream.labels import only_field
from trainer.errors import UserError
from trainer.storage.objects import ObjectClient, StoredObject
from trainer.utils import first_line, some_of
from trainer.utils.extras import require

_FOOTER = 1 << 14  # most are smaller, and then take one request


class _Ranges(io.RawIOBase):
    """The parts of a file that have been fetched. Arrow's own threads must not call into the store."""

    def __init__(self, size: int, parts: dict[int, bytes]) -> None:
        self._size, self._parts, self._place = size, parts, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._place = offset + (0, self._place, self._size)[whence]
        return self._place

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._place

    def read(self, size: int = -1) -> bytes:
        start = max((start for start in self._parts if start <= self._place), default=None)
        if start is None:
            raise OSError("a column lies outside its row group")
        content = self._parts[start][self._place - start : self._place - start + size]
        self._place += len(content)
        return content


class ParquetShard:
    def __init__(self, client: ObjectClient, found: StoredObject, cancel: threading.Event | None = None) -> None:
        require("Streaming Parquet", "pyarrow")
        from pyarrow import BufferReader, parquet

        self._client, self._found, self._cancel, self._where = client, found, cancel, client.locate(found.key)
        with self._explaining():
            tail = client.read(found, max(0, found.size - _FOOTER), found.size, cancel) if found.size > 12 else b""
            if not tail.endswith(b"PAR1") or (length := int.from_bytes(tail[-8:-4], "little") + 8) > found.size:
                raise ValueError("it has no footer")
            tail = tail if length <= len(tail) else client.read(found, found.size - length, found.size, cancel)
            self._metadata = parquet.read_metadata(BufferReader(b"PAR1" + tail[-length:]))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(f"{self._where} is cut short or damaged ({first_line(error)}). Write it again.") from None

    def row_groups(self) -> list[tuple[int, int]]:
        """Returns the rows and the stored bytes of each."""
        groups = [self._metadata.row_group(number) for number in range(self._metadata.num_row_groups)]
        check_expansion(self._where, sum(group.total_byte_size for group in groups), self._found.size)
        return [(group.num_rows, group.total_byte_size) for group in groups]

    def columns(self, config: Reading) -> tuple[Fields, list[str] | None]:
        """Returns the columns to read, and the names of the classes if the file has them."""
        from pyarrow import types

        schema = self._metadata.schema.to_arrow_schema()

        def is_binary(kind: Any) -> bool:
            inner = kind.field("bytes").type if types.is_struct(kind) and kind.get_field_index("bytes") >= 0 else kind
            return types.is_binary(inner) or types.is_large_binary(inner)

        if not (holding := [field.name for field in schema if is_binary(field.type)]):
            raise UserError(
                f"To stream {self._where}, set data.images to a column of encoded images. "
                f"It has {some_of(schema.names, 12)}."
            )
        images, declared = sample_column(holding, holding, config, self._where), declared_classes(schema)
        labels = columns_of_labels([name for name in schema.names if name != images], declared, config, self._where)
        return Fields(images, only_field(labels)), declared.get(labels[0])

    @property
    def column_names(self) -> list[str]:
        return self._metadata.schema.to_arrow_schema().names

    def classes_of(self, column: str) -> list[str] | None:
        return declared_classes(self._metadata.schema.to_arrow_schema()).get(column)

    def read(self, group: int, columns: list[str]) -> list[list[Any]]:
        from pyarrow import parquet

        with self._explaining():
            metadata, spans = self._metadata.row_group(group), list[list[int]]()
            for chunk in map(metadata.column, range(metadata.num_columns)):
                if any(f"{chunk.path_in_schema}.".startswith(f"{name}.") for name in columns):
                    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
                    if not spans or not spans[-1][1] <= start <= spans[-1][1] + _FOOTER:
                        spans.append([start, 0])
                    spans[-1][1] = start + chunk.total_compressed_size
            parts = {start: self._client.read(self._found, start, end, self._cancel) for start, end in spans}
            file = parquet.ParquetFile(_Ranges(self._found.size, parts), metadata=self._metadata, pre_buffer=False)
            table = file.read_row_group(group, columns, use_threads=False)
            return [table.column(name).to_pylist() for name in columns]
