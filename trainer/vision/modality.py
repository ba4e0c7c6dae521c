"""Images, as a modality."""

import glob
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from PIL import Image
from torch import nn

from trainer.checkpoint.format import RunRecord
from trainer.config import Config
from trainer.config.schema import ModelConfig
from trainer.data import Batch, DataModule
from trainer.data.splits.opening import Splits
from trainer.distributed.nodes import on_each_node
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.modality import Modality, Purpose, Recipe
from trainer.models.head import scale_head
from trainer.tasks.base import Task
from trainer.tasks.choice import TaskRequest, supervised_task
from trainer.tasks.distillation import Distillation
from trainer.vision import preprocessing, statistics
from trainer.vision.formats.images import ImageFormats
from trainer.vision.formats.listing import find_images
from trainer.vision.formats.submission import locate_submission
from trainer.vision.models import published, registry, transformers_models
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images
from trainer.vision.preprocessing import Preprocessing
from trainer.vision.recipe import recipe_for
from trainer.vision.teacher import load_teacher
from trainer.vision.transforms.tta import with_tta


class Images(Modality):
    noun = "images"

    build_model = staticmethod(registry.build_model)
    preprocessor = staticmethod(Preprocessing.of)
    prepared = staticmethod(preprocessing.resized)
    overridden = staticmethod(preprocessing.overridden)
    with_tta = staticmethod(with_tta)
    is_published = staticmethod(published.is_published)
    check_pretrained_head = staticmethod(published.check_pretrained_head)
    published = staticmethod(published.published)
    examine = staticmethod(statistics.examine)
    describe = staticmethod(statistics.describe)
    locate_submission = staticmethod(locate_submission)

    def recipe(self, config: Config) -> Recipe | None:
        return recipe_for(config)

    def settled(self, config: Config, model: Any, earlier: RunRecord | None, world: World) -> dict[str, Any]:
        own = config.model
        if model is not None or not registry.is_of_transformers(own):
            if own.revision:
                raise UserError("model.revision is for a checkpoint of transformers on the hub. Remove it.")
            return {}
        if earlier and not own.revision and earlier.config["model.name"] == own.name:
            own = own.model_copy(update={"revision": earlier.config.get("model.revision")})
        # A branch may move between two nodes' downloads, so the first process says which commit it is.
        own = world.on_main(partial(transformers_models.pinned, own))
        order = on_each_node(world, partial(transformers_models.input_defaults, own)).channel_order
        settings = {"model.revision": own.revision, "model.args": own.args}
        return settings | ({"data.channel_order": order} if order != "rgb" else {})

    def formats(self, config: Config, purpose: Purpose, recorded: dict[str, Any] | None = None) -> ImageFormats:
        if purpose != "scoring":
            return ImageFormats(config, recorded, "wanted" if purpose == "training" else "no")
        known = Preprocessing.model_validate(recorded)
        formats = ImageFormats(config, decoding=known.decoding._replace(takes_heic=config.data.decoder != "pillow"))
        formats.settings = {"alpha": known.alpha} | ({"dtype": "float32"} if known.dtype == "float32" else {})
        return formats

    def data_module(self, config: Config, splits: Splits[Any], world: World, model: ModelConfig | None) -> DataModule:
        wanted = registry.input_defaults(model) if model else InputDefaults()
        return prepare_images(config, splits, world.device, world.cores, wanted)

    def new_model(self, config: Config, data: DataModule, example: Batch) -> nn.Module:
        model, outputs = super().new_model(config, data, example), len(data.classes or ())
        if config.model.head_scale and registry.input_defaults(config.model).classes != outputs:
            scale_head(model, outputs or None, config.model.head_scale)
        return model

    def find_inputs(self, given: Any) -> Iterator[tuple[str | None, Any]]:
        for item in [given] if isinstance(given, str | os.PathLike | bytes | Image.Image | np.ndarray) else given:
            if isinstance(item, str | os.PathLike):
                yield from ((path, path) for path in find_images(item))
            else:
                yield None, item

    def check_named(self, words: Sequence[str]) -> None:
        for word, path in zip(words, map(os.path.expanduser, words), strict=True):
            if not (os.path.lexists(path) or any(glob.iglob(path, recursive=True))):  # noqa: PTH207
                raise UserError(f"{word} does not exist, and matches nothing. Name images, folders or patterns.")

    def make_task(self, request: TaskRequest, world: World) -> Task:
        config, teacher = request.config, load_teacher(request, world)
        task = supervised_task(request)
        task.in_evaluation = partial(with_tta, tta=config.eval.tta)
        return Distillation(task, teacher, config.distill) if teacher else task

    def settings_from_weights(self, config: Config, recorded: dict[str, Any], trains: bool) -> dict[str, Any]:
        decoder = {"data.decoder": "pillow"} if recorded.get("pillow_only") and not trains else {}
        return preprocessing.settings_from_weights(config, recorded) | decoder

    def without_download(self, config: ModelConfig, shape: tuple[int, ...] | None) -> ModelConfig:
        # With their published weights, these two convert the inputs themselves.
        if config.pretrained and config.name in ("googlenet", "inception_v3") and shape and shape[0] == 3:
            config = config.model_copy(update={"args": {"transform_input": True} | config.args})
        return super().without_download(config, shape)
