"""What is particular to the models of transformers and peft. Neither is imported here: a user who has one has."""

import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_peft(model: Any) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def is_pretrained(model: Any) -> bool:
    return _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def unwrapped(model: nn.Module) -> Any:
    while hasattr(model, "_orig_mod"):
        model = model._orig_mod  # type: ignore[assignment]
    return model.get_base_model() if is_peft(model) else model  # type: ignore[operator]


def left_in_eval_mode(model: nn.Module) -> Iterator[nn.Module]:
    """Yields the parts that may be in eval mode only because `from_pretrained` gives them so, and are not frozen."""
    adapted = {unwrapped(part) for part in model.modules() if is_peft(part)}
    for part in model.modules():
        is_asleep = is_pretrained(part) and not part.training
        if is_asleep and (part in adapted or any(parameter.requires_grad for parameter in part.parameters())):
            yield part


def named_arguments(model: nn.Module) -> set[str] | None:
    """Returns the arguments of `forward`, or None if it takes any. Those of transformers only pass settings on."""
    inner = unwrapped(model)
    arguments = inspect.signature(inner.forward).parameters.values()
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments) and not is_pretrained(inner):
        return None
    return {argument.name for argument in arguments}


def pretrained_parts(model: nn.Module) -> list[Any]:
    return list(filter(is_pretrained, model.modules()))


@contextmanager
def without_cache(parts: Iterable[Any]) -> Iterator[None]:
    """A cache of keys and values costs memory, and with one the documents of a packed row see each other.

    `generate` goes by its own config, and so still has one.
    """
    caching = [part.config for part in parts if getattr(part.config, "use_cache", False)]
    for config in caching:
        config.use_cache = False
    try:
        yield
    finally:
        for config in caching:
            config.use_cache = True


def is_packed(inputs: Any) -> bool:
    """Tells whether the positions start again within a row."""
    positions = inputs.get("position_ids") if isinstance(inputs, Mapping) else None
    if not (isinstance(positions, Tensor) and positions.ndim == 2):
        return False
    restarts, mask = positions.diff() < 0, inputs.get("attention_mask")
    if isinstance(mask, Tensor) and mask.shape == positions.shape:
        restarts &= (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return bool(restarts.any())


def hides_packing(inputs: Any) -> bool:
    """Given a mask, transformers ignores that rows are packed. One that only marks their ends does nothing else."""
    mask = inputs.get("attention_mask") if is_packed(inputs) else None
    return isinstance(mask, Tensor) and mask.ndim == 2 and bool((mask.long().diff() <= 0).all() and mask.max() == 1)


def may_generate(model: nn.Module, has_own_metrics: bool) -> bool:
    """Tells whether an evaluation may call `generate`, whose number of passes differs between the processes."""
    can = any(callable(getattr(type(part), "generate", None)) for part in model.modules())
    return can and (has_own_metrics or not is_pretrained(unwrapped(model)))
