"""The user's own `module:factory`."""

import importlib.util
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from trainer.config.keys import did_you_mean
from trainer.errors import UserError


def make_factories_importable() -> None:
    """`python -m trainer` sees the working folder and the `trainer` script does not; they must behave alike."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_factory(name: str, key: str = "model.name") -> Callable[..., Any]:
    module_name, _, attribute = name.partition(":")
    make_factories_importable()
    if not all(part.isidentifier() for part in module_name.split(".")) or module_name.endswith(".py"):
        raise UserError(f"{key}={name}: name a module, not a file. For make() in my/nets.py, write my.nets:make.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key}={name}: there is no module {error.name}. Install it, or put its folder on PYTHONPATH."
        ) from None
    factory = getattr(module, attribute, None)
    if not callable(factory):
        raise UserError(f"{module_name} has no function or class {attribute}.{did_you_mean(attribute, dir(module))}")
    return factory


def made_by(name: str, key: str) -> Callable[..., Any]:
    """Returns the function or module that a factory without arguments returns."""
    if ":" not in name:
        raise UserError(f"{key}={name} names no factory. Write module:factory, such as my.code:make.")
    factory = import_factory(name, key)
    try:
        inspect.signature(factory).bind()
    except TypeError:
        raise UserError(f"{key}={name} takes arguments. Name a function that takes none, and returns it.") from None
    if not callable(made := factory()):
        raise UserError(f"{key}={name} gave a {type(made).__name__}. It must return something that can be called.")
    return made
