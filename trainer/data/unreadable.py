"""Samples that cannot be read: how many a split may have, and when they are looked for."""

import math
from typing import Literal, NamedTuple

from trainer.config.data import DataConfig
from trainer.errors import UserError

_MOST_SCREENED, _MOST_SCREENED_BYTES = 50_000, 256 << 20


class UnreadableError(UserError):
    """Its arguments are the sample's name and the reason."""

    def __str__(self) -> str:
        return "Cannot read {}: {}. Replace or remove the file.".format(*self.args)


class Unreadable(NamedTuple):
    name: str
    reason: str


def most_left_out(samples: int, config: DataConfig) -> int:
    return math.ceil(round(config.max_unreadable * samples, 6))


def screening_mode(samples: int, size: int, config: DataConfig) -> bool | Literal["lazy"]:
    """Tells whether a set of so many samples and bytes is screened before training, or lazily."""
    if config.screen != "auto":
        return config.screen
    return "lazy" if samples > _MOST_SCREENED or size > _MOST_SCREENED_BYTES else True
