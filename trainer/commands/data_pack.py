"""`trainer data pack`: the packs that a run would fill as it goes, filled now on all cores."""

from functools import partial
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.data.loader import in_chunks
from trainer.data.splits.opening import open_splits
from trainer.errors import RunError, UserError
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats.images import ImageFormats, check_images, packed_splits


def pack_data(config: Config) -> dict[str, Any]:
    if not config.data.pack:
        raise UserError("data.pack is false, so no run would read the pack. Remove that key.")
    check_images(config, "pack")
    screen, formats = config.data.screen is not False, ImageFormats(config, packing="required")
    if not (packs := packed_splits(open_splits(config, formats, reads_all=True, stream=False, screen=screen))):
        raise UserError(
            f"{config.data.source} holds arrays or 16-bit images, which no pack takes. Train on it as it is."
        )
    found: dict[str, Any] = {}
    for split, (pack, source) in packs.items():
        missing = np.flatnonzero(pack.file.entries()[source.places] == 0)
        list(in_chunks("packing images", partial(_read, source), missing))
        pack.seal_if_complete(source.places)
        found[split] = pack.facts(source.places)
        if not pack.file.path.exists():
            raise RunError(f"The pack of the {split} split is incomplete. Set data.cache_dir to a folder with room.")
    return found


def _read(source: EncodedSource, indices: np.ndarray) -> None:
    assert source.pack
    for index in indices:
        if source.pack.has_room:
            source.image(index)
