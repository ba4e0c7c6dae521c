"""Stand-ins for the functions whose backward pass has no deterministic kernel on CUDA, where PyTorch would raise."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.utils.patching import replaced
from trainer.utils.trees import moved

_RANKS = (1, 2, 3)


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    stand_ins = {f"adaptive_avg_pool{rank}d": partial(_by_products, rank) for rank in _RANKS}
    on_the_host = ("ctc_loss", "grid_sample", *(f"adaptive_max_pool{rank}d" for rank in _RANKS))
    makers: dict[str, Any] = (
        stand_ins | dict.fromkeys(on_the_host, _on_the_host) | dict.fromkeys(("cross_entropy", "nll_loss"), _by_rows)
    )
    with ExitStack() as stack:
        for name, make in makers.items():
            stack.enter_context(replaced(functional, name, make(getattr(functional, name))))
        yield


def _by_products(rank: int, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An average over windows is a product with one matrix for each axis."""

    @wraps(function)
    def stand_in(input: Tensor, output_size: Any) -> Tensor:
        sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
        if not isinstance(input, Tensor) or input.is_cpu or set(sizes) == {1}:
            return function(input, output_size)
        for axis, size in zip(range(-rank, 0), sizes, strict=True):
            if size not in (None, length := input.shape[axis]):
                places, windows = (
                    torch.arange(length, device=input.device)[:, None],
                    torch.arange(size, device=input.device),
                )
                inside = (places >= windows * length // size) & (places * size < (windows + 1) * length)
                input = (input.movedim(axis, -1) @ (inside / inside.sum(0)).to(input.dtype)).movedim(-1, axis)
        return input

    return stand_in


def _on_the_host(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        first, host = next(iter((*args, *kwargs.values()))), torch.device("cpu")
        if not isinstance(first, Tensor) or first.is_cpu:
            return function(*args, **kwargs)
        # Autocast on the device would have computed these in fp32.
        given = moved(
            (args, kwargs), host, lambda one: one.to(host, torch.float32 if one.is_floating_point() else None)
        )
        return moved(function(*given[0], **given[1]), first.device)

    return stand_in


def _by_rows(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The kernel for a map of scores adds up in any order, and that for rows of them does not."""
    signature = inspect.signature(function)

    @wraps(function)
    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(*args, **kwargs).arguments
        scores, target = given["input"], given["target"]
        if scores.ndim <= 2 or scores.is_cpu or target.is_floating_point():
            return function(*args, **kwargs)
        loss = function(**given | {"input": scores.movedim(1, -1).flatten(0, -2), "target": target.flatten()})
        return loss.view(target.shape) if loss.ndim else loss

    return stand_in
