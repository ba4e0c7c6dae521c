"""Simulated int8, as a change to the model. `export/` makes the real thing of it."""

from trainer.quantize.ranges import RANGES, grid
from trainer.quantize.settings import quantizing_settings
from trainer.quantize.simulate import exposing_observed, simulate_int8

__all__ = ["RANGES", "exposing_observed", "grid", "quantizing_settings", "simulate_int8"]
