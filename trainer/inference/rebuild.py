"""The module that some weights belong to."""

import importlib.util
import sys
import sysconfig
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from torch import nn

from trainer.checkpoint.sources import Weights
from trainer.checkpoint.weights import load_exactly
from trainer.config import Config
from trainer.config.data import DataConfig
from trainer.config.keys import GIVEN_TO_FIT
from trainer.config.layers import updated
from trainer.config.schema import ModelConfig, TaskConfig
from trainer.engine.objects import UserObjects
from trainer.errors import UserError
from trainer.modality import Modality
from trainer.models.factory import make_factories_importable
from trainer.storage.cache import cache_folder
from trainer.utils.seeding import globals_restored


def rebuild(
    weights: Weights, modality: Modality, shape: tuple[int, ...] | None, named: ModelConfig | None
) -> nn.Module:
    """`named` is the user's own word on the model, which takes the place of the recorded one."""
    is_a_factorys = not (named or weights.model) and weights.record and weights.record.config["task.factory"]
    if is_a_factorys and (model := factory_objects(weights).model) is not None:
        load_exactly(model, weights)
        return model.eval()
    if (model := modality.trained_model(weights, named)) is not None:
        return model.eval()
    config, recorded = named or _recorded(weights), weights.model or {}
    shape, known = shape or tuple(weights.input_shape or ()) or None, dict[str, Any](pretrained=False)
    if recorded.get("name") == config.name:
        known = {"stem": config.stem or recorded.get("stem"), "args": recorded.get("args", {}) | config.args}
        known["pretrained"] = recorded.get("pretrained", False)
    config, outputs = modality.without_download(config.model_copy(update=known), shape), len(weights.classes or ())
    with globals_restored():
        model = modality.build_model(config, outputs or None, shape, cache_folder(DataConfig()))
    load_exactly(model, weights)
    return model.eval()


def factory_objects(weights: Weights, task: TaskConfig | None = None) -> UserObjects:
    """Calls the run's `task.factory` again. `task` has what the user has said of it, and so trusts."""
    assert weights.record
    config = updated(Config(), weights.record.config)
    if task and task.factory:
        config = updated(config, {"task.factory": task.factory})
    else:
        check_trusted(weights.origin, "task.factory", str(config.task.factory))
    with globals_restored():
        args = config.task.args | (task.args if task else {})
        return UserObjects().with_factory(updated(config, {"task.args": args, "model.weights": None}))


def check_trusted(origin: str, key: str, name: str) -> None:
    if ":" in name and not name.startswith("timm/") and not _is_own_code(name):
        raise UserError(
            f"{origin} was built by {name}, which is not among your own modules, and a file may not "
            f"choose the code that runs. If you trust it, set {key}={name}."
        )


def _recorded(weights: Weights) -> ModelConfig:
    if not weights.model or weights.model.get("name") == GIVEN_TO_FIT:
        raise UserError(
            f"{weights.origin} does not say which model it is for. Set model.name, or in Python pass model= the module."
        )
    try:
        config = ModelConfig.model_validate(weights.model)
    except ValidationError:
        raise UserError(f"The model's description in {weights.origin} is damaged. Set model.name.") from None
    check_trusted(weights.origin, "model.name", config.name)
    return config


def _is_own_code(factory: str) -> bool:
    """Tells whether it is in the working folder or on PYTHONPATH. A missing module is reported when it is imported."""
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
