"""The model of a run on text, built again from its weights and its base."""

import shutil
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.pretrained import Checkpoint, find_checkpoint
from trainer.checkpoint.sources import RETRY_SECONDS, Weights, read_weights
from trainer.config.data import DataConfig
from trainer.config.schema import ModelConfig
from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.models.placeholders import assign
from trainer.models.state import weights_sha256
from trainer.storage.cache import entry_folder, locked_cache
from trainer.text.checkpoints import describe
from trainer.text.encoding import token_limits
from trainer.text.models import LABEL_KINDS, built, stored_tensors, with_adapter
from trainer.text.preprocessing import Base, TextPreprocessing
from trainer.text.writing import merged, write_model
from trainer.utils import some_of
from trainer.utils.seeding import globals_restored

_HOST = torch.device("cpu")


def trained_model(weights: Weights, recorded: TextPreprocessing, device: torch.device = _HOST) -> Any:
    """Returns the model in fp32 and in eval mode, with its adapter if it has one. Its matrices are not read yet.

    A base in 4 bits is, and goes onto the `device`.
    """
    if not (recorded.files and weights.tensors):
        return with_trained(first_model(weights, recorded, device), weights)
    with globals_restored():
        return with_trained(
            built(recorded.encoder, None, weights.classes, Target(**weights.target or {}).kind)[0], weights
        )


def first_model(weights: Weights, recorded: TextPreprocessing, device: torch.device = _HOST) -> Any:
    """Returns the model that the run began with, in the same way."""
    if recorded.base is None:
        raise UserError(
            f"The run of {weights.origin} began with a model that was passed to fit, and keeps no copy of it."
        )
    kind, quantized_on = Target(**weights.target or {}).kind, device if recorded.quantize_base else None
    with globals_restored():
        model, new = built(recorded.encoder, recorded.checkpoint, weights.classes, kind, quantized_on=quantized_on)
        return with_adapter(model, recorded.lora, new, bool(weights.classes)) if recorded.lora.rank else model


@torch.no_grad()
def with_trained(model: Any, weights: Weights) -> Any:
    targets, offered = stored_tensors(model) if weights.tensors else {}, weights.tensors
    if misfits := [name for name, own in targets.items() if name not in offered or offered[name].shape != own.shape]:
        raise UserError(
            f"{weights.origin} has no fitting weights for {some_of(misfits)}. If its model was passed to fit, "
            "pass that to trainer.load too."
        )
    for name, tensor in targets.items():
        assign(tensor, offered[name])
    return model.eval()


def checkpoint_as_run(config: ModelConfig) -> Weights:
    """Describes a checkpoint as a run that has not changed it, so that the commands take either."""
    checkpoint = find_checkpoint(config.name, config.revision, True)
    description = describe(checkpoint, {})
    own, (most, piece) = description.config, token_limits(description, "auto")
    classifies = any(name.endswith("ForSequenceClassification") for name in own.architectures or ())
    base = Base(name=checkpoint.name, revision=checkpoint.revision, digest="")
    recorded = TextPreprocessing(
        kind="labels" if classifies else "language_model", base=base, max_tokens=most, piece_tokens=piece
    )
    if not classifies:
        return Weights(config.name, {}, preprocessing=recorded.model_dump(), modality="text")
    kind = (
        "regression"
        if own.num_labels == 1 and not own.problem_type
        else LABEL_KINDS.get(own.problem_type, "multiclass")
    )
    classes = [own.id2label[number] for number in range(own.num_labels)]
    return Weights(config.name, {}, classes, recorded.model_dump(), target={"kind": kind}, modality="text")


def run_as_checkpoint(location: str, config: DataConfig, retry_seconds: float = RETRY_SECONDS) -> Checkpoint:
    """Writes a run's model into the cache, with any adapter merged, so that another run can start from it."""
    weights = read_weights(location, retry_seconds)
    if weights.modality != "text" or not weights.preprocessing:
        raise UserError(
            f"model.weights={location} is not of a run on text. Name one, "
            "or give a checkpoint of transformers as model.name."
        )
    recorded = TextPreprocessing.of(weights.preprocessing, weights.origin)
    digest = weights_sha256(weights.tensors | {recorded.base.digest if recorded.base else "": torch.zeros(0)})
    with locked_cache(entry := entry_folder(config, "models", f"{digest} {recorded.template}")):
        if not (entry / "model").is_dir():
            shutil.rmtree(entry / "draft", ignore_errors=True)
            write_model(merged(trained_model(weights, recorded)), recorded, entry / "draft")
            (entry / "draft").rename(entry / "model")
    name = location if "://" in location else str(Path(location).expanduser().absolute())
    return Checkpoint(name, None, entry / "model", digest)


def reopened(base: Base) -> Checkpoint:
    """Finds a run's base again, and raises unless it is the very same."""
    try:
        found = (
            run_as_checkpoint(base.name, DataConfig())
            if base.is_run
            else find_checkpoint(base.name, base.revision, True)
        )
    except UserError as error:
        raise UserError(
            f"The run needs its base, {base.name}. If that has moved, set model.name to it. {error}"
        ) from None
    if base.digest and found.digest != base.digest:
        raise UserError(
            f"{base.name} has other weights or another config than the run started from. Set model.name to a copy of "
            f"the base as it was, whose digest is {base.digest[:16]}."
        )
    return found
