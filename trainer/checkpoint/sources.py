"""Reading weights from a run, a checkpoint, a safetensors file or a PyTorch state dict."""

import io
import json
import pickle
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeAlias, get_args

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from trainer.checkpoint.format import EMA, MODEL, OBJECTS, DamagedError, Manifest, RunRecord
from trainer.checkpoint.migrate import migrate_preprocessing
from trainer.checkpoint.objects import EXTRA_STATE, decode_state, extra_state_from_text
from trainer.checkpoint.ownership import CHECKPOINTS, EMA_WEIGHTS, MANIFEST, RECORD, SUMMARY, WEIGHTS
from trainer.checkpoint.run_folder import WEIGHTS_FORMAT_VERSION, RunFolder
from trainer.checkpoint.store import CheckpointStore, folder_of, path_of, read_checked
from trainer.checkpoint.tensor_files import header_of, open_file
from trainer.config import Config
from trainer.errors import UserError
from trainer.models.extra_state import SUFFIX
from trainer.models.state import weights_sha256
from trainer.storage import Store, open_store

Choice: TypeAlias = Literal["last", "best", "ema"]

RETRY_SECONDS = Config().run.retry_seconds
_LEFT_IN_THE_FILE = ("text",)  # the modalities whose models are built without storage, and read as they are needed
_WRAPPING_KEYS = ("state_dict", "model_state_dict", "model")


@dataclass(frozen=True)
class Weights:
    origin: str
    tensors: dict[str, Tensor]
    classes: list[str] | None = None
    preprocessing: dict[str, Any] | None = None
    model: dict[str, Any] | None = None  # the config section that built it
    split: dict[str, Any] | None = None  # which samples they were trained on
    input_shape: list[int] | None = None
    target: dict[str, Any] | None = None
    is_ema: bool = False  # and from a checkpoint, which holds the plain average
    record: RunRecord | None = None  # a file on its own has none
    modality: str = "images"
    extra_state: dict[str, Any] = field(default_factory=dict)  # what the modules' get_extra_state gave


def read_weights(
    location: str, retry_seconds: float, key: str | None = "model.weights", choice: Choice = "last"
) -> Weights:
    """`location` may also be RUN/best. `key` is the setting that named it, and None if it is for inference."""
    if choice not in get_args(Choice):
        raise UserError(f"There are no {choice!r} weights. Ask for last, best or ema.")
    parent, slash, name = location.rstrip("/").rpartition("/")
    around, inside = (open_store(place, retry_seconds) for place in (parent or slash or ".", location))
    try:
        if MANIFEST in (entries := inside.entries()):
            return _from_checkpoint(around, name, choice == "ema")
        if entries:
            return _from_run(inside, choice, key is None)
        if around.read(name, 1) is not None:
            if choice != "last":
                raise UserError(f"{location} holds one set of weights. For the {choice} ones, name the run's folder.")
            return _with_record(_from_file(around, name, location), around if name in (WEIGHTS, EMA_WEIGHTS) else None)
        if name == "best" and {CHECKPOINTS, WEIGHTS} & set(around.entries()):
            return _from_run(around, "best", key is None)
    except DamagedError as error:
        raise UserError(f"{key or 'The run'} is damaged: {error}. Name another checkpoint.") from None
    if key:
        raise UserError(f"{key}={location} does not exist. Name a run, a checkpoint, or a .safetensors or .pt file.")
    raise UserError(
        f"{location} does not exist. Name a run's folder, a checkpoint, a .safetensors, .onnx or .pt2 file, or a "
        "pretrained model such as timm/resnet18.a1_in1k."
    )


def _from_run(store: Store, choice: Choice, for_inference: bool) -> Weights:
    entries, file = store.entries(), EMA_WEIGHTS if choice == "ema" else WEIGHTS
    if folds := (folder := RunFolder(store)).fold_names():
        raise UserError(
            f"{store.location} holds {len(folds)} folds, and its {SUMMARY} their out-of-fold scores. "
            f"Name one, such as {folder.fold_location(folds[0])}."
        )
    # While a finished run is being made longer, its checkpoints are newer than its files.
    newest = None if choice != "best" and {SUMMARY, file} <= set(entries) else CheckpointStore(store).newest_whole()
    if newest and choice == "best":
        if (best := newest.best) is None:
            raise UserError(f"{store.location} has no best checkpoint: it kept no score. Use its last weights.")
        return _from_checkpoint(store, folder_of(best.step), for_inference and best.metric.startswith("val_ema/"))
    if newest:
        return _from_checkpoint(store, folder_of(newest.progress.step), choice == "ema")
    if choice != "best" and store.read(file, 1) is not None:
        return _with_record(_from_file(store, file, store.locate(file)), store)
    if WEIGHTS in entries:
        raise UserError(f"{store.location} has no {choice} weights. Use its last ones.")
    raise UserError(f"{store.location} has no {WEIGHTS} and no checkpoint. Name a run that has saved one.")


def _with_record(weights: Weights, run: Store | None) -> Weights:
    with suppress(DamagedError):  # the file is whole without it
        if run and RECORD in run.entries():
            record = RunRecord.read(run, RECORD)
            return replace(weights, record=record, split=weights.split or record.split)
    return weights


def _from_checkpoint(store: Store, folder: str, ema: bool) -> Weights:
    manifest, tensors = Manifest.read(store, f"{folder}/{MANIFEST}"), {}
    for section in (MODEL, EMA) if ema else (MODEL,):  # the EMA holds what trains; the rest is the model's own
        if not (files := [file for file in manifest.files if file.section == section]):
            raise UserError(f"{store.locate(folder)} has no ema weights: the run had no ema.decay. Use its last ones.")
        for file in files:
            content = read_checked(store, folder, file)
            is_left = store.local_path and manifest.run.config["data.modality"] in _LEFT_IN_THE_FILE
            tensors.update(open_file(Path(store.locate(path_of(folder, file))))[0] if is_left else load(content))
    run = manifest.run
    model = {key.removeprefix("model."): value for key, value in run.config.items() if key.startswith("model.")}
    described = run.classes, run.preprocessing, model, run.split, run.input_shape, run.target
    extra_state: dict[str, Any] = {}
    for objects in (load(read_checked(store, folder, file)) for file in manifest.files if file.section == OBJECTS):
        extra_state |= decode_state(objects[EXTRA_STATE]) if EXTRA_STATE in objects else {}
    return Weights(store.locate(folder), tensors, *described, ema, run, run.config["data.modality"], extra_state)


def _from_file(store: Store, name: str, origin: str) -> Weights:
    if origin.lower().endswith((".onnx", ".pt2")):
        raise UserError(f"{origin} is an export, which is for inference alone. Name the run that it came from.")
    start = store.read(name, 9) or b""
    if start[8:] != b"{" or start.startswith(b"PK"):  # safetensors: a length, then JSON
        return _from_state_dict(store.read(name) or b"", origin)
    try:
        metadata = header_of(partial(store.read, name))[1]
        is_left = store.local_path and json.loads(metadata.get("modality", '""')) in _LEFT_IN_THE_FILE
        tensors = open_file(Path(store.locate(name)))[0] if is_left else load(store.read(name) or b"")
    except (SafetensorError, ValueError) as error:
        raise UserError(f"{origin} is cut short or damaged ({error}). Fetch it again.") from None
    if metadata.get("producer") != "portable-trainer":
        return Weights(origin, tensors)
    try:
        if (version := int(metadata["format_version"])) > WEIGHTS_FORMAT_VERSION:
            raise UserError(f"{origin} has the newer format version {version}. Upgrade portable-trainer.")
        if (version > 1 or "sha256" in metadata) and metadata["sha256"] != weights_sha256(tensors):
            raise ValueError
        described = ("classes", "preprocessing", "model", "split", "input_shape", "target")
        facts = {key: json.loads(metadata[key]) for key in (*described, "modality", "extra_state") if key in metadata}
        facts["preprocessing"] = migrate_preprocessing(facts.get("preprocessing"))
        facts["extra_state"] = extra_state_from_text(text) if (text := facts.get("extra_state")) else {}
        return Weights(origin, tensors, **facts)
    except (KeyError, ValueError, pickle.UnpicklingError):
        raise UserError(f"{origin} does not match its checksum. Fetch it again, or name a checkpoint.") from None


def _from_state_dict(content: bytes, origin: str) -> Weights:
    remedy = "Write it with torch.save(model.state_dict(), path), or as safetensors."
    try:
        state = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(f"{origin} is not a file of plain tensors, and loading more could run code. {remedy}") from None
    except Exception as error:  # the unpickler fails in many ways on other bytes
        raise UserError(
            f"{origin} is cut short, or is not a file of weights ({type(error).__name__}). {remedy}"
        ) from None
    while isinstance(state, Mapping) and (
        key := next((k for k in _WRAPPING_KEYS if isinstance(state.get(k), Mapping)), None)
    ):
        state = state[key]
    tensors = {str(k): v for k, v in state.items() if isinstance(v, Tensor)} if isinstance(state, Mapping) else {}
    if not tensors:
        raise UserError(f"{origin} holds no state dict. {remedy}")
    return Weights(origin, tensors, extra_state={str(k): v for k, v in state.items() if str(k).endswith(SUFFIX)})
