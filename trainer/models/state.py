"""A model's tensors under the plain module's own names."""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from trainer.models.placeholders import values_of


def plain_name(name: str) -> str:
    """Returns the name without the level that torch.compile adds."""
    return name.replace("_orig_mod.", "")


def parameters_by_name(model: nn.Module) -> dict[str, nn.Parameter]:
    """A tied parameter appears once, under its first name."""
    return {plain_name(name): parameter for name, parameter in model.named_parameters()}


def buffer_places(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """Returns the owner and attribute of each buffer that is state, as a module may assign a new tensor to it."""
    return {
        plain_name(f"{path}.{name}".lstrip(".")): (module, name)
        for path, module in model.named_modules()
        for name, _ in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def own_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer once."""
    return parameters_by_name(model) | {name: getattr(*place) for name, place in buffer_places(model).items()}


def state_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the tensors of the state dict, which has every name of a tied parameter."""
    state = model.state_dict(keep_vars=True)
    return {plain_name(name): value for name, value in state.items() if isinstance(value, Tensor)}


def bytes_of(tensor: Tensor) -> memoryview:
    return values_of(tensor).detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def weights_sha256(tensors: Mapping[str, Tensor]) -> str:
    """Hashes each tensor's name and then its bytes, in the order of the names."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(bytes_of(tensors[name]))
    return digest.hexdigest()
