"""Copies of the user's objects, to measure on, so that the objects themselves keep no trace."""

import io
import pickle
from typing import Any, TypeVar

import cloudpickle
from torch import nn

T = TypeVar("T")


def copy_sharing_weights(original: T) -> T:
    """Unlike deepcopy, it also copies what a function has closed over. Parameters are not copied."""
    weights: list[nn.Parameter] = []

    class Writer(cloudpickle.Pickler):
        def persistent_id(self, one: Any) -> int | None:
            if not isinstance(one, nn.Parameter):
                return None
            weights.append(one)
            return len(weights) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> nn.Parameter:
            return weights[place]

    Writer(stream := io.BytesIO()).dump(original)
    return Reader(io.BytesIO(stream.getvalue())).load()
