"""NetCDF classic, CDF-5 and NetCDF-4."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.formats.array_file import ArrayFile, Variable
from trainer.data.formats.limits import check_fits_memory
from trainer.data.formats.netcdf_header import check_length
from trainer.utils.extras import require


class NetcdfFile(ArrayFile):
    def open(self, path: Path) -> Any:
        require("Reading NetCDF", "netCDF4")
        import netCDF4

        return netCDF4.Dataset(path)

    def variables(self) -> list[Variable]:
        check_length(self.path)
        with self.opened() as dataset:
            return [Variable(self.path, name, shape, partial(_whole, self, name)) for name, shape in _walk(dataset)]

    def rows(self, name: str, rows: slice | int) -> np.ndarray:
        with self.opened() as dataset:
            return _values(dataset[name], rows)

    def axis_names(self, name: str) -> Sequence[str]:
        with self.opened() as dataset:
            return dataset[name].dimensions


def _walk(group: Any, prefix: str = "") -> Iterator[tuple[str, tuple[int, ...]]]:
    for name, variable in group.variables.items():
        # A coordinate, such as y(y), is not a label.
        if variable.dimensions != (name,) or name.lower() not in ("x", "y"):
            yield prefix + name, variable.shape
    for name, inner in group.groups.items():
        yield from _walk(inner, f"{prefix}{name}/")


def _whole(file: ArrayFile, name: str) -> np.ndarray:
    import netCDF4

    with file.opened() as dataset:
        variable = dataset[name]
        check_fits_memory(file.path, math.prod(variable.shape) * max(1, np.dtype(variable.dtype).itemsize))
        if variable.dtype == "S1" and variable.ndim == 2:
            variable.set_auto_chartostring(False)
            variable.set_auto_mask(False)
            return netCDF4.chartostring(variable[:])
        return _values(variable, slice(None))


def _values(variable: Any, rows: slice | int) -> np.ndarray:
    """With the file's scale and offset applied, and NaN for what is missing."""
    if variable.dtype == "S1":  # before CDF-5 there is no unsigned byte, so pixels get stored as characters
        variable.set_auto_chartostring(False)
        variable.set_auto_mask(False)
        return variable[rows].view(np.uint8)
    # Every value of a byte is a pixel, though 255 is also the type's fill value. So is 65535 in an unsigned short.
    declared = {"_FillValue", "missing_value"} & set(variable.ncattrs())
    scaled = {"scale_factor", "add_offset"} & set(variable.ncattrs())
    is_byte = np.dtype(variable.dtype).itemsize == 1
    variable.set_auto_mask(bool(declared and scaled) if is_byte else bool(declared) or variable.dtype != np.uint16)
    values = variable[rows]
    if np.ma.is_masked(values):
        return values.astype(np.result_type(values.dtype, np.float32)).filled(np.nan)
    return np.asarray(values)
