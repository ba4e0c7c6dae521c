"""Finding masks that lie beside their photos, and would be trained on as images of the class.

Names only suggest the pairs, and the pixels decide, so that a class of people in face masks stays a class.
"""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from itertools import takewhile
from operator import eq
from pathlib import PurePath

import numpy as np

from trainer.data.records import evenly_spaced
from trainer.data.unreadable import UnreadableError
from trainer.errors import UserError
from trainer.vision.decoding.decode import decode
from trainer.vision.encoded import EncodedSource

_MASK_WORD = re.compile(r"(?<![a-z])(masks?|seg[a-z]*|gt|ground.?truth|labels?|annotations?|trimaps?)(?![a-z])")
_CLASSES_TRIED, _PAIRS_TRIED, _WINDOW = 8, 6, 1000
_MOST_COLOURS = 32


def check_no_masks(source: EncodedSource, across_classes: bool) -> None:
    """`across_classes` also looks for a folder of masks that would be a class of its own."""
    labels = evenly_spaced(len(source.classes), _CLASSES_TRIED)
    members = [_some_of(np.flatnonzero(source.labels == label)) for label in labels]
    for own in members:
        _check(source, own, is_one_class=True)
    of_masks = [
        own for label, own in zip(labels, members, strict=True) if _MASK_WORD.search(source.classes[label].lower())
    ]
    for masks in of_masks if across_classes else ():
        for others in (own for own in members if own is not masks):
            _check(source, [*others, *masks], is_one_class=False)


def _some_of(indices: np.ndarray) -> list[int]:
    """A mask comes next to its photo, or else the masks are the second half of the listing."""
    middle = len(indices) // 2
    return np.union1d(indices[:_WINDOW], indices[max(0, middle - _WINDOW) : middle + _WINDOW]).tolist()


def _key(path: str) -> Hashable:
    stem = path.rpartition("/")[2].rpartition(".")[0].lower()
    return tuple(re.findall(r"\d+", stem) or re.findall(r"[^\W_]+", _MASK_WORD.sub("", stem)))


def _check(source: EncodedSource, indices: Iterable[int], is_one_class: bool) -> None:
    by_key = defaultdict(list)
    for path in map(source.name, indices):
        by_key[_key(path)].append(path)
    pairs = [(paths[0], paths[-1]) for paths in by_key.values() if len(paths) > 1]
    tried = [pairs[number] for number in evenly_spaced(len(pairs), _PAIRS_TRIED)] if pairs else []
    found = [pair for one in tried if (pair := _photo_and_mask(*one, by_name=is_one_class))]
    if found and 2 * len(found) >= len(tried):
        photo, mask = found[0]
        raise UserError(
            f"{mask} looks like the mask of {photo}, and others come in such pairs too. Masks are no images of a "
            f"class: leave them out, as with 'data.exclude={_pattern(PurePath(photo), PurePath(mask))}'. "
            "To train a model that predicts masks, give trainer.fit a dataset of your own."
        )


def _photo_and_mask(first: str, second: str, by_name: bool) -> tuple[str, str] | None:
    with suppress(UnreadableError):
        images, shared = [decode(first), decode(second)], len(os.path.commonpath([first, second]))
        is_named = [by_name and bool(_MASK_WORD.search(path[shared:].lower())) for path in (first, second)]
        is_mask = is_named if sum(is_named) == 1 else list(map(_is_flat, images))
        if images[0].shape[:2] == images[1].shape[:2] and sum(is_mask) == 1:
            return (second, first) if is_mask[0] else (first, second)
    return None


def _is_flat(image: np.ndarray) -> bool:
    """It has few colours, or is black and white but for a JPEG's ringing."""
    pixels = image[:: len(image) // 128 + 1, :: image.shape[1] // 128 + 1].reshape(-1, image.shape[2])
    is_binary = (pixels == pixels[:, :1]).all() and ((pixels < 24) | (pixels > 231)).mean() > 0.97
    return bool(is_binary) or len(np.unique(pixels, axis=0)) <= min(_MOST_COLOURS, len(pixels) // 16)


def _pattern(photo: PurePath, mask: PurePath) -> str:
    if folders := [name for name in mask.parent.parts if name not in photo.parent.parts]:
        return folders[0]
    if mask.stem.endswith(photo.stem) and mask.stem != photo.stem:
        return f"{mask.stem.removesuffix(photo.stem)}*"
    shared = sum(1 for _ in takewhile(bool, map(eq, photo.stem, mask.stem)))
    return f"*{mask.name[shared:]}"
