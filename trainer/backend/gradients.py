"""Kinds of gradient that the backends cannot take as they come."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer.errors import UserError
from trainer.models.calling import logits_of

_WIDENED_AT_A_TIME = 1 << 17


@contextmanager
def dense_embeddings(model: nn.Module) -> Iterator[None]:
    """The gradients keep their values. Sharding, clipping and fused optimizers need them dense."""
    sparse = [
        module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse
    ]
    for module in sparse:
        module.sparse = False
    try:
        yield
    finally:
        for module in sparse:
            module.sparse = True


@contextmanager
def without_empty_parameters(model: nn.Module) -> Iterator[None]:
    """A parameter of size 0 has nothing to learn, and ZeRO-3 cannot gather it. Meanwhile it is a plain buffer."""
    empty = [
        (m, name, one) for m in model.modules() for name, one in m.named_parameters(recurse=False) if not one.numel()
    ]
    orders = {module: list(module._parameters) for module, *_ in empty}
    for module, name, parameter in empty:
        del module._parameters[name]
        module.register_buffer(name, parameter.detach(), persistent=False)
    try:
        yield
    finally:
        for module, name, parameter in empty:
            delattr(module, name)
            module.register_parameter(name, parameter)
        for module, order in orders.items():
            module._parameters = {name: module._parameters[name] for name in order}


def graph_of(outputs: Any) -> set[Any]:
    """Returns the nodes that a backward pass would run."""
    waiting = [leaf.grad_fn for leaf in tree_leaves([outputs, logits_of(outputs)]) if isinstance(leaf, Tensor)]
    nodes = set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return nodes


def leaves_of(outputs: Any) -> set[Tensor]:
    """Returns the tensors that a backward pass would give a gradient."""
    return {node.variable for node in graph_of(outputs) if hasattr(node, "variable")}


def refuse_sparse(graph: set[Any]) -> None:
    for node in graph:
        if getattr(node, "_saved_sparse", False) or getattr(node, "_saved_sparse_grad", False):
            raise UserError(f"The model asks for sparse gradients, in {node.name()}. Pass sparse=False to that call.")


def is_reentrant(graph: set[Any]) -> bool:
    """Tells whether the graph has reentrant activation checkpointing, which hides parameters from DDP."""
    return any(type(node).__name__ == "CheckpointFunctionBackward" for node in graph)


def average_gradients(parameters: Sequence[nn.Parameter], processes: int) -> None:
    """Does what DDP does during the backward pass. A parameter that no process used keeps no gradient."""
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32, device=parameters[0].device)
    dist.all_reduce(used)
    for parameter, count in zip(parameters, used.tolist(), strict=True):
        if count:
            mean = (torch.zeros_like(parameter) if parameter.grad is None else parameter.grad).contiguous() / processes
            dist.all_reduce(mean)
            parameter.grad = torch.empty_like(parameter).copy_(mean)


def without_nans(losses: Sequence[Tensor], but: Sequence[Tensor] = ()) -> None:
    """Guards means of no terms, whose backward pass may divide their weight of 0 by 0. `but` are the sound ones."""

    def cleaned(gradients: tuple[Tensor | None, ...], _incoming: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if gradient is None else gradient.nan_to_num(0, 0, 0) for gradient in gradients)

    for node in graph_of(losses) - graph_of(but) if losses else ():
        if not hasattr(node, "variable"):
            node.register_hook(cleaned)


def squared_norm(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns the squared norm for the log. In fp32, it would be off in the fifth digit, by how a tensor is cut."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if device.type == "cpu":  # which makes a copy in float64
        gradients = [part for one in gradients for part in _in_parts(one)]
    norms = (
        torch._foreach_norm(list(gradients), 2, dtype) if gradients else [torch.zeros((), dtype=dtype, device=device)]
    )
    return torch.stack(norms).square().sum()


def _in_parts(tensor: Tensor) -> Sequence[Tensor]:
    return tensor.view(-1).split(_WIDENED_AT_A_TIME) if tensor.is_contiguous() else [tensor]


def finite_if_all_are(gradients: Sequence[Tensor], device: torch.device) -> Tensor:
    """Returns a number that stands in for the norm where only that matters. On a CPU, sums are several times faster."""
    if device.type == "cpu":
        return torch.tensor(sum(gradient.sum().item() for gradient in gradients), dtype=torch.float64)
    return torch.stack(torch._foreach_norm(list(gradients)) if gradients else [torch.zeros((), device=device)]).sum()
