"""What goes into a split's pack, and where the pack lives."""

import hashlib
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import PIL

from trainer.config.data import DataConfig
from trainer.data.pack_file import VERSION, PackFile
from trainer.storage.cache import entry_folder, locked_cache, short_hash, written_in
from trainer.utils import log, usable_memory
from trainer.vision.decoding.shrinking import Read, Shrinking

_SHARE = 1 / 3  # of the memory, and of the disk's free space: two splits are packed, and the run needs some too


@dataclass(frozen=True)
class Pack:
    file: PackFile
    decoded_until: int  # the file's size. Beyond it, the budget would have no room left for every image encoded
    holds_encoded: bool
    takes_transparent: bool = True  # False in a pack that runs with other backgrounds share

    @property
    def takes_decoded(self) -> bool:
        return self.file.is_open_to_more and self.file.size() < self.decoded_until

    def keep(self, row: int, read: Read, original: str | None) -> None:
        """`original` is the path of a file that may be copied in."""
        may_be_stored = self.takes_transparent or not read.traits.transparent
        if self.takes_decoded and may_be_stored:
            self.file.put(row, read.pixels)
        elif self.has_room:
            if read.reencoded and may_be_stored:
                self.file.put(row, read.reencoded)
            elif original:
                with suppress(OSError):  # it was read a moment ago, and the next read will say what is wrong
                    self.file.put(row, Path(original).read_bytes())

    def seal_if_complete(self, rows: np.ndarray) -> None:
        if self.file.is_open_to_more and (self.file.entries()[rows].all() or not self.has_room):
            self.file.seal()

    @property
    def has_room(self) -> bool:
        return self.takes_decoded or (self.file.is_open_to_more and self.holds_encoded)

    def facts(self, rows: np.ndarray) -> dict[str, Any]:
        entries = self.file.entries()[rows]
        decoded, held = int(np.count_nonzero(entries % 2)), int(np.count_nonzero(entries))
        path = self.file.path if self.file.path.exists() else self.file.draft
        counts = {"decoded": decoded, "encoded": held - decoded, "not_held": len(rows) - held}
        return counts | {"bytes": self.file.size(), "path": str(path)}

    def describe(self, rows: np.ndarray) -> str:
        facts = self.facts(rows)
        text = "{decoded:,} images decoded, {encoded:,} encoded".format(**facts)
        if facts["not_held"]:
            fate = "to be added as they are read" if self.has_room else "left in their source for lack of room"
            text += f", {facts['not_held']:,} {fate}"
        return f"{text}; {facts['bytes'] / 2**20:,.0f} MB in {self.file.path.parent}"


def open_pack(
    origin: str,
    stamps: np.ndarray,
    encoded_bytes: int,
    shrinking: Shrinking,
    config: DataConfig,
    alpha: str,
    reader: str,
) -> Pack:
    """`encoded_bytes` is what the images would take encoded, or 0 if a copy of them would be of no use.

    `reader` names a decoder whose pixels differ from Pillow's.
    """
    folder = entry_folder(config, "packs", origin)
    source = short_hash(f"{hashlib.sha256(stamps.astype('<i8').tobytes()).hexdigest()} {PIL.__version__}")
    variant = short_hash(f"{alpha} {shrinking.short_side} {shrinking.quality} {config.pack_mb}{reader}")
    path, older = (folder / f"{source}-{variant}-v{version}.pack" for version in (VERSION, 1))
    file = PackFile(older if older.exists() else path, len(stamps))
    with locked_cache(folder):
        _drop_outdated(folder, source)
        file.open()
        disk = _SHARE * (shutil.disk_usage(folder).free + file.size())
    if config.cache_mb != "auto":
        disk = min(disk, _SHARE * config.cache_mb * 2**20)
    budget = min(_SHARE * usable_memory(), disk) if config.pack_mb == "auto" else config.pack_mb * 2**20
    holds_encoded = 0 < encoded_bytes <= max(budget, disk)
    return Pack(file, int(budget) - encoded_bytes * holds_encoded, holds_encoded)


def _drop_outdated(folder: Path, source: str) -> None:
    if outdated := [path for path in written_in(folder) if not path.name.lstrip(".").startswith(source)]:
        log.info(f"The images or their decoder have changed, so the pack in {folder} is made again.")
    for path in outdated:
        path.unlink(missing_ok=True)
