"""A run's report, from the files in its folder."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from trainer.checkpoint.ownership import ENVIRONMENT, METRICS, VALIDATION
from trainer.checkpoint.run_folder import RunFolder
from trainer.redaction import redacted
from trainer.storage import open_store
from trainer.tracking.html.page import Run
from trainer.tracking.validation import Validation


def read_runs(folder: RunFolder, config: Mapping[str, Any]) -> list[Run]:
    """Reads the run, and after it any folds that it has."""
    runs = [_read_run(folder, config)]
    for name in folder.fold_names():
        fold = _read_run(RunFolder(open_store(folder.fold_location(name), config["run.retry_seconds"])), config)
        runs.append(replace(fold, is_fold=True))
    return [replace(runs[0], environment=runs[1].environment), *runs[1:]] if runs[1:] else runs


def _read_run(folder: RunFolder, config: Mapping[str, Any]) -> Run:
    rows, summary, validation = [], folder.read_summary(), read_validation(folder)
    for line in (folder.store.read(METRICS) or b"").splitlines():
        with suppress(ValueError):  # the half line that a kill leaves
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                rows.append(row)
    if validation and not (summary and summary["steps"] == validation.step):  # the run has gone on since
        validation = None
    name = PurePath(folder.store.location).name or folder.store.location
    return Run(name, rows, summary, redacted(dict(config)), folder.read_json(ENVIRONMENT) or {}, validation)


def read_validation(folder: RunFolder) -> Validation | None:
    with suppress(ValidationError):
        return Validation.model_validate(folder.read_json(VALIDATION))
    return None
