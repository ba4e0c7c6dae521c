"""The official NAS-Bench-101 table, a TFRecord file. Its results at 108 epochs are kept in the cache, ranked."""

import base64
import json
import struct
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from trainer.errors import UserError
from trainer.storage.cache import locked_cache, short_hash
from trainer.utils import ProgressLog, atomic_write, first_line, log
from trainer.vision.models.nasbench_cell import OPERATIONS, Cell

_EPOCHS, _MOST_RECORD_BYTES = 108, 1 << 20
_METRICS = ("training_seconds", "train_top1", "val_top1", "test_top1")  # an evaluation's fields 2 to 5
_OPS = ("input", *OPERATIONS, "output")
_ROW = np.dtype(
    [("hash", "S32"), ("adjacency", "S49"), ("ops", "S7"), ("parameters", "<i8"), ("repeats", "<i8")]
    + [(name, "<f8") for name in _METRICS]
)


class Table:
    def __init__(self, rows: np.ndarray, path: Path) -> None:
        self._rows, self._path = rows, path

    @classmethod
    def read(cls, path: Path, cache: Path) -> Self:
        try:
            status = path.stat()
        except OSError as error:
            raise UserError(f"Cannot read model.args.table, {path}: {first_line(error)}.") from None
        kept = cache / "nasbench101" / f"{short_hash(f'{path.resolve()} {status.st_size} {status.st_mtime_ns}')}.npy"
        with locked_cache(kept.parent):
            with suppress(OSError, ValueError, EOFError):
                return cls(np.load(kept), path)
            rows = _ranked(path)
            with atomic_write(kept, kept.with_name("draft.npy")) as draft:
                np.save(draft, rows)
        return cls(rows, path)

    def by_rank(self, rank: int) -> int:
        """The rank is 0 for the worst cell, and a negative rank counts from the best."""
        if not isinstance(rank, int) or not -len(self._rows) <= rank < len(self._rows):
            raise ValueError(f"{self._path} has the ranks 0 to {len(self._rows) - 1}")
        return rank % len(self._rows)

    def by_hash(self, wanted: str) -> int:
        if not len(found := np.flatnonzero(self._rows["hash"] == str(wanted).lower().encode())):
            raise ValueError(f"{self._path} has no cell with this hash")
        return int(found[0])

    def by_cell(self, cell: Cell) -> int:
        for same in cell.renumberings():
            adjacency = "".join(str(value) for row in same.matrix for value in row).encode()
            with_ops = np.flatnonzero(self._rows["ops"] == _coded(same.ops))
            for row in with_ops[self._rows["adjacency"][with_ops] == adjacency]:
                return int(row)
        raise ValueError(f"{self._path} does not have this cell: remove model.args.table")

    def cell(self, row: int) -> Cell:
        ops = [_OPS[int(code)] for code in self._rows["ops"][row].decode()]
        digits = self._rows["adjacency"][row].decode()
        return Cell.of([digits[start : start + len(ops)] for start in range(0, len(digits), len(ops))], ops)

    def result(self, row: int) -> dict[str, Any]:
        """The metrics are means over the table's repeats."""
        metrics = {name: self._rows[name][row].item() for name in ("parameters", "repeats", *_METRICS)}
        return {"hash": self._rows["hash"][row].decode(), "rank": row, "cells": len(self._rows), **metrics}


def _coded(ops: tuple[str, ...] | list[str]) -> bytes:
    return "".join(str(_OPS.index(op)) for op in ops).encode()


def _ranked(path: Path) -> np.ndarray:
    log.info(f"Reading {path}. Later runs take it from the cache.")
    metrics, cells, repeats = _metrics_message(), {}, defaultdict(list)
    try:
        for record in _records(path):
            name, epochs, adjacency, ops, encoded = json.loads(record)
            if epochs == _EPOCHS:
                metrics.ParseFromString(base64.b64decode(encoded))
                cells[name] = adjacency, _coded(ops.split(",")), metrics.parameters
                repeats[name].append([getattr(metrics.evaluations[-1], metric) for metric in _METRICS])
    except (OSError, ValueError, TypeError, IndexError, AttributeError, DecodeError, struct.error) as error:
        raise UserError(
            f"{path} is damaged, or is not the NAS-Bench-101 table: {first_line(error)}. Fetch it again."
        ) from None
    if not cells:
        raise UserError(f"{path} has no results at {_EPOCHS} epochs. Use nasbench_only108.tfrecord or the full table.")
    means = {name: [sum(column) / len(runs) for column in zip(*runs, strict=True)] for name, runs in repeats.items()}
    rows = np.array([(name, *cell, len(repeats[name]), *means[name]) for name, cell in cells.items()], _ROW)
    return rows[np.argsort(rows["test_top1"], kind="stable")]


def _records(path: Path) -> Iterator[bytes]:
    work = ProgressLog(f"reading {path}, in records")
    with path.open("rb") as file:

        def checked(size: int) -> bytes:
            if len(content := file.read(size + 4)) < size + 4:
                raise ValueError("it is cut short")
            crc = google_crc32c.value(content[:size])
            if ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF != int.from_bytes(content[size:], "little"):
                raise ValueError(f"the checksum before byte {file.tell():,} is wrong")
            return content[:size]

        while file.peek(1):
            if (length := int.from_bytes(checked(8), "little")) > _MOST_RECORD_BYTES:
                raise ValueError(f"a record declares {length:,} bytes")
            yield checked(length)
            work.advance()


def _metrics_message() -> Any:
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="nasbench.proto")
    evaluation, metrics = file.message_type.add(name="Evaluation"), file.message_type.add(name="Metrics")
    for number, name in enumerate(_METRICS, 2):
        evaluation.field.add(name=name, number=number, type=field.TYPE_DOUBLE, label=field.LABEL_OPTIONAL)
    metrics.field.add(name="evaluations", number=1, type_name="Evaluation", label=field.LABEL_REPEATED)
    metrics.field.add(name="parameters", number=2, type=field.TYPE_INT64, label=field.LABEL_OPTIONAL)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Metrics"))()
