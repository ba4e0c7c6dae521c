"""The image processors of transformers. Each family has keys of its own, so one is measured instead of read."""

from typing import Any

import numpy as np
from PIL import Image

from trainer.errors import UserError
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.preprocessing import Preprocessing

_HEIGHT, _WIDTH = 512, 1024  # of the made-up image
_RISE = 0.9  # each colour also rises a little the other way, so that its rounding averages out


def ramps() -> Image.Image:
    """Returns an image whose red rises to the right, and whose green rises downwards."""
    right, down = np.meshgrid(*(np.linspace(0, 255, side, endpoint=False) for side in (_WIDTH, _HEIGHT)))
    red, green = _RISE * right + (1 - _RISE) * down, _RISE * down + (1 - _RISE) * right
    return Image.fromarray(np.stack([red, green, np.zeros_like(red)], -1).round().astype(np.uint8))


def measured(processor: Any) -> InputDefaults:
    """Finds the size, the statistics, the order of the colours and the crop from what becomes of three images."""

    def processed(image: Image.Image) -> np.ndarray:
        return processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()

    black, white = (
        processed(Image.new("RGB", (_WIDTH, _HEIGHT), colour)).mean((1, 2)) for colour in ("black", "white")
    )
    std = 1 / (white - black)
    pixels = (processed(ramps()) - black[:, None, None]) * std[:, None, None]
    order = -1 if pixels[0].max() < pixels[2].max() else 1
    red, green, _ = pixels[::order]
    # How far each colour rises tells how much of that side is kept.
    across, down = (np.polyfit(np.arange(len(line)), line, 1)[0] * len(line) for line in (red.mean(0), green.mean(1)))
    height, width = red.shape
    stretches = across > 0.9 * down
    share = height / round(height * _RISE / down)
    mean, std = (tuple(round(float(value), 4) + 0.0 for value in values[::order]) for values in (-black * std, std))
    return InputDefaults(
        (height, width),
        (mean, std),
        "bilinear" if getattr(processor, "resample", None) == Image.Resampling.BILINEAR else "bicubic",
        min(1.0, share),
        fit="stretch" if stretches else "crop",
        channel_order="rgb" if order == 1 else "bgr",
    )


def processor_for(own: Preprocessing) -> Any:
    """Returns a processor that prepares images as the run did."""
    import transformers

    is_bgr, is_normalised = own.channel_order == "bgr", (set(own.mean), set(own.std)) != ({0}, {1})
    if own.fit == "pad" or own.dtype != "uint8" or own.channels != 3 or (is_bgr and is_normalised):
        raise UserError(
            "No processor of transformers prepares images as this run did: they take 8-bit colour, and do not pad. "
            "Export it as onnx or pt2."
        )
    (height, width), share = own.image_size, own.eval_crop or 1.0
    size = dict(zip(("height", "width"), own.geometry.cover, strict=True))
    if own.fit == "crop" and own.eval_crop:
        if height != width:
            raise UserError(
                "The processors of transformers crop to a square, and this run did not. Export it as onnx or pt2."
            )
        size = {"shortest_edge": size["height"]}
    settings: dict[str, Any] = {"size": size, "do_center_crop": share < 1 or "shortest_edge" in size}
    settings |= {"crop_size": {"height": height, "width": width}, "rescale_factor": own.scale / 255}
    settings |= {"resample": Image.Resampling[own.interpolation.upper()]}
    if is_bgr:
        return transformers.MobileViTImageProcessor(**settings)
    return transformers.BitImageProcessor(image_mean=list(own.mean), image_std=list(own.std), **settings)
