"""Randomness as a pure function of the seed and a position, so that no random state is carried or saved.

The numbers come from SplitMix64 and not from NumPy's generators, whose streams may change between releases.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TypeVar

import numpy as np
import torch

_MASK = 2**64 - 1
_GOLDEN = 0x9E3779B97F4A7C15
Bits = TypeVar("Bits", int, np.ndarray)


class Stream(IntEnum):
    """What the numbers are for. The values are part of every run's result: add to them, never change one."""

    WEIGHTS = 1
    ORDER = 2
    MICRO_BATCH = 3
    SAMPLE = 4
    HOLDOUT = 5
    CROP = 6
    SHIFT = 7
    FLIP = 8
    EVALUATION = 9
    BALANCE = 10
    POLICY = 11
    JITTER = 12
    LIGHTING = 13
    CUTOUT = 14
    ERASE = 15
    MIX = 16
    CALIBRATION = 17
    VFLIP = 18
    TURN = 19
    TRANSFORM = 20
    WITHIN_SHARD = 21
    REPLACEMENT = 22
    HUE = 23
    CALLBACK = 24
    PROBE = 25
    BATCH_LOSS = 26


def _mix(bits: Bits) -> Bits:
    bits = (bits + _GOLDEN) & _MASK
    bits = ((bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
    bits = ((bits ^ (bits >> 27)) * 0x94D049BB133111EB) & _MASK
    return bits ^ (bits >> 31)


def derive(seed: int, stream: Stream, *position: int) -> int:
    key = _mix(seed)
    for part in (int(stream), *position):
        key = _mix(key ^ part)
    return key


def uniforms(key: int, indices: np.ndarray, count: int) -> np.ndarray:
    """`count` numbers in [0, 1) for each index. A row depends on its own index alone, not on its neighbours."""
    starts = _mix(indices.astype(np.uint64) ^ np.uint64(key))
    bits = _mix(starts[:, None] + np.arange(count, dtype=np.uint64) * np.uint64(_GOLDEN))
    return (bits >> 11) * 2.0**-53


def permutation(key: int, length: int) -> np.ndarray:
    # The mix is one-to-one, so there are no ties for the sort to break.
    return np.argsort(_mix(np.arange(length, dtype=np.uint64) ^ np.uint64(key)))


def seed_globals(key: int, device: torch.device | None = None) -> None:
    """Seeds the generators that models and datasets draw from. torch.manual_seed visits every device, and is slow."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    np.random.seed(key >> 32)  # noqa: NPY002 (users' code draws from the global generator)
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(key)


@contextmanager
def globals_restored() -> Iterator[None]:
    """Leaves the caller's host generators as they were."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])  # noqa: NPY002
