"""Finding the unreadable images before training, so that every layout leaves out the same ones."""

import errno
import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import numpy as np
import PIL

from trainer.data.loader import in_chunks
from trainer.data.reading import Reading
from trainer.data.unreadable import Unreadable, UnreadableError, most_left_out
from trainer.errors import UserError
from trainer.storage.cache import CacheError, entry_folder, hold_if_possible, locked_cache, short_hash
from trainer.utils import atomic_write, log
from trainer.vision.decoding.depth import refusal_to_cut
from trainer.vision.encoded import EncodedSource

_READABLE, _DEEP, _TRANSPARENT = 1, 2, 4
_VERDICT = np.dtype([("stamp", "<i8"), ("traits", "u1"), ("channels", "<u2"), ("digest", "<u8"), ("pixels", "<u8")])
_MOST_NAMED = 10


def screened(source: EncodedSource, config: Reading, mode: bool | str) -> tuple[EncodedSource, list[Unreadable]]:
    """Returns the images that can be read, and a list of the others."""
    if mode != "lazy":
        return _screen(source, config) if mode else (source, [])
    is_empty = source.blobs.sizes[source.places] == 0  # or missing, which shows without a read
    unreadable = _examine(source, np.flatnonzero(is_empty)[: most_left_out(len(source), config) + 1])[1]
    _report(source, unreadable, config, most_left_out(len(source), config))
    source = source.take(np.flatnonzero(~is_empty)) if unreadable else source
    source.is_lazy = True
    return source, unreadable


def _screen(source: EncodedSource, config: Reading) -> tuple[EncodedSource, list[Unreadable]]:
    limit = most_left_out(len(source), config) if config.strict else len(source)
    verdicts, unreadable = _verdicts(source, config, limit)
    traits = verdicts["traits"]
    _report(source, unreadable, config, limit)
    source.found_transparent = bool((traits & _TRANSPARENT).any())
    _check_alike(source, verdicts, config)
    source.channels = np.zeros(len(source.blobs.sizes), np.uint16)
    source.channels[source.places] = verdicts["channels"]
    source.screened_digests, source.screened_values = np.zeros((2, len(source.blobs.sizes)), np.uint64)
    source.screened_digests[source.places], source.screened_values[source.places] = (
        verdicts["digest"],
        verdicts["pixels"],
    )
    return source.take(np.flatnonzero(traits)), unreadable


def _report(source: EncodedSource, unreadable: list[Unreadable], config: Reading, limit: int) -> None:
    listed = "".join(f"\n  {name}: {reason}" for name, reason in unreadable[:_MOST_NAMED])
    if len(unreadable) > limit or len(unreadable) == len(source):
        found = "Every one" if len(unreadable) == len(source) else f"More than {limit:,}"
        advice = f"Replace or remove them, or raise data.max_unreadable (now {config.max_unreadable:g})."
        if all(reason == os.strerror(errno.ENOENT) for _, reason in unreadable):
            advice = f"A listed path starts at the folder of the file that lists it. {advice}"
        raise UserError(
            f"{found} of the {len(source):,} images in {source.blobs.title} cannot be read:{listed}\n"
            f"{advice} `trainer data check` lists them all."
        )
    if unreadable and config.strict:
        more = f"\n  and {len(unreadable) - _MOST_NAMED:,} more" if len(unreadable) > _MOST_NAMED else ""
        log.warning(f"{len(unreadable):,} of {len(source):,} images cannot be read, and are left out:{listed}{more}")


def _check_alike(source: EncodedSource, verdicts: np.ndarray, config: Reading) -> None:
    counts, first = np.unique(verdicts["channels"], return_index=True)
    found = dict(zip(counts[counts > 0].tolist(), first[counts > 0], strict=True))
    if len(found) > 1 and found.keys() - {1, 3}:
        examples = " and ".join(f"{source.name(index)} has {count}" for count, index in list(found.items())[-2:])
        raise UserError(f"The images differ in their channels: {examples}. Give all the same, or remove the others.")
    deep = np.flatnonzero(verdicts["traits"] & _DEEP)
    if len(deep) and config.dtype == "auto" and config.checks and not source.decoding.full_depth:
        images = f"{len(deep):,} images, such as {source.name(deep[0])},"
        raise refusal_to_cut(images, "most training images have 8", "store all at 16 bits, and set data.dtype=float32")


def _verdicts(source: EncodedSource, config: Reading, limit: int) -> tuple[np.ndarray, list[Unreadable]]:
    """Only images that are new or changed are read. The unreadable ones are tried again at each start."""
    stamps = source.blobs.stamps[source.places]
    decoder = short_hash(f"{PIL.__version__} {source.decoding} {source.shrinking}")
    path = entry_folder(config, "screened", source.blobs.origin) / f"v4-{decoder}.npy"
    hold_if_possible(path.parent)
    verdicts = _recall(path, stamps)
    if verdicts["traits"].all():
        return verdicts, []
    with ExitStack() as stack:
        try:
            stack.enter_context(locked_cache(path.parent))
        except CacheError as error:
            log.warning(f"{error} Until then, each start reads every image.")
        else:
            verdicts = _recall(path, stamps)
            stack.callback(_remember, path, verdicts)
        return verdicts, _examine_the_rest(source, verdicts, limit)


def _examine_the_rest(source: EncodedSource, verdicts: np.ndarray, limit: int) -> list[Unreadable]:
    unknown, unreadable = np.flatnonzero(verdicts["traits"] == 0), []
    for indices, (found, failures) in in_chunks("checking images", partial(_examine, source), unknown):
        verdicts[indices] = found
        unreadable += failures
        if len(unreadable) > limit:
            break
    return unreadable


def _examine(source: EncodedSource, indices: np.ndarray) -> tuple[np.ndarray, list[Unreadable]]:
    verdicts, unreadable = np.zeros(len(indices), _VERDICT), []
    verdicts["stamp"], verdicts["digest"] = source.blobs.stamps[source.places[indices]], source.digests(indices)
    for verdict, index in zip(verdicts, indices, strict=True):
        try:
            (verdict["channels"], transparent, deep), verdict["pixels"] = source.examine(index)
            verdict["traits"] = _READABLE | deep * _DEEP | transparent * _TRANSPARENT
        except UnreadableError as error:
            unreadable.append(Unreadable(*error.args))
    return verdicts, unreadable


def _recall(path: Path, stamps: np.ndarray) -> np.ndarray:
    verdicts = np.zeros(len(stamps), _VERDICT)
    with suppress(OSError, ValueError, EOFError, IndexError):  # not there yet, or damaged: it is made again
        known = np.load(path)
        first, end = (np.searchsorted(known["stamp"], stamps, side) for side in ("left", "right"))
        # Files of one name, size and time share a stamp, and so cannot be told apart.
        sure = (end > first) & (known["digest"][first.clip(max=len(known) - 1)] == known["digest"][end - 1])
        verdicts[sure] = known[first[sure]]
    verdicts["stamp"] = stamps
    return verdicts


def _remember(path: Path, verdicts: np.ndarray) -> None:
    verdicts = np.sort(verdicts[verdicts["traits"] > 0], order=["stamp", "digest"])
    try:
        with atomic_write(path, path.with_name("draft.npy")) as draft:
            np.save(draft, verdicts)
    except OSError as error:
        log.warning(f"Cannot write {path}: {error.strerror or error}. The next start reads every image again.")
