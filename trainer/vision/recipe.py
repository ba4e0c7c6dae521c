"""The recipe that suits a set of images, for a command that names no model."""

import numpy as np

from trainer.config import Config
from trainer.data.locations import open_location
from trainer.data.reading import Reading
from trainer.data.records import evenly_spaced
from trainer.modality import Recipe
from trainer.vision.formats.images import ImageFormats
from trainer.vision.source import Source
from trainer.vision.survey import survey

_LEAST_SIDE_OF_A_PHOTO = 32
_IMAGES_FOR_COLOUR = 256


def recipe_for(config: Config) -> Recipe | None:
    """Reads the headers of a few training images. It gives None for a set without any, which the run then reports."""
    formats = ImageFormats(config)
    reading = Reading.of(config, formats, strict=False, max_unreadable=1.0)  # the command itself judges that
    if not (opener := open_location(str(reading.source), "data.source", reading).get("train")):
        return None
    source: Source = formats.prepare("train", opener(), "lazy", reading)[0]  # type: ignore[arg-type]
    if reason := _unlike_photos(source.sample()):
        return Recipe("scratch", reason, "finetune")
    return Recipe("finetune", "pretrained weights suit images like these", "scratch")


def _unlike_photos(source: Source) -> str | None:
    """Small colour images count as photos: pretrained weights win on them by far, even when they are enlarged."""
    size = survey(source).small_uniform_size
    channels = source.most_channels(evenly_spaced(len(source), _IMAGES_FOR_COLOUR))
    if source.dtype != np.uint8:
        return "these images have more than the 8 bits that pretrained weights expect"
    if channels not in (1, 3):
        return f"these images have {channels} channels, and pretrained weights expect three"
    if size and (channels == 1 or min(size) < _LEAST_SIDE_OF_A_PHOTO):
        return f"these images are small ({size[0]}x{size[1]}{', grey' * (channels == 1)})"
    return None
