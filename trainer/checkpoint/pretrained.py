"""A checkpoint of transformers as a folder on this machine: finding it, fetching it and naming it."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import cached_property
from logging import ERROR, getLogger
from pathlib import Path
from typing import Any

import torch
import xxhash

from trainer.checkpoint.tensor_files import open_file
from trainer.errors import TrainerError, UserError, is_out_of_memory
from trainer.utils.extras import require

_DESCRIPTION = ("*config.json", "*token*.json", "vocab.*", "merges.txt", "*.model", "*.jinja")
_SUBFOLDERS = ["*/*.json", "*/*.safetensors", "*/*.bin", "*/*.model", "*/*.txt"]  # which hold other formats
_WEIGHTS = (
    ("model*.safetensors", "model.safetensors.index.json"),
    ("pytorch_model*.bin", "pytorch_model.bin.index.json"),
)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # by which it is found again
    revision: str | None  # its commit, if it is from the hub
    folder: Path
    known_digest: str | None = None

    @property
    def weights(self) -> list[Path]:
        """Chooses among the folder's files as transformers does."""
        for pattern, index in _WEIGHTS:
            if (single := self.folder / pattern.replace("*", "")).is_file():
                return [single]
            if (self.folder / index).is_file():
                with explaining(f"{self.folder / index} is damaged", "Fetch it again."):
                    return [
                        self.folder / name
                        for name in sorted(set(json.loads((self.folder / index).read_bytes())["weight_map"].values()))
                    ]
        return []

    @property
    def entries(self) -> dict[str, Any]:
        """Returns what its config.json holds."""
        with explaining(f"The config.json of {self.name} is damaged", "Fetch it again."):
            return dict(json.loads((self.folder / "config.json").read_bytes()))

    @property
    def is_for_images(self) -> bool:
        """Tells whether transformers can classify images with it."""
        from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

        return self.entries.get("model_type") in MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES

    @property
    def stored_type(self) -> torch.dtype | None:
        """Returns the type of its matrices, if they have one. Its config may claim another."""
        files = [path for path in self.weights if path.suffix == ".safetensors"]
        types = {one.dtype for path in files for one in open_file(path)[0].values() if one.ndim > 1}
        return types.pop() if len(types) == 1 else None

    @cached_property
    def digest(self) -> str:
        """Returns the XXH3-128 of its config and its files of weights, which costs no more than reading them."""
        return self.known_digest or _digest([self.folder / "config.json", *self.weights])

    @property
    def config_digest(self) -> str:
        return _digest([self.folder / "config.json"])


def _digest(files: list[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in files:
        with explaining(f"Cannot read {path}", "Fetch it again."), path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


def find_checkpoint(name: str, revision: str | None, with_weights: bool, otherwise: str = "") -> Checkpoint:
    """Takes a folder or a name on the hub, and fetches only what is needed. `otherwise` is advice if that fails."""
    require("A checkpoint of transformers", "transformers")
    if (path := Path(name).expanduser()).is_dir():
        if revision:
            raise UserError(f"model.revision is for a name on the hub, and {name} is a folder. Remove it.")
        found = Checkpoint(str(path.absolute()), None, path)
    elif re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name, re.ASCII) and not (path.parent.name and path.parent.is_dir()):
        found = _from_the_hub(name, revision, with_weights, otherwise)
    else:
        raise UserError(
            f"There is no folder {name}. Set model.name to a checkpoint's folder, or to its name on the hub."
        )
    if not (found.folder / "config.json").is_file():
        is_adapter = (found.folder / "adapter_config.json").is_file()
        fix = (
            "It is an adapter: merge it into its base first."
            if is_adapter
            else "For a run's folder, set model.weights."
        )
        raise UserError(f"{name} has no config.json, and so is no checkpoint of transformers. {fix}")
    if with_weights and not found.weights:
        raise UserError(f"{name} has no weights. To start from its config alone, set model.pretrained=false.")
    return found


def _from_the_hub(name: str, revision: str | None, with_weights: bool, otherwise: str) -> Checkpoint:
    from huggingface_hub import snapshot_download

    def fetched(patterns: tuple[str, ...], revision: str | None) -> Checkpoint:
        folder = Path(
            snapshot_download(name, revision=revision, allow_patterns=list(patterns), ignore_patterns=_SUBFOLDERS)
        )
        return Checkpoint(name, folder.name, folder)

    problem = f"{name} is no folder here, and Hugging Face cannot give it"
    with explaining(problem, f"Check model.name, model.revision, the network and HF_TOKEN. {otherwise}".strip()):
        found = fetched(_DESCRIPTION, revision)
        for patterns in _WEIGHTS if with_weights else ():
            if fetched(patterns, found.revision).weights:
                break
    return found


@contextmanager
def explaining(problem: str, advice: str = "Check the checkpoint's files, and upgrade transformers.") -> Iterator[None]:
    """Spans calls of transformers, which then print nothing, and fail with one message."""
    from transformers.utils import logging

    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    getLogger("torch.utils._pytree").setLevel(ERROR)  # it complains of torchao, which transformers imports
    logging.disable_progress_bar()
    try:
        with redirect_stdout(sys.stderr):  # saving imports DeepSpeed, which prints where the results go
            yield
    except Exception as error:  # the hub's client, safetensors and each model have their own
        if isinstance(error, TrainerError) or is_out_of_memory(error):
            raise
        raise UserError(f"{problem}: {' '.join(str(error).split())[:400].rstrip('.')}. {advice}") from None
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
