"""A model without its parameters' values, for the processes that will only ever hold shards.

A placeholder gets its values from the first process, or else it has a recipe, by which each process reads its own.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from trainer.models.recipes import Deferred, Recipe, forget_recent, unset
from trainer.utils.pickling import ToTheHost

M = TypeVar("M", bound=nn.Module)


def placeholder_like(tensor: Tensor) -> Tensor:
    """Unlike a tensor on the meta device, this can take a parameter's place and give it back."""
    return placeholder(tuple(tensor.shape), tensor.dtype)


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and not any(tensor.stride())


def pickle_with_placeholders(value: Any) -> bytes:
    """Pickles everything but the values of the parameters in it. Tied parameters stay tied."""
    stream = io.BytesIO()
    _Pickler(stream).dump(value)
    return stream.getvalue()


class _Pickler(ToTheHost):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is nn.Parameter and value.numel() > 1:
            arguments = tuple(value.shape), value.dtype, value.requires_grad
            return _parameter, arguments, vars(value) or None, None, None, _fill
        return super().reducer_override(value)


def placeholder(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.zeros((), dtype=dtype).expand(shape)


def _parameter(shape: tuple[int, ...], dtype: torch.dtype, trains: bool) -> nn.Parameter:
    return nn.Parameter(placeholder(shape, dtype), trains)


def _fill(parameter: nn.Parameter, attributes: dict[str, Any]) -> None:
    vars(parameter).update(attributes)


def recipe_of(tensor: Tensor) -> Recipe | None:
    """Returns how to get the values of a tensor that is still without them."""
    if isinstance(tensor, Deferred):
        return tensor.recipe
    recipe: Recipe | None = getattr(tensor, "recipe", None)
    return recipe.to(tensor.dtype) if recipe and is_placeholder(tensor) else None


def values_of(tensor: Tensor) -> Tensor:
    return recipe.read() if (recipe := recipe_of(tensor)) else tensor


def deferred(tensor: Tensor) -> Tensor:
    """Returns the tensor in a form that can be converted and written without its values."""
    return Deferred(recipe) if (recipe := recipe_of(tensor)) else tensor.detach()


def is_deferred(model: nn.Module) -> bool:
    return any(recipe_of(parameter) for parameter in model.parameters())


def standing_for(recipe: Recipe, trains: bool) -> nn.Parameter:
    parameter = _parameter(recipe.shape, recipe.dtype, trains)
    parameter.recipe = recipe  # type: ignore[attr-defined]
    return parameter


def assign(target: Tensor, values: Tensor) -> None:
    """Gives a model's tensor these values, or their recipe if neither has any yet."""
    if isinstance(values, Deferred) and recipe_of(target):
        target.recipe = values.recipe  # type: ignore[attr-defined]
    elif is_placeholder(target):
        target.data = values_of(values).to(target.dtype, copy=True)
    else:
        target.detach().copy_(values_of(values))


@contextmanager
def deferring_new_parameters() -> Iterator[None]:
    """The matrices of modules that are built within this take no memory, and record how they are initialised."""

    with _EmptyIsDeferred():
        yield


class _EmptyIsDeferred(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        made = function(*args, **(kwargs or {}))  # its pages are never touched
        is_a_matrix = function is torch.empty and made.is_cpu and made.ndim > 1 and made.is_floating_point()
        return Deferred(unset(made.shape, made.dtype)) if is_a_matrix else made


def settle(model: nn.Module) -> nn.Module:
    """Turns a built model's deferred matrices into placeholders, and reads its other tensors, which are small."""
    made: dict[int, tuple[Tensor, Tensor]] = {}  # so that tied weights stay tied
    for module in model.modules():
        for name, own in module._parameters.items():
            if isinstance(own, Deferred) and id(own) not in made:
                stays = own.ndim > 1 and own.numel() > 1
                made[id(own)] = (
                    own,
                    standing_for(own.recipe, own.requires_grad)
                    if stays
                    else nn.Parameter(values_of(own), own.requires_grad),
                )
            if id(own) in made:
                module._parameters[name] = made[id(own)][1]  # type: ignore[assignment]
        module._buffers.update({name: values_of(own) for name, own in module._buffers.items() if own is not None})
    forget_recent()
    return model


def waiting(parameters: Mapping[str, Tensor]) -> dict[str, Recipe]:
    """Returns the recipes of those without values, in the order in which a checkpoint's files have them."""
    return {name: recipe for name in sorted(parameters) if (recipe := recipe_of(parameters[name]))}


def load_all(model: M, device: torch.device | str = "cpu") -> M:
    parameters = dict(model.named_parameters())
    for name, recipe in waiting(parameters).items():
        parameters[name].data = recipe.read().to(device).contiguous()
        del parameters[name].recipe  # type: ignore[attr-defined]
    forget_recent()
    return model


def copy_deferred(model: M) -> M:
    """As deepcopy, which would give each placeholder storage."""
    own = {id(one): standing_for(recipe, one.requires_grad) for one in model.parameters() if (recipe := recipe_of(one))}
    return deepcopy(model, own)
