"""CIFAR-10 and CIFAR-100, in their Python and binary versions, packed or unpacked."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from trainer.data.formats.naming import named_as, only_one
from trainer.data.formats.plain_pickle import load_plain
from trainer.data.formats.tars import members_of
from trainer.data.labels.parsing import as_text
from trainer.data.reading import Reading
from trainer.data.records import Records, Split, SplitOpeners
from trainer.errors import UserError
from trainer.utils import first_line
from trainer.vision.formats.arrays import source_in_memory

_BATCHES: dict[Split, str] = {"train": r"(data_batch_\d+|train)(\.bin)?", "test": r"(test_batch|test)(\.bin)?"}
_INDEX_FILES = ("batches.meta", "batches.meta.txt", "meta", "fine_label_names.txt")
_PARTS = re.compile("|".join([*_BATCHES.values(), *map(re.escape, _INDEX_FILES), r"coarse_label_names\.txt"]))
_IMAGE = (3, 32, 32)


def is_index_file(path: Path) -> bool:
    return path.name in _INDEX_FILES and (path.name != "meta" or path.with_name("train").is_file())


def is_archive(name: str, first_member: str) -> bool:
    pattern = r"cifar-100?-(batches|python|binary)|data_batch_|batches\.meta"
    return re.search(pattern, f"{name} {first_member}".lower()) is not None


def open_cifar(files: Sequence[Path], _root: Path | None, config: Reading) -> SplitOpeners:
    # An archive is often kept beside what it unpacked to.
    origin = only_one([path.parent for path in files if is_index_file(path)] or files)
    if origin.is_dir():
        parts = {path.name: path.read_bytes() for path in origin.iterdir() if _PARTS.fullmatch(path.name)}
    else:
        named = ((PurePosixPath(name).name, content) for name, content in members_of(origin))
        parts = {name: content for name, content in named if _PARTS.fullmatch(name)}
    batches = {split: sorted(filter(re.compile(pattern).fullmatch, parts)) for split, pattern in _BATCHES.items()}
    numbers = [int(match[0]) for name in batches["train"] if (match := re.search(r"\d+", name))]
    if not any(batches.values()) or sorted(numbers) != list(range(1, len(numbers) + 1)):
        raise UserError(f"{origin} lacks some of CIFAR's batches. Fetch it again.")
    return {split: partial(_open, origin, parts, names, config) for split, names in batches.items() if names}


def _open(origin: Path, parts: dict[str, bytes], batches: list[str], config: Reading) -> Records:
    kinds = ("labels",) if "batch" in batches[0] else ("fine_labels", "coarse_labels")
    kind = named_as(config.label_array, kinds, "data.labels", str(origin)) if config.label_array else kinds[0]
    images, labels, name = [], [], ""
    try:
        for name in batches:
            pixels, numbers = _binary(parts[name], kind) if name.endswith(".bin") else _pickled(parts[name], kind)
            if len(pixels) != len(numbers):
                raise ValueError(f"it has {len(pixels)} images and {len(numbers)} labels")
            images.append(pixels.reshape(len(pixels), *_IMAGE))
            labels.append(numbers)
        name = "its list of classes"
        classes = _class_names(parts, kind)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{origin} is damaged, or is not CIFAR: {name}: {first_line(error)}. Fetch it again.") from None
    return source_in_memory(np.concatenate(images), np.concatenate(labels), str(origin / batches[0]), config, classes)


def _pickled(content: bytes, kind: str) -> tuple[np.ndarray, np.ndarray]:
    batch = _entries(content)
    return np.asarray(batch["data"]), np.asarray(batch[kind])


def _binary(content: bytes, kind: str) -> tuple[np.ndarray, np.ndarray]:
    """A row is the label, or the coarse and the fine one, and then the pixels."""
    head = 1 if kind == "labels" else 2
    if len(content) % (width := head + int(np.prod(_IMAGE))):
        raise ValueError("it is cut short")
    rows = np.frombuffer(content, np.uint8).reshape(-1, width)
    return rows[:, head:], rows[:, int(kind == "fine_labels")]


def _class_names(parts: dict[str, bytes], kind: str) -> list[str] | None:
    key = kind.replace("labels", "label_names")
    if pickled := parts.get("batches.meta") or parts.get("meta"):
        return [as_text(name) for name in _entries(pickled)[key]]
    text = parts.get("batches.meta.txt") or parts.get(f"{key}.txt")
    return text.decode().split() if text else None


def _entries(content: bytes) -> dict[str, Any]:
    return {as_text(key): value for key, value in load_plain(content).items()}
