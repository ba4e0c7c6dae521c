"""Finding the modules that use other parameters from one micro-batch to the next, as experts and LayerDrop do."""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainer.errors import UserError
from trainer.models.probe import Trial
from trainer.models.state import plain_name
from trainer.utils.patching import replaced
from trainer.utils.seeding import Stream, derive, globals_restored, seed_globals

# Two trials get these for each single random number, which shows a layer that is skipped however rarely.
_EXTREMES = (0.0, 1 - 2**-20)
_READING_VALUES = {"tolist", "item", "__bool__", "__index__", "__int__", "nonzero", "where", "unique", "numpy"}


class Trace(TorchFunctionMode):
    """Notes, for each call of a module, which modules it calls and which parameters it reads itself."""

    def __init__(self, trial: Trial, number: int) -> None:
        super().__init__()
        self.uses: dict[nn.Module, list[tuple[list[nn.Module], set[int]]]] = defaultdict(list)
        self.order: list[nn.Module] = []
        self.deciding: set[nn.Module] = set()  # those whose own code looks at a tensor's values
        self._running: list[tuple[list[nn.Module], set[int]]] = []
        self._stack: list[nn.Module] = []
        self._draw = _EXTREMES[number] if number < len(_EXTREMES) else None
        modules = [module for module in trial.model.modules() if next(module.parameters(), None) is not None]
        hooks: list[Any] = [module.register_forward_pre_hook(self._enter) for module in modules]
        hooks += [module.register_forward_hook(self._leave) for module in modules]
        fixed = nullcontext() if self._draw is None else replaced(random, "random", lambda: self._draw)
        with globals_restored():
            seed_globals(derive(0, Stream.PROBE, number))
            trial.run(*hooks, fixed, self, training=True)

    def _enter(self, module: nn.Module, _inputs: Any) -> None:
        if self._running:
            self._running[-1][0].append(module)
        self.order.append(module)
        self._stack.append(module)
        self._running.append(([], set()))

    def _leave(self, *_passed: Any) -> None:
        self.uses[self._stack.pop()].append(self._running.pop())

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._running:
            self._running[-1][1].update(id(one) for one in tree_leaves((args, kwargs)) if isinstance(one, nn.Parameter))
            if getattr(function, "__name__", "") in _READING_VALUES:
                self.deciding.add(self._stack[-1])
        result = function(*args, **(kwargs or {}))
        is_one_draw = function is torch.rand and result.numel() == 1
        return result.fill_(self._draw) if is_one_draw and self._draw is not None else result


def varying_modules(model: nn.Module, traces: Collection[Sequence[Trace]], patterns: Sequence[str]) -> tuple[str, ...]:
    """Returns the paths of the outermost modules that differ within a group of traces, or that a pattern names."""
    differing = {
        module
        for first, *others in traces
        for other in others
        for module in first.uses.keys() | other.uses.keys()
        if first.uses.get(module) != other.uses.get(module)
    }
    differing |= {module for own in traces for module in _choosing(own)}
    paths = {path: plain_name(f"{path}.").removesuffix(".") for path, _ in model.named_modules()}
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in paths.values()):
            raise UserError(f"backend.whole_modules has {pattern}, which matches no module. Correct or remove it.")
    found: list[str] = []
    for path, module in model.named_modules():
        is_named = any(fnmatchcase(paths[path], pattern) for pattern in patterns)
        if (module in differing or is_named) and not is_within(path, found):
            found.append(path)
    return tuple(found)


def _choosing(traces: Sequence[Trace]) -> Iterator[nn.Module]:
    """Yields the modules that pick from a list by a tensor's values. A new router may pick the same for every trace."""
    called = {module for trace in traces for module in trace.order}
    for module in {module for trace in traces for module in trace.deciding}:
        for listed in (one for one in module.children() if isinstance(one, nn.ModuleList | nn.ModuleDict)):
            trained = {one for one in listed.children() if any(p.requires_grad for p in one.parameters())}
            if trained & called and trained - called:
                yield module


def is_within(path: str, outer: Iterable[str]) -> bool:
    """Tells whether a module lies below one of the others."""
    return any(path != one and (not one or path.startswith(f"{one}.")) for one in outer)
