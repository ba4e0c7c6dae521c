"""The module that some weights belong to, and pretrained models with their published classes."""

import importlib.util
import sys
import sysconfig
from pathlib import Path

from pydantic import ValidationError
from torch import nn

from trainer.checkpoint.sources import Weights
from trainer.checkpoint.weights import load_exactly
from trainer.config.keys import GIVEN_TO_FIT
from trainer.config.schema import DataConfig, ModelConfig
from trainer.errors import UserError
from trainer.models.factory import make_factories_importable
from trainer.models.state import state_tensors
from trainer.storage.cache import cache_folder
from trainer.utils.seeding import globals_restored
from trainer.vision.models import build_model, input_defaults
from trainer.vision.models.imagenet import published_classes
from trainer.vision.preprocessing import Preprocessing


def rebuild(weights: Weights, preprocessing: Preprocessing | None, named: ModelConfig | None) -> nn.Module:
    """`named` is the user's own word on the model, which takes the place of the recorded one."""
    config = named or _recorded(weights)
    shape = preprocessing.shape if preprocessing else tuple(weights.input_shape or ()) or None
    args = dict(config.args)
    if weights.model and weights.model.get("name") == config.name:
        args = weights.model.get("args", {}) | args
        config = config.model_copy(update={"stem": config.stem or weights.model.get("stem")})
        # With their published weights, these two convert the inputs themselves.
        if weights.model.get("pretrained") and config.name in ("googlenet", "inception_v3") and shape and shape[0] == 3:
            args = {"transform_input": True} | args
    plain = config.model_copy(update={"pretrained": False, "args": args})
    with globals_restored():
        model = build_model(plain, len(weights.classes) if weights.classes else None, shape, cache_folder(DataConfig()))
    load_exactly(model, weights)
    return model.eval()


def _recorded(weights: Weights) -> ModelConfig:
    if not weights.model or weights.model.get("name") == GIVEN_TO_FIT:
        raise UserError(
            f"{weights.origin} does not say which model it is for. Set model.name, or in Python pass model= the module."
        )
    try:
        config = ModelConfig.model_validate(weights.model)
    except ValidationError:
        raise UserError(f"The model's description in {weights.origin} is damaged. Set model.name.") from None
    if ":" in config.name and not config.name.startswith("timm/") and not _is_own_code(config.name):
        raise UserError(
            f"{weights.origin} was built by {config.name}, which is not among your own modules, and a file may not "
            f"choose the code that runs. If you trust it, set model.name={config.name}."
        )
    return config


def _is_own_code(factory: str) -> bool:
    """In the working folder or on PYTHONPATH. A module that is missing will be reported when it is imported."""
    make_factories_importable()
    name, _, attribute = factory.partition(":")
    try:
        if (spec := importlib.util.find_spec(name.partition(".")[0])) is None:
            return True
        if _is_installed(spec.origin or next(iter(spec.submodule_search_locations or ()), None)):
            return False
        home = getattr(getattr(importlib.import_module(name), attribute, None), "__module__", None)
    except (ImportError, ValueError):
        return True
    # The module may have imported the name from anywhere.
    return home is not None and not _is_installed(getattr(sys.modules.get(home), "__file__", None))


def _is_installed(file: str | None) -> bool:
    if file in (None, "built-in", "frozen"):
        return True
    path = Path(str(file)).resolve()
    in_a_library = {"site-packages", "dist-packages"} & set(path.parts)
    return bool(in_a_library) or path.is_relative_to(Path(sysconfig.get_path("stdlib")).resolve())


def is_published(name: str) -> bool:
    if name.startswith("timm/") or "/" in name or "." in name:
        return name.startswith("timm/")
    from trainer.vision.models import torchvision_models

    return name in torchvision_models.names()


def published(config: ModelConfig) -> tuple[Weights, dict[str, int]]:
    """A pretrained model as its makers evaluate it, and the other names that data sets give its classes."""
    config = config.model_copy(update={"pretrained": True})
    known = input_defaults(config)
    if not (known.statistics and known.classes):
        raise UserError(f"{config.name} has no published classifier. Fine-tune it first: trainer train finetune")
    if config.stem or config.args.get("num_classes", known.classes) != known.classes:
        raise UserError(
            f"With model.stem or another num_classes, a part of {config.name} would not be the published one. "
            "Remove the key, or fine-tune it first: trainer train finetune"
        )
    preprocessing = known.preprocessing()
    shape = preprocessing["channels"], known.size, known.size
    with globals_restored():
        model = build_model(config, known.classes, shape, cache_folder(DataConfig()))
    classes, aliases = published_classes(known.classes)
    tensors = {name: tensor.detach() for name, tensor in state_tensors(model).items()}
    return Weights(config.name, tensors, classes, preprocessing, config.model_dump(mode="json")), aliases
