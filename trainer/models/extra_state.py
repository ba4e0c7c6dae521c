"""What modules keep beside their parameters and buffers, through `get_extra_state`."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainer.models.state import plain_name

SUFFIX = "_extra_state"


class ExtraState:
    """Holds the extra state of a model's modules, under the names that a state dict gives it."""

    def __init__(self, model: nn.Module) -> None:
        self._owners = {
            plain_name(f"{path}.{SUFFIX}".lstrip(".")): module
            for path, module in model.named_modules()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def __bool__(self) -> bool:
        return bool(self._owners)

    def state_dict(self) -> dict[str, Any]:
        return {name: module.get_extra_state() for name, module in self._owners.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, module in self._owners.items():
            if name in state:
                module.set_extra_state(state[name])
