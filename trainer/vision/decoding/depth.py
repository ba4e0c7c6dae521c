"""How a set's files are decoded: at 8 bits or at their full depth, and on which background."""

from collections.abc import Mapping
from typing import Any

from trainer.config import Config
from trainer.errors import UserError
from trainer.vision.decoding.background import choose_background
from trainer.vision.decoding.decode import Decoding
from trainer.vision.encoded import EncodedSource
from trainer.vision.source import Source


def choose_decoding(train: Source, config: Config, recorded: Mapping[str, Any] | None) -> Decoding:
    """`recorded` is the preprocessing of the weights that the run goes on from."""
    assert isinstance(train, EncodedSource)
    data, is_pillow = config.data, config.data.decoder == "pillow"
    alpha = "drop" if data.alpha == "auto" else data.alpha
    decoding = Decoding(alpha, _at_full_depth(train, config, recorded), data.fill, is_pillow, not is_pillow)
    if data.alpha == "auto":
        return decoding._replace(alpha=choose_background(train, decoding, recorded))
    return decoding


def _at_full_depth(train: EncodedSource, config: Config, recorded: Mapping[str, Any] | None) -> bool:
    data = config.data
    if data.decoder == "pillow" or data.dtype == "uint8":
        return False
    if recorded and recorded.get("full_depth"):
        return True
    if not (deep := sum(depth.is_deep for depth in train.depths)):
        return False
    needing_bytes, obstacle = _keys_for_8_bits(config), None
    has_own_units = any(depth.has_own_units for depth in train.depths)
    if data.dtype == "auto" and 2 * deep <= len(train.depths):
        if has_own_units:  # they are unreadable among the others
            return False
        obstacle = "most others have 8", "set data.dtype=float32"
    elif data.dtype == "auto" and not has_own_units:
        if recorded and recorded.get("dtype", "uint8") == "uint8":
            obstacle = "the weights were trained on 8", "set data.dtype=float32"
        elif needing_bytes:
            key = needing_bytes[0]
            obstacle = f"{key} needs 8", f"set {key}={'1' if key == 'data.scale' else 'null'}"
    if obstacle and config.run.checks:
        raise refusal_to_cut("Some images", *obstacle)
    if obstacle:
        return False
    if shrinking := [key for key in needing_bytes if key in ("data.shrink_to", "data.jpeg_quality")]:
        raise UserError(f"{shrinking[0]} is for 8-bit images, and these have more. Remove it.")
    return True


def _keys_for_8_bits(config: Config) -> list[str]:
    data, augment = config.data, config.augment
    used = {f"augment.{key}": getattr(augment, key) for key in ("policy", "color_jitter", "lighting")}
    used |= {"data.shrink_to": data.shrink_to, "data.jpeg_quality": data.jpeg_quality, "data.scale": data.scale - 1}
    return [key for key, value in used.items() if value not in (None, 0, "none")]


def refusal_to_cut(images: str, reason: str, fix: str) -> UserError:
    """Images of 12 bits in files of 16 would keep only 16 grey levels."""
    return UserError(
        f"{images} have up to 16 bits, and {reason}. To keep their depth, {fix}. "
        "To cut them to 8, set data.dtype=uint8."
    )
