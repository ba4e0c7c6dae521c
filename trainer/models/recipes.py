"""Tensors that are known by how to get them, so that a model can be built, converted and written without its values.

A recipe reads a file or repeats some operations, one tensor at a time. `Deferred` is a tensor that has a recipe in
place of storage. What is done to it goes into the recipe, so a library's own loading and initialisation work on it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_aten = torch.ops.aten
_OVERWRITING = (_aten.normal_, _aten.uniform_, _aten.zero_, _aten.fill_, _aten.copy_)


@dataclass(frozen=True, eq=False)
class Recipe(ABC):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @abstractmethod
    def read(self) -> Tensor:
        """Returns the values on the host, as a tensor that the caller may change."""

    def part(self, start: int, length: int) -> Tensor:
        """Returns some of the flattened values."""
        return self.read().reshape(-1)[start : start + length]

    def to(self, dtype: torch.dtype) -> "Recipe":
        return self if dtype == self.dtype else _Cast(self.shape, dtype, self)


@dataclass(frozen=True, eq=False)
class Computed(Recipe):
    compute: Callable[[], Tensor]

    def read(self) -> Tensor:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self.compute()


@dataclass(frozen=True, eq=False)
class _Cast(Recipe):
    inner: Recipe

    def read(self) -> Tensor:
        return self.inner.read().to(self.dtype)

    def part(self, start: int, length: int) -> Tensor:
        return self.inner.part(start, length).to(self.dtype)

    def to(self, dtype: torch.dtype) -> Recipe:
        return self.inner if dtype == self.inner.dtype and self.dtype.itemsize > dtype.itemsize else super().to(dtype)


def unset(shape: Sequence[int], dtype: torch.dtype) -> Recipe:
    return Computed(tuple(shape), dtype, partial(torch.zeros, tuple(shape), dtype=dtype))


@dataclass(frozen=True)
class _Call:
    """One of PyTorch's operations, with all its arguments but the first."""

    name: str
    args: Any
    kwargs: Any
    output: int | None = None  # which of several
    seed: int | None = None

    def __call__(self, first: Any) -> Tensor:
        first, args, kwargs = tree_map_only(Recipe, lambda one: one.read(), (first, self.args, self.kwargs))
        with torch.random.fork_rng([], enabled=self.seed is not None):
            if self.seed is not None:
                torch.default_generator.manual_seed(self.seed)
            result = reduce(getattr, self.name.split("."), torch.ops)(first, *args, **kwargs)  # type: ignore[operator]
        return result if self.output is None else result[self.output]


class Deferred(Tensor):
    """Its views share its `_root`, which a change in place replaces."""

    _root: list[Recipe]
    _views: tuple[_Call, ...]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, recipe: Recipe) -> "Deferred":
        return _wrapping([recipe], (), torch.empty(recipe.shape, dtype=recipe.dtype, device="meta"))

    def __init__(self, recipe: Recipe) -> None: ...

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Another process may not reach its files, and so gets its values."""
        return self.recipe.read().__reduce_ex__(protocol)

    @property
    def recipe(self) -> Recipe:
        [root] = self._root
        return Computed(tuple(self.shape), self.dtype, partial(_viewed, root, self._views)) if self._views else root

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        is_own = isinstance(first, Deferred)
        if is_own and func in (_aten.detach.default, _aten.alias.default):
            return _wrapping(first._root, first._views, first)
        if (
            is_own
            and func in (_aten._to_copy.default, _aten.clone.default)
            and str(kwargs.get("device", "cpu")) == "cpu"
        ):
            return Deferred(first.recipe.to(kwargs.get("dtype") or first.dtype))
        first_given, *rest = tree_map_only(Deferred, lambda one: one.recipe, list(args))
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        seed = int(torch.randint(1 << 62, ())) if is_random else None
        call = partial(_Call, str(func), rest, tree_map_only(Deferred, lambda one: one.recipe, kwargs), seed=seed)
        if func._schema.is_mutable and is_own:
            is_whole = func.overloadpacket in _OVERWRITING and not first._views
            before = unset(first.shape, first.dtype) if is_whole else first._root[0]
            first._root[0] = Computed(before.shape, before.dtype, partial(_changed, before, first._views, call()))
            return first
        if (outline := None if func._schema.is_mutable else _outline(func, args, kwargs)) is None:
            return call()(first_given)

        def made(like: Tensor, output: int | None) -> Deferred:
            if func.is_view:
                return _wrapping(first._root, (*first._views, call(output=output)), like)
            return Deferred(Computed(tuple(like.shape), like.dtype, partial(call(output=output), first_given)))

        return (
            made(outline, None)
            if isinstance(outline, Tensor)
            else type(outline)(map(made, outline, range(len(outline))))
        )


def _wrapping(root: list[Recipe], views: tuple[_Call, ...], like: Tensor) -> Deferred:
    made: Any = Tensor._make_wrapper_subclass(Deferred, like.shape, like.stride(), dtype=like.dtype, device="cpu")  # type: ignore[arg-type]
    made._root, made._views = root, views
    return made


def _outline(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns the operation's results without values, or None if it needs values to say what they are."""

    def empty(like: Tensor) -> Tensor:
        return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")

    if str(kwargs.get("device") or "cpu") != "cpu":
        return None
    try:
        found = func(
            *tree_map_only(Tensor, empty, args),
            **tree_map_only(Tensor, empty, dict(kwargs)) | ({"device": "meta"} if "device" in kwargs else {}),
        )
    except (RuntimeError, NotImplementedError):
        return None
    return found if all(isinstance(one, Tensor) for one in tree_leaves(found)) else None


@lru_cache(2)
def _recent(root: Recipe) -> Tensor:
    """The many views of one tensor, such as a layer's experts, are read one after the other."""
    return root.read()


forget_recent = _recent.cache_clear


def _viewed(root: Recipe, views: Sequence[_Call]) -> Tensor:
    return reduce(lambda values, view: view(values), views, _recent(root)).clone(memory_format=torch.contiguous_format)


def _changed(before: Recipe, views: Sequence[_Call], change: _Call) -> Tensor:
    whole = before.read()
    change(reduce(lambda values, view: view(values), views, whole))
    return whole
