"""safetensors files that are read and written one tensor at a time. The library maps or holds a whole file."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.errors import UserError
from trainer.models.recipes import Deferred, Recipe, forget_recent
from trainer.models.state import bytes_of

_BLOCK = 4 << 20
_MOST_HEADER_BYTES, _DIGEST = 100_000_000, "sha256"
_TYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_TYPES |= {"C64": torch.complex64, "F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_TYPES |= {
    f"{sign}{bits}": getattr(torch, f"{kind}{bits}")
    for sign, kind in (("I", "int"), ("U", "uint"))
    for bits in (8, 16, 32, 64)
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}


@dataclass(frozen=True, eq=False)
class InFile(Recipe):
    path: Path
    offset: int
    version: tuple[int, int]  # the file's size and time

    def read(self) -> Tensor:
        return self.part(0, math.prod(self.shape)).view(self.shape)

    def part(self, start: int, length: int) -> Tensor:
        values, first = torch.empty(length, dtype=self.dtype), self.offset + start * self.dtype.itemsize
        try:
            with self.path.open("rb") as file:
                if (
                    _version(os.fstat(file.fileno())) == self.version
                    and _fill(values, file.fileno(), first) == values.nbytes
                ):
                    return values
        except FileNotFoundError:
            pass
        raise UserError(f"{self.path} has changed or gone while it was in use. Put it back, and start again.")


def _fill(values: Tensor, descriptor: int, first: int) -> int:
    """Returns the bytes that were read. Threads share a large tensor, as new pages take longer than the copy."""
    room: Any = values.view(torch.uint8).numpy()

    def read(at: int) -> int:
        return os.preadv(descriptor, [room[at : at + _BLOCK]], first + at)

    if len(starts := range(0, len(room), _BLOCK)) < 2:
        return sum(map(read, starts))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return sum(pool.map(read, starts))


def _version(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns


def header_of(read: Callable[[int], bytes | None]) -> tuple[dict[str, Any], dict[str, str], int]:
    """`read` gives the file's first bytes. Returns its tensors, its metadata and the start of its values."""
    if (length := int.from_bytes(read(8) or b"", "little")) > _MOST_HEADER_BYTES:
        raise ValueError("it has no header of safetensors")
    if not isinstance(entries := json.loads((read(8 + length) or b"")[8:]), dict):
        raise ValueError("it has no header of safetensors")
    metadata = entries.pop("__metadata__", None) or {}
    return entries, metadata, 8 + length


def outlines(entries: Mapping[str, Any]) -> dict[str, tuple[tuple[int, ...], torch.dtype]]:
    return {name: (tuple(one["shape"]), _TYPES[one["dtype"]]) for name, one in entries.items()}


def tensors_in(content: bytearray) -> dict[str, Tensor]:
    """Returns views of a file's content, whose checksum has been checked."""
    entries, _, start = header_of(lambda size: bytes(content[:size]))
    values = torch.frombuffer(content, dtype=torch.uint8)[start:]
    return {
        name: values[slice(*entries[name]["data_offsets"])].view(dtype).view(shape)
        for name, (shape, dtype) in outlines(entries).items()
    }


def open_file(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns the file's tensors, of which none is read yet, and its metadata."""
    try:
        with path.open("rb") as file:
            entries, metadata, start = header_of(lambda size: os.pread(file.fileno(), size, 0))
            version, tensors = _version(os.fstat(file.fileno())), dict[str, Tensor]()
        for name, (shape, dtype) in outlines(entries).items():
            first, end = entries[name]["data_offsets"]
            if end - first != math.prod(shape) * dtype.itemsize or not 0 <= first <= end <= version[0] - start:
                raise ValueError(f"{name} lies beyond its end")
            tensors[name] = Deferred(InFile(shape, dtype, path.absolute(), start + first, version))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is cut short or damaged ({error}). Fetch it again.") from None
    return tensors, metadata


def _entries_for(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    entries, end = dict[str, Any](), 0
    for name in sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)):  # so that each is aligned
        start, end = end, end + tensors[name].numel() * tensors[name].itemsize
        entries[name] = {
            "dtype": _NAMES[tensors[name].dtype],
            "shape": list(tensors[name].shape),
            "data_offsets": [start, end],
        }
    return entries


def _header(entries: Mapping[str, Any]) -> bytes:
    text = json.dumps(entries, separators=(",", ":"))
    text += " " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text.encode()


def file_content(tensors: Mapping[str, Tensor]) -> bytes:
    """Makes one copy of the values, where the library makes two."""
    entries = _entries_for(tensors)
    return b"".join([_header(entries), *(bytes_of(tensors[name]) for name in entries)])


def write_file(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> str:
    """Returns the tensors' digest, as `weights_sha256` gives it. The metadata gets it too."""
    entries, digest = _entries_for(tensors), hashlib.sha256()

    def header() -> bytes:
        return _header({"__metadata__": {**metadata, _DIGEST: digest.hexdigest()}, **entries})

    with path.open("wb") as file:
        start = len(header())
        for name in sorted(tensors):
            digest.update(name.encode())
            digest.update(values := bytes_of(tensors[name]))
            file.seek(start + entries[name]["data_offsets"][0])
            file.write(values)
        file.seek(0)
        file.write(header())
    forget_recent()
    return digest.hexdigest()
