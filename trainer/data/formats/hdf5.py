"""HDF5, with the samples and the labels in one file or in a pair."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.formats.array_file import ArrayFile, Variable
from trainer.data.formats.limits import check_fits_memory
from trainer.data.formats.netcdf import NetcdfFile
from trainer.utils.extras import require


class _Hdf5File(ArrayFile):
    def open(self, path: Path) -> Any:
        require("Reading HDF5", "h5py")
        import h5py

        return h5py.File(path, "r")

    def variables(self) -> list[Variable]:
        found = []

        def visit(name: str, item: Any) -> None:
            if getattr(item, "shape", None) is not None:
                found.append(Variable(self.path, name, item.shape, partial(self._whole, name)))

        with self.opened() as file:
            file.visititems(visit)
        return found

    def _whole(self, name: str) -> np.ndarray:
        with self.opened() as file:
            check_fits_memory(self.path, file[name].nbytes)
            return np.asarray(file[name][()])

    def rows(self, name: str, rows: slice | int) -> np.ndarray:
        with self.opened() as file:
            return file[name][rows]

    def axis_names(self, name: str) -> Sequence[str]:
        with self.opened() as file:
            return [axis.label for axis in file[name].dims]

    def is_netcdf(self) -> bool:
        """Its scales and missing values then have a meaning that h5py does not know."""
        with self.opened() as file:
            return "_NCProperties" in file.attrs


def hdf5_file(path: Path) -> ArrayFile:
    return NetcdfFile(path) if (file := _Hdf5File(path)).is_netcdf() else file
