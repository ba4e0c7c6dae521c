"""The model of a run on text, built again from its weights and its base, and written as a checkpoint."""

import shutil
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.sources import RETRY_SECONDS, Weights, read_weights
from trainer.config.data import DataConfig
from trainer.config.schema import ModelConfig
from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.models.hugging_face import is_peft
from trainer.models.state import weights_sha256
from trainer.storage.cache import entry_folder, locked_cache
from trainer.text.checkpoints import Checkpoint, explaining, find_checkpoint
from trainer.text.encoding import token_limits
from trainer.text.models import LABEL_KINDS, built, stored_tensors, with_adapter
from trainer.text.preprocessing import Base, TextPreprocessing
from trainer.utils import some_of
from trainer.utils.seeding import globals_restored


def trained_model(weights: Weights, recorded: TextPreprocessing) -> Any:
    """Returns the model in fp32 and in eval mode, with its adapter if it has one."""
    from transformers.initialization import no_init_weights

    if not (recorded.files and weights.tensors):
        return with_trained(first_model(weights, recorded), weights)
    with no_init_weights(), globals_restored():
        model = built(recorded.encoder, None, weights.classes, Target(**weights.target or {}).kind)[0]
    model.tie_weights()
    return with_trained(model, weights)


def first_model(weights: Weights, recorded: TextPreprocessing) -> Any:
    """Returns the model that the run began with."""
    if recorded.base is None:
        raise UserError(
            f"The run of {weights.origin} began with a model that was passed to fit, and keeps no copy of it."
        )
    with globals_restored():
        model, new = built(recorded.encoder, recorded.checkpoint, weights.classes, Target(**weights.target or {}).kind)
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
        tensor.copy_(offered[name])
    return model.eval()


def checkpoint_as_run(config: ModelConfig) -> Weights:
    """Describes a checkpoint as a run that has not changed it, so that the commands take either."""
    checkpoint = find_checkpoint(config.name, config.revision, True)
    description = checkpoint.describe({})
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


def merged(model: Any) -> Any:
    return model.merge_and_unload() if is_peft(model) else model


def write_checkpoint(model: Any, recorded: TextPreprocessing, folder: Path) -> None:
    """Writes a model, or its adapter, with the tokenizer and the template that it was trained with."""
    import transformers

    with explaining(f"Cannot write {folder}", "Check that the disk has room."):
        if is_peft(model):
            assert recorded.base
            settings = model.peft_config["default"]
            settings.base_model_name_or_path, settings.revision = recorded.base.name, recorded.base.revision
            model.save_pretrained(folder, save_embedding_layers=False)
            if not model.can_generate() or recorded.args:  # the base's own config has other classes or sizes
                model.get_base_model().config.save_pretrained(folder / "base")
            (folder / "README.md").unlink(missing_ok=True)  # a form with nothing filled in
        else:
            # A save refuses settings for sampling without do_sample, which published checkpoints have.
            generation = model.generation_config if model.can_generate() else None
            model.generation_config = generation and transformers.GenerationConfig()
            model.save_pretrained(folder)
            model.generation_config = generation
        recorded.description.tokenizer.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")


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
            write_checkpoint(merged(trained_model(weights, recorded)), recorded, entry / "draft")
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
