"""The commands that suit a run next, ready to paste."""

import os
import re
from pathlib import Path

from trainer.checkpoint.ownership import CONFIG
from trainer.config.keys import GIVEN_TO_FIT
from trainer.config.text import GENERATING
from trainer.tracking.learning import better_weights
from trainer.tracking.logged_run import LoggedRun
from trainer.utils.shell import path_argument, trainer_command


def next_commands(run: LoggedRun) -> dict[str, str]:
    """Returns each command by what it does."""
    location, commands = path_argument(run.location), dict[str, str]()
    if _is_described_by_its_config(run) and run.summary:
        commands |= _using(run, location)
    elif _is_described_by_its_config(run) and not run.folds and "://" not in location:
        commands["Resume it"] = trainer_command("train", f"{location}/{CONFIG}", f"run.dir={run.location}")
    around = os.path.dirname(location.rstrip("/"))  # noqa: PTH120 (a path would fold the slashes of a URL)
    if not around.endswith(":"):  # the run is a whole bucket
        commands["Compare runs"] = trainer_command("runs", *([] if around == "runs" else [around or "."]))
    return commands


def _is_described_by_its_config(run: LoggedRun) -> bool:
    """The commands cannot build a model or read data that came from Python."""
    given = {"model", "train_data", "step"} & set(run.choices.own_objects if run.choices else ())
    has_source = run.config.get("data.source") or run.config.get("data.mix")
    return bool(has_source) and not given and run.config["model.name"] != GIVEN_TO_FIT


def _using(run: LoggedRun, location: str) -> dict[str, str]:
    assert run.summary
    weights = ["--weights", "best"] if better_weights(run) else []
    if run.noun != "text":
        purpose, sample = f"Label {run.noun}s", _a_folder_of_samples(run) or f"YOUR_{run.noun.upper()}S/"
    elif run.config["task.kind"] in GENERATING or "task" not in run.summary:
        purpose, sample = "Try a prompt", "Your prompt"
    else:
        purpose, sample = "Label a text", "Your text"
    commands = {purpose: trainer_command("predict", location, sample, *weights)}
    if run.folds:  # there is no one model to export
        return commands
    name = re.sub(r"[^\w-]+", "-", run.name).strip("-") or "model"
    form = ["--out", f"{name}.onnx"]
    if run.noun == "text":
        form = ["--format", "hf", *["--merge"] * bool(run.config.get("lora.rank")), "--out", f"{name}-hf"]
    return commands | {"Export it": trainer_command("export", location, *form, *weights)}


def _a_folder_of_samples(run: LoggedRun) -> str | None:
    """Returns a folder with validation samples in it, if they are files of their own and not rows of one."""
    names = (one.name for one in (run.validation.mistakes if run.validation else ()))
    return next((path_argument(str(Path(name).parent)) for name in filter(os.path.isfile, names)), None)
