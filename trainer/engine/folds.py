"""Cross-validation: a run for each fold, and then the out-of-fold predictions and their score."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pickle import PickleError
from typing import Any

from safetensors import SafetensorError

from trainer.checkpoint.format import DamagedError, RunRecord
from trainer.checkpoint.ownership import FOLDS, OUT_OF_FOLD, RECORD, SCORES, SUMMARY, check_folder_of_folds
from trainer.checkpoint.run_folder import RunFolder
from trainer.config import Config, flattened, updated
from trainer.data.targets import Target
from trainer.distributed.world import explaining_lost_peers, join
from trainer.engine.callbacks import checked_callbacks
from trainer.engine.data import fold_names_of
from trainer.engine.objects import Result, UserObjects
from trainer.engine.results import report_and_conclude
from trainer.engine.run import run
from trainer.errors import UserError
from trainer.modality import load_modality
from trainer.storage import open_store
from trainer.tasks.named_metrics import compute_metric, metric_names
from trainer.tasks.scored import Scored
from trainer.tracking.conclusion import without_conclusions
from trainer.tracking.console import format_metrics
from trainer.tracking.logged_run import read_validation
from trainer.utils import first_line, log
from trainer.utils.signals import StopRequest

_MEANS = ("val_loss", "val_top1", "val_top5")
_SHARED = ("parameters", "classes", "task", "strategy", "processes", "precision", "device", "unreadable_samples")


def run_folds(config: Config, objects: UserObjects, stop: StopRequest, model_everywhere: bool) -> Result:
    """A finished fold is passed over, so the same command resumes. The result has the last fold's model."""
    with explaining_lost_peers():
        world = join(config.backend)
        config = updated(config, {"run.dir": world.broadcast(config.run.dir)})
        folder = RunFolder(open_store(str(config.run.dir), config.run.retry_seconds))
        world.on_main(partial(check_folder_of_folds, folder.store))
        config = updated(config, world.on_main(partial(_kept_from_earlier_folds, folder, config)))
        names, summaries = fold_names_of(config, world), {}
        stateful = [one for one in checked_callbacks(objects.callbacks) if hasattr(one, "state_dict")]
        first_states = deepcopy([one.state_dict() for one in stateful])
        for number, name in enumerate(names, 1):
            log.info(f"Fold {name} ({number} of {len(names)})")
            own = updated(config, {"data.fold": name, "run.dir": folder.fold_location(name)})
            for callback, state in zip(stateful, deepcopy(first_states), strict=True):
                callback.load_state_dict(state)
            fresh = _copies(objects, stateful) if number < len(names) else objects
            with without_conclusions():
                result = run(own, fresh, stop, model_everywhere)
            summaries[name] = result.summary
            world.on_main(partial(_note_fold, folder, names, _entry(name, result.summary)))
        summary = world.on_main(partial(_write_results, folder, config, summaries))
    return replace(result, dir=folder.store.location, summary=summary, config=config)


def _kept_from_earlier_folds(folder: RunFolder, config: Config) -> dict[str, Any]:
    """The folds that are yet to begin must be drawn and trained with the settings that the others keep."""
    for name in folder.store.entries():
        with suppress(DamagedError):
            if name.startswith("fold-") and (record := RunRecord.read(folder.store, f"{name}/{RECORD}")).kept:
                micro = config.train.micro_batch_size
                is_kept = micro == "auto" and config.train.batch_size == record.config["train.batch_size"]
                return record.kept | {"train.micro_batch_size": record.micro_batch_sizes[-1] if is_kept else micro}
    return {}


def _copies(objects: UserObjects, kept: list[Any]) -> UserObjects:
    """Each fold starts from the objects as they were given. They are copied together, as one may refer to another."""
    try:
        return deepcopy(objects, {id(one): one for one in kept})
    except (TypeError, RuntimeError, PickleError) as error:
        raise UserError(
            f"Each fold needs its own copy of the model, the loss and the callbacks, and one cannot be copied "
            f"({first_line(error)}). Give such a callback state_dict and load_state_dict, and it is reset instead."
        ) from None


def _entry(name: str, summary: dict[str, Any]) -> dict[str, Any]:
    kept = ("val_", "test_", "steps", "weights_sha256")
    return {"fold": name} | {key: value for key, value in summary.items() if key.startswith(kept)}


def _note_fold(folder: RunFolder, names: list[str], entry: dict[str, Any]) -> None:
    if folder.fold_names() != names:
        folder.write_json(FOLDS, {"producer": "portable-trainer", "folds": names})
    if entry not in (folder.read_summary() or {}).get("folds", [entry]):  # the fold has gone on
        folder.store.remove(SUMMARY)


def _write_results(folder: RunFolder, config: Config, summaries: dict[str, dict[str, Any]]) -> dict[str, Any]:
    folds = {name: RunFolder(open_store(folder.fold_location(name), config.run.retry_seconds)) for name in summaries}
    parts, first = {name: _read_scored(one) for name, one in folds.items()}, next(iter(summaries.values()))
    scored = Scored.joined(list(parts.values()))
    _check_apart(parts, folder.store.location)
    samples, kind = len(scored.names), scored.target.kind
    metrics = {
        key: sum(one[key] * one["val_samples"] for one in summaries.values()) / samples
        for key in _MEANS
        if all(one.get(key) is not None for one in summaries.values())
    }
    for name in metric_names(config.eval.metrics, kind):
        metrics[f"val_{name}"] = compute_metric(name, kind, scored.labels, scored.scores)
    scores = format_metrics(metrics, "val_", first["classes"])
    log.info(f"out of fold, on {samples:,} {load_modality(config.data.modality).noun}  {scores}")
    summary = {
        "steps": sum(one["steps"] for one in summaries.values()),
        "stopped_early": any(one["stopped_early"] for one in summaries.values()),
        **{key: first[key] for key in _SHARED},
        **metrics,
        "val_samples": samples,
        "folds": [_entry(*item) for item in summaries.items()],
    }
    if folder.read_summary() == summary and OUT_OF_FOLD in folder.store.entries():
        return summary
    folder.store.write(OUT_OF_FOLD, scored.table([name for name, part in parts.items() for _ in part.names]))
    summary = folder.write_summary(summary)
    # The highest losses of all are among the highest of their folds.
    shown = {one.name: one for fold in folds.values() if (own := read_validation(fold)) for one in own.mistakes}

    def of_sample(field: str, index: int) -> str:
        return getattr(shown.get(scored.names[index]), field, "")

    validation = scored.summary(summary["steps"], partial(of_sample, "picture"), partial(of_sample, "text"))
    report_and_conclude(folder, flattened(config), validation)
    return summary


def _read_scored(fold: RunFolder) -> Scored:
    record = RunRecord.read(fold.store, RECORD)
    try:
        return Scored.decode(fold.store.read(SCORES) or b"", Target(**record.target or {}), record.classes or [])
    except (SafetensorError, KeyError, TypeError):
        raise UserError(
            f"{fold.store.locate(SCORES)} is missing or damaged. Remove it and the {SUMMARY} beside it, and the same "
            "command scores the fold again."
        ) from None


def _check_apart(parts: dict[str, Scored], location: str) -> None:
    seen: dict[str, str] = {}
    for fold, part in parts.items():
        if shared := next((name for name in part.names if seen.setdefault(name, fold) != fold), None):
            raise UserError(
                f"{shared} validates in both fold {seen[shared]} and fold {fold} of {location}. List each image once; "
                "or if the data has changed between the folds, train them all again."
            )
