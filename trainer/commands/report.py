"""`trainer report`: the page for one run or for several, finished or not."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trainer.checkpoint.format import DamagedError, RunRecord
from trainer.checkpoint.ownership import RECORD, REPORT, is_foreign
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.sources import RETRY_SECONDS
from trainer.checkpoint.store import CheckpointStore
from trainer.commands.runs import Listed, as_listing, find_runs, ranked, runs_as_cells
from trainer.config import Config, flattened, updated
from trainer.distributed.device import choose_device
from trainer.distributed.launch.placement import Placement
from trainer.distributed.world import alone
from trainer.errors import UserError
from trainer.inference.settings import eval_settings
from trainer.inference.sources import open_split
from trainer.redaction import redacted
from trainer.storage import Store, open_store
from trainer.tracking.html.comparison import Compared, render_comparison
from trainer.tracking.html.page import COLOURS, render
from trainer.tracking.logged_run import LoggedRun, read_run
from trainer.utils import log


def write_report(locations: Sequence[str], out: str | None) -> str:
    """Writes the page, and returns where it is. Each location is a run, or a folder that has runs in it."""
    target = out or (f"{locations[0].rstrip('/')}/{REPORT}" if len(locations) == 1 else REPORT)
    parent, slash, name = target.rpartition("/")
    if not name.lower().endswith((".html", ".htm")):
        raise UserError(f"--out is {target}, and the report is a web page. End the name in .html.")
    found = {store.local_path or store.location: store for location in locations for store in find_runs(location)}
    runs = list(found.values())
    store = open_store(parent or slash or ".", RETRY_SECONDS)
    if is_foreign(store, name, REPORT):
        raise UserError(f"{target} exists, and is not a report. Give --out another path.")
    store.write(name, render(_read(runs[0], may_score=True)) if len(runs) == 1 else _comparison(runs))
    return target


def _comparison(stores: Sequence[Store]) -> bytes:
    names = _short_names([redacted(store.location) for store in stores])
    listed = {name: Listed.read(store) for name, store in zip(names, stores, strict=True)}
    listing, best_first = as_listing(listed), ranked(listed)
    header, *rows = runs_as_cells(listing)
    readable = [name for name, one in listed.items() if one.config]
    preferred = list(dict.fromkeys([*best_first, *readable]))[:COLOURS]
    colours = {name: number for number, name in enumerate(name for name in readable if name in preferred)}
    compared = [
        Compared(
            name, cells, one["keys"], colours.get(name), _read(store, name in colours) if name in readable else None
        )
        for store, (name, *cells), one in zip(stores, rows, listing, strict=True)
    ]
    return render_comparison(header[1:], compared, _notes(listed, best_first, len(readable) > COLOURS))


def _short_names(locations: Sequence[str]) -> list[str]:
    """Returns the locations without the folders that all of them begin with."""
    parts = [location.rstrip("/").split("/") for location in locations]
    if len({own[-1] for own in parts}) == len(parts):
        return [own[-1] for own in parts]
    shared = len(os.path.commonprefix([own[:-1] for own in parts]))  # noqa: RUF071
    return ["/".join(own[shared:]) for own in parts]


def _notes(listed: Mapping[str, Listed], best_first: Sequence[str], has_grey_runs: bool) -> list[str]:
    notes = []
    if len(best_first) > 1:
        tied = [name for name in best_first if listed[name].score == listed[best_first[0]].score]
        others = f", and {len(tied) - 1} more tie{'s' * (len(tied) == 2)} with it" if tied[1:] else ""
        notes.append(f"The best validation score is that of {best_first[0]}{others}.")
    elif sum(bool(one.score and one.score.value is not None) for one in listed.values()) > 1:
        notes.append("The runs are not all scored by one metric on the same validation data, so none is named best.")
    if has_grey_runs:
        notes.append(f"The {'best' if best_first else 'first'} {COLOURS} have a colour, and the others are grey.")
    return notes


def _read(store: Store, may_score: bool) -> LoggedRun:
    """With `may_score`, weights whose predictions the run has not kept are scored now."""
    folder = RunFolder(store)
    folds = folder.fold_names()
    try:
        record = RunRecord.read(store, f"fold-{folds[0]}/{RECORD}" if folds else RECORD)
    except DamagedError as error:
        raise UserError(f"{error}. Restore it from a backup.") from None
    config = flattened(updated(Config(), record.config))  # with the keys of later releases
    if folds:
        return read_run(folder, config | {"data.fold": None, "run.dir": store.location})
    run = read_run(folder, config)
    if run.validation or not (may_score and record.preprocessing and record.classes and "val" in record.data):
        return run
    log.info(f"{store.location} keeps no predictions of its last weights, so they are scored now.")
    try:
        settings = eval_settings(store.location, [], "last")
        classifier = settings.classifier(choose_device(settings.config.backend, Placement()))
        predictions = settings.score(classifier, open_split(settings, "val", classifier), alone())[1]
    except UserError as error:
        log.warning(f"The page has no confusion matrix for {store.location}. {error}")
        return replace(run, without_validation=f"The weights could not be scored. {error}")
    step = run.summary["steps"] if run.summary else max(CheckpointStore(store).complete_steps(), default=0)
    return replace(run, validation=predictions.summary(step))
