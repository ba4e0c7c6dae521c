"""How far an offline W&B run has come. The client has no reader for its own files."""

import glob
import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_BLOCK, _HEADER = 32768, 7
_ENDS_A_RECORD = (1, 4)


def last_step(folder: Path, run_id: str) -> int:
    """Returns the last step that has reached the disk, or 0 if none has."""
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    step = 0
    for path in folder.glob(f"offline-run-*/run-{glob.escape(run_id)}.wandb"):
        with suppress(OSError, DecodeError):  # a kill cuts the last record short
            for record in map(Record.FromString, _records(path.read_bytes())):
                steps = (item for item in record.history.item if "step" in (item.key, "".join(item.nested_key)))
                step = max([step, *(int(item.value_json) for item in steps)])
    return step


def _records(content: bytes) -> Iterator[bytes]:
    """Yields the records of a LevelDB log."""
    start, parts = _HEADER, []
    while start + _HEADER <= len(content):
        length, kind = struct.unpack_from("<4xHB", content, start)
        if (end := start + _HEADER + length) > len(content):
            return
        parts.append(content[end - length : end])
        if kind in _ENDS_A_RECORD:
            yield b"".join(parts)
            parts = []
        start = end + (-end % _BLOCK if -end % _BLOCK < _HEADER else 0)
