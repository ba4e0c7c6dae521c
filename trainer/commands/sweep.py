"""`trainer sweep`: trials that are ordinary runs, in folders under `run.dir`.

A sweep stores nothing of its own. Started again, it asks for the same trials in the same order, and those that are
finished give their stored results. So the search goes on as if it had never stopped.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import PurePath
from typing import Any

from trainer.api import on_every_process, run_for_summary
from trainer.checkpoint.ownership import FOLDS, RECORD
from trainer.checkpoint.run_folder import RunFolder
from trainer.commands.runs import Listed, ranked
from trainer.commands.sweep_space import MOST_TRIALS, Range
from trainer.config import Config
from trainer.distributed.launch.settings import follow_launcher
from trainer.distributed.world import join
from trainer.engine.folder_name import default_folder
from trainer.engine.recipe import with_recipe
from trainer.errors import NotFiniteError, UserError
from trainer.redaction import redacted
from trainer.storage import open_store
from trainer.tracking.conclusion import without_conclusions
from trainer.utils import log
from trainer.utils.extras import require

_TRIALS_BEFORE_PRUNING, _RANDOM_TRIALS = 3, 5
# A trial ends so if it diverges, and also if bad samples take it past train.max_bad_steps. Its cause says which.
_FAILED = "failed"


@dataclass(frozen=True)
class Trial:
    folder: str
    values: Mapping[str, str]
    listed: Listed
    curve: Mapping[int, float]  # the watched metric, by step


class Sweep:
    def __init__(self, layers: Sequence[str], space: Mapping[str, list[str] | Range]) -> None:
        self._layers, self._space = layers, space
        self._choices = {key: own.ends if isinstance(own, Range) else own for key, own in space.items()}
        first = with_recipe(layers, [f"{key}={own[0]}" for key, own in self._choices.items()])
        self.folder = (first.run.dir or f"{default_folder(first, has_objects=False)}-sweep").rstrip("/")
        self._seed, self._group = first.seed, first.log.wandb.group or PurePath(self.folder).name
        if {RECORD, FOLDS} & set(open_store(self.folder, first.run.retry_seconds).entries()):
            raise UserError(f"{self.folder} holds a run. For a sweep, set run.dir to another folder.")

    def _config(self, values: Mapping[str, str]) -> Config:
        return follow_launcher(self._layers, [f"{key}={value}" for key, value in values.items()])

    def grid(self) -> Iterator[Trial]:
        if (count := math.prod(map(len, self._choices.values()))) > MOST_TRIALS:
            raise UserError(f"The grid has {count:,} trials, and a sweep may have {MOST_TRIALS:,}. Use --search.")
        points = [dict(zip(self._choices, own, strict=True)) for own in product(*self._choices.values())]
        for values in points:  # a mistake in the last shows before the first has trained
            self._config(values)
        for number, values in enumerate(points, 1):
            yield self._tried(f"{number} of {count}", _named_after(values), values)

    def search(self, trials: int) -> Iterator[Trial]:
        require("`trainer sweep --search`", "optuna")
        import optuna

        for key, own in self._choices.items():
            for value in own:
                self._config({name: others[0] for name, others in self._choices.items()} | {key: value})
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        sampler = optuna.samplers.TPESampler(seed=self._seed % 2**32, n_startup_trials=_RANDOM_TRIALS)
        pruner = optuna.pruners.MedianPruner(_TRIALS_BEFORE_PRUNING)
        study, watched = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner), None
        for number in range(1, trials + 1):
            asked = study.ask()
            values = {
                key: own.drawn(asked, key) if isinstance(own, Range) else asked.suggest_categorical(key, own)
                for key, own in self._space.items()
            }
            config = self._config(values)
            # Trials are compared after the same number of samples.
            batch = 1 if config.train.batch_size == "auto" else config.train.batch_size
            pruning: list[Any] = [_Pruning(asked, *watched, batch)] if watched and not config.data.folds else []
            yield (trial := self._tried(f"{number} of {trials}", f"trial-{number:03}", values, pruning))
            if not (score := trial.listed.score) or score.value is None:
                study.tell(asked, state=optuna.trial.TrialState.PRUNED)  # the sampler then counts it among the worst
                continue
            watched = score.metric, (sign := 1 if score.mode == "max" else -1)
            for step, reached in trial.curve.items():
                asked.report(sign * reached, step * batch)
            if trial.listed.state == "stopped early" and not (
                config.train.patience_epochs or config.train.patience_steps
            ):
                study.tell(asked, state=optuna.trial.TrialState.PRUNED)
            else:
                study.tell(asked, sign * score.value)

    def _tried(self, place: str, name: str, values: Mapping[str, str], callbacks: Sequence[Any] = ()) -> Trial:
        own = {"run.dir": (folder := f"{self.folder}/{name}"), "log.wandb.group": self._group}
        overrides = [f"{key}={value}" for key, value in values.items()]
        log.info(f"Trial {place}: {' '.join(overrides)}")
        # The folder comes last, as JSON, so that it overrules the sweep's own and stays text.
        overrides += [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in own.items()]
        listed, curve = on_every_process(partial(_carry_out, callbacks=callbacks), [self._layers, overrides])
        if listed.state != _FAILED and not listed.score:
            raise UserError("The trials have no validation data to be compared on. Set data.val or data.holdout.")
        return Trial(folder, values, listed, curve)


def _named_after(values: Mapping[str, str]) -> str:
    """A trial keeps its folder when the grid gets more values."""
    shown = redacted(dict(sorted(values.items())))
    words = re.sub(
        r"[^\w.]+", "-", "-".join(f"{key.rpartition('.')[2]}-{one}" for key, one in shown.items()), flags=re.A
    )
    return f"{words[:60].strip('-.')}-{hashlib.sha256(json.dumps(shown).encode()).hexdigest()[:6]}"


@dataclass
class _Pruning:
    """A callback without a state, so that a resumed trial decides the same."""

    trial: Any
    metric: str
    sign: int
    batch: int

    def on_eval(self, run: Any) -> None:
        (trial := deepcopy(self.trial)).report(
            self.sign * run.metrics.get(self.metric, math.inf), run.step * self.batch
        )
        if self.metric in run.metrics and trial.should_prune():
            run.stop()


def _carry_out(config: Config, callbacks: Sequence[Any]) -> tuple[Listed, dict[int, float]]:
    try:
        with without_conclusions():
            run_for_summary(config, callbacks)
    except NotFiniteError as error:
        log.warning(f"The trial has failed, and the sweep goes on. {error}")
        return Listed(_FAILED, cause=str(error)), {}
    return join(config.backend).on_main(partial(_results, config))


def _results(config: Config) -> tuple[Listed, dict[int, float]]:
    store = open_store(str(config.run.dir), config.run.retry_seconds)
    if not (score := (listed := Listed.read(store)).score):
        return listed, {}
    rows = RunFolder(store).read_metrics()
    return listed, {row["step"]: row[score.metric] for row in rows if row.get(score.metric) is not None}


def outcome(folder: str, trials: Sequence[Trial]) -> dict[str, Any]:
    """The best is chosen by validation alone, and only among trials that are scored alike."""
    return {
        "folder": folder,
        "trials": [{"run": one.folder, **one.listed.facts(), "keys": redacted(dict(one.values))} for one in trials],
        "best": next(iter(ranked({one.folder: one.listed for one in trials})), None),
    }
