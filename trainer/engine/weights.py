"""The weights that a run starts from, or that `trainer.evaluate` scores."""

from dataclasses import replace
from functools import partial

from torch import nn

from trainer.checkpoint.sources import Weights, read_weights
from trainer.checkpoint.weights import apply_weights, load_exactly
from trainer.config import Config
from trainer.distributed.nodes import run_long_on_main
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.modality import Modality
from trainer.models.extra_state import ExtraState
from trainer.models.probe import ModelProbe
from trainer.utils import some_of


def start_weights(config: Config, world: World) -> Weights | None:
    """Reads `model.weights`. Only the first process gets the tensors, as every backend starts from its values."""
    if not config.model.weights:
        return None
    own = run_long_on_main(world, partial(read_weights, config.model.weights, config.run.retry_seconds))
    described = world.broadcast(own and replace(own, tensors={}))
    return own or described


def load_start_weights(
    config: Config,
    model: nn.Module,
    weights: Weights | None,
    classes: list[str] | None,
    probe: ModelProbe,
    modality: Modality,
    world: World,
    trains: bool,
) -> None:
    """A model that will not be trained is refused if any part of it would stay random."""
    if weights is None:
        if config.model.pretrained and not trains:
            world.on_main(partial(modality.check_pretrained_head, config.model, classes))
        return
    if trains:
        world.on_main(partial(apply_weights, model, weights, classes, probe.called))
    elif weights.classes and classes and weights.classes != classes:
        raise UserError(
            f"{weights.origin} is for the classes {some_of(weights.classes)}, and the data has {some_of(classes)}. "
            "Give the data the same list, or use `trainer eval`, which goes by the names."
        )
    else:
        world.on_main(partial(load_exactly, model, weights))
    if extra_state := ExtraState(model):
        extra_state.load_state_dict(world.broadcast(extra_state.state_dict()))
