"""What `trainer data check` tells of images, for which every one is decoded in full."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from trainer.data.loader import in_chunks
from trainer.vision.source import Source


@dataclass
class _Moments:
    """Has the moments of each channel. Merging means and squared deviations is exact for large offsets too."""

    count: int = 0
    mean: Any = 0.0
    squares: Any = 0.0

    def merge(self, other: "_Moments") -> None:
        total, gap = self.count + other.count, other.mean - self.mean
        self.squares = self.squares + other.squares + gap**2 * self.count * other.count / total
        self.count, self.mean = total, self.mean + gap * other.count / total


@dataclass
class _Seen:
    sizes: Counter[tuple[int, int]] = field(default_factory=Counter)
    stored_as: Counter[str] = field(default_factory=Counter)
    moments: _Moments = field(default_factory=_Moments)
    digests: bytearray = field(default_factory=bytearray)  # 16 bytes an image


def _look_at(source: Source, indices: np.ndarray) -> _Seen:
    seen = _Seen()
    for index in indices:
        image = source.image(index)
        seen.sizes[image.shape[0], image.shape[1]] += 1
        seen.stored_as[source.stored_as(index)] += 1
        # A grey image merges into each channel of colour ones, as it does in training.
        seen.moments.merge(_moments_of(image))
        seen.digests += hashlib.sha256(repr(image.shape).encode() + image.tobytes()).digest()[:16]
    return seen


def _moments_of(image: np.ndarray) -> _Moments:
    channels = np.ascontiguousarray(image.reshape(-1, image.shape[2]).T)
    if image.dtype == np.uint8:
        counts, values = np.array([np.bincount(channel, minlength=256) for channel in channels]), np.arange(256) / 255
        mean = counts @ values / channels.shape[1]
        return _Moments(channels.shape[1], mean, (counts * (values - mean[:, None]) ** 2).sum(1))
    mean = channels.mean(1, dtype=np.float64)
    return _Moments(channels.shape[1], mean, ((channels - mean[:, None]) ** 2).sum(1))


def examine(source: Source) -> tuple[dict[str, Any], np.ndarray]:
    seen = _Seen()
    for _, part in in_chunks("reading images", partial(_look_at, source), np.arange(len(source))):
        seen.sizes.update(part.sizes)
        seen.stored_as.update(part.stored_as)
        seen.moments.merge(part.moments)
        seen.digests += part.digests
    sides = np.repeat(np.array(list(seen.sizes)), list(seen.sizes.values()), axis=0)
    spread = np.percentile(sides, [0, 50, 100], axis=0, method="lower").T.tolist()
    return {
        "height": dict(zip(("min", "median", "max"), spread[0], strict=True)),
        "width": dict(zip(("min", "median", "max"), spread[1], strict=True)),
        "stored_as": dict(seen.stored_as.most_common()),
        "mean": seen.moments.mean.tolist(),
        "std": np.sqrt(seen.moments.squares / seen.moments.count).tolist(),
    }, np.frombuffer(seen.digests, "V16")


def describe(split: str, figures: Mapping[str, Any]) -> list[str]:
    sides = (f"{side} {{min}} to {{max}} (median {{median}})".format(**figures[side]) for side in ("height", "width"))
    modes = (f"{count:,} {kind}" for kind, count in figures["stored_as"].items())
    lines = [f"{split}: sizes: {', '.join(sides)}", f"  modes: {', '.join(modes)}"]
    for moment in ("mean", "std"):
        lines.append(
            f"  {moment}: " + ", ".join(f"{one:.6g}" if abs(one) > 1 else f"{one:.4g}" for one in figures[moment])
        )
    return lines
