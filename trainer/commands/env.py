"""`trainer env`: what this machine and installation can run."""

from collections.abc import Mapping
from typing import Any

import torch

from trainer.backend.environment import describe
from trainer.distributed.device import best_device


def environment() -> dict[str, dict[str, Any]]:
    return describe(torch.device(best_device()), try_deepspeed=True)


def environment_as_text(facts: Mapping[str, Mapping[str, Any]]) -> str:
    def shown(value: Any) -> str:
        return ", ".join(value) or "none" if isinstance(value, list) else "none" if value is None else str(value)

    width = max(len(key) for section in facts.values() for key in section)
    return "\n".join(
        line
        for title, section in facts.items()
        for line in (title, *(f"  {key:<{width}}  {shown(value)}" for key, value in section.items()))
    )
