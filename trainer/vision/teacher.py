"""Building the teacher of a distillation."""

import torch
from torch import nn

from trainer.checkpoint.sources import Weights, read_weights
from trainer.checkpoint.weights import load_exactly
from trainer.config import Config
from trainer.config.schema import ModelConfig
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.models.calling import logits_of
from trainer.models.probe import Trial, probe_model, shape_of
from trainer.storage.cache import cache_folder
from trainer.tasks.choice import TaskRequest
from trainer.tasks.distillation import Teacher
from trainer.utils import some_of
from trainer.vision.models.published import pretrained_outputs
from trainer.vision.models.registry import build_model, input_defaults
from trainer.vision.transforms.convert import InputConverter


def load_teacher(request: TaskRequest, world: World) -> Teacher | None:
    config, data = request.config, request.data
    location, weights = config.distill.weights, None
    if not (location or config.distill.model):
        return None
    if (data.target and data.target.kind != "multiclass") or config.task.kind not in ("auto", "multiclass"):
        raise UserError("Distillation is for a multiclass task. Remove the distill keys.")
    if location:
        weights = world.on_main(lambda: read_weights(location, config.run.retry_seconds, "distill.weights"))
    described = _model_config(config, weights)
    if weights:
        known, preprocessing = None, weights.preprocessing
    else:
        known, preprocessing = (published := input_defaults(described)).classes, published.preprocessing()
    if described.pretrained and data.classes and known != len(data.classes):
        raise UserError(
            f"The pretrained {described.name} scores {known} classes, and the data has {len(data.classes)}. "
            "Fine-tune it on this data first, and set distill.weights to that run."
        )
    inputs = request.example.inputs
    convert: nn.Module = nn.Identity()
    if data.preprocessing and preprocessing:
        convert = InputConverter(data.preprocessing, preprocessing).to(inputs.device)
    inputs, classes = convert(inputs), weights.classes if weights and weights.classes else data.classes
    model = build_model(described, len(classes) if classes else None, shape_of(inputs), cache_folder(config.data))
    if weights:
        load_exactly(model, weights)
    scores = logits_of(probe_model(Trial(model, inputs), channels_last=False).outputs).shape[1]
    if lacking := sorted(set(data.classes or ()) - set(classes or ())):
        raise UserError(f"The teacher does not know the classes {some_of(lacking)}. Train it on this data first.")
    outputs = [classes.index(name) for name in data.classes] if classes and data.classes else range(scores)
    if described.pretrained and data.classes and config.distill.match_classes:
        outputs = pretrained_outputs(described, data.classes)
    return Teacher(model.eval().requires_grad_(False), convert, torch.tensor(outputs))


def _model_config(config: Config, weights: Weights | None) -> ModelConfig:
    settings, recorded = config.distill, weights.model if weights else None
    if recorded and settings.model in (None, recorded["name"]):
        # A file must not be able to choose the code that runs.
        if settings.model is None and ":" in recorded["name"]:
            raise UserError(
                f"The teacher was built by {recorded['name']}. If you trust it, set distill.model to that name."
            )
        return ModelConfig(
            name=recorded["name"], stem=recorded.get("stem"), args=recorded["args"] | settings.args, pretrained=False
        )
    if settings.model is None:
        raise UserError(f"{settings.weights} does not say which model it is for. Set distill.model.")
    return ModelConfig(name=settings.model, args=settings.args, pretrained=weights is None)
