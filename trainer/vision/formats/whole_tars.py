"""WebDataset tars as a source that is read whole. The images stay in the tars, which are unzipped first if need be."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.errors import UserError
from trainer.utils import ProgressLog
from trainer.vision.encoded import Blobs, EncodedSource, stamp_of
from trainer.vision.formats import hugging_face
from trainer.vision.formats.naming import files_by_split, title_of
from trainer.vision.formats.reading import Reading
from trainer.vision.formats.tars import as_plain_tar
from trainer.vision.formats.webdataset import Tar
from trainer.vision.groups import columns_beside
from trainer.vision.source import Source, SplitOpeners


class _Members(Blobs):
    def __init__(
        self, shards: Sequence[Path], plain: list[Path], places: list[tuple[int, int, int]], keys: list[str]
    ) -> None:
        self._shards, self._plain, self._keys = shards, [path.absolute() for path in plain], np.array(keys, "T")
        self._numbers, self._starts, self.sizes = np.array(places, np.int64).T
        self.origin, self.title = f"{shards[0].resolve()} {len(shards)}", title_of(shards)
        self.stamps = np.arange(len(places)) ^ hash((*(stamp_of(os.fsencode(one))[1] for one in shards), *places[0]))

    def get(self, row: int) -> bytes:
        with self._plain[self._numbers[row]].open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.sizes[row], self._starts[row])

    def name(self, row: int) -> str:
        return f"{self._shards[self._numbers[row]]}:{self._keys[row]}"


def open_tars(files: Sequence[Path], root: Path | None, config: Reading) -> SplitOpeners:
    return {split: partial(_open, shards, config) for split, shards in files_by_split(files, root).items()}


def _open(shards: list[Path], config: Reading) -> Source:
    if config.is_lenient:
        return hugging_face.open_split("webdataset", shards, config)
    plain, places, keys = [as_plain_tar(shard, config) for shard in shards], [], []
    values: dict[str, list[Any]] = defaultdict(list)
    labels, work = list[str](), ProgressLog("reading shards", len(shards))
    for number, (shard, path) in enumerate(zip(shards, plain, strict=True)):
        with path.open("rb") as file:
            tar = Tar(file.fileno(), str(shard))
            if tar.samples and not labels:
                if not tar.pictures and any(name.endswith(("npy", "npz")) for name in tar.other_fields()):
                    return hugging_face.open_split("webdataset", shards, config)  # it reads arrays
                images, labels = tar.image_field(config), tar.label_fields(config)
                if any(name.endswith("npy") for name in labels):
                    return hugging_face.open_split("webdataset", shards, config)
                beside = columns_beside([name for name in tar.other_fields() if name not in labels], config)
            for row, members in enumerate(tar.samples):
                ending = tar.image_ending(row, images)
                if ending in members or tar.value(row, labels[0]) is not None:  # and not a README
                    places.append((number, *members.get(ending, (0, 0))))
                    keys.append(f"{members.key}.{ending}".rstrip("."))
                    for name in {*labels, *beside.values()}:
                        values[name].append(tar.value(row, name))
        work.advance()
    if not places:
        raise UserError(f"{title_of(shards)} holds no images. Write or fetch the set again.")
    from trainer.vision.formats.columns import labels_from_values

    found = labels_from_values({name: values[name] for name in labels}, title_of(shards), config)
    columns = {key: np.array(list(map(str, values[name]))) for key, name in beside.items()}
    return EncodedSource(_Members(shards, plain, places, keys), found._replace(columns=columns))
