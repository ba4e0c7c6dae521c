"""Giving a model back as it came, without what a backend has hung on it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from typing import Any

from torch import Tensor, nn

_REPLACED = ("_hooks", "_hooks_with_kwargs", "_hooks_always_called", "_parameters")


class ModelSnapshot:
    """The classes and attributes of a model's modules and parameters."""

    def __init__(self, model: nn.Module) -> None:
        self._saved: list[tuple[Any, type, dict[str, Any]]] = [
            (owner, type(owner), {key: copy(v) if key.endswith(_REPLACED) else None for key, v in vars(owner).items()})
            for owner in (*model.modules(), *model.parameters())
        ]

    def restore(self) -> None:
        for owner, kind, saved in self._saved:
            _reset(owner, kind, saved)

    @contextmanager
    def plain(self, weights: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
        """Yields the model as it came, with these values in place of its parameters."""
        modules = [(owner, kind, saved) for owner, kind, saved in self._saved if isinstance(owner, nn.Module)]
        now = [(module, type(module), dict(vars(module))) for module, *_ in modules]
        stand_ins = {own: nn.Parameter(values, own.requires_grad) for own, values in weights.items()}
        try:
            for module, kind, saved in modules:
                _reset(module, kind, {key: copy(value) for key, value in saved.items()})
                module._parameters.update({name: stand_ins.get(own) for name, own in module._parameters.items()})  # type: ignore[arg-type]
            yield
        finally:
            for module, kind, attributes in now:
                module.__class__ = kind
                vars(module).clear()
                vars(module).update(attributes)


def _reset(owner: Any, kind: type, saved: dict[str, Any]) -> None:
    owner.__class__, attributes = kind, vars(owner)
    for key in attributes.keys() - saved.keys():
        del attributes[key]
    attributes.update({key: value for key, value in saved.items() if key.endswith(_REPLACED)})
