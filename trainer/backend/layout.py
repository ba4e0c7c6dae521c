"""How a run is laid out on its backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from trainer.models.blocks import Block


@dataclass(frozen=True)
class Layout:
    """The backend's settings, with nothing left on auto."""

    strategy: str = "single"
    precision: str = "fp32"
    channels_last: bool = False
    units: tuple[str, ...] = ()  # the modules that FSDP gathers apart
    blocks: tuple[Block, ...] = ()  # those that activation checkpointing runs again
    repeated: tuple[str, ...] = ()  # those that are compiled in place of the whole model
    evaluates_whole: bool = False  # with all of a sharded model's weights gathered
    woken: tuple[str, ...] = ()  # the modules that came in eval mode, and train all the same
    whole_modules: tuple[str, ...] = ()  # those that use other parameters in each micro-batch
    gathering: tuple[str, ...] = ()  # those whose call gathers weights, if the processes must agree on their order
    calls: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # that order, in each phase
    flops: float | None = None  # a training pass's, for each input value, if the device's peak is known
