"""A language model's head and its loss in one, a few positions at a time, so that the scores are never all held."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trainer.models.casting import computing_type
from trainer.models.placeholders import is_placeholder
from trainer.tasks.named_metrics import IGNORED
from trainer.utils.patching import replaced

_SCORES_AT_A_TIME, _SCORES_AT_A_TIME_ON_A_GPU = 1 << 25, 1 << 27
_WIDENED_AT_A_TIME, _IN_THE_CACHE = 1 << 21, 1 << 19


class Scaling(NamedTuple):
    """What some models do to their head's scores."""

    factor: float = 1.0
    cap: float | None = None


@contextmanager
def fused_head(model: Any, places: Tensor, labels: Tensor, is_uniform: bool) -> Iterator[None]:
    """Within this, the model's logits are two columns: each label's log-probability, and whether it is the likeliest.

    The head is still called as a module, which is when sharded weights are gathered. `is_uniform` promises that the
    loss weighs all labels alike, which spares a trained head a second pass.
    """
    head, config = model.get_output_embeddings(), model.config
    factor = getattr(model, "logit_scale", 1.0) / getattr(config, "logits_scaling", 1.0)
    scaling = Scaling(factor, getattr(config, "final_logit_softcapping", None))

    @torch.compiler.disable
    def forward(hidden: Tensor) -> Tensor:
        own = hidden.flatten(0, -2).index_select(0, places).to(computing_type(hidden.device))
        return _LogProbabilities.apply(
            own, head.weight, head.bias, labels, scaling, is_uniform, torch.is_grad_enabled()
        )

    with ExitStack() as stack:
        stack.enter_context(replaced(head, "forward", forward))
        for owner, name, neutral in (
            (model, "logit_scale", 1.0),
            (config, "logits_scaling", 1.0),
            (config, "final_logit_softcapping", None),
        ):
            if getattr(owner, name, neutral) != neutral:
                stack.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, neutral)
        yield


def can_fuse(model: Any) -> bool:
    head = model.get_output_embeddings()
    return isinstance(head, nn.Linear) and type(head).__module__.startswith(("torch.", "trainer."))


class _LogProbabilities(torch.autograd.Function):
    """The gradient of the inputs is made while the scores are at hand, and is only scaled in the backward pass."""

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        scaling: Scaling,
        is_uniform: bool,
        records: bool,
    ) -> Tensor:
        wanted = [records and one for one in context.needs_input_grad[:3]]
        context.scaling, context.trains = scaling, (wanted[1] or wanted[2]) and not is_placeholder(weight)
        found, to_hidden, context.to_head = _pass(
            hidden, weight, bias, labels, scaling, wanted[0], context.trains and is_uniform
        )
        again = (hidden, weight, bias, labels) if context.trains and not is_uniform else ()
        context.save_for_backward(to_hidden, *again)
        return found

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (to_hidden, *again), weights = context.saved_tensors, gradient[:, :1]
        if again:
            to_head = _pass(again[0], again[1], again[2], again[3], context.scaling, False, True, weights)[2]
        else:
            to_head = [one if one is None else one.mul_(weights[0, 0]) for one in context.to_head]
        del context.to_head
        return None if to_hidden is None else to_hidden * weights, *to_head, None, None, None, None


def _pass(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    scaling: Scaling,
    for_hidden: bool,
    for_head: bool,
    weights: Tensor | None = None,
) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
    """Returns the two columns, and the log-probabilities' gradients for `hidden` and for the weight and bias."""
    rows = max(64, (_SCORES_AT_A_TIME if hidden.is_cpu else _SCORES_AT_A_TIME_ON_A_GPU) // len(weight))
    found, to_hidden = (
        hidden.new_empty(len(hidden), 2, dtype=torch.float32),
        torch.empty_like(hidden) if for_hidden else None,
    )
    to_head = [
        torch.zeros_like(one, dtype=torch.float32) if for_head and one is not None else None for one in (weight, bias)
    ]
    with torch.autocast(hidden.device.type, enabled=False):
        # A head in bf16 that computes in fp32 is widened in blocks, as a whole copy would be the largest tensor.
        # The stand-in for a weight without values gives other scores in blocks, and takes no memory whole.
        is_widened = weight.itemsize < hidden.itemsize and not is_placeholder(weight)
        blocks = (
            weight.split(max(1, _WIDENED_AT_A_TIME // weight.shape[1])) if is_widened else [weight.to(hidden.dtype)]
        )
        room = hidden.new_empty(min(rows, len(hidden)), len(weight))
        for part in (slice(start, start + rows) for start in range(0, len(hidden), rows)):
            own, wanted, counts = hidden[part], labels[part, None].clamp(min=0), labels[part, None] != IGNORED
            scores = room[: len(own)]
            pieces = list(zip(scores.split(len(blocks[0]), 1), blocks, strict=True))
            for piece, block in pieces:
                torch.mm(own, block.to(own.dtype).T, out=piece)
            found[part] = _into_slopes(scores, wanted, bias, scaling, for_hidden or for_head) * counts
            factors = counts * -scaling.factor if weights is None else counts * -scaling.factor * weights[part]
            if to_hidden is not None:
                to_hidden[part] = sum(piece @ block.to(own.dtype) for piece, block in pieces) * factors
            if to_head[0] is not None:
                _add_product(to_head[0], scores.T, (own * factors).to(hidden.dtype))
            if to_head[1] is not None:
                to_head[1].add_((scores * factors).sum(0))
    return found, to_hidden, to_head


def _into_slopes(scores: Tensor, labels: Tensor, bias: Tensor | None, scaling: Scaling, is_needed: bool) -> Tensor:
    """Returns the two columns. If that `is_needed`, it overwrites the scores with their gradient's negative."""
    rows = max(4 * torch.get_num_threads(), _IN_THE_CACHE // scores.shape[1]) if scores.is_cpu else len(scores)
    found = []
    for place, wanted in zip(scores.split(rows), labels.split(rows), strict=True):
        own = place.float()
        own = own if bias is None else own.add_(bias)
        own = own if scaling.factor == 1 else own.mul_(scaling.factor)
        bent = own.div_(scaling.cap).tanh_() if scaling.cap else None
        own = own if bent is None else bent * (scaling.cap or 1)
        logs = torch.log_softmax(own, 1, out=own if own.is_cpu else None)
        chosen = logs.gather(1, wanted)
        found.append(torch.cat([chosen, (chosen >= logs.amax(1, keepdim=True)).float()], 1))
        if is_needed:
            slope = logs.exp_().scatter_(1, wanted, chosen.expm1())
            place.copy_(slope if bent is None else slope.mul_(1 - bent.square_()))
    return torch.cat(found)


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    # A CPU widens all of a product before it adds it, so it takes blocks that stay in the cache.
    rows = max(1, _IN_THE_CACHE // total.shape[1]) if total.is_cpu else len(total)
    for block, own in zip(total.split(rows), left.split(rows), strict=True):
        block.add_(own @ right)
