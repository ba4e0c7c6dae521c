"""The image classifiers of transformers, by their name on the hub or their folder. No code of theirs is run."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.pretrained import Checkpoint, explaining, find_checkpoint
from trainer.config.keys import did_you_mean
from trainer.config.schema import ModelConfig
from trainer.errors import UserError
from trainer.utils import some_of
from trainer.utils.extras import require
from trainer.vision.models.defaults import WITHOUT_WEIGHTS, InputDefaults

# The run settles the first ones, and the last ones could name code to fetch.
_NOT_OF_THE_ARCHITECTURE = (
    *("id2label", "label2id", "num_labels", "problem_type", "transformers_version", "dtype", "torch_dtype"),
    *("auto_map", "attn_implementation", "experts_implementation", "quantization_config"),
)


def _checkpoint(config: ModelConfig) -> Checkpoint:
    found = find_checkpoint(config.name, config.revision, config.pretrained, WITHOUT_WEIGHTS)
    if not found.is_for_images:
        raise UserError(
            f"{config.name} is a {found.entries.get('model_type')} model, with which transformers does not classify "
            "images. Name another, or for text a recipe such as sft."
        )
    return found


def _architecture(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _architecture(value) if isinstance(value, dict) else value
        for name, value in entries.items()
        if name not in _NOT_OF_THE_ARCHITECTURE and not str(name).startswith("_")
    }


def pinned(config: ModelConfig) -> ModelConfig:
    """Returns the settings with the checkpoint's commit, and with its whole config as `args`."""
    found = _checkpoint(config)
    own = _architecture(found.entries)
    known = own.keys() | _transformers_config(own).to_dict().keys()
    for name in config.args.keys() - known:
        raise UserError(f"model.args has {name}, which the config of {config.name} lacks.{did_you_mean(name, known)}")
    return config.model_copy(update={"revision": found.revision, "args": own | config.args})


def _transformers_config(entries: dict[str, Any]) -> Any:
    require("A checkpoint of transformers", "transformers")
    import transformers

    with explaining("transformers cannot read the model's config", "Check model.args, and upgrade transformers."):
        return transformers.AutoConfig.for_model(**_architecture(entries))


def input_defaults(config: ModelConfig) -> InputDefaults:
    found = _checkpoint(config)
    import transformers

    from trainer.vision.models.processors import measured

    problem = f"transformers cannot read the image processor of {config.name}"
    with explaining(problem, "Save one into its folder with processor.save_pretrained."):
        known = measured(transformers.AutoImageProcessor.from_pretrained(found.folder, trust_remote_code=False))
        own = transformers.AutoConfig.from_pretrained(found.folder, trust_remote_code=False)
    if not config.pretrained:
        return InputDefaults(known.size)
    if not any("ForImageClassification" in name for name in own.architectures or ()):
        return known
    return replace(known, classes=own.num_labels, class_names=tuple(own.id2label[n] for n in range(own.num_labels)))


def build(config: ModelConfig, num_classes: int | None) -> nn.Module:
    if not num_classes:
        raise UserError(f"{config.name} needs the number of classes. Give the dataset a `classes` list.")
    own = _transformers_config((config if "model_type" in config.args else pinned(config)).args)
    own.num_labels = num_classes
    from transformers import AutoModelForImageClassification

    with explaining(f"transformers cannot build {config.name}", "Check model.args, and upgrade transformers."):
        if not config.pretrained:
            return AutoModelForImageClassification.from_config(own, dtype=torch.float32, trust_remote_code=False)
        model, loading = AutoModelForImageClassification.from_pretrained(
            _checkpoint(config).folder,
            config=own,
            dtype=torch.float32,
            trust_remote_code=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    new = [*loading["missing_keys"], *(name for name, *_ in loading["mismatched_keys"])]
    # A backbone that was trained without labels has no pooler, which belongs to the head.
    if lost := sorted(name for name in new if not any(part in name for part in ("classifier", "pooler", "num_batch"))):
        raise UserError(
            f"{config.name} has no fitting weights for {some_of(lost)}, which would start from nothing. "
            "Check model.args, or set model.pretrained=false."
        )
    return model.train()
