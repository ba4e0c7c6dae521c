"""The files of a run, beside its checkpoints."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor

from trainer.checkpoint.ownership import CELL, CONFIG, FOLDS, METRICS, RECORD, SUMMARY, is_foreign
from trainer.checkpoint.tensor_files import write_file
from trainer.config import Config, to_yaml
from trainer.storage import Store
from trainer.utils import log

WEIGHTS_FORMAT_VERSION = 2


class RunFolder:
    def __init__(self, store: Store) -> None:
        self.store = store

    def begin(self, record: bytes, config: Config, step: int) -> None:
        """Makes the folder that of an unfinished run which has come to `step`."""
        if (cell := (self.read_summary() or {}).get("cell")) and self.store.read(CELL) == _as_json(cell):
            self.store.remove(CELL)  # only the summary shows that it is ours
        self.store.remove(SUMMARY)
        self.store.write(RECORD, record)
        self.store.write(CONFIG, to_yaml(config).encode())
        self.store.write(METRICS, b"".join(_as_line(row) for row in self.read_metrics() if row["step"] <= step))

    def write_json(self, name: str, content: Any) -> None:
        self.write_side_file(name, _as_json(content) if content else None)

    def write_side_file(self, name: str, content: bytes | None) -> bool:
        """With no content, there is no file. Someone else's file of that name stays, and the result is then False."""
        if self.store.read(name) not in (None, content) if name == CELL else is_foreign(self.store, name):
            if content:
                log.warning(f"{self.store.locate(name)} is not the run's own, so it stays, and the run does without.")
            return False
        if content:
            self.store.write(name, content)
        else:
            self.store.remove(name)
        return True

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        self.store.append(METRICS, _as_line(row))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns the log's rows in order, without the half line that a kill may leave. Each has a step."""
        rows = []
        for line in (self.store.read(METRICS) or b"").splitlines():
            with suppress(ValueError):
                if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                    rows.append(row)
        return rows

    def flush_metrics(self) -> None:
        self.store.flush(METRICS)

    def write_weights(self, file: str, tensors: Mapping[str, Tensor], description: Mapping[str, Any]) -> str:
        """Gives their digest."""
        metadata = {"format": "pt", "producer": "portable-trainer", "format_version": str(WEIGHTS_FORMAT_VERSION)}
        with self.store.drafting(file) as draft:
            return write_file(draft, tensors, metadata | {key: json.dumps(value) for key, value in description.items()})

    def write_summary(self, summary: Mapping[str, Any]) -> dict[str, Any]:
        """Comes last: it marks the run as finished."""
        if "folds" not in summary:
            self.flush_metrics()
        self.store.write(SUMMARY, json.dumps(_strict(summary), indent=2).encode() + b"\n")
        return _strict(summary)

    def read_summary(self) -> dict[str, Any] | None:
        summary = self.read_json(SUMMARY)  # an unreadable one is made again from the last checkpoint
        return summary if summary and isinstance(summary.get("steps"), int) else None

    def fold_names(self) -> list[str]:
        """Returns the names of the folds, or none if this is the folder of a single run."""
        marker = self.read_json(FOLDS) or {}
        return list(map(str, marker.get("folds", ()))) if marker.get("producer") == "portable-trainer" else []

    def fold_location(self, name: str) -> str:
        return self.store.locate(f"fold-{name}")

    def read_json(self, name: str) -> dict[str, Any] | None:
        with suppress(ValueError):
            content = json.loads(self.store.read(name) or b"null")
            return content if isinstance(content, dict) else None
        return None


def _as_json(content: Any) -> bytes:
    return json.dumps(content, indent=1).encode() + b"\n"


def _as_line(row: Mapping[str, Any]) -> bytes:
    return json.dumps(_strict(row)).encode() + b"\n"


def _strict(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN."""
    return {key: None if isinstance(v, float) and not math.isfinite(v) else v for key, v in values.items()}
