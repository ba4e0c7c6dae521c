"""Simulated int8, as a change to the model. `export/` makes the real thing of it."""

from trainer.quantize.ranges import RANGES, grid
from trainer.quantize.settings import settled_for_quantizing
from trainer.quantize.simulate import exposing_observed, simulate_int8

__all__ = ["RANGES", "exposing_observed", "grid", "settled_for_quantizing", "simulate_int8"]
