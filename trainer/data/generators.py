"""The random generators that a user's dataset or transform holds, which are seeded for each sample."""

import random
import sys
from collections import deque
from collections.abc import Sequence
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
import torch

from trainer.config import Config
from trainer.errors import UserError
from trainer.utils import log

_MOST_SEARCHED, _MOST_ITEMS = 10_000, 32  # a longer list holds samples, not transforms
_KINDS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


def find_generators(owner: Any, only_albumentations: bool = False) -> list[Any]:
    """Searches an object's attributes. Each of Albumentations' transforms counts as a generator."""
    seen: set[int] = set()
    found, waiting = [], deque([owner] if "albumentations" in sys.modules or not only_albumentations else [])
    while waiting and len(seen) < _MOST_SEARCHED:
        if id(item := waiting.popleft()) in seen or isinstance(item, type | ModuleType):
            continue
        seen.add(id(item))
        if hasattr(type(item), "set_random_state") or (isinstance(item, _KINDS) and not only_albumentations):
            found.append(item)
        elif isinstance(item, list | tuple | dict):
            waiting += islice(item.values() if isinstance(item, dict) else item, _MOST_ITEMS)
        else:
            waiting += getattr(item, "__dict__", {}).values()
    return found


def seed_generators(generators: Sequence[Any], seed: int) -> None:
    for number, one in enumerate(generators):
        if isinstance(one, np.random.Generator):
            one.bit_generator.state = type(one.bit_generator)([seed, number]).state
        elif isinstance(one, np.random.RandomState):
            one.seed([seed >> 32, seed % 2**32, number])
        elif isinstance(one, random.Random):
            one.seed(f"{seed} {number}")
        elif isinstance(one, torch.Generator):
            one.manual_seed(seed ^ (number + 1))
        else:
            one.set_random_state(np.random.default_rng([seed, number]), random.Random(f"{seed} {number}"))


def report_unseeded(what: str, config: Config) -> None:
    """The run is a sound one, and only cannot be repeated. That is refused where the same bits are asked for."""
    message = (
        f"{what} draws from a random generator of its own that cannot be seeded, so another layout or a resume gives "
        "another run. Let it draw from the global generator of torch, NumPy or Python."
    )
    if config.backend.exact and config.run.checks:
        raise UserError(message)
    log.warning(message)
