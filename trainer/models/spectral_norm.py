"""Spectral norm for averaged weights.

A layer divides its weight by u'Wv, where u and v are its first singular vectors. The average of those vectors is not
the vectors of the average, so they are found again.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm


def fitted_vectors(model: nn.Module, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns the buffers that suit the weights among `tensors`, by name."""
    found: dict[str, Tensor] = {}
    for path, module, norm in _norms(model):
        prefix = f"{path}." if path else ""
        weight = f"{prefix}{norm.name}_orig" if module is not norm else f"{path.rpartition('.')[0]}.original"
        if weight in tensors:
            found |= {prefix + name: vector for name, vector in _vectors(norm, tensors[weight]).items()}
    return found


@contextmanager
def refitting(model: nn.Module) -> Iterator[None]:
    """Each layer's next call fits its buffers. Only then is a sharded weight whole."""
    waiting = {norm for _, _, norm in _norms(model)}

    def fit(norm: Any, module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        if norm in waiting:
            waiting.remove(norm)
            weight = inputs[0] if module is norm else getattr(module, f"{norm.name}_orig")
            for name, vector in _vectors(norm, weight).items():
                getattr(module, name).copy_(vector)
            if module is not norm:  # the older kind is a hook, and has run already
                norm(module, inputs)

    with ExitStack() as hooks:
        for _, module, norm in _norms(model):
            hooks.enter_context(module.register_forward_pre_hook(partial(fit, norm)))
        yield


def _norms(model: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
    """Yields each norm with the module that holds its buffers, and that module's path."""
    for path, module in model.named_modules():
        if isinstance(module, _SpectralNorm) and hasattr(module, "_u"):
            yield path, module, module
        yield from (
            (path, module, hook) for hook in module._forward_pre_hooks.values() if isinstance(hook, SpectralNorm)
        )


def _vectors(norm: Any, weight: Tensor) -> dict[str, Tensor]:
    left, _, right = torch.linalg.svd(weight.detach().float().movedim(norm.dim, 0).flatten(1), full_matrices=False)
    name = getattr(norm, "name", "")
    return {f"{name}_u": left[:, 0].clone(), f"{name}_v": right[0].clone()}
