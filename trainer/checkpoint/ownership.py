"""Telling the files that a run wrote from other people's of the same names. Only the former are replaced or removed."""

import re

from trainer.errors import UserError
from trainer.storage import Store
from trainer.utils import some_of

CHECKPOINTS, MANIFEST = "checkpoints", "checkpoint.json"
RECORD, CONFIG, METRICS, SUMMARY = "run.json", "config.yaml", "metrics.jsonl", "summary.json"
WEIGHTS, EMA_WEIGHTS = "model.safetensors", "model-ema.safetensors"
UNREADABLE, ENVIRONMENT, CELL = "unreadable.json", "environment.json", "cell.json"
REPORT, VALIDATION = "report.html", "val-answers.json"
PREDICTIONS, SCORES = "val-predictions.csv", "val-scores.safetensors"
FOLDS, OUT_OF_FOLD = "folds.json", "oof.csv"

# What every release has written into each. A damaged file of ours still has it.
_MARKS = {
    RECORD: rb'"micro_batch_sizes"|\A\{\s*"format_version": \d+,\s*"config": \{\s*"seed"',
    MANIFEST: rb'"micro_batch_sizes"|\A\{\s*"format_version": \d+(\}|,\s*"progress")',
    CONFIG: rb"(?ms)^seed: .*^run:.*^backend:",
    METRICS: rb'\A\{"step": \d+, "time": [\d.]+, "epoch": ',
    SUMMARY: rb'"steps": \d+,\s*"stopped_early"',
    ENVIRONMENT: rb'\A\{\s*"seed": \d+,\s*"versions"',
    UNREADABLE: rb'\A\[\s*\{\s*"split": "\w+",\s*"name"',
    VALIDATION: rb'\A\{\s*"step": \d+,\s*"classes"',
    REPORT: rb'<meta name="generator" content="portable-trainer">',
    **dict.fromkeys((WEIGHTS, EMA_WEIGHTS, SCORES), rb'"producer":"portable-trainer"'),
    PREDICTIONS: rb'\A"?path"?,.*,"?true_.*,"?loss"?\n',
    OUT_OF_FOLD: rb'\A"?path"?,.*,"?true_.*,"?fold"?,"?loss"?\n',
    FOLDS: rb'"producer": "portable-trainer"',
    ".lease": rb'"token": ',
}
_MOST_HEADER_BYTES = 100_000_000  # safetensors' own limit


def is_foreign(store: Store, name: str, kind: str | None = None) -> bool:
    """Tells whether a file is there that no run wrote. `kind` is the name that runs give it, if this is another."""
    kind, size = kind or name.rpartition("/")[2], None
    if kind in (WEIGHTS, EMA_WEIGHTS, SCORES):
        size = 8 + min(int.from_bytes(store.read(name, 8) or b"", "little"), _MOST_HEADER_BYTES)
    elif kind == METRICS:
        size = 100
    content = store.read(name, size)
    if not content or (kind == METRICS and re.fullmatch(rb'\{"step": [^\n}]*', content)):  # a kill's half line
        return False
    return re.search(_MARKS[kind], content) is None


def check_folder(store: Store, with_ema: bool) -> None:
    """Raises if a run would overwrite what is not its own. Files under other names are never touched."""
    entries = set(store.entries())
    if FOLDS in entries and not is_foreign(store, FOLDS):
        raise UserError(
            f"{store.location} holds a run of several folds. For another run, set run.dir to another folder."
        )
    steps = store.entries(CHECKPOINTS)
    manifests = [f"{CHECKPOINTS}/{step}/{MANIFEST}" for step in steps if re.fullmatch(r"step-\d{8,}", step)]
    needed = {RECORD, CONFIG, METRICS, SUMMARY, ENVIRONMENT, WEIGHTS, *([EMA_WEIGHTS] if with_ema else [])} & entries
    is_a_run = any(store.read(name, 1) and not is_foreign(store, name) for name in (RECORD, *manifests))
    foreign = [name for name in (*sorted(needed), *manifests) if not is_a_run or is_foreign(store, name)]
    foreign += [".lease"] if ".lease" in entries and is_foreign(store, ".lease") else []
    if not is_a_run and steps:
        foreign = [*(name for name in foreign if name not in manifests), f"{CHECKPOINTS}/"]
    if foreign:
        what = f"has {some_of(foreign)}, which its run did not write and" if is_a_run else ""
        what = what or f"is not a run's folder, but has {some_of(foreign)}, which a run"
        raise UserError(f"{store.location} {what} would overwrite. Move that away, or set run.dir to another folder.")


def check_folder_of_folds(store: Store) -> None:
    entries = set(store.entries())
    if RECORD in entries:
        raise UserError(f"{store.location} holds a single run. For several folds, set run.dir to another folder.")
    is_ours = FOLDS in entries and not is_foreign(store, FOLDS)
    if foreign := [n for n in (FOLDS, SUMMARY, OUT_OF_FOLD) if n in entries and (not is_ours or is_foreign(store, n))]:
        raise UserError(
            f"{store.location} has {some_of(foreign)}, which the folds would overwrite. Move that away, or set "
            "run.dir to another folder."
        )
