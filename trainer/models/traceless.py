"""What set-up passes run within, so that they neither change the model nor wait for other processes."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.lazy import LazyModuleMixin
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.errors import UserError
from trainer.models.placeholders import is_placeholder
from trainer.models.state import plain_name
from trainer.utils.patching import replaced

_CONTAINERS = (dict, OrderedDict, list, set)
_watching: list["Changes"] = []


class CollectiveError(UserError):
    def __init__(self, *_message: object) -> None:
        super().__init__(
            "The model or the loss calls a collective, such as all_gather or all_reduce, so its step would depend on "
            "the number of processes. Remove that call. The trainer weighs each mean by its count over all processes, "
            "and a loss across samples gets the whole batch through step= and batch_loss=."
        )


class Changes(TorchDispatchMode):
    """Copies a parameter just before something first writes to it."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {_address(tensor): name for name, tensor in tensors.items()}
        self._tensors = {name: (tensor, tensor.data) for name, tensor in tensors.items()}
        self._before: dict[str, Tensor] = {}
        self._written: set[str] = set()
        self._moved_to: list[Tensor] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if func.namespace in ("c10d", "_c10d_functional"):
            raise CollectiveError
        for one in tree_leaves([args[:1], (kwargs or {}).get("out")]) if func._schema.is_mutable else ():
            if isinstance(one, Tensor) and _is_dense(one) and (name := self._names.get(_address(one))):
                self._written.add(name)
                if name not in self._before:
                    self._before[name] = self._tensors[name][1].clone()
        return func(*args, **kwargs or {})

    def take_weights(self) -> set[str]:
        """Returns the trained parameters that were written since the last call, and differ from what they were."""
        moved = {name for name, (own, _) in self._tensors.items() if _address(own) not in self._names}
        self._moved_to += [self._tensors[name][0].data for name in moved]  # so that no address is used again
        self._names |= {_address(self._tensors[name][0]): name for name in moved}
        written, self._written = {name: self._tensors[name] for name in self._written | moved}, set()
        return {
            name
            for name, (own, first) in written.items()
            if own.requires_grad and not own.data.equal(self._before.get(name, first))
        }

    def undo(self) -> None:
        for name, (tensor, values) in self._tensors.items():
            if _address(tensor) != _address(values):
                tensor.data = values
            if name in self._before:
                values.copy_(self._before[name])


def _is_dense(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return is_plain and tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[Changes]:
    """Puts the model's tensors and attributes back afterwards. Within another such block, that one does it.

    Lazy modules keep the weights that their first pass gives them. A collective raises CollectiveError.
    """
    if _watching:
        yield _watching[0]
        return
    modules = [module for module in model.modules() if not isinstance(module, LazyModuleMixin)]
    attributes = [dict(vars(module)) for module in modules]
    containers = [(key, one, one.copy()) for own in attributes for key, one in own.items() if type(one) in _CONTAINERS]
    # BatchNorm's kernels do not declare that they write to their statistics, so every buffer is copied beforehand.
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers() if _is_dense(buffer) and buffer.is_contiguous()]
    flags = [(one, one.requires_grad) for one in model.parameters() if _is_dense(one)]
    changes = Changes(
        {plain_name(name): one for name, one in model.named_parameters() if _is_dense(one) and not is_placeholder(one)}
    )
    _watching.append(changes)
    try:
        with changes, replaced(nn.SyncBatchNorm, "forward", _BatchNorm.forward):
            yield changes
    finally:
        _watching.clear()
        changes.undo()
        for parameter, trains in flags:
            parameter.requires_grad = trains
        for buffer, values in buffers:
            buffer.data = buffer.data.copy_(values) if buffer.shape == values.shape else values
        for module, own in zip(modules, attributes, strict=True):
            vars(module).clear()
            vars(module).update(own)
        for key, container, before in containers:
            if container or before:
                _put_back(container, before, are_hooks="_hooks" in key)


def _put_back(container: Any, before: Any, are_hooks: bool) -> None:
    """A probe's own hooks have removed themselves by now, so of hooks only the new ones go."""
    if are_hooks and isinstance(container, dict):
        before = {key: hook for key, hook in before.items() if key in container}
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(before)
