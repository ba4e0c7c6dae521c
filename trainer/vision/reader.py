"""Reading the images of a request at the model's size. It is what a loader's worker runs."""

import math
from contextlib import closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.config.images import AugmentConfig
from trainer.data.sampler import Request
from trainer.data.threads import ALONE, LEAST_VALUES_FOR_THREADS, Threads
from trainer.data.unreadable import UnreadableError
from trainer.utils.seeding import globals_restored
from trainer.vision.decoding.decode import Box
from trainer.vision.source import Source
from trainer.vision.transforms.augment import training_size
from trainer.vision.transforms.buffers import empty_batch
from trainer.vision.transforms.geometry import Geometry
from trainer.vision.transforms.own import OwnTransform
from trainer.vision.transforms.policy import Policy

_BYTES_IN_ONE_READ = 64 << 20


class Read(NamedTuple):
    pixels: Tensor
    unreadable: dict[int, tuple[str, str]]  # of a lazy source: the rows that have no pixels, with a name and a reason
    encoded: dict[int, tuple[bytes, Box]]  # the rows that are left for the device to decode and crop


@dataclass
class Reader:
    source: Source
    geometry: Geometry
    seed: int
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    policy: Policy | None = None
    transform: OwnTransform | None = None
    decoded: list[np.ndarray] | None = None
    leaves_jpegs: bool = False

    @property
    def is_random(self) -> bool:
        return bool(self.geometry.crop_scale or self.policy or self.transform)

    def read(self, request: Request, supplied: Source | None = None, threads: Threads = ALONE) -> Read:
        """`supplied` has the request's images in order, where the source has given one."""
        geometry = self.geometry
        if geometry.crop_scale:  # a random crop is resized once, straight to the size of this part of the run
            geometry = replace(geometry, size=training_size(self.augment, geometry.size, request.done))
        source, indices = (self.source, request.indices) if supplied is None else (supplied, np.arange(len(supplied)))
        block = source.block(indices) if self.decoded is None else None
        if block is not None and geometry.leaves_unchanged(block.shape[1:]) and not self.transform:
            read = Read(torch.from_numpy(block), {}, {})
        else:
            read = Read(self.empty(len(indices), geometry.size), {}, {})
            places, draws = read.pixels.numpy(), geometry.draws(self.seed, request.epoch, request.keys)
            is_stored = block is None and self.decoded is None
            if is_stored:
                source.read_ahead(indices)

            # Filling a pack slows an epoch by a third, which a run of one epoch would not win back.
            may_keep = request.comes_again or request.epoch > 0 or not source.is_lazy

            def fill(row: int) -> None:
                index, box_of = indices[row], partial(geometry.box, draws[row])
                if self.leaves_jpegs and (jpeg := source.plain_jpeg(index)):
                    read.encoded[row] = jpeg[0], box_of(*jpeg[1][:2])
                elif is_stored and geometry.crop_scale and not self.transform:
                    geometry.fit_whole(source.part(index, box_of, may_keep), places[row])
                else:
                    image = (
                        block[row]
                        if block is not None
                        else self.decoded[index]
                        if self.decoded
                        else source.image(index)
                    )
                    image = self.transform(image, request.epoch, int(request.keys[row])) if self.transform else image
                    geometry.fill(places[row], image, draws[row])

            def fill_or_note(row: int) -> None:
                try:
                    fill(row)
                except UnreadableError as error:
                    places[row], read.unreadable[row] = 0, error.args

            shares = (places[0].size >= LEAST_VALUES_FOR_THREADS or is_stored) and not self.transform
            with globals_restored() if self.transform else nullcontext():
                (threads if shares else ALONE).map(fill_or_note if source.is_lazy else fill, len(indices))
        return read._replace(pixels=self.policy(read.pixels, request.epoch, request.keys)) if self.policy else read

    def read_in_threads(self, indices: np.ndarray, threads: int) -> Tensor:
        """Reads the readable images in pieces, because the stored ones may be far larger than the model's."""
        images, count = self.empty(len(indices), self.geometry.size), 0
        stored = 1 if self.source.decoding else math.prod(self.source.shape(0)) * self.source.dtype.itemsize
        piece = max(4 * threads, _BYTES_IN_ONE_READ // max(stored, images[0].nbytes))
        with closing(Threads(threads)) as pool:
            for start in range(0, len(indices), piece):
                pixels, unreadable, _ = self.read(Request(0, indices[start : start + piece]), threads=pool)
                pixels = pixels[[row not in unreadable for row in range(len(pixels))]] if unreadable else pixels
                images[count : (count := count + len(pixels))] = pixels
        return images[:count]

    def empty(self, count: int, size: tuple[int, int]) -> Tensor:
        dtype = np.uint8 if self.source.dtype == np.uint8 else np.float32
        return empty_batch((count, *size, self.geometry.channels), dtype)
