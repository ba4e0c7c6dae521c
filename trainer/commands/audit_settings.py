"""The config of an audit: what the run computed, on the layout that the audit is given."""

from collections.abc import Collection, Sequence
from typing import Any

from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.ownership import RECORD
from trainer.checkpoint.run_folder import RunFolder
from trainer.config import Config, flattened, updated
from trainer.config.keys import GIVEN_TO_FIT, is_layout
from trainer.config.layers import gather
from trainer.errors import UserError
from trainer.storage import open_store
from trainer.utils import some_of

# These keys are of the layout, but change the arithmetic, the samples or the schedule.
_OF_THE_BACKEND = ("precision", "exact", "threads", "param_dtype", "reduce_dtype", "tf32", "batchnorm", "convolution")
_KEPT = (
    *(f"backend.{name}" for name in (*_OF_THE_BACKEND, "channels_last", "whole_modules", "deterministic")),
    *(
        "data.screen",
        "data.max_unreadable",
        "data.min_val_classes",
        "eval.",
        "log.every_steps",
        "checkpoint.best",
        "checkpoint.extra_state",
    ),
)
_OF_A_PLACE = ("data.", "model.name", "model.weights", "distill.weights", "task.factory", "task.args")


def settings_of(record: RunRecord, but: Collection[str]) -> dict[str, Any]:
    """Returns the keys that say what the run computed, without those that the user has given."""
    recorded = flattened(updated(Config(), record.config))
    kept = {key: value for key, value in recorded.items() if not is_layout(key) or key.startswith(_KEPT)}
    # The run has passed these already.
    kept |= {"run.checks": False, "train.max_bad_steps": record.steps}
    given = {*but, *(key.rpartition(".")[0] for key in but)}
    return {key: value for key, value in kept.items() if key not in given and value != GIVEN_TO_FIT}


def audit_layers(location: str, layers: Sequence[str]) -> tuple[list[Any], list[str]]:
    """Returns the layers of the audit's config, and the keys that the user has given."""
    store, given = open_store(location, Config().run.retry_seconds), list(gather(layers))
    if folds := RunFolder(store).fold_names():
        raise UserError(
            f"{location} holds several folds. Name one, such as {RunFolder(store).fold_location(folds[0])}."
        )
    if RECORD not in store.entries():
        raise UserError(f"{location} is not a run's folder: it has no {RECORD}. Name the folder that run.dir named.")
    if other := [key for key in given if not (is_layout(key) or key.startswith(_OF_A_PLACE))]:
        raise UserError(f"An audit takes {some_of(other)} from the run. Give only a layout, or where the data now is.")
    settings = settings_of(RunRecord.read(store, RECORD), but=given)
    if not any(settings.get(key) or key in given for key in ("data.source", "data.mix", "task.factory")):
        raise UserError(f"{location} was given its data in Python. Set task.factory to a function that gives the same.")
    return [settings, *layers], given
