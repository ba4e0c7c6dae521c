"""Exported files, loaded in their own runtimes."""

import json
import logging
import os
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

import torch
from torch import Tensor

from trainer.checkpoint.migrate import migrate_preprocessing
from trainer.data.splits.holdout import SplitRecord
from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.utils import first_line
from trainer.utils.extras import require

# ONNX Runtime would report to Microsoft as it is imported, before any call could stop it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

SUFFIXES = {".onnx": "onnx", ".pt2": "pt2"}
EXPORT_VERSION = 2
PT2_METADATA = "portable-trainer.json"


@dataclass(frozen=True)
class Exported:
    run: Callable[[Tensor], Tensor]  # on the CPU
    classes: list[str]
    preprocessing: Any
    split: SplitRecord | None
    target: Target
    modality: str


def format_of(path: Path) -> str | None:
    """Returns the file's format, by its content where the name does not tell."""
    if path.suffix.lower() in SUFFIXES or not path.is_file():
        return SUFFIXES.get(path.suffix.lower())
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(b"PK"):
        return "pt2" if _pt2_metadata(path) else None
    return "onnx" if start.startswith(b"\x08") and start[8:] != b"{" else None


def metadata_for(
    classes: list[str],
    preprocessing: Mapping[str, Any],
    int8: bool,
    split: SplitRecord | None,
    target: Target,
    modality: str,
) -> dict[str, str]:
    described: dict[str, Any] = {"classes": classes, "preprocessing": preprocessing, "int8": int8}
    described |= {"target": target.model_dump(), "modality": modality}
    described |= {"format_version": EXPORT_VERSION, "holdout": split.model_dump() if split else None}
    return {"producer": "portable-trainer"} | {key: json.dumps(value) for key, value in described.items()}


def open_export(path: Path, kind: str) -> Exported:
    if not path.is_file():
        raise UserError(f"{path} does not exist. Write it with: trainer export RUN --out {path}")
    try:
        run, metadata = (_open_onnx if kind == "onnx" else _open_pt2)(path)
        if metadata.get("producer") != "portable-trainer":
            raise UserError(f"{path} names no classes and preprocessing. Write it with `trainer export`.")
        if "takes_tensors" in metadata:
            raise UserError(
                f"{path} takes the tensors of a task.factory. Run it with ONNX Runtime or torch.export.load."
            )
        if (version := int(metadata["format_version"])) > EXPORT_VERSION:
            raise UserError(f"{path} has the newer format version {version}. Upgrade portable-trainer.")
        classes, preprocessing, held = (json.loads(metadata[key]) for key in ("classes", "preprocessing", "holdout"))
        split, target = SplitRecord(**held) if held else None, Target(**json.loads(metadata.get("target", "{}")))
        modality = json.loads(metadata.get("modality", '"images"'))
        return Exported(run, list(map(str, classes)), migrate_preprocessing(preprocessing), split, target, modality)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # each runtime has errors of its own
        raise UserError(f"{path} is damaged, or not {kind} ({first_line(error)}). Export it again.") from None


def onnx_session(path: Path, optimized_copy: Path | None = None) -> Any:
    require("Running an ONNX file", "onnxruntime")
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # for a process that had imported it before
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    # Idle threads would otherwise keep the cores from the image decoding between two batches.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.optimized_model_filepath = str(optimized_copy or "")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _open_onnx(path: Path) -> tuple[Callable[[Tensor], Tensor], Mapping[str, str]]:
    session = onnx_session(path)
    name = session.get_inputs()[0].name

    def run(images: Tensor) -> Tensor:
        return torch.from_numpy(session.run(None, {name: images.contiguous().numpy()})[0])

    return run, session.get_modelmeta().custom_metadata_map


def _pt2_metadata(path: Path) -> dict[str, str]:
    try:
        with ZipFile(path) as archive:
            names = [name for name in archive.namelist() if name.endswith(f"/extra/{PT2_METADATA}")]
            return json.loads(archive.read(names[0])) if names else {}
    except BadZipFile:
        if path.suffix.lower() in SUFFIXES:
            raise
        return {}


def _open_pt2(path: Path) -> tuple[Callable[[Tensor], Tensor], Mapping[str, str]]:
    if not (metadata := _pt2_metadata(path)):
        return torch.nn.Identity(), metadata
    if json.loads(metadata["int8"]):
        load_torchao()
    with warnings.catch_warnings(), path.open("rb") as file:
        warnings.simplefilter("ignore")
        module = torch.export.load(file).module()
    return lambda images: module(images.contiguous()), metadata


def load_torchao() -> None:
    """It registers the quantized operators, and reports on GPU kernels that are of no use here."""
    require("An int8 .pt2 file", "torchao")
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        import torchao.quantization.pt2e.quantize_pt2e  # noqa: F401
    except ImportError as error:
        raise UserError(
            f"An int8 .pt2 file needs torchao, which does not load with torch {torch.__version__}: {error}. "
            "Upgrade torch to 2.11 or later, or use ONNX."
        ) from None
    finally:
        logging.disable(before)


def is_export(path: Path) -> bool:
    with suppress(BadZipFile, ValueError):
        if is_zipfile(path):
            return _pt2_metadata(path).get("producer") == "portable-trainer"
        require(f"Telling whether {path} is an earlier export", "onnx")
        import onnx
        from google.protobuf.message import DecodeError

        with suppress(DecodeError):
            properties = onnx.load(path, "protobuf", load_external_data=False).metadata_props
            return any((item.key, item.value) == ("producer", "portable-trainer") for item in properties)
    return False
