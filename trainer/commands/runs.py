"""`trainer runs`: the runs in a folder, with their state, their score and the keys in which they differ."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trainer.checkpoint.format import DamagedError, RunRecord
from trainer.checkpoint.ownership import FOLDS, RECORD
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.store import CheckpointStore
from trainer.commands.tables import table
from trainer.config import Config, flattened, updated
from trainer.errors import UserError
from trainer.redaction import redacted
from trainer.storage import Store, open_store
from trainer.utils import printable

_MOST_DEPTH, _MOST_KEYS, _WIDEST_VALUE = 3, 8, 32
_OF_THE_PLACE = ("run.", "log.", "data.cache_dir")
_MOST_TELLING = ("data.source", "model.name", "optim.name", "optim.lr", "train.epochs", "train.batch_size", "seed")


class Score(NamedTuple):
    """The last weights' value of the validation metric that the run watches."""

    metric: str
    mode: str
    value: float | None  # None if it is not finite

    @classmethod
    def of(cls, summary: Mapping[str, Any]) -> "Score | None":
        usual = [{"metric": "val/top1", "mode": "max"}, {"metric": "val/loss", "mode": "min"}]
        for one in filter(None, (summary.get("best"), *usual)):
            if (key := one["metric"].replace("/", "_", 2)) in summary:
                return cls(one["metric"], one["mode"], summary[key])
        return None


@dataclass(frozen=True)
class Listed:
    state: str
    step: int | None = None  # the last that is saved
    steps: int | None = None
    score: Score | None = None
    config: dict[str, Any] = field(default_factory=dict)  # without what the data has settled
    validation: str = ""  # is the same for runs that are scored on the same samples
    cause: str = ""  # why a trial has failed

    @classmethod
    def read(cls, store: Store) -> "Listed":
        folder = RunFolder(store)
        summary, folds = folder.read_summary(), folder.fold_names()
        try:
            record = RunRecord.read(store, f"fold-{folds[0]}/{RECORD}" if folds else RECORD)
        except DamagedError:
            return cls("damaged")
        except UserError:
            return cls("of a later release")
        config = redacted(flattened(updated(Config(), record.config)))
        config |= dict.fromkeys(record.automatic, "auto") | ({"data.fold": None} if folds else {})
        steps = record.steps * max(1, len(folds))
        if not summary:
            saved = None if folds else max(CheckpointStore(store).complete_steps(), default=0)
            return cls("unfinished", saved, steps, config=config)
        scored = sorted((name, one.fingerprint) for name, one in record.data.items() if name.startswith("val"))
        state = "stopped early" if summary.get("stopped_early") else "finished"
        return cls(state, summary["steps"], steps, Score.of(summary), config, str(scored))

    def facts(self) -> dict[str, Any]:
        metric, _, value = self.score or (None, None, None)
        facts = {"state": self.state, "step": self.step, "steps": self.steps, "metric": metric, "score": value}
        return facts | ({"cause": self.cause} if self.cause else {})


def ranked(runs: Mapping[str, Listed]) -> list[str]:
    """Returns the names of the runs that have a score, the best first; or none if they are not all scored alike."""
    scores = {name: one.score for name, one in runs.items() if one.score and one.score.value is not None}
    if len({(runs[name].validation, score.metric, score.mode) for name, score in scores.items()}) > 1:
        return []
    return sorted(scores, key=lambda name: (scores[name].value or 0) * (-1 if scores[name].mode == "max" else 1))


def find_runs(location: str) -> list[Store]:
    """Returns the run at a location, or else those below it. A cross-validation counts as one run."""
    if not (stores := list(_run_folders(location, _MOST_DEPTH))):
        raise UserError(f"There is no run in {location}, or up to {_MOST_DEPTH} folders below it. Name another folder.")
    return stores


def list_runs(location: str) -> list[dict[str, Any]]:
    return as_listing({store.location: Listed.read(store) for store in find_runs(location)})


def as_listing(runs: Mapping[str, Listed]) -> list[dict[str, Any]]:
    """Returns each run's facts, with its values of the keys in which the runs differ."""
    configs = [one.config for one in runs.values() if one.config]
    keys = [key for key in next(iter(configs), ()) if not key.startswith(_OF_THE_PLACE)]
    keys = [key for key in keys if any(one[key] != configs[0][key] for one in configs)]
    return [
        {"run": name, **one.facts(), "keys": {key: one.config[key] for key in keys if one.config}}
        for name, one in runs.items()
    ]


def _run_folders(location: str, depth: int) -> Iterator[Store]:
    store = open_store(location, Config().run.retry_seconds)
    if {RECORD, FOLDS} & set(entries := store.entries()):
        yield store
        return
    for name in entries if depth else ():
        if not name.startswith(".") and (store.local_path is None or (store.local_path / name).is_dir()):
            yield from _run_folders(store.locate(name), depth - 1)


def runs_as_cells(runs: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Returns the table's header, and then a row for each run."""
    keys = list(dict.fromkeys(key for one in runs for key in one["keys"]))
    if len(keys) > _MOST_KEYS:
        keys.sort(key=lambda key: key not in _MOST_TELLING)
    rows = [["run", "state", "step", "score", *keys[:_MOST_KEYS]]]
    for one in runs:
        step = "" if one["step"] is None else f"{one['step']:,}/{one['steps']:,}"
        score = "" if one["score"] is None else f"{one['metric']} {one['score']:.4f}"
        values = (_shown(one["keys"][key]) if key in one["keys"] else "" for key in keys[:_MOST_KEYS])
        rows.append([one["run"], one["state"], step, score, *values])
    return rows


def runs_as_text(runs: Sequence[Mapping[str, Any]]) -> str:
    hidden = len({key for one in runs for key in one["keys"]}) - _MOST_KEYS
    more = [f"They differ in {hidden} more keys, which --json gives."] * (hidden > 0)
    causes = [printable(f"{one['run']} has failed. {one['cause']}") for one in runs if "cause" in one]
    return "\n".join([*table(runs_as_cells(runs)), *more, *causes])


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else f"{value:.4g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"
