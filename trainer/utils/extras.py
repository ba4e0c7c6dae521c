"""Checks for the packages that only some runs need, which are installed as extras."""

from functools import cache
from importlib.util import find_spec

from trainer.errors import MissingExtraError

EXTRAS = {
    "datasets": ("datasets", "pyarrow"),
    "export": ("onnx", "onnxruntime", "onnxscript", "torchao"),
    "nasbench": ("google_crc32c",),
    "plots": ("matplotlib",),
    "qlora": ("bitsandbytes",),
    "science": ("h5py", "imagecodecs", "netCDF4", "tifffile"),
    "sweep": ("optuna",),
    "text": ("transformers", "peft", "datasets", "pyarrow"),
}


@cache
def require(purpose: str, *modules: str) -> None:
    """Raises with the install command if one of `modules` is missing. `purpose` is the subject of the message."""
    for module in modules:
        if find_spec(module) is None:
            extra = next(name for name, members in EXTRAS.items() if module in members)
            raise MissingExtraError(
                f'{purpose} needs {module}, which is not installed. Run: pip install "portable-trainer[{extra}]"'
            )
