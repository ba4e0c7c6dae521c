"""timm's models, fitted to the data's channels, size and classes."""

from collections.abc import Sequence
from typing import Any

import timm
from timm.models import get_pretrained_cfg, load_model_config_from_hf, parse_model_name, split_model_name_tag
from timm.models._hub import load_model_config_from_path
from torch import nn

from trainer.config.keys import did_you_mean
from trainer.errors import UserError, is_out_of_memory
from trainer.utils import first_line
from trainer.vision.models.defaults import WITHOUT_WEIGHTS, InputDefaults

PREFIX = "timm/"


def _description(name: str) -> dict[str, Any]:
    """Returns what timm knows of the published weights."""
    try:
        origin, place = parse_model_name(name)
        if origin:
            return (load_model_config_from_hf if origin == "hf-hub" else load_model_config_from_path)(place)[0]
    except Exception as error:  # the hub's client has its own
        raise UserError(f"Cannot read the description of {PREFIX}{name}: {first_line(error)}.") from None
    architecture, tag = split_model_name_tag(name)
    if not timm.is_model(architecture):
        raise UserError(f"timm has no model {architecture}.{did_you_mean(architecture, timm.list_models())}")
    try:
        found = get_pretrained_cfg(name)
    except RuntimeError:
        tags = ", ".join(timm.list_pretrained(f"{architecture}.*")) or "none"
        raise UserError(f"timm has no weights {tag} for {architecture}. It has {tags}.") from None
    return found.to_dict() if found else {}


def input_defaults(name: str, pretrained: bool) -> InputDefaults:
    known = _description(name)
    size = known.get("input_size", (3, 224, 224))[-1]
    if not pretrained:
        return InputDefaults(size)
    if not any(known.get(key) for key in ("url", "hf_hub_id", "file", "source")):
        raise UserError(f"timm has no pretrained weights for {name}. Set model.pretrained=false, or name another.")
    interpolation = "bilinear" if known.get("interpolation") == "bilinear" else "bicubic"
    statistics = tuple(known["mean"]), tuple(known["std"])
    return InputDefaults(
        size, statistics, interpolation, min(1.0, known.get("crop_pct") or 0.875), known.get("num_classes")
    )


def build(name: str, pretrained: bool, num_classes: int, input_shape: Sequence[int], /, **args: Any) -> nn.Module:
    channels, *size = input_shape
    if _description(name).get("fixed_input_size"):
        args = {"img_size": size[0] if size[0] == size[1] else tuple(size)} | args
    try:
        return timm.create_model(name, pretrained, num_classes=num_classes, in_chans=channels, **args)
    except Exception as error:
        if not pretrained or is_out_of_memory(error) or type(error) in (TypeError, ValueError, AssertionError):
            raise
        raise UserError(
            f"Cannot load the weights of {PREFIX}{name}: {first_line(error)}. Check the network and model.args, "
            f"or put the model's files into a folder and set model.name={PREFIX}local-dir:FOLDER. {WITHOUT_WEIGHTS}"
        ) from None
