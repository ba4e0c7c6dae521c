"""The blocks of a model that activation checkpointing runs again, found by watching one forward pass."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer.errors import UserError
from trainer.models.hugging_face import is_pretrained
from trainer.models.probe import Trial, versions_of

_SMALL = 1 / 16  # of the activations. A larger module is cut further, if its parts cover most of it
_MOST = 0.75
_PLAIN = Tensor | int | float | str | None


@dataclass(frozen=True)
class Block:
    path: str
    share: float  # of the model's activations; for a Sequential that is cut, that of its largest segment
    starts: tuple[int, ...] = ()  # where a Sequential is cut into segments


def find_blocks(trial: Trial) -> tuple[Block, ...]:
    model, watch = trial.model, _Watch()
    hooks = [module.register_forward_pre_hook(watch.enter, with_kwargs=True) for module in model.modules()]
    hooks += [module.register_forward_hook(watch.leave, with_kwargs=True) for module in model.modules()]
    trial.run(*hooks)
    if not (blocks := watch.within(model, "", watch.made[model] or 1)[0]):
        raise UserError(
            "backend.activation_checkpointing finds no block in this model that can run again. Group its layers "
            "into modules that take tensors and leave them unchanged, or remove the key."
        )
    return tuple({model.get_submodule(block.path): block for block in blocks}.values())


class _Watch:
    def __init__(self) -> None:
        self.made: Counter[nn.Module] = Counter()  # the values that each module's innermost parts give
        self.unfit: set[nn.Module] = set()
        self._running: list[tuple[nn.Module, Any, list[int]]] = []
        self._lists: list[tuple[nn.Module, list[Any], int]] = []

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._running.append((module, self.made[module], versions_of((args, kwargs))))
        self._lists += [(module, given, len(given)) for given in (*args, *kwargs.values()) if isinstance(given, list)]

    def leave(self, module: nn.Module, args: Any, kwargs: Any, outputs: Any) -> None:
        _, made_before, versions = self._running[-1]
        if self.made[module] == made_before:
            size = sum(leaf.numel() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))
            self.made.update({running: size for running, *_ in self._running})
        self._running.pop()
        # A second run must find the same arguments, and must not fill a cache twice. A whole model of transformers is
        # called with settings that end with the call.
        if (
            is_pretrained(module)
            or versions != versions_of((args, kwargs))
            or not all(isinstance(v, _PLAIN) for v in tree_leaves((args, kwargs)))
        ):
            self.unfit.add(module)
        if not self._running:
            self.unfit |= {owner for owner, given, length in self._lists if len(given) != length}

    def within(self, module: nn.Module, path: str, total: int) -> tuple[list[Block], int]:
        """Returns the module's blocks, and the activations that they cover."""
        blocks: list[Block] = []
        covered, own = 0, self.made[module]
        for name, child in module.named_children():
            inner, size = self.within(child, f"{path}.{name}".lstrip("."), total)
            blocks, covered = blocks + inner, covered + size
        is_small = own <= _SMALL * total
        if not own or module in self.unfit or not any(module.children()) or (covered >= _MOST * own and not is_small):
            return blocks, covered
        if type(module).forward is nn.Sequential.forward and own > _MOST * total:
            return [self._cut(list(module), path, total)], own  # type: ignore[call-overload]
        return ([Block(path, own / total)], own) if own <= _MOST * total else (blocks, covered)

    def _cut(self, layers: list[nn.Module], path: str, total: int) -> Block:
        """Cuts them into about the root of their number, which balances what is kept with what is made again."""
        whole = sum(self.made[layer] for layer in layers)
        starts, sizes = [0], [0]
        for index, layer in enumerate(layers):
            if sizes[-1] >= whole / math.sqrt(len(layers)) and layer not in self.unfit:
                starts.append(index)
                sizes.append(0)
            sizes[-1] += self.made[layer]
        return Block(path, max(sizes) / total, tuple(starts))
