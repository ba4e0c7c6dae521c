"""Unpickling that can build containers, numbers, text and arrays of numbers, and nothing else.

NumPy's own constructors are not on the list: given an object type and raw bytes, they would read those as pointers.
"""

import io
import pickle
import re
from typing import Any

import numpy as np

from trainer.data.labels.parsing import as_text
from trainer.utils import first_line


class _Type:
    def __init__(self, code: str | bytes, *_flags: Any) -> None:
        self._code, self._byte_order = as_text(code), "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._byte_order = as_text(state[1])

    def dtype(self) -> np.dtype:
        if not re.fullmatch(r"[<>|=][uif][1248]", code := self._byte_order + self._code):
            raise ValueError(f"it holds an array of type {code}")
        return np.dtype(code)


class _Array:
    def __init__(self, *_how_numpy_would_start_it: Any) -> None:
        self._values = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, kind, column_major, raw = state
        self._values = _from_buffer(raw, kind, shape, "F" if column_major else "C")

    def __array__(self, *_arguments: Any, **_options: Any) -> np.ndarray:
        return self._values


def _from_buffer(raw: bytes, kind: _Type, shape: tuple[int, ...], order: Any, *_axes: Any) -> np.ndarray:
    return np.frombuffer(raw, _Type.dtype(kind)).reshape(shape, order=order)


def _array_from_buffer(*arguments: Any) -> _Array:
    array = _Array()
    array._values = _from_buffer(*arguments)
    return array


_ALLOWED: dict[tuple[str, str], Any] = {
    ("numpy", "ndarray"): _Array,
    ("numpy", "dtype"): _Type,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda kind, raw: _from_buffer(raw, kind, (), "C").item(),
    ("numpy.core.numeric", "_frombuffer"): _array_from_buffer,
    ("_codecs", "encode"): lambda text, _encoding: str.encode(text, "latin1"),  # how protocol 2 spells bytes
}


# The unpickler written in Python, because the one in C sizes a table by any number that the file gives it.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (allowed := _ALLOWED.get((module.replace("numpy._core", "numpy.core"), name))) is None:
            raise ValueError(f"it asks for {module}.{name}, which is not allowed because it could run code")
        # A new function each time, so that a file cannot set attributes on the classes themselves.
        return lambda *arguments: allowed(*arguments)

    def _load_bytearray(self) -> None:
        length = int.from_bytes(self.read(8), "little")  # type: ignore[attr-defined]
        self.append(bytearray(self.read(length)))  # type: ignore[attr-defined]

    # Python's own would allocate the declared length before it reads.
    dispatch = pickle._Unpickler.dispatch | {pickle.BYTEARRAY8[0]: _load_bytearray}  # type: ignore[assignment]


def load_plain(content: bytes) -> Any:
    """Arrays come back as objects that `np.asarray` takes. Raises ValueError."""
    try:
        return _Unpickler(io.BytesIO(content), encoding="bytes").load()
    except EOFError:
        raise ValueError("it is cut short") from None
    except Exception as error:  # other bytes make an unpickler fail in every way
        raise ValueError(first_line(error)) from None
