"""Finding the samples that are identical, with as little reading as will tell."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from trainer.data.files import FileRecords
from trainer.data.loader import in_chunks
from trainer.data.records import Records, digest_of

_GLANCE = 512


def identities(sources: Sequence[Records]) -> list[np.ndarray]:
    """Returns a number for each sample of each source, which two samples share only if they are identical.

    Samples that have been decoded are compared by their values, and others by their files' bytes.
    """
    decoded = [source.decoded_digests() for source in sources]
    if all(one is not None for one in decoded):
        return [one for one in decoded if one is not None]
    files = [source for source in sources if isinstance(source, FileRecords)]
    if len(files) < len(sources):
        return [source.digests(np.arange(len(source))) for source in sources]
    # Only files of one size are opened, and only those that also agree in their middle are read whole.
    keys = [source.blobs.sizes[source.places].astype(np.uint64) for source in files]
    for read in (_glances, FileRecords.digests):
        _, places, counts = np.unique(np.concatenate(keys), return_inverse=True, return_counts=True)
        repeated = np.split(counts[places] > 1, np.cumsum([len(one) for one in keys])[:-1])
        for own, is_repeated, source in zip(keys, repeated, files, strict=True):
            own[is_repeated] ^= _in_parallel(partial(read, source), np.flatnonzero(is_repeated))
    return keys


def _in_parallel(read: Callable[[np.ndarray], np.ndarray], indices: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros(0, np.uint64), *(one for _, one in in_chunks("looking for copies", read, indices))])


def _glances(source: FileRecords, indices: np.ndarray) -> np.ndarray:
    return np.array([digest_of(b"glance" + _middle(source, index)) for index in indices], np.uint64)


def _middle(source: FileRecords, index: int) -> bytes:
    file, start = source.row(index), int(source.blobs.sizes[source.places[index]]) // 2
    if isinstance(file, bytes):
        return file[start : start + _GLANCE]
    with suppress(OSError, ValueError), open(file, "rb", buffering=0) as stream:  # noqa: PTH123
        return os.pread(stream.fileno(), _GLANCE, start)
    return b""  # the decoder will say why
