"""WebDataset tars as a source that is read whole. The samples stay in the tars, which are unzipped first if need be."""

import os
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.files import Blobs, stamp_of
from trainer.data.formats import hugging_face
from trainer.data.formats.naming import files_by_split, title_of
from trainer.data.formats.tars import as_plain_tar
from trainer.data.formats.webdataset import Tar
from trainer.data.reading import Reading
from trainer.data.records import Records, SplitOpeners
from trainer.errors import UserError
from trainer.utils import ProgressLog
from trainer.utils.extras import require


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


def _open(shards: list[Path], config: Reading) -> Records:
    if config.has_plain_archives:
        return hugging_face.open_split("webdataset", shards, config)
    plain, places, keys = [as_plain_tar(shard, config) for shard in shards], [], []
    values: dict[str, list[Any]] = defaultdict(list)
    labels, work = list[str](), ProgressLog("reading shards", len(shards))
    for number, (shard, path) in enumerate(zip(shards, plain, strict=True)):
        with path.open("rb") as file:
            tar = Tar(file.fileno(), str(shard), config)
            if tar.samples and not labels:
                if not tar.content_endings and any(name.endswith(("npy", "npz")) for name in tar.other_fields()):
                    return hugging_face.open_split("webdataset", shards, config)  # it reads arrays
                images, labels = tar.content_field(), tar.label_fields()
                if any(name.endswith("npy") for name in labels):
                    return hugging_face.open_split("webdataset", shards, config)
                beside = tar.fields_beside(labels)
            for row, members in enumerate(tar.samples):
                ending = tar.content_ending(row, images)
                if ending in members or tar.value(row, labels[0]) is not None:  # and not a README
                    places.append((number, *members.get(ending, (0, 0))))
                    keys.append(f"{members.key}.{ending}".rstrip("."))
                    for name in {*labels, *beside.values()}:
                        values[name].append(tar.value(row, name))
        work.advance()
    if not places:
        raise UserError(f"{title_of(shards)} holds no samples. Write or fetch the set again.")
    require("Reading tar shards whole", "datasets")
    from trainer.data.formats.arrow_columns import labels_from_values

    found = labels_from_values({name: values[name] for name in labels}, title_of(shards), config)
    columns = {key: np.array(list(map(str, values[name]))) for key, name in beside.items()}
    return config.formats.from_files(_Members(shards, plain, places, keys), found._replace(columns=columns))
