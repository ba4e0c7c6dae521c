"""Sources whose images are encoded one by one, and the pack that keeps them decoded."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Self, cast

import numpy as np
import PIL

from trainer.config.data import DataConfig
from trainer.data.files import Blobs, FileRecords, Files
from trainer.data.records import Labels, digest_of, evenly_spaced
from trainer.data.stream.catalogue import Decoder
from trainer.data.stream.records import StreamedRecords
from trainer.data.unreadable import UnreadableError
from trainer.vision.decoding.decode import (
    PLAIN,
    Box,
    Decoding,
    Depth,
    Traits,
    content_of,
    decode,
    decode_part,
    decoded_shape,
    depth_of,
    part_of,
    plain_jpeg,
    stored_as,
)
from trainer.vision.decoding.jpeg_region import Jpeg
from trainer.vision.decoding.pack import Pack, open_pack
from trainer.vision.decoding.shrinking import Read, Shrinking
from trainer.vision.source import Source

_SAMPLED_HEADERS, _SAMPLED_FOR_COLOUR = 64, 2048


class EncodedSource(Source, FileRecords):
    decoding: Decoding = PLAIN
    channels: np.ndarray | None = None  # by place, once the images have been screened
    found_transparent = False  # by screening
    shrinking = Shrinking()
    pack: Pack | None = None

    def divided(self, held: np.ndarray) -> tuple[Self, Self]:
        """Only training images are shrunk."""
        train, val = super().divided(held)
        if self.shrinking != Shrinking():
            val.shrinking, val.pack = Shrinking(), None
        return train, val

    @cached_property
    def depths(self) -> list[Depth]:
        """Reads the headers of evenly spaced images."""
        found = []
        for index in evenly_spaced(len(self), _SAMPLED_HEADERS):
            with suppress(UnreadableError):
                found.append(depth_of(*self.encoded(index)))
        return found

    def use_pack(self, config: DataConfig) -> None:
        if self.decoding.full_depth:  # a pack holds bytes
            return
        is_other = not self.decoding.pillow_only and any(depth.pillow_misreads for depth in self.depths)
        # The cells of a column lie in one mapped file already.
        copies = isinstance(self.blobs, Files) or self.shrinking.quality
        encoded_bytes = self.shrinking.encoded_bytes(self.blobs.sizes) if copies else 0
        # Opaque images are the same on any background, and so share the pack that earlier releases made of them.
        is_shared = config.alpha == "auto" and self.decoding.alpha != "drop" and not self.has_transparency
        variant = "drop" if is_shared else self.decoding.alpha, " tifffile" * is_other
        pack = open_pack(self.blobs.origin, self.blobs.stamps, encoded_bytes, self.shrinking, config, *variant)
        self.pack = replace(pack, takes_transparent=not is_shared)

    @property
    def has_transparency(self) -> bool:
        return self.found_transparent or any(depth.has_alpha for depth in self.depths)

    @property
    def is_packed(self) -> bool:
        return self.pack is not None

    def image(self, index: int) -> np.ndarray:
        held = self.pack.file.get(int(self.places[index])) if self.pack else None
        if held is None:
            return self._read(index).pixels
        if isinstance(held, np.ndarray):
            return held
        if self.shrinking.quality:
            return decode(held, self.name(index))
        return self.shrinking.read(held, self.name(index), self.decoding).pixels

    def read_ahead(self, indices: np.ndarray) -> None:
        if self.pack:
            self.pack.file.read_ahead(self.places[indices])

    def part(self, index: int, box_of: Callable[[int, int], Box], may_keep: bool) -> np.ndarray:
        """Only an image that is to be kept decoded, or is shrunk first, is decoded whole."""
        pack, row = self.pack, int(self.places[index])
        held = pack.file.get(row) if pack else None
        if isinstance(held, np.ndarray):
            return part_of(held, box_of)
        pack = pack if may_keep and held is None else None
        if self.shrinking != Shrinking() or (pack and pack.takes_decoded):
            return super().part(index, box_of, may_keep)
        file, name = self.encoded(index)
        part = decode_part(content := held or content_of(file, name), name, self.decoding, box_of)
        if pack and isinstance(file, str) and pack.has_room:
            pack.file.put(row, content)
        return part

    def plain_jpeg(self, index: int) -> tuple[bytes, Jpeg] | None:
        content = content_of(*self.encoded(index))
        return (content, jpeg) if (jpeg := plain_jpeg(content, self.name(index), self.decoding)) else None

    def examine(self, index: int) -> tuple[Traits, int]:
        """Decodes the image from its file, and also returns the digest of its pixels. The pack may keep the work."""
        pack = self.pack
        keeps = pack and (pack.takes_decoded or (self.shrinking.quality and pack.has_room))
        if pack and keeps and pack.file.get(int(self.places[index])) is None:
            read = self._read(index)
        else:
            read = self.shrinking.read(*self.encoded(index), self.decoding)
        return read.traits, digest_of(read.pixels.tobytes())

    def _read(self, index: int) -> Read:
        file, name = self.encoded(index)
        read = self.shrinking.read(file, name, self.decoding)
        if self.pack:
            as_it_is = isinstance(file, str) and not self.shrinking.quality
            self.pack.keep(int(self.places[index]), read, str(file) if as_it_is else None)
        return read

    def shape(self, index: int) -> tuple[int, ...]:
        return decoded_shape(*self.encoded(index), self.decoding)

    def stored_as(self, index: int) -> str:
        return stored_as(*self.encoded(index), self.decoding)

    def most_channels(self, indices: np.ndarray) -> int:
        """Returns 1 only if every image is grey, because a sample could miss the colour ones."""
        if self.channels is not None and self.decoding.alpha != "keep":
            return int(self.channels[self.places[indices]].max())
        indices = indices[evenly_spaced(len(indices), _SAMPLED_FOR_COLOUR)] if self.is_lazy else indices
        return next((channels for index in indices if (channels := self._channels(index)) > 1), 1)

    def _channels(self, index: int) -> int:
        with suppress(*[UnreadableError] * self.is_lazy):
            return self.shape(index)[2]
        return 1


class StreamedSource(Source, StreamedRecords):
    decoding: Decoding = PLAIN

    def decode_with(self, decoding: Decoding) -> None:
        super().decode_with(decoding)
        if "_sample" in vars(self):
            self.sample().decode_with(decoding)

    def sample(self) -> Source:
        return cast(Source, self._sample)

    def image(self, index: int) -> np.ndarray:
        return cast(Source, self._alone(index)).image(0)

    def _from_files(self, blobs: Blobs, labels: Labels) -> EncodedSource:
        (source := EncodedSource(blobs, labels)).decode_with(self.decoding)
        return source

    def _decoder(self) -> Decoder:
        return Decoder(f"{self.decoding} {PIL.__version__}", lambda file: decode(file, None, self.decoding).tobytes())
