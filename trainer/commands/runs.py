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

_MOST_DEPTH, _MOST_KEYS, _WIDEST_VALUE = 3, 8, 32
_OF_THE_PLACE = ("run.", "log.", "data.cache_dir")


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
        return {"state": self.state, "step": self.step, "steps": self.steps, "metric": metric, "score": value}


def list_runs(location: str) -> list[dict[str, Any]]:
    if not (runs := {store.location: Listed.read(store) for store in _run_folders(location, _MOST_DEPTH)}):
        raise UserError(f"There is no run in {location}, or up to {_MOST_DEPTH} folders below it. Name another folder.")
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


def runs_as_text(runs: Sequence[Mapping[str, Any]]) -> str:
    keys = list(dict.fromkeys(key for one in runs for key in one["keys"]))
    rows = [["run", "state", "step", "score", *keys[:_MOST_KEYS]]]
    for one in runs:
        step = "" if one["step"] is None else f"{one['step']:,}/{one['steps']:,}"
        score = "" if one["score"] is None else f"{one['metric']} {one['score']:.4f}"
        values = (_shown(one["keys"][key]) if key in one["keys"] else "" for key in keys[:_MOST_KEYS])
        rows.append([one["run"], one["state"], step, score, *values])
    more = [f"They differ in {len(keys) - _MOST_KEYS} more keys, which --json gives."] * (len(keys) > _MOST_KEYS)
    return "\n".join([*table(rows), *more])


def _shown(value: Any) -> str:
    text = value if isinstance(value, str) else f"{value:.4g}" if isinstance(value, float) else json.dumps(value)
    return text if len(text) <= _WIDEST_VALUE else f"...{text[3 - _WIDEST_VALUE :]}"
