"""The recipe of a command: the one that the data asks for where none is named, or the one that a stored run began with.

It imports torch only for a command that leaves this open.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from trainer.checkpoint.migrate import EARLIER_RECIPES
from trainer.config import Config, ConfigLike, flattened
from trainer.config.files import find_config, shipped_configs
from trainer.config.layers import gather, in_order, is_override
from trainer.config.text import names_a_checkpoint
from trainer.distributed.launch.placement import placement
from trainer.distributed.launch.settings import follow_launcher
from trainer.engine.folder_name import default_folder
from trainer.engine.objects import UserObjects
from trainer.utils import log, without_warnings

if TYPE_CHECKING:
    from trainer.modality import Recipe

T = TypeVar("T")
# Whoever sets one of these has a way of training in mind, which a recipe would contradict.
_OWN_WAY = (
    *("optim.name", "optim.momentum", "optim.nesterov", "train.loss", "task.factory", "distill.", "quantize."),
    *("model.weights", "model.stem"),
)


def with_recipe(*given: ConfigLike, script: Sequence[str] = (), objects: UserObjects | None = None) -> Config:
    """Loads the config of a command that trains, or shows how training would go. Every process must call this.

    `script` is the command line of a program that calls `fit`, and `objects` are what it has passed.
    """
    layers, load = list(in_order(given)), partial(follow_launcher, script=script)
    with without_warnings():
        keys = {key: setting.value for key, setting in gather(layers).items()}
    passed = objects.given if objects else []
    has_own_parts = not set(passed) <= {"callbacks", "metrics"}
    has_own_way = has_own_parts or any(key.startswith(_OWN_WAY) for key in keys)
    is_stored = partial(_is_stored, has_objects=bool(passed))
    if not {"model", "train_data"} & set(passed) and _names_a_checkpoint_for_images(keys):
        if has_own_way or keys.get("model.pretrained") is False:
            return load({"data.modality": "images", "model.pretrained": True}, layers)
        _say(f"recipe: finetune, because {keys['model.name']} is a pretrained model for images.")
        return load(shipped_configs()["finetune"], layers)
    config = load(layers)
    if retuned := [name for name in map(_shipped_name, layers) if name in EARLIER_RECIPES]:
        with without_warnings():
            earlier = load([EARLIER_RECIPES.get(_shipped_name(layer) or "", layer) for layer in layers])
        compared = gather([[shipped_configs()[name], EARLIER_RECIPES[name]] for name in retuned])
        if _by_one_process(config, partial(is_stored, earlier, compared.keys() - {"train.epochs"})):
            _say(f"The run began before `{retuned[0]}` was retuned, and keeps the settings that it began with.")
            return earlier
    has_model = any(key.startswith("model.") for key in keys)
    if has_model or has_own_way or not config.data.source or config.backend.deepspeed_config:
        return config
    if _by_one_process(config, partial(is_stored, config, ["model.name"])):
        _say("The run began without a recipe, and goes on without one.")
        return config
    if not (recipe := _by_one_process(config, partial(_recipe_for, config))):
        return config
    _say(
        f"recipe: {recipe.name}, because {recipe.reason}. Your own keys win over it. "
        f"For another, name it first: trainer train {recipe.other} data.source=..."
    )
    with without_warnings():
        return load(shipped_configs()[recipe.name], layers)


def _names_a_checkpoint_for_images(keys: dict[str, Any]) -> bool:
    """A checkpoint of transformers is otherwise taken to be for text."""
    if keys.get("data.modality", "auto") not in ("auto", "images") or not names_a_checkpoint(
        name := keys.get("model.name")
    ):
        return False
    from trainer.checkpoint.pretrained import find_checkpoint

    return find_checkpoint(str(name), keys.get("model.revision"), with_weights=False).is_for_images


def _shipped_name(layer: Any) -> str | None:
    if not isinstance(layer, str | Path) or is_override(layer):
        return None
    path = find_config(layer).resolve()
    return next((name for name, own in shipped_configs().items() if own.resolve() == path), None)


def _recipe_for(config: Config) -> "Recipe | None":
    from trainer.modality import load_modality

    with without_warnings():
        return load_modality(config.data.modality).recipe(config)


def _is_stored(config: Config, keys: Iterable[str], has_objects: bool) -> bool:
    """Tells whether the config's folder holds a run that agrees with it in these keys."""
    from trainer.checkpoint.format import DamagedError, RunRecord
    from trainer.checkpoint.ownership import RECORD
    from trainer.storage import open_store

    if has_objects and not config.run.dir:  # such a call gets a new folder
        return False
    store = open_store(config.run.dir or default_folder(config, has_objects), config.run.retry_seconds)
    asked, defaults = flattened(config), flattened(Config())
    for path in (RECORD, *(f"{name}/{RECORD}" for name in store.entries() if name.startswith("fold-"))):
        with suppress(DamagedError):
            stored = defaults | RunRecord.read(store, path).config
            return all(asked[key] in (stored[key], None, "auto") for key in keys)
    return False


def _by_one_process(config: Config, work: Callable[[], T]) -> T | None:
    """The first process answers for all, as the others may see other files."""
    if placement().processes == 1:
        return work()
    from trainer.distributed.nodes import run_long_on_main
    from trainer.distributed.world import explaining_lost_peers, join

    with explaining_lost_peers():
        world = join(config.backend)
        return world.broadcast(run_long_on_main(world, work))


def _say(message: str) -> None:
    if placement().rank == 0:
        log.info(message)
