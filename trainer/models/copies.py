"""Copies of the user's objects, to measure on, so that the objects themselves keep no trace."""

import io
import pickle
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeVar

from torch import nn

from trainer.utils.pickling import Pickler

T = TypeVar("T")


def copy_of(original: T, stand_ins: Mapping[int, nn.Module]) -> T:
    """Unlike deepcopy, it also copies what a function has closed over.

    Parameters are shared with the original. `stand_ins` take the place of other modules, by the id of those.
    """
    shared: list[Any] = []

    class Writer(Pickler):
        def persistent_id(self, one: Any) -> int | None:
            if not (isinstance(one, nn.Parameter) or id(one) in stand_ins):
                return None
            shared.append(stand_ins.get(id(one), one))
            return len(shared) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return shared[place]

    Writer(stream := io.BytesIO()).dump(original)
    return Reader(io.BytesIO(stream.getvalue())).load()


def copy_with_model(model: nn.Module, other: T) -> tuple[nn.Module, T]:
    """Copies a model without its parameters, which it shares, and an object that may refer to it."""
    twin = deepcopy(model, {id(one): one for one in model.parameters()})
    return twin, copy_of(other, {id(one): own for one, own in zip(model.modules(), twin.modules(), strict=True)})
