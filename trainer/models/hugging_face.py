"""What is particular to the models of transformers and peft. Neither is imported here: a user who has one has."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn


def _is_a(value: Any, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_peft(model: Any) -> bool:
    return _is_a(model, "peft.peft_model", "PeftModel")


def is_pretrained(model: Any) -> bool:
    return _is_a(model, "transformers.modeling_utils", "PreTrainedModel")


def unwrapped(model: nn.Module) -> Any:
    model = getattr(model, "_orig_mod", model)
    return model.get_base_model() if is_peft(model) else model  # type: ignore[operator]


def left_in_eval_mode(model: nn.Module) -> Iterator[nn.Module]:
    """Returns the parts that train and are in eval mode only because `from_pretrained` gives them so."""
    adapted = {unwrapped(part) for part in model.modules() if is_peft(part)}
    for part in model.modules():
        is_asleep = is_pretrained(part) and not part.training
        if is_asleep and (part in adapted or any(parameter.requires_grad for parameter in part.parameters())):
            yield from part.modules()


def named_arguments(model: nn.Module) -> set[str] | None:
    """Returns the arguments of `forward`, or None if it takes any. Those of transformers only pass settings on."""
    inner = unwrapped(model)
    arguments = inspect.signature(inner.forward).parameters.values()
    if any(argument.kind is argument.VAR_KEYWORD for argument in arguments) and not is_pretrained(inner):
        return None
    return {argument.name for argument in arguments}


def constant_arguments(model: nn.Module) -> dict[str, Any]:
    """A cache of keys and values only costs memory where nothing is generated."""
    caches = is_pretrained(unwrapped(model)) and "use_cache" in (named_arguments(model) or ())
    return {"use_cache": False} if caches else {}


def may_generate(model: nn.Module, has_own_metrics: bool) -> bool:
    """Tells whether an evaluation may call `generate`, whose number of passes differs between the processes."""
    can = any(callable(getattr(type(part), "generate", None)) for part in model.modules())
    return can and (has_own_metrics or not is_pretrained(unwrapped(model)))
