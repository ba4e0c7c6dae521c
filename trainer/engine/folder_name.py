"""The folder of a run that names none. The same command must come to the same one in every release. Free of torch."""

import hashlib
import json
import os
import re
import secrets
import time
from itertools import count
from pathlib import Path, PurePath
from typing import Any

from trainer.config import Config, flattened, updated
from trainer.config.keys import is_layout
from trainer.errors import UserError
from trainer.redaction import redacted

_calls = count()  # a script may call `fit` several times


def default_folder(config: Config, has_objects: bool) -> str:
    """`has_objects` says that `fit` was given objects, which the config does not describe."""
    if has_objects:
        return _of_this_launch()
    # Earlier releases left a URL's signature in the name, and their runs are still found by it.
    earlier = _named_after(values := _with_named_optimizer(config))
    return earlier if Path(earlier).is_dir() else _named_after(redacted(values))


def _with_named_optimizer(config: Config) -> dict[str, Any]:
    return flattened(updated(config, {"optim.name": "sgd"}) if config.optim.name == "auto" else config)


def _named_after(values: dict[str, Any]) -> str:
    # Defaults are left out, so that a key added in a later release does not move the folder.
    defaults = _with_named_optimizer(Config())
    chosen = {key: value for key, value in values.items() if value != defaults[key] and not is_layout(key)}
    source, model = PurePath(values["data.source"] or "mix").name, values["model.name"]
    name = values["task.factory"] or f"{source}-{PurePath(model).name if values['data.modality'] == 'text' else model}"
    return f"runs/{re.sub(r'[^A-Za-z0-9_]+', '-', name).strip('-')}-{_digest(chosen)}"


def _of_this_launch() -> str:
    """Each call gets a new folder, and finds it again when torchrun restarts the script."""
    # torchrun makes one temporary folder for a launch, with a folder inside for each attempt.
    launch, is_attempt, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("/attempt_")
    restarts = ["SLURM_RESTART_COUNT", *(() if is_attempt else ("TORCHELASTIC_RESTART_COUNT",))]
    if any(os.environ.get(name, "0") != "0" for name in restarts):
        raise UserError(
            "The launcher has started this job again, and without run.dir it would train from the beginning. "
            "Set run.dir to the folder of the run that it should resume, or to a new one."
        )
    if is_attempt:
        return f"runs/launch-{_digest(launch)}-{next(_calls)}"
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:8]
