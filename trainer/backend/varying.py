"""Modules that use other parameters in each micro-batch, on backends whose processes must all send the same."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from trainer.backend.gradients import graph_of, is_reentrant
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.models.state import plain_name

ADVICE = "Name the module that chooses among them in backend.whole_modules, or use backend.strategy=ddp."


class _Anchor(torch.autograd.Function):
    """Gives zero, and gives each parameter a gradient of zero.

    It is made before the module runs, so the backward pass reaches it after all of the module. A parameter's gradient
    is complete only then, and so they all come at one moment and in one order, whichever of them were used.
    """

    @staticmethod
    def forward(context: Any, *parameters: Tensor) -> Tensor:
        context.kinds = [(one.shape, one.dtype) for one in parameters]
        return torch.zeros((), device=parameters[0].device)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(gradient.new_zeros(shape, dtype=dtype) for shape, dtype in context.kinds)


class WholeModules:
    """Makes some modules give every gradient in every pass, and remembers which parameters really had a use."""

    def __init__(self, model: nn.Module, paths: Sequence[str], stack: ExitStack) -> None:
        self._names: dict[Tensor, str] = {}
        self._used: set[str] = set()
        self._anchors: list[Tensor | None] = []
        for path in paths:
            module = model.get_submodule(path)
            stack.enter_context(module.register_forward_pre_hook(partial(self._begin, path)))
            stack.enter_context(module.register_forward_hook(self._end, prepend=True))

    def _begin(self, path: str, module: nn.Module, _inputs: Any) -> None:
        trained = {one: plain_name(name) for name, one in module.named_parameters(path) if one.requires_grad}
        self._names.update(trained.items())
        self._anchors.append(_Anchor.apply(*trained) if trained and torch.is_grad_enabled() else None)

    def _end(self, _module: nn.Module, _inputs: Any, outputs: Any) -> Any:
        if (anchor := self._anchors.pop()) is None:
            return None
        has_graph = tree_any_only(Tensor, lambda one: one.requires_grad, outputs)
        return tree_map_only(
            Tensor,
            lambda one: one + anchor if one.is_floating_point() and one.requires_grad >= has_graph else one,
            outputs,
        )

    def note(self, loss: Tensor) -> None:
        """Learns which parameters a micro-batch's loss really depends on."""
        if is_reentrant(graph := graph_of(loss)):
            raise UserError("Reentrant checkpointing hides which parameters were used. Pass use_reentrant=False.")
        edges = (edge for node in graph if node.name() != "_AnchorBackward" for edge, _ in node.next_functions)
        self._used |= {self._names[one] for edge in edges if (one := getattr(edge, "variable", None)) in self._names}

    def take_unused(self, world: World) -> set[str]:
        """Returns the parameters that no micro-batch of the step has used. Every process must call this."""
        used, self._used = self._used, set()
        return set(self._names.values()).difference(*world.all_gather(used))


class SameCallsCheck:
    """Raises before a process gathers other weights than its peers do, which would hang or abort them all."""

    def __init__(
        self, model: nn.Module, expected: Mapping[str, Sequence[str]], watched: Sequence[str], stack: ExitStack
    ) -> None:
        """`expected` has the paths of the `watched` modules in the order of their calls, for each phase."""
        self._expected = expected
        self._left: Iterator[str] | None = None
        for path in watched:
            stack.enter_context(
                model.get_submodule(path).register_forward_pre_hook(partial(self._at, path), prepend=True)
            )

    def _at(self, path: str | None, *_call: Any) -> None:
        if self._left is not None and (wanted := next(self._left, None)) != path:
            names = " and ".join(plain_name(one) for one in (path, wanted) if one)
            raise UserError(
                f"The model calls {names} for some micro-batches only, and their weights are sharded. {ADVICE}"
            )

    @contextmanager
    def checking(self, phase: str) -> Iterator[None]:
        self._left = iter(self._expected[phase])
        try:
            yield
            self._at(None)
        finally:
            self._left = None
