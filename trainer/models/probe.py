"""One small forward pass before training: it finds a misfit early, and shows which fast settings suit the model."""

import inspect
import math
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves

from trainer.errors import UserError, is_out_of_memory
from trainer.models.calling import Forward, TrainingModes, autocast, call_model, described, frozen_precision
from trainer.models.head import LAYERS
from trainer.models.hugging_face import unwrapped
from trainer.models.placeholders import is_deferred
from trainer.models.traceless import leaving_no_trace
from trainer.models.weightless import Weightless
from trainer.utils.trees import moved

PROBE_SAMPLES = 2
_LEAST_SAFE_CHANNELS = 8


@dataclass(frozen=True)
class ModelProbe:
    outputs: Any
    # Both for one sample, in linear and convolution layers.
    multiply_adds: int
    activations: int
    suits_channels_last: bool
    called: list[nn.Module]  # those layers, in order
    input_shape: list[int] | None  # of one sample, if it is one tensor
    flat_norms: list[nn.Module]  # BatchNorm layers that see one value a channel and sample, and cannot train on one


@dataclass(frozen=True)
class Trial:
    """A model's work on one small batch, which the probes run before training."""

    model: nn.Module
    inputs: Any
    passes: Callable[[Forward], Any] | None = None  # a task's use of the model. By default it gets the inputs once

    def run(
        self,
        *watchers: AbstractContextManager[Any],
        channels_last: bool = False,
        grad: bool = False,
        training: bool = False,
    ) -> Any:
        """Returns the outputs on the host. They are computed within some hooks or modes. The model stays as it was."""
        model = self.model
        device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))

        def forward(inputs: Any) -> Any:
            return call_model(model, moved(inputs, device), channels_last)

        with ExitStack() as stack, torch.set_grad_enabled(grad):
            if is_deferred(model):
                stack.enter_context(Weightless())
            stack.enter_context(leaving_no_trace(model))
            stack.callback((modes := TrainingModes(model)).restore)
            modes.train() if training else model.eval()
            if (precision := frozen_precision(model)) != "fp32":
                stack.enter_context(autocast(device, precision))
            for watcher in watchers:
                stack.enter_context(watcher)
            outputs = self.passes(forward) if self.passes else forward(self.inputs)
            return outputs if device.type == "cpu" else moved(outputs, torch.device("cpu"))


def shape_of(inputs: Any) -> tuple[int, ...] | None:
    """Returns the shape of one sample, if a batch's inputs are one tensor."""
    return tuple(inputs.shape[1:]) if isinstance(inputs, Tensor) else None


def versions_of(tensors: Any) -> list[int]:
    """Returns the tensors' versions, which count their changes in place."""
    return [leaf._version for leaf in tree_leaves(tensors) if isinstance(leaf, Tensor)]


def probe_model(trial: Trial, channels_last: bool | str, keys: str | None = None) -> ModelProbe:
    """The trial has PROBE_SAMPLES samples. `keys` are the settings to name if it fails."""
    model, inputs = trial.model, trial.inputs
    convolves = (
        isinstance(inputs, Tensor) and inputs.ndim == 4 and any(isinstance(m, nn.Conv2d) for m in model.modules())
    )
    if channels_last is not False and (unsafe := _unsafe_in_channels_last(model, inputs)):
        if channels_last is True:
            raise UserError(
                f"On this CPU, PyTorch corrupts memory when it trains {unsafe} in channels_last: it is a strided 1x1 "
                f"convolution of under {_LEAST_SAFE_CHANNELS} channels. Set backend.channels_last=auto."
            )
        convolves = False
    formats = [channels_last is True] if channels_last != "auto" else [True, False] if convolves else [False]
    for attempt in formats:
        try:
            return _measure(trial, attempt)
        except (RuntimeError, AssertionError, TypeError, ValueError, IndexError, AttributeError) as error:
            # `view` fails on channels_last, so the plain format is next.
            if is_out_of_memory(error):
                raise
            failure = error
    shapes = f"of shape {list(inputs.shape)}" if isinstance(inputs, Tensor) else described(inputs)
    own = [frame for frame in traceback.extract_tb(failure.__traceback__) if _is_the_users(frame)][-1]
    place = "" if own.name == "call_model" else f" (in {own.name}, {own.filename}:{own.lineno})"
    if not isinstance(inputs, Tensor):
        keys = keys or f"that a batch has what forward{inspect.signature(unwrapped(model).forward)!s:.200} takes"
    keys = keys or (
        "backend.channels_last" if channels_last is True else "data.image_size, data.channels and model.args"
    )
    raise UserError(f"The model fails on inputs {shapes}{place}: {failure}\nCheck {keys}.") from failure


def _is_the_users(frame: traceback.FrameSummary) -> bool:
    return "/torch/" not in frame.filename and frame.name != "__torch_dispatch__"


def _unsafe_in_channels_last(model: nn.Module, inputs: Any) -> str | None:
    """oneDNN's AVX2 kernel for the weights' gradient writes past its buffer (seen in torch 2.14)."""
    placed = inputs if isinstance(inputs, Tensor) else next(model.parameters(), torch.empty(0))
    if torch.backends.cpu.get_cpu_capability() != "AVX2" or not placed.is_cpu:
        return None
    for name, layer in model.named_modules():
        is_strided_1x1 = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.stride != (1, 1)
        if is_strided_1x1 and layer.in_channels < _LEAST_SAFE_CHANNELS:
            return name
    return None


def _size_of(outputs: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(outputs) if isinstance(leaf, Tensor))


def _measure(trial: Trial, channels_last: bool) -> ModelProbe:
    model, inputs = trial.model, trial.inputs
    calls: list[tuple[Any, int]] = []  # a layer, and the size of its output
    layers = [module for module in model.modules() if isinstance(module, LAYERS)]
    hooks = [layer.register_forward_hook(lambda m, _, out: calls.append((m, _size_of(out)))) for layer in layers]
    flat: list[nn.Module] = []

    def note_if_flat(norm: Any, given: tuple[Tensor, ...]) -> None:
        if given and given[0].numel() == PROBE_SAMPLES * norm.num_features:
            flat.append(norm)

    hooks += [m.register_forward_pre_hook(note_if_flat) for m in model.modules() if isinstance(m, _BatchNorm)]
    outputs = trial.run(*hooks, channels_last=channels_last)
    multiply_adds = sum(size * math.prod(layer.weight.shape[1:]) for layer, size in calls) // PROBE_SAMPLES
    activations = sum(size for _, size in calls) // PROBE_SAMPLES
    shape = list(inputs.shape[1:]) if isinstance(inputs, Tensor) else None
    return ModelProbe(outputs, multiply_adds, activations, channels_last, [layer for layer, _ in calls], shape, flat)
