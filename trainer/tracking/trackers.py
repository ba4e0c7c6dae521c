"""`log.trackers`: Accelerate's trackers, beside W&B. Only the first process talks to them."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers

from trainer.config import Config, flattened
from trainer.config.keys import did_you_mean
from trainer.config.schema import LogConfig
from trainer.errors import UserError
from trainer.redaction import redacted
from trainer.utils import first_line, log


def _names(config: LogConfig) -> list[str]:
    listed = config.trackers.split(",") if isinstance(config.trackers, str) else config.trackers
    return [name for name in dict.fromkeys(name.strip().lower() for name in listed) if name != "wandb"]


def check_trackers(config: LogConfig) -> None:
    """Accelerate would pass over one that is not installed."""
    for name in _names(config):
        if name not in LOGGER_TYPE_TO_CLASS:
            hint = did_you_mean(name, LOGGER_TYPE_TO_CLASS) or f" It has {', '.join(LOGGER_TYPE_TO_CLASS)}."
            raise UserError(f"log.trackers has {name}, which Accelerate does not know.{hint}")
        if name not in map(str, get_available_trackers()):
            raise UserError(f"log.trackers has {name}, which is not installed. Run: pip install {name}")


class Trackers:
    """They need Accelerate's state, so they start and close while a backend holds the model."""

    def __init__(self, config: Config, folder: Path, step: int) -> None:
        self._trackers: dict[str, Any] = {}
        settings = {
            key: value if isinstance(value, int | float | str) else json.dumps(value)
            for key, value in redacted(flattened(config)).items()
        }
        for name in _names(config.log):
            kind = LOGGER_TYPE_TO_CLASS[name]
            # The steps since the checkpoint come again.
            options = {"purge_step": step + 1} if name == "tensorboard" else {}
            place = (
                (name, str(folder))
                if kind.requires_logging_directory
                else (config.log.wandb.project or "portable-trainer",)
            )
            self._trackers[name] = kind(*place, **options)
            self._call(name, "start")
            self._call(name, "store_init_configuration", settings)

    def _call(self, name: str, method: str, *arguments: Any, **options: Any) -> None:
        try:
            if name in self._trackers:
                getattr(self._trackers[name], method)(*arguments, **options)
        except Exception as error:  # whatever is wrong with the service, training matters more
            del self._trackers[name]
            log.warning(f"Logging to {name} has stopped ({first_line(error)}). metrics.jsonl has every row.")

    def log(self, row: Mapping[str, Any]) -> None:
        values = {key: value for key, value in row.items() if key not in ("step", "time")}
        for name in list(self._trackers):
            self._call(name, "log", values, step=row["step"])

    def close(self) -> None:
        for name in list(self._trackers):
            self._call(name, "finish")
        self._trackers.clear()
