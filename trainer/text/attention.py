"""Attention within each document of a packed sequence, as an implementation that transformers can be given.

The documents travel to each layer in the place of its mask. So a layer that is computed again in the backward pass has
them, and one with a sliding window gets its size.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.data import to_device
from trainer.errors import is_out_of_memory
from trainer.models.cheap_activations import joined
from trainer.text.packing import Document
from trainer.utils import first_line, log

_NAME = "within_documents"
_documents: ContextVar[Sequence[tuple[int, ...]]] = ContextVar("documents")
_varlen_agrees: dict[tuple[Any, ...], bool] = {}  # by the kind of attention


@cache
def implementation() -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _as_a_mask)
    return _NAME


@contextmanager
def within(documents: Sequence[tuple[int, ...]]) -> Iterator[None]:
    token = _documents.set(documents)
    try:
        yield
    finally:
        _documents.reset(token)


def _as_a_mask(local_size: int | None = None, **_rest: Any) -> Tensor:
    return torch.tensor([[[(local_size or 0, *one) for one in _documents.get()]]], device="cpu")


@torch.compiler.disable
def _attention(
    _module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    """Takes 1 x heads x tokens x width, and gives 1 x tokens x heads x width."""
    rows = attention_mask[0, 0].tolist()
    documents, window, scale = [Document(*one[1:]) for one in rows], rows[0][0], settings.get("scaling")
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (one.to(torch.get_autocast_dtype(query.device.type)) for one in (query, key, value))
    arguments = query, key, value, documents, window, scale
    # Its backward pass adds up in any order.
    can = query.is_cuda and query.itemsize == 2 and not torch.are_deterministic_algorithms_enabled()
    if can and not settings.get("softcap") and _agrees(query, key, value, window, scale):
        return _in_one_kernel(*arguments), None
    return _one_by_one(*arguments, settings.get("softcap")), None


def _one_by_one(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    documents: list[Document],
    window: int,
    scale: float | None,
    cap: float | None = None,
) -> Tensor:
    # One split has one backward pass. Each slice would have its own, over the whole sequence.
    lengths, outputs = [one.length for one in documents], []
    keys, values = (_whole_rows(one, documents, 2) for one in (key, value))
    for own, known, said, document in zip(query.split(lengths, 2), keys, values, documents, strict=True):
        shared, mask = document.shared, None
        if shared > own.shape[2] or cap or 0 < window < known.shape[2]:
            mask = torch.ones(own.shape[2], known.shape[2], dtype=torch.bool, device=own.device).tril(shared)
            mask = mask.triu(shared - window + 1) if window else mask
        elif shared:  # idle queries cost less than a mask, which would be kept, and computed in full
            own = joined([own.new_zeros(()).expand(*own.shape[:2], shared, own.shape[3]), own], 2)
        groups = own.shape[1] // known.shape[1]
        if groups > 1 and (cap or not own.is_cpu):  # on CUDA, few kernels take grouped heads
            known, said = known.repeat_interleave(groups, 1), said.repeat_interleave(groups, 1)
        if cap and mask is not None:
            scores = (own @ known.mT * ((scale or own.shape[3] ** -0.5) / cap)).tanh() * cap
            output = scores.masked_fill(~mask, -torch.inf).softmax(3, dtype=torch.float32).to(said.dtype) @ said
        else:
            grouped = own.shape[1] != known.shape[1]
            output = functional.scaled_dot_product_attention(
                own, known, said, mask, is_causal=mask is None, scale=scale, enable_gqa=grouped
            )
        outputs.append((output[:, :, shared:] if mask is None and shared else output).transpose(1, 2))
    return joined(outputs, 1)


def _whole_rows(packed: Tensor, documents: list[Document], axis: int) -> list[Tensor]:
    """Returns each row's part of a packed sequence, with the start that it shares with another."""
    rows = list(packed.split([one.length for one in documents], axis))
    for at, one in enumerate(documents):
        if one.shared:
            rows[at] = joined([rows[one.earlier].narrow(axis, 0, one.shared), rows[at]], axis)
    return rows


def _in_one_kernel(
    query: Tensor, key: Tensor, value: Tensor, documents: list[Document], window: int, scale: float | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    def on_device(values: Any) -> Tensor:
        return to_device(torch.as_tensor(values, dtype=torch.int32), query.device)

    query, key, value = (one[0].transpose(0, 1) for one in (query, key, value))
    asked, known = [one.length for one in documents], [one.length + one.shared for one in documents]
    if asked != known:
        rows = on_device(torch.cat(_whole_rows(torch.arange(sum(asked)), documents, 0)))
        key, value = key.index_select(0, rows), value.index_select(0, rows)
    edges = (on_device([0, *accumulate(lengths)]) for lengths in (asked, known))
    settings: dict[str, Any] = {
        "scale": scale,
        "window_size": (window - 1, 0),
        "enable_gqa": query.shape[1] != key.shape[1],
    }
    output: Any = varlen_attn(query, key, value, next(edges), next(edges), max(asked), max(known), **settings)
    return output[None]


@torch.no_grad()
def _agrees(query: Tensor, key: Tensor, value: Tensor, window: int, scale: float | None) -> bool:
    """Tries the kernel once for each kind of attention, as it differs between versions of PyTorch and between GPUs."""
    kind = query.shape[1::2], key.shape[1::2], value.shape[3], query.dtype, window
    if kind not in _varlen_agrees:
        trial, generator = [Document(9), Document(5, 0, 6), Document(10)], torch.Generator().manual_seed(0)
        made_up = [
            torch.randn(1, one.shape[1], 24, one.shape[3], generator=generator).to(one) for one in (query, key, value)
        ]
        arguments: Any = *made_up, trial, min(window, 4), scale
        try:
            cause = (
                ""
                if torch.allclose(_in_one_kernel(*arguments), _one_by_one(*arguments), 0.05, 0.05)
                else "it gives other values"
            )
        except (ImportError, TypeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            cause = first_line(error)
        if cause:
            log.info(
                f"Attention is computed one row at a time, because PyTorch's varlen kernel is of no use here: {cause}."
            )
        _varlen_agrees[kind] = not cause
    return _varlen_agrees[kind]
