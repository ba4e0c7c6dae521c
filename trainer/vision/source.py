"""A labelled set of images, whatever it is stored as."""

from collections.abc import Callable

import numpy as np
from PIL import Image

from trainer.data.records import ArrayRecords, Records
from trainer.data.unreadable import UnreadableError
from trainer.vision.decoding.decode import Box, Decoding, part_of
from trainer.vision.decoding.jpeg_region import Jpeg

_THUMBNAIL_SIDE = 128


class Source(Records):
    """Records whose rows are images."""

    decoding: Decoding | None = None  # None for arrays

    def decode_with(self, decoding: Decoding) -> None:
        """Sets how files are decoded, before any is read. Arrays need no decoding."""
        if self.decoding:
            self.decoding, self.dtype = decoding, np.dtype(np.float32 if decoding.full_depth else np.uint8)

    def sample(self) -> "Source":
        return self

    def image(self, index: int) -> np.ndarray:
        """Returns the pixels as height x width x channels. They may be a read-only view."""
        return self.row(index)

    def shape(self, index: int) -> tuple[int, ...]:
        """Returns the image's shape before any shrinking. A file is not decoded for it."""
        return self.image(index).shape

    def read_ahead(self, indices: np.ndarray) -> None:
        """Says that these images will be read next."""

    def part(self, index: int, box_of: Callable[[int, int], Box], may_keep: bool) -> np.ndarray:
        """Returns a part of an image. `box_of` takes its height and width, and `may_keep` lets a pack take it."""
        return part_of(self.image(index), box_of)

    def plain_jpeg(self, index: int) -> tuple[bytes, Jpeg] | None:
        """Returns the file, if a device's decoder can take it."""
        return None

    @property
    def is_packed(self) -> bool:
        return False

    def most_channels(self, indices: np.ndarray) -> int:
        return self.shape(indices[0])[2]

    def stored_as(self, index: int) -> str:
        return self.dtype.name

    def thumbnail(self, index: int) -> Image.Image | None:
        """Returns None if the file has gone."""
        try:
            pixels = self.image(index)
        except UnreadableError:
            return None
        if pixels.dtype != np.uint8:  # float data has no black and white of its own
            pixels = np.nan_to_num(pixels)
            pixels = (255 * (pixels - pixels.min()) / (np.ptp(pixels) or 1)).astype(np.uint8)
        image = Image.fromarray(np.ascontiguousarray(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., 0]))
        if (factor := _THUMBNAIL_SIDE // max(image.size)) > 1:  # before JPEG's blocks could blur the few pixels
            image = image.resize((image.width * factor, image.height * factor), Image.Resampling.NEAREST)
        image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
        return image


class ArraySource(Source, ArrayRecords):
    """Images in memory."""
