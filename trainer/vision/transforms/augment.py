"""The second half of preprocessing: a batch is augmented and normalised on the device. Channels are last."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trainer.config.images import AugmentConfig
from trainer.data.loader import Batch, to_device
from trainer.data.sampler import Request
from trainer.data.threads import ALONE, LEAST_VALUES_FOR_THREADS, Threads
from trainer.errors import UserError
from trainer.utils.seeding import Stream, derive, uniforms
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.transforms import colour, masks
from trainer.vision.transforms.buffers import empty_batch

_PRESETS = {
    "none": AugmentConfig(flip=False, pad=0),
    "cifar": AugmentConfig(flip=True, pad=4),
    "imagenet": AugmentConfig(flip=True, pad=0, crop_scale=(0.08, 1.0), eval_crop=0.875),
    "light": AugmentConfig(flip="alternate", pad=0, crop_scale=(0.6, 1.0), eval_crop=0.95),
}
_LIGHT_ON_SMALL_IMAGES = AugmentConfig(flip=False, pad=2, pad_mode="reflect")
# Strong augmentation pays only once a model has seen each image often enough to learn it by heart.
_EPOCHS_FOR_NO_POLICY_AND_FOR_ALL = (10, 50)


def resolve_augment(
    config: AugmentConfig, small_and_uniform: bool, model: InputDefaults, epochs: float
) -> AugmentConfig:
    # Small sets are often digits or letters, which a flip would mislabel.
    preset = config.preset if config.preset != "auto" else "none" if small_and_uniform else "imagenet"
    defaults = _LIGHT_ON_SMALL_IMAGES if preset == "light" and small_and_uniform else _PRESETS[preset]
    chosen: dict[str, Any] = defaults.model_dump()
    if chosen["eval_crop"] and model.eval_crop:
        chosen["eval_crop"] = model.eval_crop
    if config.fit != "crop":
        chosen["eval_crop"] = None
    # Random crops at a pretrained model's size say that these are photos, however small they are stored.
    if config.preset == "auto" and config.crop_scale and model.statistics:
        chosen["flip"] = True
    if config.policy == "randaugment":
        chosen |= {"policy_ops": 2, "policy_magnitude": 9}
    chosen |= config.model_dump(exclude_none=True) | {"preset": preset}
    if config.policy_share == "auto":
        chosen["policy_share"] = round(float(np.interp(epochs, _EPOCHS_FOR_NO_POLICY_AND_FOR_ALL, (0, 1))), 2)
    return AugmentConfig.model_validate(chosen)


def describe_augment(config: AugmentConfig) -> str:
    unused = {"preset", "eval_crop", "policy_share", "policy_ops", "policy_magnitude", "fit", "pad_mode"}
    unused |= {"policy"} if config.policy_share == 0 else set()
    used = [key for key, value in config.model_dump(exclude=unused).items() if value and value != "none"]
    return " + ".join(str(config.policy) if key == "policy" else key for key in used) or "none"


def check_augment_fits(config: AugmentConfig, dtype: np.dtype, channels: int, size: tuple[int, int]) -> None:
    if config.rot90 and size[0] != size[1]:
        raise UserError(f"augment.rot90 needs a square data.image_size, and it is {list(size)}. Use augment.vflip.")
    for key, fitting in (("color_jitter", (1, 3)), ("hue", (3,)), ("policy", (1, 3)), ("lighting", (3,))):
        if getattr(config, key) not in (None, 0, "none") and (dtype != np.uint8 or channels not in fitting):
            raise UserError(
                f"augment.{key} is for 8-bit images of {' or '.join(map(str, fitting))} channels, and these are "
                f"{dtype} with {channels}. Set augment.{key}=null, or change data.channels."
            )


def training_size(config: AugmentConfig, size: tuple[int, int], done: float) -> tuple[int, int]:
    """`done` is the share of the run that is behind. Each of `sizes` is a height, and gets an equal share."""
    if not config.sizes:
        return size
    height = config.sizes[int(done * len(config.sizes))]
    return height, max(1, round(height * size[1] / size[0]))


class Normalise:
    """`mean` and `std` are on the model's scale and in its order of channels. It may overwrite float images."""

    def __init__(
        self, mean: Sequence[float], std: Sequence[float], unit: float | None, reverse: bool, device: torch.device
    ) -> None:
        """`unit` is the stored value that counts as 1, and None for float data."""
        self._reverse, self._exact = reverse, unit is None
        first = mean if unit is None else [1 / (unit * s) for s in std]
        second = std if unit is None else [-m / s for m, s in zip(mean, std, strict=True)]
        self._terms = torch.tensor([first, second], device=device)
        self._by_width: dict[int, Tensor] = {}

    def __call__(self, images: Tensor, threads: Threads = ALONE) -> Tensor:
        if (width := images.shape[2]) not in self._by_width:
            # Repeated along a row, so that the kernel's inner loop is a row long and not three values.
            self._by_width[width] = self._terms[:, None].repeat(1, width, 1)
        first, second = self._by_width[width]
        images = images.flip(3) if self._reverse else images
        if self._exact:  # subtracted from first, because a product would lose the digits of values far from zero
            return images.float().sub_(first).div_(second)
        if images.dtype == torch.uint8 and _is_faster_one_by_one(images):
            return _scaled_one_by_one(images, first.numpy(), second.numpy(), threads)
        return images.float().mul_(first).add_(second)


def _is_faster_one_by_one(images: Tensor) -> bool:
    """On a CPU, a large image then stays in the cache from one pass to the next. The values are the same."""
    return images.is_cpu and images.is_contiguous() and math.prod(images.shape[1:]) >= LEAST_VALUES_FOR_THREADS


def _scaled_one_by_one(images: Tensor, factors: np.ndarray, offsets: np.ndarray, threads: Threads) -> Tensor:
    result, runs = empty_batch(images.shape, np.float32), math.gcd(images.shape[1], 8)
    pixels, places = (tensor.numpy().reshape(len(images), runs, -1) for tensor in (images, result))
    factors, offsets = (np.tile(row.ravel(), images.shape[1] // runs) for row in (factors, offsets))

    def scale(row: int) -> None:
        place = np.multiply(pixels[row], factors, out=places[row])
        place += offsets

    threads.map(scale, len(images))
    return result


class BatchAugment:
    """With nothing set, it only normalises."""

    def __init__(self, config: AugmentConfig, normalise: Normalise, seed: int, classes: int) -> None:
        self.config, self.normalise, self.seed, self.classes = config, normalise, seed, classes

    def __call__(
        self, images: Tensor, labels: Tensor, request: Request, size: tuple[int, int], threads: Threads = ALONE
    ) -> Batch:
        config = self.config

        def draws(stream: Stream, count: int, epoch: int = request.epoch) -> np.ndarray:
            return uniforms(derive(self.seed, stream, epoch), request.keys, count)

        # Float data has no black, so it is normalised first and padded with its mean.
        is_pixels = images.dtype == torch.uint8
        images = images if is_pixels else self.normalise(images)
        if config.pad:
            images = shifted(images, config.pad, draws(Stream.SHIFT, 2), config.pad_mode == "reflect")
        if config.flip == "alternate":
            images = flipped(images, (draws(Stream.FLIP, 1, epoch=0) + request.epoch % 2 / 2) % 1, threads)
        elif config.flip:
            images = flipped(images, draws(Stream.FLIP, 1), threads)
        if config.vflip:
            images = _changed(images, draws(Stream.VFLIP, 1)[:, 0] < 0.5, lambda some: some.flip(1))
        if config.rot90:
            turns = (4 * draws(Stream.TURN, 1)[:, 0]).astype(int)
            for count in (1, 2, 3):
                images = _changed(images, turns == count, partial(torch.rot90, k=count, dims=(1, 2)))
        if images.shape[1:3] != size:
            resized = functional.interpolate(images.float().permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
            images = resized.permute(0, 2, 3, 1)
        if (jitter := config.color_jitter or 0.0) or config.hue:
            strengths = jitter if isinstance(jitter, tuple) else (jitter,) * 3
            hue = (config.hue, draws(Stream.HUE, colour.HUE_DRAWS)) if config.hue else (0, None)
            images = colour.jittered(images.float(), strengths, draws(Stream.JITTER, colour.JITTER_DRAWS), *hue)
        if config.lighting:
            images = colour.lit(images.float(), config.lighting, draws(Stream.LIGHTING, colour.LIGHTING_DRAWS))
        images = self.normalise(images, threads) if is_pixels else images
        if config.cutout:
            images = masks.cut_out(images, config.cutout, draws(Stream.CUTOUT, masks.CUTOUT_DRAWS))
        if config.erase:
            images = masks.erased(images, config.erase, draws(Stream.ERASE, masks.ERASE_DRAWS))
        if config.mixup or config.cutmix:
            key = derive(self.seed, Stream.MIX, request.step, request.micro_batch)
            images, labels = masks.mixed(images, labels, self.classes, config.mixup or 0, config.cutmix or 0, key)
        return Batch(images.permute(0, 3, 1, 2), labels)


def flipped(images: Tensor, draws: np.ndarray, threads: Threads = ALONE) -> Tensor:
    """It may overwrite the images."""
    rows = np.flatnonzero(draws < 0.5)
    if _is_faster_one_by_one(images):
        pixels = images.numpy()
        threads.map(lambda number: _mirror(pixels[rows[number]]), len(rows))
        return images
    return _changed(images, draws.ravel() < 0.5, lambda some: some.flip(2))


def _changed(images: Tensor, which: np.ndarray, change: Callable[[Tensor], Tensor]) -> Tensor:
    chosen = to_device(torch.from_numpy(np.flatnonzero(which)), images.device)
    return images.index_copy(0, chosen, change(images.index_select(0, chosen)))


def _mirror(image: np.ndarray) -> None:
    """By channel: torch and NumPy would copy each pixel's three bytes with a call of their own."""
    before = image.copy()
    for channel in range(image.shape[2]):
        image[:, :, channel] = before[:, ::-1, channel]


def shifted(images: Tensor, pad: int, draws: np.ndarray, reflect: bool = False) -> Tensor:
    count, height, width, channels = images.shape
    corners = to_device(torch.from_numpy((draws * (2 * pad + 1)).astype(np.int64)), images.device)
    if reflect:
        rows, columns = (np.pad(np.arange(side), pad, "reflect") for side in (height, width))
        pixels = to_device(torch.from_numpy((rows[:, None] * width + columns).ravel()), images.device)
        padded = images.flatten(1, 2).index_select(1, pixels).view(count, len(rows), len(columns), channels)
    else:
        padded = functional.pad(images, (0, 0, pad, pad, pad, pad))
    # A view of every possible crop, from which one gather takes each sample's own.
    crops = padded.flatten(2).unfold(1, height, 1).unfold(2, width * channels, channels)
    return crops[torch.arange(count, device=images.device), corners[:, 0], corners[:, 1]].reshape(images.shape)
