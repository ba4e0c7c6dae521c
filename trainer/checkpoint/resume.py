"""What a folder already holds, and whether this command may go on with it."""

import glob
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.checkpoint.format import DamagedError, Manifest, RunRecord
from trainer.checkpoint.ownership import CHECKPOINTS, EMA_WEIGHTS, RECORD, WEIGHTS, check_folder, is_foreign
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.store import CheckpointStore
from trainer.config import Config, flattened, updated
from trainer.config.keys import GIVEN_TO_FIT, default_of, is_layout
from trainer.errors import RunError, TrainerError, UserError
from trainer.redaction import redacted
from trainer.storage import open_store
from trainer.utils import log, some_of

# Compared in other ways: the length by its steps, and the data by its content, so that it may move.
_NOT_COMPARED = (
    *("train.epochs", "train.steps", "train.micro_batch_size"),
    *("data.source", "data.val", "data.test", "data.images", "data.labels", "data.subset", "data.encoding"),
    *("data.image_dir", "data.stream", "task.kind", "distill.weights"),
    *("data.exclude", "data.spellings", "data.numbered_classes"),
    *("data.mix", "data.text", "data.prompt", "data.response", "text.template"),
)
_OF_THE_BASE = ("model.name", "model.revision", "model.weights")  # it is compared by its digest, so that it may move
_BY_THE_LENGTH = ("optim.backbone_lr", "augment.policy_share")  # on auto. A run that grows keeps them
_MOST_ROUNDING = 2e-5


@dataclass(frozen=True)
class StoredRun:
    """All None for a new folder."""

    record: RunRecord | None = None
    checkpoint: Manifest | None = None
    summary: dict[str, Any] | None = None  # only a finished run has one

    @property
    def resume_record(self) -> RunRecord | None:
        """Returns the record, if the run got far enough to have anything to lose."""
        return self.record if self.checkpoint or self.summary else None


def peek(folder: RunFolder, with_ema: bool) -> StoredRun | None:
    """Tells without the lock that the folder is new, or holds a finished run. Otherwise it returns None."""
    check_folder(store := folder.store, with_ema)
    if not (entries := set(store.entries())) & {RECORD, CHECKPOINTS}:
        return StoredRun()
    if WEIGHTS in entries and (summary := folder.read_summary()):
        with suppress(DamagedError):
            return StoredRun(RunRecord.read(store, RECORD), None, summary)
    return None


def read_stored_run(folder: RunFolder) -> StoredRun:
    summary, checkpoint = folder.read_summary(), CheckpointStore(folder.store).newest_whole()
    # A checkpoint carries its own record, so that it can be resumed with nothing else beside it.
    if checkpoint and not (summary and summary["steps"] > checkpoint.run.steps):
        return StoredRun(checkpoint.run, checkpoint, summary)
    store = folder.store
    if not summary and any(store.read(name, 1) and not is_foreign(store, name) for name in (WEIGHTS, EMA_WEIGHTS)):
        raise UserError(
            f"{store.location} holds the final weights of a run, and no checkpoint to go on from. For a new run, set "
            f"run.dir to another folder; model.weights={store.location} starts it from these weights."
        )
    if not (summary or RECORD in folder.store.entries()):
        return StoredRun()
    try:
        return StoredRun(RunRecord.read(folder.store, RECORD), checkpoint, summary)
    except DamagedError as error:
        raise RunError(f"{error}. Restore it from a backup, or set run.dir to another folder.") from None


def inherited_settings(asked: Mapping[str, Any], record: RunRecord, processes: int) -> dict[str, Any]:
    """Returns what a resume keeps of the stored run: what auto came to, and the settings that a migration gave it.

    `asked` is the command's config, by dotted key.
    """
    decided = [*record.automatic, *record.kept, *(("data.screen", "data.stream") if record.preprocessing else ())]
    settings = {key: record.config[key] for key in decided if asked[key] == default_of(key)}
    settings |= {key: record.config[key] for key in _BY_THE_LENGTH if asked[key] == "auto" and key in record.config}
    for key, value in record.stands_for.items():
        if asked[key] == value and not asked["run.accept_changes"]:
            log.warning(f"The run began with {key}={record.config[key]}, and keeps it.")
            settings[key] = record.config[key]
    batch, micro, present = asked["train.batch_size"], asked["train.micro_batch_size"], record.micro_batch_sizes[-1]
    if batch == "auto":
        batch = settings["train.batch_size"] = record.config["train.batch_size"]
    # The command may still name a size that the run gave up, when it moved to more processes.
    was_given_up = micro in record.micro_batch_sizes and batch // micro < processes
    if (micro == "auto" or was_given_up) and batch % present == 0:
        settings["train.micro_batch_size"] = present
    return settings


def differences(old: RunRecord, new: RunRecord, asked_micro_batch: int | str) -> list[str]:
    # A key that a later release added had its default in the older run.
    before = redacted(flattened(updated(Config(), old.config)))
    lines = [
        f"{key}: {json.dumps(before[key])} -> {json.dumps(value)}"
        for key, value in new.config.items()
        if before[key] != value
        and not is_layout(key)
        and key not in _NOT_COMPARED
        and not (key in _OF_THE_BASE and "base" in old.data and "base" in new.data)
        and GIVEN_TO_FIT not in (before[key], value)
    ]
    if asked_micro_batch not in ("auto", *old.micro_batch_sizes):
        lines.append(f"train.micro_batch_size: {old.micro_batch_sizes[-1]} -> {asked_micro_batch}")
    if new.steps < old.steps:
        lines.append(f"the length (train.epochs or train.steps): {old.steps} steps -> {new.steps} steps")
    for name in dict.fromkeys([*old.objects, *new.objects]):
        if old.objects.get(name) != new.objects.get(name):
            lines.append(f"the {name}: {old.objects.get(name, 'none')} -> {new.objects.get(name, 'none')}")
    # Each is compared only where both runs have it, as an earlier release or another torch measures less.
    for name in (name for name in new.traits if name in old.traits and not _alike(old.traits[name], new.traits[name])):
        lines.append(f"{name}: {_shown(old.traits[name])} -> {_shown(new.traits[name])}")
    for split in ("train", *sorted(name for name in old.data | new.data if name.startswith("val"))):
        if old.data.get(split) != new.data.get(split):
            counts = [record.data[split].samples if split in record.data else 0 for record in (old, new)]
            lines.append(f"the {split} data has other contents: {counts[0]} samples -> {counts[1]} samples")
    if old.data.get("teacher") != new.data.get("teacher"):
        lines.append("the teacher has other weights")
    if old.data.get("base") != new.data.get("base"):
        lines.append(f"the model that it started from: {old.config['model.name']} had other weights or another config")
    if "weights" in old.data and "weights" in new.data and old.data["weights"] != new.data["weights"]:
        lines.append("model.weights holds other weights than the run started from")
    if old.classes != new.classes:
        lines.append(f"the classes: {some_of(old.classes or ())} -> {some_of(new.classes or ())}")
    if reshaped := _reshaped(old, new):
        lines.append(f"the model's tensors: {some_of(reshaped)}")
    elif refrozen := sorted(set(old.frozen) ^ set(new.frozen)):
        lines.append(f"whether these are frozen: {some_of(refrozen)}")
    return lines


def _alike(old: Any, new: Any) -> bool:
    """Allows for another machine's rounding."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_alike, old, new))
    if isinstance(old, float) and isinstance(new, float):
        return math.isclose(old, new, rel_tol=_MOST_ROUNDING)
    return bool(old == new)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return some_of(map(_shown, value))
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _reshaped(old: RunRecord, new: RunRecord) -> list[str]:
    return [name for name in old.tensors | new.tensors if old.tensors.get(name) != new.tensors.get(name)]


def check_resumable(stored: StoredRun, new: RunRecord, asked: Config, location: str) -> None:
    """Raises unless the run may go on, and says what changes if it does."""
    old = stored.resume_record
    if old is None:
        if stored.record:
            log.info(f"The run in {location} ended before its first checkpoint, so it starts again.")
        return
    lines = differences(old, new, asked.train.micro_batch_size)
    listed = "".join(f"\n  {line}" for line in lines)
    afresh = f"For a new run, set run.dir to another folder; model.weights={location} starts it from these weights."
    same_state = not _reshaped(old, new) and _state_kind(old) == _state_kind(new)
    same_state &= not old.borrowed or old.data.get("base") == new.data.get("base")
    acceptable = stored.checkpoint is not None and same_state and new.steps > stored.checkpoint.progress.step
    if lines and not (acceptable and asked.run.accept_changes):
        accept = " To go on from the checkpoint with the changes, set run.accept_changes=true." if acceptable else ""
        raise UserError(
            f"{location} holds a run that differs from this one:{listed}\n"
            f"Undo the changes to resume it. {afresh}{accept}"
        )
    if stored.checkpoint is None:
        raise UserError(f"The run in {location} has no checkpoint left to go on from. {afresh}")
    if lines:
        log.warning(f"The run goes on with these changes, and so differs from an unbroken one:{listed}")
    if old.numerics and (changed := changed_numerics(old.numerics, new.numerics)):
        log.warning(f"The run will not have the bits of an unbroken one, because these have changed: {changed}.")
    if new.steps > old.steps:
        log.info(f"The run grows from {old.steps} to {new.steps} steps. From here on, the longer schedule applies.")


def goes_on_alike(old: RunRecord, new: RunRecord) -> bool:
    """Tells whether a resume that has no `differences` also keeps the length, the micro-batch and the arithmetic."""
    outlines = [
        (one.steps, one.micro_batch_sizes[-1], one.numerics, one.config["backend.precision"]) for one in (old, new)
    ]
    return outlines[0] == outlines[1]


def changed_numerics(old: dict[str, Any], new: dict[str, Any]) -> str:
    if not new:
        return "backend.exact true -> false"
    return ", ".join(f"{key} {value} -> {new.get(key)}" for key, value in old.items() if new.get(key) != value)


def hint_at_a_shorter_run(folder: Path, new: RunRecord) -> None:
    """A default folder's name follows from the length too, so a longer run would start again without a word."""
    if not re.fullmatch(r".+-[0-9a-f]{8}", folder.name):
        return
    for other in sorted(folder.parent.glob(f"{glob.escape(folder.name[:-8])}*/{RECORD}")):
        with suppress(TrainerError, ValueError):
            old = RunRecord.read(open_store(str(other.parent), 0), RECORD)
            if old.steps < new.steps and not differences(old, new, "auto"):
                log.warning(
                    f"This run starts from nothing. To go on from {old.steps} steps, add run.dir={other.parent}"
                )


def _state_kind(record: RunRecord) -> tuple[Any, ...]:
    """Returns a value that two optimizers share if they keep the same tensors."""
    config, own = record.config, record.objects.get("optimizer", "").partition(" ")[0]
    return (own,) if own else (config["optim.name"], bool(config["optim.momentum"]), config.get("optim.args", {}))
