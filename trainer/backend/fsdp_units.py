"""The parts of a model whose weights are needed only while that part runs, so that FSDP may gather them apart.

Class names cannot tell: attention reads the weights of a layer that it never calls, and a head may read the
embedding's. So one forward pass is watched.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainer.models.probe import Trial, versions_of

# Smaller units would cost more in collectives than they save in memory.
_LEAST_SIZE, _USUAL_UNITS = 1 << 20, 64


def find_units(trial: Trial) -> tuple[str, ...]:
    """Returns the modules' paths, inner ones first. The last is the model's own, which takes what is left."""
    model, watch = trial.model, _UsageTracer()
    entering = [module.register_forward_pre_hook(watch.enter) for module in model.modules()]
    trial.run(*entering, *(module.register_forward_hook(watch.leave) for module in model.modules()), watch)
    places = _registrations(model)
    fit = {
        path: own.keys()
        for path, module in reversed(list(model.named_modules())[1:])
        if module in watch.called - watch.unfit
        for own in [_registrations(module)]
        if all(count == places[p] and module in watch.around.get(p, {module}) for p, count in own.items())
    }
    # What is too small to be a unit piles up in a module around it, such as the attention of every layer.
    least = max(_LEAST_SIZE, sum(parameter.numel() for parameter in places) // _USUAL_UNITS)
    most = max(4 * least, *_units(fit, places.keys(), _LEAST_SIZE).values())
    while max((units := _units(fit, places.keys(), least)).values()) > most:
        least = max(_LEAST_SIZE, least // 2)
    return tuple(units)


def _units(fit: Mapping[str, Set[nn.Parameter]], every: Set[nn.Parameter], least: int) -> dict[str, int]:
    """Returns each unit's size, if a module becomes one when it has so many values left."""
    left, units = set(every), {}
    for path, own in (*fit.items(), ("", every)):
        if (size := sum(parameter.numel() for parameter in own if parameter in left)) >= least or not path:
            units[path] = size
            left.difference_update(own)
    return units


def _registrations(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


class _UsageTracer(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.around: dict[nn.Parameter, set[nn.Module]] = {}  # the modules that were running at each of its uses
        self.called: set[nn.Module] = set()
        self.unfit: set[nn.Module] = set()
        self._running: list[tuple[nn.Module, list[int]]] = []

    def enter(self, module: nn.Module, inputs: Any) -> None:
        self.called.add(module)
        self._running.append((module, versions_of(inputs)))

    def leave(self, module: nn.Module, inputs: Any, outputs: Any) -> None:
        # FSDP hangs its hooks on the tensors that go in and come out, so it must find them, and find them unchanged.
        hidden = any(not isinstance(leaf, Tensor | int | float | None) for leaf in tree_leaves(outputs))
        if self._running.pop()[1] != versions_of(inputs) or hidden:
            self.unfit.add(module)

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for leaf in tree_leaves((args, kwargs)):
            if isinstance(leaf, nn.Parameter):
                running = {module for module, _ in self._running}
                self.around[leaf] = self.around.get(leaf, running) & running
        return function(*args, **(kwargs or {}))
