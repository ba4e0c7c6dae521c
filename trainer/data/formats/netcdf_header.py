"""The length that a classic NetCDF file's header declares.

netCDF-C reads past the end of a file as zeros, so a file that was cut short would give black samples without a word.
"""

import math
from pathlib import Path
from typing import BinaryIO

from trainer.errors import UserError

_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}
_MOST_ITEMS = 100_000  # dimensions, attributes or variables in one list


def check_length(path: Path) -> None:
    actual = path.stat().st_size
    with path.open("rb") as file:
        magic = file.read(4)
        if magic not in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
            return  # HDF5 checks the length of a NetCDF-4 file itself
        try:
            declared = _Header(file, magic[3], actual).data_end()
        except (ValueError, LookupError):
            raise UserError(f"{path} is cut short or damaged in its header. Write or fetch it again.") from None
    if actual < declared:
        raise UserError(f"{path} is cut short: it has {actual:,} of {declared:,} bytes. Write or fetch it again.")


def _padded(size: int) -> int:
    return size + -size % 4


class _Header:
    def __init__(self, file: BinaryIO, version: int, length: int) -> None:
        self._file, self._length = file, length
        self._count_size, self._offset_size = 8 if version == 5 else 4, 4 if version == 1 else 8

    def data_end(self) -> int:
        records = self._count()
        lengths = [self._dimension() for _ in self._list()]
        self._skip_attributes()
        variables = [self._variable(lengths) for _ in self._list()]
        # A record holds one slab of each variable that has the unlimited dimension. Slabs are padded unless alone.
        slabs = [size for _, size, in_records in variables if in_records]
        earlier_records = (records - 1) * (slabs[0] if len(slabs) == 1 else sum(map(_padded, slabs)))
        ends = [
            start + size + in_records * earlier_records
            for start, size, in_records in variables
            if records or not in_records
        ]
        return max(ends, default=0)

    def _dimension(self) -> int:
        self._skip(self._count())
        return self._count()

    def _variable(self, lengths: list[int]) -> tuple[int, int, bool]:
        self._skip(self._count())
        shape = [lengths[self._count()] for _ in self._items()]
        self._skip_attributes()
        item = _TYPE_SIZES[self._number(4)]
        self._count()  # the size again, which is wrong above 4 GB
        in_records = shape[:1] == [0]
        return self._number(self._offset_size), item * math.prod(shape[in_records:]), in_records

    def _skip_attributes(self) -> None:
        for _ in self._list():
            self._skip(self._count())
            self._skip(_TYPE_SIZES[self._number(4)] * self._count())

    def _list(self) -> range:
        self._number(4)  # what kind of list it is
        return self._items()

    def _items(self) -> range:
        if (count := self._count()) > _MOST_ITEMS:
            raise ValueError
        return range(count)

    def _count(self) -> int:
        return self._number(self._count_size)

    def _number(self, size: int) -> int:
        if len(raw := self._file.read(size)) < size:
            raise ValueError
        return int.from_bytes(raw)

    def _skip(self, size: int) -> None:
        if size > self._length:
            raise ValueError
        self._file.seek(_padded(size), 1)
