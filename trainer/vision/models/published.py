"""Pretrained models as their makers evaluate them, with their classes."""

from collections import Counter

from trainer.checkpoint.sources import Weights
from trainer.config.data import DataConfig
from trainer.config.schema import ModelConfig
from trainer.errors import UserError
from trainer.models.state import state_tensors
from trainer.storage.cache import cache_folder
from trainer.utils import some_of
from trainer.utils.seeding import globals_restored
from trainer.vision.models import transformers_models
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.models.registry import build_model, input_defaults, is_of_transformers

_SUBSETS = {1000: "imagenet-1k", 11821: "imagenet-12k", 21841: "imagenet-22k"}


def is_published(name: str) -> bool:
    if name.startswith("timm/") or "/" in name or "." in name:
        return name.startswith("timm/")
    from trainer.vision.models import torchvision_models

    return name in torchvision_models.names()


def published(config: ModelConfig) -> tuple[Weights, dict[str, int]]:
    """Returns a pretrained model as its makers evaluate it, and the other names that data sets give its classes."""
    config = config.model_copy(update={"pretrained": True})
    if is_of_transformers(config):
        config = transformers_models.pinned(config)
    known = input_defaults(config)
    if not (known.statistics and known.classes):
        raise UserError(f"{config.name} has no published classifier. Fine-tune it first: trainer train finetune")
    if config.stem or config.args.get("num_classes", known.classes) != known.classes:
        raise UserError(
            f"With model.stem or another num_classes, a part of {config.name} would not be the published one. "
            "Remove the key, or fine-tune it first: trainer train finetune"
        )
    preprocessing = known.preprocessing()
    shape = preprocessing["channels"], *known.shape
    with globals_restored():
        model = build_model(config, known.classes, shape, cache_folder(DataConfig()))
    classes, aliases = published_classes(known)
    tensors = {name: tensor.detach() for name, tensor in state_tensors(model).items()}
    return Weights(config.name, tensors, classes, preprocessing, config.model_dump(mode="json")), aliases


def pretrained_outputs(config: ModelConfig, classes: list[str]) -> list[int]:
    """Returns the published head's output for each of these classes, which are as many as it has."""
    names, aliases = published_classes(input_defaults(config))
    if not aliases:  # nothing is known of them but their number
        return list(range(len(classes)))
    numbers = aliases | {name: number for number, name in enumerate(names)}
    if unknown := [name for name in classes if name not in numbers]:
        raise UserError(
            f"The pretrained {config.name} scores {some_of(names, 3)}, and the data has {some_of(unknown)}. "
            "Name the classes alike, or ImageNet's by their synsets, or fine-tune it on this data first."
        )
    return [numbers[name] for name in classes]


def check_pretrained_head(config: ModelConfig, classes: list[str] | None) -> None:
    known, wanted = input_defaults(config).classes, len(classes or ())
    if config.args.get("num_classes", wanted) != known:
        raise UserError(
            f"The pretrained {config.name} scores {known} classes and the data has others, so its head "
            "would be random. Fine-tune it first, or use `trainer eval`, which matches ImageNet's classes by name."
        )
    if classes and pretrained_outputs(config, classes) != list(range(wanted)):
        raise UserError(
            f"The data has the classes of {config.name} in another order. Use `trainer eval`, which matches "
            "them by name."
        )


def published_classes(known: InputDefaults) -> tuple[list[str], dict[str, int]]:
    """Returns the names of a head's classes, and each class's number by all the names that are known for it."""
    count, own = known.classes or 0, list(known.class_names)
    if own and not (count == 1000 and own[0].startswith("tench")):  # as ImageNet's begin
        return own, {name: index for index, name in enumerate(own)}
    numbers = {str(index): index for index in range(count)}
    if count not in _SUBSETS:
        return list(numbers), {}
    from timm.data import ImageNetInfo

    info = ImageNetInfo(_SUBSETS[count])
    synsets, full = info.label_names(), [info.index_to_description(index) for index in range(count)]
    short = [names.partition(",")[0] for names in full]
    uses = Counter(short)  # a crane is a bird, and a machine
    classes = [name if uses[name] == 1 else f"{name} ({synset})" for name, synset in zip(short, synsets, strict=True)]
    return classes, numbers | {name: index for names in (full, synsets) for index, name in enumerate(names)}
