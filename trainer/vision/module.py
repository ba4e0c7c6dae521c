"""From the splits and the settings to loaders, with everything that was left on auto worked out."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from trainer.config import Config
from trainer.config.plan import epochs_of
from trainer.data import Batch, DataModule
from trainer.data.loader import default_workers
from trainer.data.splits.module import module_of_splits
from trainer.data.splits.opening import Splits
from trainer.data.unreadable import UnreadableError
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.vision.decoding.pack import Pack
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats.images import packed_splits
from trainer.vision.loader import ImageLoader
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.preprocessing import Preprocessing
from trainer.vision.reader import Reader
from trainer.vision.source import Source
from trainer.vision.survey import indices_for_statistics, mean_and_std, survey
from trainer.vision.transforms.augment import BatchAugment, check_augment_fits, describe_augment, resolve_augment
from trainer.vision.transforms.geometry import Geometry
from trainer.vision.transforms.own import OwnTransform
from trainer.vision.transforms.policy import Policy

_FARTHEST_MEAN = 20  # of normalised float inputs, in their standard deviations


@dataclass(frozen=True, kw_only=True)
class ImageDataModule(DataModule):
    sizes: tuple[int, ...]  # of progressive resizing

    def examples(self, samples: int) -> list[Batch]:
        first = self.example(samples)
        if not (self.sizes and self.preprocessing):
            return [first]
        resized = [self.example(samples, (stage + 0.5) / len(self.sizes)) for stage in range(len(self.sizes))]
        return [replace(first, inputs=functional.interpolate(first.inputs, self.preprocessing["image_size"])), *resized]

    def largest_example(self, samples: int) -> Batch:
        sizes = self.sizes or (0,)
        return self.example(samples, (sizes.index(max(sizes)) + 0.5) / len(sizes))


def prepare_images(
    config: Config,
    splits: Splits[Source],
    device: torch.device,
    cores: int,
    model: InputDefaults,
    keep_in_memory: bool = True,
) -> ImageDataModule:
    settings, train = config.data, splits.train
    seen = survey(sample := train.sample())
    augment = resolve_augment(config.augment, seen.small_uniform_size is not None, model, epochs_of(config, len(train)))

    size = settings.image_size
    if size == "auto":
        size = model.size if model.statistics else seen.small_uniform_size or model.size
    size = (size, size) if isinstance(size, int) else size
    channels = settings.channels
    if channels == "auto":
        channels = sample.most_channels(np.arange(len(sample)))
        channels = 3 if model.statistics and channels == 1 else channels
    check_augment_fits(augment, train.dtype, channels, size)
    interpolation = model.interpolation if settings.interpolation == "auto" else settings.interpolation
    geometry = Geometry(
        size,
        channels,
        augment.eval_crop,
        interpolation=interpolation,
        fit=augment.fit,
        square_crops=augment.square_crops,
    )

    readers = {split: Reader(source, geometry, config.seed) for split, source in splits.sources.items()}
    mean, std = _statistics(config, Reader(sample, geometry, config.seed), seen.mean_pixels, model, cores)
    preprocessing = Preprocessing(
        image_size=size,
        channels=channels,
        mean=mean,
        std=std,
        eval_crop=augment.eval_crop,
        interpolation=interpolation,
        dtype=train.dtype.name,
        alpha=train.decoding.alpha if train.decoding else "drop" if settings.alpha == "auto" else settings.alpha,
        channel_order=settings.channel_order,
        scale=settings.scale,
        fit=augment.fit,
        full_depth=bool(train.decoding and train.decoding.full_depth),
        fill=settings.fill,
        pillow_only=settings.decoder == "pillow",
    )
    normalise = preprocessing.normaliser(device)
    policy = (
        Policy(augment, config.seed) if augment.policy not in (None, "none") and augment.policy_share != 0 else None
    )
    if own := OwnTransform(augment.transform, config.seed) if augment.transform else None:
        own.check(_first_image(sample), config)
    readers["train"] = Reader(
        train, replace(geometry, crop_scale=augment.crop_scale), config.seed, augment, policy, own
    )

    if settings.decode == "device":
        readers["train"].leaves_jpegs = True
        is_plain = not (policy or own or settings.shrink_to or settings.jpeg_quality or augment.fit == "pad")
        if not (is_plain and augment.crop_scale and channels == 3 and train.decoding and train.dtype == np.uint8):
            raise UserError(
                "data.decode=device is for random crops of colour files, with no policy, transform, padding or "
                "shrinking. Set it to host."
            )

    workers = default_workers(cores, device) if settings.workers == "auto" else settings.workers
    on_device = partial(BatchAugment, normalise=normalise, seed=config.seed, classes=len(train.classes))
    loaders = {
        split: ImageLoader(one, on_device(one.augment), workers, device, cores) for split, one in readers.items()
    }
    budget = settings.resident_mb * 2**20 if keep_in_memory else 0
    place = loaders["train"].keep_in_memory(budget, seen.mean_pixels)
    if "val" in loaders:  # the test split is read once, and so is not kept
        loaders["val"].keep_in_memory(budget, seen.mean_pixels)

    chosen = {"image_size": size[0] if size[0] == size[1] else size, "channels": channels, "mean": mean, "std": std}
    packs = packed_splits(splits)
    return module_of_splits(
        ImageDataModule,
        config,
        splits,
        loaders,
        sizes=augment.sizes or (),
        mixes=bool(augment.mixup or augment.cutmix),
        rate_names=("images_per_second",),
        description=f"{channels}x{size[0]}x{size[1]} images, {place}, augmentation {describe_augment(augment)}",
        resolved={f"data.{key}": value for key, value in chosen.items()} | {"augment": augment.model_dump()},
        preprocessing=preprocessing.model_dump(),
        notes=tuple(f"pack of {split}: {pack.describe(source.places)}" for split, (pack, source) in packs.items()),
        finish=partial(_seal, list(packs.values())),
    )


def _seal(packs: list[tuple[Pack, EncodedSource]]) -> None:
    """Sealing waits for the disk, and so is left to the end of a run."""
    for pack, source in packs:
        pack.seal_if_complete(source.places)


def _first_image(source: Source) -> np.ndarray:
    for index in range(len(source) - 1):
        with suppress(UnreadableError):
            return source.image(index)
    return source.image(len(source) - 1)


def _statistics(
    config: Config, reader: Reader, stored_pixels: float, model: InputDefaults, cores: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Returns the mean and the deviation on the model's scale, and in its order of channels."""
    settings, channels, is_uint8 = config.data, reader.geometry.channels, reader.source.dtype == np.uint8
    if settings.scale != 1 and not is_uint8:
        raise UserError("data.scale is for 8-bit pixels, and float data keeps its own units. Remove it.")
    # A pretrained model's own statistics are for 8-bit colour.
    found: Any = model.statistics if is_uint8 and channels == 3 else None
    if not found and ("auto" in (settings.mean, settings.std) or not is_uint8):
        sample = indices_for_statistics(len(reader.source), stored_pixels, reader.geometry.size, channels)
        found = mean_and_std(reader.read_in_threads(sample, cores))
    order = -1 if settings.channel_order == "bgr" else 1
    found = [[value * settings.scale for value in values[::order]] for values in found or ((), ())]
    is_scaled = not is_uint8 and reader.source.decoding is not None and all(0 <= value <= 1 for value in found[0])
    most = settings.scale if is_uint8 or is_scaled else None
    mean = _per_channel("data.mean", found[0] if settings.mean == "auto" else settings.mean, channels, most)
    std = _per_channel("data.std", found[1] if settings.std == "auto" else settings.std, channels, most)
    if not is_uint8 and (np.abs(np.subtract(found[0], mean)) > _FARTHEST_MEAN * np.array(std)).any():
        message = (
            f"Float data is not scaled to 0..1, and its mean is {some_of(found[0])}, far from data.mean "
            f"({some_of(mean)}). Give data.mean and data.std in the data's own units, or set them to auto."
        )
        if config.run.checks and (set(mean), set(std)) != ({0}, {1}):  # those two ask for the values as they are
            raise UserError(message)
        log.warning(message)
    return mean, std


def _per_channel(key: str, values: float | Sequence[float], channels: int, most: int | None) -> tuple[float, ...]:
    values = tuple(values) if isinstance(values, Sequence) else (values,)
    if len(values) not in (1, channels):
        raise UserError(f"{key} has {len(values)} values for {channels} channels. Give one, one a channel, or auto.")
    if most and max(map(abs, values)) > most:
        raise UserError(
            f"{key} is {list(values)}, but pixels are on the 0..{most} scale. Divide the values by 255, "
            "or by 65535 for 16 bits. For 8 bits, data.scale=255 does too."
        )
    return values * (channels // len(values))
