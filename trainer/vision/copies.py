"""Finding the images that are identical, with as little reading as will tell."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from trainer.data.loader import in_chunks
from trainer.vision.encoded import EncodedSource
from trainer.vision.source import Source, Subset, digest_of

_GLANCE = 512


def identities(sources: Sequence[Source]) -> list[np.ndarray]:
    """Returns a number for each image of each source, which two images share only if they are identical.

    Images that have been decoded are compared by their pixels, and others by their files' bytes.
    """
    decoded = [source.pixel_digests() for source in sources]
    if all(one is not None for one in decoded):
        return [one for one in decoded if one is not None]
    files = [_files_of(source) for source in sources]
    if not all(isinstance(whole, EncodedSource) for whole, _ in files):
        return [source.digests(np.arange(len(source))) for source in sources]
    wholes = [(whole, rows) for whole, rows in files if isinstance(whole, EncodedSource)]
    # Only files of one size are opened, and only those that also agree in their middle are read whole.
    keys = [whole.blobs.sizes[whole.rows[rows]].astype(np.uint64) for whole, rows in wholes]
    for read in (_glances, EncodedSource.digests):
        _, places, counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
        repeated = np.split(counts[places] > 1, np.cumsum([len(one) for one in keys])[:-1])
        for own, is_repeated, (whole, rows) in zip(keys, repeated, wholes, strict=True):
            own[is_repeated] ^= _in_parallel(partial(read, whole), rows[is_repeated])
    return keys


def _files_of(source: Source) -> tuple[Source, np.ndarray]:
    return (source.whole, source.indices) if isinstance(source, Subset) else (source, np.arange(len(source)))


def _in_parallel(read: Callable[[np.ndarray], np.ndarray], indices: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint64), *(one for _, one in in_chunks("looking for copies", read, indices))])


def _glances(source: EncodedSource, indices: np.ndarray) -> np.ndarray:
    return np.array([digest_of(b"glance" + _middle(source, index)) for index in indices], np.uint64)


def _middle(source: EncodedSource, index: int) -> bytes:
    file, start = source.encoded(index)[0], int(source.blobs.sizes[source.rows[index]]) // 2
    if isinstance(file, bytes):
        return file[start : start + _GLANCE]
    with suppress(OSError, ValueError), open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        return os.pread(stream.fileno(), _GLANCE, start)
    return b""  # the decoder will say why
