"""How a batch is passed to a model, in which mode, and in which precision."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import is_dataclass
from typing import Any, TypeAlias

import torch
from torch import nn

from trainer.models.casting import computing_types
from trainer.models.hugging_face import left_in_eval_mode
from trainer.utils import some_of

# Calls the model on some inputs, as whoever holds it must: in a precision, a memory format and a wrapper.
Forward: TypeAlias = Callable[[Any], Any]


def call_model(model: nn.Module, inputs: Any, channels_last: bool) -> Any:
    """A tuple or list is passed as arguments, and a dict as keyword arguments."""
    if isinstance(inputs, torch.Tensor):
        if inputs.ndim == 4:
            inputs = inputs.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        return model(inputs)
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


class TrainingModes:
    """Remembers the parts that the user put into eval mode, such as a frozen backbone, and keeps them there."""

    def __init__(self, model: nn.Module, woken: Iterable[nn.Module] | None = None) -> None:
        """`woken` are the parts in eval mode that train all the same. By default, those are transformers' models."""
        self._model = model
        self._given = {module: module.training for module in model.modules()}
        self._woken = {
            inner for part in (left_in_eval_mode(model) if woken is None else woken) for inner in part.modules()
        }

    def train(self) -> None:
        self._model.train()
        # A model that came wholly in eval mode was merely last used for inference.
        if self._given[self._model]:
            for module, training in self._given.items():
                module.training = module.training and (training or module in self._woken)

    def restore(self) -> None:
        for module, training in self._given.items():
            module.training = training


def autocast(device: torch.device, precision: str) -> torch.autocast:
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return torch.autocast(device.type, dtype, enabled=dtype is not None)


def frozen_precision(model: nn.Module) -> str:
    """Returns the precision of a frozen base in 16 bits, which needs autocast to meet the fp32 parts."""
    types = computing_types(model)
    return "bf16" if torch.bfloat16 in types else "fp16" if torch.float16 in types else "fp32"


def loss_of(outputs: Any) -> torch.Tensor | None:
    """Finds a model's own loss: a number, its `loss`, the sum of a dict of numbers, or the first of a tuple."""
    if isinstance(outputs, Mapping):
        if outputs.get("loss") is None and outputs and all(map(_is_one_number, outputs.values())):
            return torch.stack([part.reshape(()) for part in outputs.values()]).sum()
        named = outputs.get("loss")
    elif (named := getattr(outputs, "loss", None)) is None:
        first = outputs[0] if isinstance(outputs, tuple | list) and outputs else outputs
        return first if isinstance(first, torch.Tensor) and first.ndim == 0 else None
    return named.mean() if isinstance(named, torch.Tensor) else None


def _is_one_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape in ((), (1,))


def described(value: Any, depth: int = 2) -> str:
    """Describes a value's types and shapes, for a message."""
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if depth and isinstance(value, Mapping):
        return "{" + some_of(f"{key}: {described(item, depth - 1)}" for key, item in value.items()) + "}"
    if depth and isinstance(value, tuple | list):
        return f"({some_of((described(item, depth - 1) for item in value), 3)})"
    return "None" if value is None else f"a {type(value).__name__}"


def logits_of(outputs: Any) -> Any:
    """Finds a model's scores: its `logits` attribute or key, or else the first of its outputs."""
    if isinstance(outputs, torch.Tensor | torch.fx.Proxy):
        return outputs
    fields = vars(outputs) if is_dataclass(outputs) and not isinstance(outputs, Mapping) else outputs
    if (named := fields.get("logits") if isinstance(fields, Mapping) else getattr(outputs, "logits", None)) is None:
        parts = list(fields.values()) if isinstance(fields, Mapping) else fields
        if not (isinstance(parts, tuple | list) and parts):
            return outputs
        named = parts[0]
    logits = logits_of(named)
    return logits.float() if getattr(logits, "dtype", None) in (torch.bfloat16, torch.float16) else logits
