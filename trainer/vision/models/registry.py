"""From `model.name` to a module."""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from trainer.config.keys import GIVEN_TO_FIT, did_you_mean
from trainer.config.schema import ModelConfig
from trainer.config.text import names_a_checkpoint
from trainer.errors import UserError
from trainer.models.factory import import_factory
from trainer.vision.models import darts, fastnet2, nasbench, small, transformers_models
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.models.stem import shrink_stem

_BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "mlp": small.mlp,
    "convnet": small.convnet,
    "fastnet": small.fastnet,
    "fastnet2": fastnet2.fastnet2,
    "nasbench101": nasbench.nasbench101,
    "darts": darts.Supernet,
}
_BUILT_IN_SIZES = dict.fromkeys(_BUILT_IN, 32) | {"convnet": 64, "fastnet2": 128}
_TIMM = "timm/"


def is_of_transformers(config: ModelConfig) -> bool:
    """A run keeps the checkpoint's config in `model.args`, so its weights are of use when the folder is gone."""
    return names_a_checkpoint(config.name) or ("model_type" in config.args and ":" not in config.name)


def input_defaults(config: ModelConfig) -> InputDefaults:
    if is_of_transformers(config):
        return transformers_models.input_defaults(config)
    if library := _library(config):
        return library.input_defaults(config.name.removeprefix(_TIMM), config.pretrained)
    return InputDefaults(_BUILT_IN_SIZES.get(config.name, 224))


def build_model(
    config: ModelConfig,
    num_classes: int | None,
    input_shape: tuple[int, ...] | None,
    cache: Path,
    sample: Callable[[int], Any] | None = None,
) -> nn.Module:
    """`num_classes` and `input_shape` are None where the data does not tell. `sample` gives some training images."""
    facts: dict[str, Any] = {"num_classes": num_classes} if num_classes else {}
    if input_shape:
        facts |= {"in_channels": input_shape[0], "input_shape": input_shape}
    if is_of_transformers(config):
        model = transformers_models.build(config, num_classes)
    elif library := _library(config):
        model = _from_library(library, config, facts)
    else:
        model = _from_factory(config, facts | ({"cache": cache, "sample": sample} if config.name in _BUILT_IN else {}))
    if config.stem:
        shrink_stem(model, keep_pool=config.stem == "small-pooled")
    return model


def _from_factory(config: ModelConfig, facts: dict[str, Any]) -> nn.Module:
    factory = _BUILT_IN.get(config.name) or import_factory(config.name)
    signature = inspect.signature(factory)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    offered = {*signature.parameters, *(("num_classes", "in_channels") if takes_any else ())}
    args = {key: value for key, value in facts.items() if key in offered} | config.args
    try:
        signature.bind(**args)
    except TypeError as error:
        takes = ", ".join(name for name in signature.parameters if name not in ("cache", "sample")) or "no arguments"
        raise UserError(f"model.args does not fit {config.name}: {error}. It takes {takes}.") from None
    try:
        model = factory(**args)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        if config.name not in _BUILT_IN:
            raise  # the user's own code, whose traceback they need
        raise UserError(f"model.args {config.args} does not fit {config.name}: {error}") from None
    if not isinstance(model, nn.Module):
        raise UserError(f"{config.name} returned a {type(model).__name__}. It must return a torch.nn.Module.")
    return model


def _library(config: ModelConfig) -> ModuleType | None:
    """Returns the module for torchvision's or timm's models. Importing either takes seconds."""
    if config.name == GIVEN_TO_FIT:
        raise UserError(
            "This run's model was passed to fit as an object. Pass it again, or set model.name to a factory."
        )
    if config.name.startswith(_TIMM):
        from trainer.vision.models import timm_models

        return timm_models
    if config.name in _BUILT_IN or ":" in config.name:
        if config.pretrained:
            raise UserError(f"{config.name} has no pretrained weights. Set model.pretrained=false.")
        return None
    from trainer.vision.models import torchvision_models

    if config.name not in torchvision_models.names():
        raise UserError(
            f"Unknown model {config.name}.{did_you_mean(config.name, [*_BUILT_IN, *torchvision_models.names()])} "
            f"model.name is {', '.join(_BUILT_IN)}, a torchvision classifier, {_TIMM}NAME, module:factory, "
            "or a checkpoint of transformers."
        )
    return torchvision_models


def _from_library(library: ModuleType, config: ModelConfig, facts: dict[str, Any]) -> nn.Module:
    args = dict(config.args)
    num_classes = args.pop("num_classes", facts.get("num_classes"))
    if num_classes is None or len(facts.get("input_shape", ())) != 3:
        raise UserError(
            f"{config.name} needs samples of shape (channels, height, width), and the number of classes. "
            "Give the dataset a `classes` list, or set model.args.num_classes."
        )
    try:
        return library.build(
            config.name.removeprefix(_TIMM), config.pretrained, num_classes, facts["input_shape"], **args
        )
    except (TypeError, ValueError, AssertionError) as error:
        raise UserError(f"Cannot build {config.name}: {error}. Check model.args and data.image_size.") from None
