"""The background that transparent images are laid on. The colour that is stored under transparency is arbitrary."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from trainer.data.records import evenly_spaced
from trainer.data.unreadable import UnreadableError
from trainer.errors import UserError
from trainer.utils import log
from trainer.vision.decoding.decode import Decoding, decode, examine
from trainer.vision.encoded import EncodedSource

_TRIED = 64
_LEAST_CONTRAST = 0.1  # on the scale from 0 to 1


def choose_background(train: EncodedSource, decoding: Decoding, recorded: Mapping[str, Any] | None) -> str:
    """Takes the first that hides none of some evenly spaced images. `recorded` is the weights' preprocessing."""
    theirs = [recorded["alpha"]] if recorded and recorded.get("alpha") in ("white", "black") else []
    choices, hidden = list(dict.fromkeys([*theirs, "white", "black", "drop"])), dict[str, str]()
    for index in evenly_spaced(len(train), _TRIED) if any(one.has_alpha for one in train.depths) else ():
        with suppress(UnreadableError):
            file, name = train.encoded(index)
            if not examine(file, name, decoding).transparent:
                continue
            contrasts = {one: _contrast(decode(file, name, decoding._replace(alpha=one))) for one in choices}
            least = min(_LEAST_CONTRAST, max(contrasts.values()) / 2)
            hidden = {one: name for one, contrast in contrasts.items() if contrast < least} | hidden
    if not (left := [one for one in choices if one not in hidden]):
        raise UserError(
            f"The images are transparent, and {hidden['white']} would vanish on white, and {hidden['black']} on black. "
            "Set data.alpha=keep, which makes transparency a channel, or choose white or black."
        )
    if hidden:
        treated = "keep their stored colours" if left[0] == "drop" else f"are laid on {left[0]}"
        log.info(f"Transparent images {treated}, where they show. data.alpha chooses otherwise.")
    return left[0]


def _contrast(pixels: np.ndarray) -> float:
    return float(np.ptp(pixels, axis=(0, 1)).max()) / (255 if pixels.dtype == np.uint8 else 1)
