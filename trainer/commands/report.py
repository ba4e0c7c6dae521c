"""`trainer report`: the page for some runs, finished or not."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

from trainer.checkpoint.format import DamagedError, RunRecord
from trainer.checkpoint.ownership import RECORD, REPORT, is_foreign
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.sources import RETRY_SECONDS
from trainer.checkpoint.store import CheckpointStore
from trainer.config import Config, flattened, updated
from trainer.distributed.device import choose_device
from trainer.distributed.launch.placement import Placement
from trainer.distributed.world import alone
from trainer.errors import UserError
from trainer.inference.settings import eval_settings
from trainer.inference.sources import open_split
from trainer.storage import open_store
from trainer.tracking.html.from_folder import read_runs
from trainer.tracking.html.page import Run, render
from trainer.utils import log


def write_report(locations: Sequence[str], out: str | None) -> str:
    """Gives where the page is."""
    target = out or (f"{locations[0].rstrip('/')}/{REPORT}" if len(locations) == 1 else REPORT)
    parent, slash, name = target.rpartition("/")
    if not name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out is {target}, and the report is a web page. End the name in .html.")
    found = [_read(location) for location in locations]
    runs = found[0] if len(found) == 1 else [own[0] for own in found]
    if len({run.name for run in runs}) < len(runs):
        runs = [replace(run, name=str(PurePath(location))) for run, location in zip(runs, locations, strict=True)]
    store = open_store(parent or slash or ".", RETRY_SECONDS)
    if is_foreign(store, name, REPORT):
        raise UserError(f"{target} exists, and is not a report. Give --out another path.")
    store.write(name, render(runs))
    return target


def _read(location: str) -> list[Run]:
    """Reads the run, and any folds that it has."""
    folder = RunFolder(store := open_store(location, RETRY_SECONDS))
    if folds := folder.fold_names():
        [first] = _read(folder.fold_location(folds[0]))
        return read_runs(folder, {**first.config, "data.fold": None, "run.dir": location})
    if RECORD not in store.entries():
        raise UserError(f"{location} is not a run's folder: it has no {RECORD}. Name the folder that run.dir named.")
    try:
        record = RunRecord.read(store, RECORD)
    except DamagedError as error:
        raise UserError(f"{error}. Restore it from a backup.") from None
    [run] = read_runs(folder, flattened(updated(Config(), record.config)))  # with the keys of later releases
    if run.validation or not (record.preprocessing and record.classes and "val" in record.data):
        return [run]
    log.info(f"{location} keeps no predictions of its last weights, so they are scored now.")
    try:
        settings = eval_settings(location, [], "last")
        classifier = settings.classifier(choose_device(settings.config.backend, Placement()))
        predictions = settings.score(classifier, open_split(settings, "val", classifier), alone())[1]
    except UserError as error:
        log.warning(f"The page has no confusion matrix for {location}. {error}")
        return [replace(run, without_validation=f"The weights could not be scored. {error}")]
    step = run.summary["steps"] if run.summary else max(CheckpointStore(store).complete_steps(), default=0)
    return [replace(run, validation=predictions.summary(step))]
