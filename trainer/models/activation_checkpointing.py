"""Keeping only each block's inputs, and running the block again in the backward pass."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from trainer.models.blocks import Block
from trainer.models.state import buffer_places
from trainer.utils.patching import replaced


@contextmanager
def checkpointing(model: nn.Module, blocks: Sequence[Block]) -> Iterator[None]:
    """Works in place, so that the model keeps its names, and its wrappers their hooks."""
    with ExitStack() as stack:
        for block in blocks:
            module: Any = model.get_submodule(block.path)
            if block.starts:
                parts = [module[start:end] for start, end in pairwise((*block.starts, None))]
                forward: Any = partial(_in_turn, [_Recomputed(part, part.forward) for part in parts])
            else:
                forward = _Recomputed(module, module.forward)
            stack.enter_context(replaced(module, "forward", forward))
        yield


def _in_turn(segments: Sequence[Callable[[Any], Any]], values: Any) -> Any:
    for segment in segments:
        values = segment(values)
    return values


class _Recomputed:
    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        self._forward, self._places = forward, list(buffer_places(module).values())

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        if torch.compiler.is_compiling():  # the compiler repeats no side effect
            return checkpoint(self._forward, *args, use_reentrant=False, **kwargs)
        at_first = _AsAtFirst(self._places)
        # ZeRO-3 has emptied a frozen weight again by the time that the check would look at its shape.
        return checkpoint(
            lambda *given: self._forward(*given, **kwargs),
            *args,
            use_reentrant=False,
            determinism_check="none",
            context_fn=lambda: (nullcontext(), at_first),
        )


class _AsAtFirst:
    """A block's later runs read what its first did, and what they write is dropped. torch sees to its generators."""

    def __init__(self, places: Sequence[tuple[nn.Module, str]]) -> None:
        self._places = places
        self._first = self._now = self._take(torch.clone)

    def __enter__(self) -> None:
        self._now = self._take(lambda buffer: buffer)
        self._put([buffer.clone() for buffer in self._first[0]], *self._first[1:])

    def __exit__(self, *_details: object) -> None:
        self._put(*self._now)

    def _take(self, keep: Callable[[Tensor], Tensor]) -> tuple[list[Tensor], Any, Any]:
        return [keep(getattr(*place)) for place in self._places], random.getstate(), np.random.get_state()  # noqa: NPY002

    def _put(self, buffers: list[Tensor], python_state: Any, numpy_state: Any) -> None:
        for (module, name), buffer in zip(self._places, buffers, strict=True):
            module._buffers[name] = buffer
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
