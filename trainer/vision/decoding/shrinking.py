"""Smaller training images, for sets too large to pack as they are. It changes pixels, so only the user turns it on."""

import io
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from trainer.data.files import Encoded
from trainer.vision.decoding.decode import Decoding, Traits, decode, decode_with_traits, decoded_shape

_LONGEST_JPEG_SIDE = 65_500


class Read(NamedTuple):
    pixels: np.ndarray
    traits: Traits
    reencoded: bytes | None = None


@dataclass(frozen=True)
class Shrinking:
    """The result is the same with and without a pack. With nothing set, it only decodes."""

    short_side: int | None = None
    quality: int | None = None

    def read(self, file: Encoded, name: str, how: Decoding) -> Read:
        if self.short_side is None or min(size := decoded_shape(file, name, how)[:2]) <= self.short_side:
            pixels, traits = decode_with_traits(file, name, how)
        else:
            height, width = (round(side * self.short_side / min(size)) for side in size)
            # A JPEG's own scaling is coarse, so it stops at twice the size.
            pixels, traits = decode_with_traits(file, name, how, least_side=2 * self.short_side)
            pixels = np.atleast_3d(np.array(_picture(pixels).resize((width, height), Image.Resampling.BICUBIC)))
        if self.quality is None or max(pixels.shape) > _LONGEST_JPEG_SIDE:
            return Read(pixels, traits)
        _picture(pixels).save(content := io.BytesIO(), "JPEG", quality=self.quality)
        return Read(decode(content.getvalue(), name), traits, content.getvalue())

    def encoded_bytes(self, sizes: np.ndarray) -> int:
        """Returns what images of these file sizes take in a pack. For re-encoded ones it is a generous guess."""
        return int((sizes.clip(max=self.short_side**2) if self.short_side and self.quality else sizes).sum())


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
