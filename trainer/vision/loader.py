"""Image sources as loaders. Where the pixels are kept changes the speed, never a value."""

import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import tee
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from trainer.data.loader import Batch, fetched, on_device, to_device
from trainer.data.sampler import Request
from trainer.data.threads import ALONE, Threads
from trainer.errors import UserError
from trainer.vision.decoding.on_device import decode_into
from trainer.vision.reader import Read, Reader
from trainer.vision.source import Source
from trainer.vision.transforms.augment import BatchAugment, training_size


class _Asked(NamedTuple):
    request: Request
    rows: np.ndarray | None  # those that are read, if others are resident already
    labels: np.ndarray | None  # where the source has none of its own


class ImageLoader:
    def __init__(
        self, reader: Reader, augment: BatchAugment, workers: int, device: torch.device, cores: int = 1
    ) -> None:
        self.reader, self.augment, self.workers, self.device = reader, augment, workers, device
        self.cores = cores
        self.labels = None if reader.source.is_streamed else self._on_device(reader.source.labels)
        self.resident: Tensor | None = None
        self._is_resident: np.ndarray | None = None  # by sample, while a lazy source fills it
        self.unreadable: dict[str, str] = {}  # what this process has met, with the reasons

    def __len__(self) -> int:
        return len(self.reader.source)

    def fingerprint(self) -> str:
        return self.reader.source.fingerprint

    def keep_in_memory(self, budget: float, mean_pixels: float) -> str:
        """Keeps as much work done as the budget in bytes allows, and says where the images are."""
        source, geometry, threads = self.reader.source, self.reader.geometry, self.cores
        pixels = mean_pixels if self.reader.is_random else math.prod(geometry.size)
        fits = len(self) * pixels * geometry.channels * source.dtype.itemsize <= budget
        if source.is_streamed:
            return "streamed"
        if self.reader.leaves_jpegs:
            return f"decoded on {self.device.type}"
        if source.is_packed and (self.reader.is_random or not fits):
            return "read from the pack"
        if not fits or (source.is_lazy and self.reader.is_random):
            return "read as needed"
        if source.is_lazy:
            self.resident = self.reader.empty(0, geometry.size).new_empty(
                len(self), *geometry.size, geometry.channels, device=self.device
            )
            self._is_resident = np.zeros(len(self), bool)
            return f"resident on {self.device.type} once they are read"
        if not self.reader.is_random:
            self.resident = self.reader.read_in_threads(np.arange(len(self)), threads).to(self.device)
            return f"resident on {self.device.type}"
        if (whole := source.block(np.arange(len(self)))) is not None:
            self.reader.decoded = list(whole)
        else:
            with closing(Threads(threads)) as pool:
                self.reader.decoded = pool.map(source.image, len(self))
        return "kept decoded in memory"

    def batches(self, requests: Iterable[Request], prefetch: bool = True) -> Generator[Batch, None, None]:
        """Without `prefetch`, the batches are trials, whose unreadable images do not count."""
        # While this thread makes a batch the model waits, which leaves all its cores free to help.
        with closing(Threads(self.cores)) as threads:
            if self.resident is not None and self._is_resident is None:
                for request in requests:
                    yield self._finish(request, None, None, threads)
                return
            own, ahead = tee(requests)
            workers, asked = self.workers if prefetch else 0, deque[_Asked]()
            read = partial(_read, self.reader, ALONE if workers else threads)
            with (
                closing(self.reader.source.supplied(ahead, prefetch)) as supplies,
                closing(
                    fetched(read, self._work(own, supplies, asked), workers, self.device.type == "cuda", own_code=True)
                ) as items,
            ):
                for item in on_device(items, self.device):
                    yield self._completed(asked.popleft(), item, threads, prefetch)

    def _work(
        self, requests: Iterable[Request], supplies: Iterator[Any], asked: deque[_Asked]
    ) -> Iterator[tuple[Request, Source | None]]:
        for request, supplied in zip(requests, supplies, strict=True):
            rows = None if self._is_resident is None else np.flatnonzero(~self._is_resident[request.indices])
            asked.append(_Asked(request, rows, None if supplied is None else supplied.labels))
            yield request if rows is None else _only(request, rows), supplied

    def _completed(self, asked: _Asked, read: Read | None, threads: Threads, counts: bool) -> Batch:
        request, rows, labels = asked
        pixels, unreadable = (None, {}) if read is None else (self._decoded(read), read.unreadable)
        if rows is not None and self.resident is not None and self._is_resident is not None:
            if pixels is not None:
                self.resident[self._on_device(request.indices[rows])] = pixels
                self._is_resident[np.delete(request.indices[rows], list(unreadable))] = True
            unreadable = {int(rows[row]): failure for row, failure in unreadable.items()}
            pixels = self.resident.index_select(0, self._on_device(request.indices))
        if counts:
            self.unreadable.update([*unreadable.values(), *self.reader.source.left_out_beside(request.indices)])
        if not unreadable:
            return self._finish(request, pixels, labels, threads)
        assert pixels is not None
        labels = (self.reader.source.labels[request.indices] if labels is None else labels).copy()
        for row in unreadable:
            pixels[row], labels[row] = self._replacement(_only(request, np.array([row])), *unreadable[row])
        return replace(self._finish(request, pixels, labels, threads), replaced=sorted(unreadable))

    def _decoded(self, read: Read) -> Tensor:
        if read.encoded:
            decode_into(read.pixels, read.encoded, self.reader.geometry.interpolation)
        return read.pixels

    def _replacement(self, request: Request, name: str, reason: str) -> tuple[Tensor, np.ndarray]:
        """It gets the augmentation that the unreadable image would have had."""
        source = self.reader.source
        for index in source.replacements(int(request.indices[0])):
            other = request._replace(indices=np.array([index]))
            [supplied] = cast(Iterator[Source | None], source.supplied([other], prefetch=False))
            if not (read := self.reader.read(other, supplied)).unreadable:
                label = source.labels[index] if supplied is None else supplied.labels[0]
                return self._decoded(to_device(read, self.device))[0], label
        raise UserError(f"Cannot read {name}: {reason}. Nor can any image that would stand in for it. Check the data.")

    def _on_device(self, values: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(values)
        return to_device(tensor.float() if tensor.is_floating_point() else tensor, self.device)

    def _finish(
        self, request: Request, pixels: Tensor | None, own_labels: np.ndarray | None, threads: Threads
    ) -> Batch:
        if own_labels is None:
            assert self.labels is not None
            labels = self.labels.index_select(0, rows := self._on_device(request.indices))
            pixels = self.resident.index_select(0, rows) if pixels is None and self.resident is not None else pixels
        else:
            labels = self._on_device(own_labels)
        assert pixels is not None
        size = training_size(self.reader.augment, self.reader.geometry.size, request.done)
        return self.augment(pixels, labels.float() if labels.ndim > 1 else labels, request, size, threads)


def _only(request: Request, rows: np.ndarray) -> Request:
    return request._replace(indices=request.indices[rows], uses=request.keys[rows])


def _read(reader: Reader, threads: Threads, work: tuple[Request, Source | None]) -> Read | None:
    return reader.read(*work, threads) if len(work[0].indices) else None
