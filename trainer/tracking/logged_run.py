"""What a run has logged, as read from its folder. The terminal's conclusion and the report both go by it."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, TypeGuard

from pydantic import ValidationError

from trainer.checkpoint.ownership import ENVIRONMENT, VALIDATION
from trainer.checkpoint.run_folder import RunFolder
from trainer.redaction import redacted
from trainer.storage import open_store
from trainer.tracking.choices import CHOICES, Choices
from trainer.tracking.validation import Validation


@dataclass(frozen=True)
class LoggedRun:
    location: str
    rows: list[dict[str, Any]]
    summary: Mapping[str, Any] | None  # None while it is unfinished
    config: Mapping[str, Any]  # by dotted key
    environment: Mapping[str, Any]
    validation: Validation | None
    without_validation: str = "This run has no validation with classes."
    choices: Choices | None = None  # earlier releases kept none
    folds: tuple["LoggedRun", ...] = ()  # they have the rows, and this run has the validation of all

    @property
    def name(self) -> str:
        return PurePath(self.location).name or self.location

    @property
    def noun(self) -> str:
        """Returns what one of its samples is called."""
        if not (self.config.get("data.source") or self.config.get("data.mix")):
            return "sample"
        return {"text": "text", "images": "image", "auto": "image"}.get(self.config["data.modality"], "sample")

    def curve(self, key: str) -> dict[int, float]:
        """Returns the finite values of a logged metric, by step."""
        return {row["step"]: row[key] for row in self.rows if is_finite(row.get(key))}


def is_finite(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and math.isfinite(value)


def read_run(folder: RunFolder, config: Mapping[str, Any]) -> LoggedRun:
    """Reads the run, with any folds that it has."""
    summary, validation = folder.read_summary(), read_validation(folder)
    if validation and not (summary and summary["steps"] == validation.step):  # the run has gone on since
        validation = None
    environment = folder.read_json(ENVIRONMENT) or {}
    choices = Choices.stored(environment.pop(CHOICES, None))
    location, rows = redacted(folder.store.location), folder.read_metrics()
    run = LoggedRun(location, rows, summary, redacted(dict(config)), environment, validation, choices=choices)
    stores = (open_store(folder.fold_location(name), config["run.retry_seconds"]) for name in folder.fold_names())
    folds = tuple(read_run(RunFolder(store), config) for store in stores)
    return replace(run, folds=folds, environment=folds[0].environment, choices=folds[0].choices) if folds else run


def read_validation(folder: RunFolder) -> Validation | None:
    with suppress(ValidationError):
        return Validation.model_validate(folder.read_json(VALIDATION))
    return None
