"""Loading weights into a model."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter

from trainer.checkpoint.sources import Weights
from trainer.errors import UserError
from trainer.models.extra_state import SUFFIX, ExtraState
from trainer.models.head import find_head
from trainer.models.placeholders import values_of
from trainer.models.spectral_norm import fitted_vectors
from trainer.models.state import own_tensors, plain_name, state_tensors
from trainer.quantize import RANGES
from trainer.utils import log, some_of


@torch.no_grad()
def apply_weights(model: nn.Module, weights: Weights, classes: list[str] | None, called: Sequence[nn.Module]) -> None:
    """Loads what fits by name and shape, and says what did not. `called` are the layers of a forward pass."""
    targets = state_tensors(model)
    offered = _unwrapped(weights.tensors, targets)
    load_extra_state(model, weights)
    if f"{RANGES}.low" not in targets.keys() & offered.keys():  # between float and int8, the ranges are no loss
        targets, offered = ({k: v for k, v in part.items() if not k.startswith(RANGES)} for part in (targets, offered))
    layers = find_head(model, called, len(classes)) if classes else []
    head = [
        plain_name(name)
        for path, layer in model.named_modules()
        if layer in layers
        for name, _ in layer.named_parameters(path, recurse=False)
    ]
    # A head of the right size is still the wrong one if its rows stand for other classes.
    renamed = weights.classes is not None and weights.classes != classes
    resized = any(name in offered and offered[name].shape[:1] != targets[name].shape[:1] for name in head)
    new_head = head if renamed or resized else []
    shared = [name for name in targets if name in offered and name not in new_head]
    loaded = [name for name in shared if offered[name].shape == targets[name].shape]
    if not any(isinstance(targets[name], nn.Parameter) for name in loaded):
        raise UserError(
            f"No weight of {weights.origin} fits the model. It has {some_of(offered, 3)}; the model has "
            f"{some_of(targets, 3)}. Check model.name and model.args."
        )
    for name in loaded:
        targets[name].copy_(values_of(offered[name]))

    log.info(f"Loaded {len(loaded)} of the model's {len(targets)} tensors from {weights.origin}.")
    if new_head:
        log.info(f"The classes differ, so the head is new: {some_of(new_head)}.")
    filled = {id(targets[name]) for name in loaded}  # a tied parameter needs only one of its names
    misfits = {
        "have another shape, and start afresh": [
            f"{name} {list(offered[name].shape)} -> {list(targets[name].shape)}"
            for name in shared
            if name not in loaded
        ],
        "are not in the file, and start afresh": [
            name for name, tensor in targets.items() if name not in (*offered, *new_head) and id(tensor) not in filled
        ],
        "of the file are not in the model": [name for name in offered if name not in targets],
    }
    for reason, names in misfits.items():
        if names:
            log.warning(f"These weights {reason}: {some_of(names, 10)}.")


@torch.no_grad()
def load_exactly(model: nn.Module, weights: Weights) -> None:
    """Loads every weight or raises, since a model that is not trained further is of no use with a part missing."""
    targets = own_tensors(model)
    offered = _unwrapped(weights.tensors, targets)
    for name, tensor in targets.items():
        if isinstance(tensor, UninitializedParameter | UninitializedBuffer) and name in offered:  # of a lazy module
            tensor.materialize(tuple(offered[name].shape))
    if weights.is_ema:
        offered |= fitted_vectors(model, offered)
    if misfits := [name for name, t in targets.items() if name not in offered or offered[name].shape != t.shape]:
        raise UserError(
            f"{weights.origin} has no fitting weights for {some_of(misfits)}. Check the model's name and args."
        )
    if surplus := _of_a_larger_model(model, offered):
        raise UserError(
            f"{weights.origin} also has weights for {some_of(surplus)}, which the model lacks, so it is another "
            "model's. Check the model's name and args."
        )
    for name, tensor in targets.items():
        tensor.copy_(values_of(offered[name]))
    load_extra_state(model, weights)


def _of_a_larger_model(model: nn.Module, offered: Mapping[str, Tensor]) -> list[str]:
    """Finds further layers within the model's own parts, as a ResNet-34 has all of a ResNet-18's names.

    Whole parts beside the model's, such as an auxiliary head or a loss, leave its outputs as they were.
    """
    known = {plain_name(name) for name in (*model.state_dict(), *dict(model.named_buffers()))}
    parts = {name.partition(".")[0] for name in known}
    return [
        name
        for name, tensor in offered.items()
        if name not in known
        and name.endswith((".weight", ".bias"))
        and tensor.is_floating_point()
        and ((part := name.partition(".")[0]) in parts or part.isdigit())
    ]


def load_extra_state(model: nn.Module, weights: Weights) -> None:
    if extra := ExtraState(model):
        as_tensors = {name: value for name, value in weights.tensors.items() if name.endswith(SUFFIX)}
        extra.load_state_dict(_unwrapped(as_tensors | weights.extra_state, extra.state_dict()))


def _unwrapped(tensors: dict[str, Any], targets: Mapping[str, Any]) -> dict[str, Any]:
    """Takes off the prefixes of torch.compile, DDP and Lightning, where that makes more names match."""
    plain = {plain_name(name): value for name, value in tensors.items()}
    options = [
        {name.removeprefix(prefix): value for name, value in plain.items()} for prefix in ("", "module.", "model.")
    ]
    return max(options, key=lambda option: len(option.keys() & targets.keys()))
