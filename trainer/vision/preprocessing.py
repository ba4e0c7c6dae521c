"""How an image becomes a model's input, as weights and exports record it."""

import os
from collections.abc import Collection, Sequence
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import torch
from PIL import Image
from pydantic import BaseModel, ConfigDict, ValidationError
from torch import Tensor

from trainer.config import Config
from trainer.config.images import AugmentConfig
from trainer.config.keys import default_of
from trainer.config.section import Count, Positive, Share
from trainer.errors import UserError
from trainer.vision.decoding.decode import Decoding, decode, pixels_of
from trainer.vision.loader import ImageLoader
from trainer.vision.reader import Reader
from trainer.vision.source import Source
from trainer.vision.transforms.augment import BatchAugment, Normalise
from trainer.vision.transforms.geometry import Geometry

# A path, a folder or a pattern; a file's content; an opened image; or height x width x channels.
ImageLike: TypeAlias = str | os.PathLike[str] | bytes | Image.Image | np.ndarray
_FROM_WEIGHTS = ("image_size", "channels", "mean", "std", "scale", "channel_order", "interpolation")


class Preprocessing(BaseModel):
    model_config = ConfigDict(frozen=True)

    image_size: tuple[Count, Count]
    channels: Count
    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    eval_crop: Share | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    dtype: Literal["uint8", "float32"] = "uint8"
    alpha: Literal["drop", "white", "black", "keep"] = "drop"
    channel_order: Literal["rgb", "bgr"] = "rgb"
    scale: Literal[1, 255] = 1
    fit: Literal["crop", "pad", "stretch"] = "crop"
    full_depth: bool = False
    fill: float | None = None
    pillow_only: bool = False

    @classmethod
    def of(cls, recorded: Any, origin: str) -> Self:
        try:
            return cls.model_validate(recorded)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise UserError(f"The preprocessing in {origin} is damaged ({key}). Fetch or write it again.") from None

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, *self.image_size

    @property
    def geometry(self) -> Geometry:
        return Geometry(self.image_size, self.channels, self.eval_crop, interpolation=self.interpolation, fit=self.fit)

    @property
    def decoding(self) -> Decoding:
        return Decoding(self.alpha, self.full_depth, self.fill, self.pillow_only)

    def normaliser(self, device: torch.device) -> Normalise:
        unit = 255 / self.scale if self.dtype == "uint8" else None
        return Normalise(self.mean, self.std, unit, self.channel_order == "bgr", device)

    def resized(self, pixels: np.ndarray, name: str) -> Tensor:
        if self.full_depth and pixels.dtype in (np.uint8, np.uint16):  # as a file of them is read
            pixels = pixels.astype(np.float32) / np.float32(np.iinfo(pixels.dtype).max)
        self._check(pixels.dtype, name)
        return self.geometry.apply(pixels, [])

    def loader(self, source: Source, workers: int, device: torch.device) -> ImageLoader:
        """Returns the very loader that the run's validation had."""
        self._check(source.dtype, "The data")
        augment = BatchAugment(AugmentConfig(), self.normaliser(device), 0, len(source.classes))
        return ImageLoader(Reader(source, self.geometry, 0), augment, workers, device, torch.get_num_threads())

    def batch(self, prepared: list[Tensor], device: torch.device) -> Tensor:
        return self.normaliser(device)(torch.stack(prepared).to(device)).permute(0, 3, 1, 2)

    def _check(self, dtype: np.dtype, name: str) -> None:
        if dtype != self.dtype:
            raise UserError(f"{name} has {dtype} values, and the model was trained on {self.dtype}. Give it the same.")


def resized(image: ImageLike, preprocessings: Sequence[Preprocessing]) -> list[Tensor]:
    """Returns the image at the size of each of these. What they have in common is done once."""
    decoded: dict[Decoding, tuple[np.ndarray, str]] = {}
    done: dict[Any, Tensor] = {}
    for one in preprocessings:
        if one.decoding not in decoded:
            decoded[one.decoding] = _pixels(image, one.decoding)
        if (key := (one.decoding, one.geometry, one.dtype)) not in done:
            done[key] = one.resized(*decoded[one.decoding])
    return [done[one.decoding, one.geometry, one.dtype] for one in preprocessings]


def _pixels(image: ImageLike, decoding: Decoding) -> tuple[np.ndarray, str]:
    if isinstance(image, np.ndarray) and image.ndim in (2, 3):
        return np.array(np.atleast_3d(image)), "The array"
    if isinstance(image, Image.Image):
        return pixels_of(image.copy(), decoding), "The image"
    if isinstance(image, str | os.PathLike | bytes):
        return decode(os.fspath(image), None, decoding), "An image file"
    raise UserError(
        f"Cannot take a {type(image).__name__} for an image. Give a path, bytes, a PIL image, or an array of "
        "height x width x channels. For a preprocessed batch, call the classifier itself."
    )


def settings_from_weights(config: Config, recorded: dict[str, Any]) -> dict[str, Any]:
    """Weights are of most use on inputs like those that they were trained on."""
    own = config.data.model_dump()
    values = {key: recorded[key] for key in _FROM_WEIGHTS if key in recorded and own[key] == default_of(f"data.{key}")}
    meanings = ("scale", "channel_order")
    other_meaning = any(own[key] != recorded.get(key, own[key]) for key in meanings)
    # A mean is of use only with the scale, the order and the channels that it was measured in.
    is_deeper = config.data.dtype == "float32" and recorded.get("dtype", "uint8") == "uint8"
    if (
        is_deeper
        or config.data.channels not in ("auto", recorded["channels"])
        or (other_meaning and not {"mean", "std", *meanings} <= values.keys())
    ):
        values = {key: value for key, value in values.items() if key in ("image_size", "interpolation")}
    return {f"data.{key}": value for key, value in values.items()}


def overridden(recorded: dict[str, Any] | None, config: Config, given: Collection[str], origin: str) -> Any:
    """The user may try another size, or describe a plain state dict."""
    own = config.data.model_dump(mode="json")
    changes = {
        key: own[key] for key in (*_FROM_WEIGHTS, "alpha", "dtype") if own[key] != "auto" and f"data.{key}" in given
    }
    changes |= {"eval_crop": config.augment.eval_crop} if config.augment.eval_crop else {}
    if not changes:
        return recorded
    values: dict[str, Any] = (recorded or {"channels": 3}) | changes
    if lacking := [key for key in ("image_size", "mean", "std") if key not in values]:
        raise UserError(f"{origin} records no preprocessing. Set data.{lacking[0]} as it was in training.")
    for key, count in (("image_size", 2), ("mean", values["channels"]), ("std", values["channels"])):
        listed = list(values[key]) if isinstance(values[key], list | tuple) else [values[key]]
        if len(listed) not in (1, count):
            raise UserError(f"data.{key} has {len(listed)} values. Give one, or {count}.")
        values[key] = listed * (count // len(listed))
    return values
