"""Decoding, cropping and resizing JPEGs on the training device: by nvJPEG on CUDA."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional

from trainer.errors import RunError, is_out_of_memory
from trainer.utils import first_line
from trainer.vision.decoding.decode import Box


def decode_into(pixels: Tensor, encoded: dict[int, tuple[bytes, Box]], interpolation: str) -> None:
    """Fills those rows of a batch, which is count x height x width x 3."""
    from torchvision.io import ImageReadMode, decode_jpeg

    files = [torch.frombuffer(bytearray(content), dtype=torch.uint8) for content, _ in encoded.values()]
    if pixels.is_cuda:  # nvJPEG writes on a stream of its own, into blocks that queued kernels may still read
        torch.cuda.current_stream(pixels.device).synchronize()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # its successor is a package for video
            images = decode_jpeg(files, ImageReadMode.RGB, pixels.device if pixels.is_cuda else "cpu")
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise RunError(
            f"The device cannot decode a batch's JPEGs: {first_line(error)}. Set data.decode=host."
        ) from None
    for (row, (_, (top, left, height, width))), image in zip(encoded.items(), images, strict=True):
        part = image[None, :, top : top + height, left : left + width].float()
        resized = functional.interpolate(part, pixels.shape[1:3], mode=interpolation, antialias=True)
        pixels[row] = resized[0].round_().clamp_(0, 255).permute(1, 2, 0)
