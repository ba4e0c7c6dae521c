"""The state of the user's scheduler and callbacks, and the model's extra state, each as one tensor of bytes."""

import base64
import io
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trainer.errors import UserError

EXTRA_STATE = "model's extra state"


def encode_states(objects: Mapping[str, Any]) -> dict[str, Tensor]:
    states = {}
    for name, owner in objects.items():
        stream, state = io.BytesIO(), owner.state_dict()
        try:
            torch.save(state, stream)
            states[name] = torch.frombuffer(bytearray(stream.getvalue()), dtype=torch.uint8)
            decode_state(states[name])
        except (pickle.PickleError, AttributeError, TypeError):
            raise UserError(
                f"The state_dict() of the {name} holds more than a checkpoint can. Keep to tensors, Python's own "
                "numbers, text, lists and dicts."
            ) from None
    return states


def decode_state(stored: Tensor) -> Any:
    """It builds plain data alone, and so runs no code from the file."""
    return torch.load(io.BytesIO(stored.numpy().tobytes()), map_location="cpu", weights_only=True)


def extra_state_as_text(owner: Any) -> str:
    """Encodes it for the metadata of a weights file."""
    return base64.b64encode(encode_states({EXTRA_STATE: owner})[EXTRA_STATE].numpy().tobytes()).decode()


def extra_state_from_text(text: str) -> Any:
    return decode_state(torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8))
