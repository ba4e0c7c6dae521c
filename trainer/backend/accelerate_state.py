"""Starting Accelerate, whose state is process-wide, for the time of one run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradientAccumulationPlugin

from trainer.backend.layout import Layout
from trainer.distributed.world import World
from trainer.errors import RunError

_ALREADY_IN_THE_CONFIG = ("ACCELERATE_USE_", "ACCELERATE_DEEPSPEED_", "ACCELERATE_GRADIENT_", "ACCELERATE_CONFIG_DS_")


@contextmanager
def own_accelerate_state(world: World, layout: Layout, compiles: bool) -> Iterator[None]:
    """Accelerate's state is process-wide. Clearing it lets one process run `fit` again with other settings."""

    def switch(variables: Mapping[str, str | None]) -> None:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        for key, value in variables.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value

    environment = _environment(world, layout, compiles)
    before = {key: os.environ.get(key) for key in environment}
    switch(environment)
    try:
        yield
    finally:
        switch(before)


def _environment(world: World, layout: Layout, compiles: bool) -> dict[str, str | None]:
    """Accelerate decides by these variables before it looks at its arguments."""
    # Both libraries take the local rank for the GPU's number.
    local_rank = world.local_rank if world.device.index is None else world.device.index
    place = {"RANK": world.rank, "WORLD_SIZE": world.processes, "LOCAL_RANK": local_rank}
    return {
        **{key: None if layout.strategy == "single" else str(value) for key, value in place.items()},
        **dict.fromkeys(key for key in os.environ if key.startswith(_ALREADY_IN_THE_CONFIG)),
        "ACCELERATE_USE_DEEPSPEED": None,
        **({"ACCELERATE_DYNAMO_BACKEND": None} if compiles else {}),
        "ACCELERATE_TORCH_DEVICE": str(world.device),
        "OMP_NUM_THREADS": str(torch.get_num_threads()),
        "LOCAL_WORLD_SIZE": os.environ.get("LOCAL_WORLD_SIZE"),
        "MASTER_PORT": os.environ.get("MASTER_PORT"),
        "MASTER_ADDR": os.environ.get("MASTER_ADDR", "127.0.0.1"),  # never called: the processes have met
    }


def checked_accelerator(expected: str, world: World, accumulation_steps: int, **settings: Any) -> Accelerator:
    """A wrong combination of settings makes Accelerate run something else without a word."""
    accumulation = GradientAccumulationPlugin(num_steps=accumulation_steps)
    accelerator = Accelerator(gradient_accumulation_plugin=accumulation, **settings)
    got = accelerator.distributed_type.value, accelerator.num_processes, accelerator.device.type
    if got != (wanted := (expected, world.processes, world.device.type)):
        raise RunError(f"Accelerate started as {got}, not as {wanted}. Check the ACCELERATE_* variables.")
    return accelerator
