"""Weights & Biases, through Accelerate's tracker. Only the first process talks to it."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accelerate import Accelerator

from trainer.checkpoint.ownership import CONFIG, EMA_WEIGHTS, WEIGHTS
from trainer.config import Config
from trainer.config.schema import WandbConfig
from trainer.errors import UserError
from trainer.redaction import redacted
from trainer.storage import Store
from trainer.tracking.validation import Example, Validation
from trainer.tracking.wandb_media import media
from trainer.tracking.wandb_offline import last_step
from trainer.utils import first_line, log
from trainer.utils.patching import replaced

_DEFAULT_PROJECT = "portable-trainer"
_MODES = {"online": "online", "run": "online", "offline": "offline", "dryrun": "offline", "disabled": "disabled"}


def wandb_mode(config: WandbConfig) -> str:
    if config.mode != "auto":
        return config.mode
    if asked := os.environ.get("WANDB_MODE"):
        if asked not in _MODES:
            raise UserError(f"WANDB_MODE is {asked}. Set it to online, offline or disabled.")
        return _MODES[asked]
    import wandb

    (stored := wandb.Settings()).update_from_system_settings()  # what `wandb offline` and `wandb disabled` write
    if stored.mode in ("offline", "dryrun", "disabled"):
        return _MODES[stored.mode]
    return "online" if config.project or os.environ.get("WANDB_PROJECT") else "offline"


class WandbTracker:
    def __init__(self, accelerator: Accelerator, config: Config, folder: Path, name: str, run_id: str) -> None:
        self._accelerator, self._config, self._folder, self._name = accelerator, config, folder, name
        self._id, self._settings = run_id, redacted(config.model_dump(mode="json"))
        self._run: Any = None
        self._logged_step = 0
        if os.environ.get("WANDB_MODE") == "":  # as a Compose file leaves it; wandb would refuse it
            del os.environ["WANDB_MODE"]
        mode = wandb_mode(config.log.wandb)
        self._users_run = getattr(sys.modules.get("wandb"), "run", None)
        if self._users_run is not None and mode != "disabled":
            with self._giving_up_on_failure():
                self._run = self._users_run
                self._run.config.update(self._settings, allow_val_change=True)
                self._run.define_metric("*", step_metric="step")
            return
        if mode == "online":
            try:
                self._start("online")
                return
            except Exception as error:  # whatever is wrong with the service, training matters more
                log.warning(
                    f"W&B logs offline, because it could not go online: {first_line(error)}. "
                    f"Upload the run later with: wandb sync {folder / 'wandb'}/offline-run-*"
                )
        if mode != "disabled":
            os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
            with self._giving_up_on_failure():
                if mode == "online":
                    _end_idle_client()
                self._start("offline")

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """The client runs a process of its own, which a scheduler's signal may end before the run has saved."""
        try:
            yield
        except Exception as error:
            self._run = None
            log.warning(f"W&B logging has stopped ({first_line(error)}). metrics.jsonl has every row.")

    def _start(self, mode: str) -> None:
        import wandb

        chosen = self._config.log.wandb
        # `init` alone would ask for a key at the terminal, and hold up a job that nobody is watching.
        if mode == "online" and not _has_login():
            raise ConnectionError("there is no login (run `wandb login`, or set WANDB_API_KEY)")
        settings = wandb.Settings(
            console="off",  # its wrapper around stderr would break the live display
            silent=True,
            init_timeout=chosen.timeout_seconds,
            finish_timeout=10 * chosen.timeout_seconds,
        )
        arguments = {
            "mode": mode,
            "id": self._id,
            "resume": "allow",  # offline too, or syncing a resumed run would replace its history
            "dir": self._folder.absolute(),  # the client's process may be from before a change of folder
            "entity": chosen.entity,
            "name": chosen.name or os.environ.get("WANDB_NAME") or self._name,
            "group": chosen.group,
            "tags": chosen.tags or None,
            "settings": settings,
        }
        project = chosen.project or os.environ.get("WANDB_PROJECT") or _DEFAULT_PROJECT
        # Named only now, so that the other processes and disabled runs never import wandb.
        self._accelerator.log_with, self._accelerator.trackers = ["wandb"], []
        with replaced(sys, "argv", redacted(sys.argv)):  # W&B records the command line
            self._accelerator.init_trackers(project, self._settings, {"wandb": arguments})
        self._run = self._accelerator.get_tracker("wandb", unwrap=True)
        # W&B drops a row whose own step goes back, so the charts use a step that is logged as a value.
        self._run.define_metric("*", step_metric="step")
        if mode == "online":
            log.info(f"W&B run: {self._run.url}")

    def skip_logged_steps(self) -> None:
        """A resumed run repeats the steps since its checkpoint, of which W&B has some already."""
        if self._run is not None and self._run is not self._users_run:
            with self._giving_up_on_failure():
                here = last_step(self._folder / "wandb", self._id)
                self._logged_step = max(here, 0 if self._run.offline else self._run.summary.get("step", 0))

    def log(self, row: Mapping[str, Any]) -> None:
        if self._run is not None and row["step"] > self._logged_step:
            with self._giving_up_on_failure():
                self._run.log({key: value for key, value in row.items() if key != "time"})

    def log_media(self, validation: Validation, samples: Callable[[], list[Example]]) -> None:
        if self._run is not None:
            with self._doing_without("the confusion matrix and the predictions"):
                examples = samples() if self._config.log.wandb.images else None
                if logged := media(validation, examples):
                    self._run.log({"step": validation.step, **logged})

    def log_model(self, store: Store, summary: Mapping[str, Any]) -> None:
        if self._run is None:
            log.warning("log.wandb.artifact is set, but W&B is not logging. The weights are in the run's folder.")
            return
        import wandb

        with self._doing_without("the model"):
            scores = {key: value for key, value in summary.items() if key.startswith(("val_", "test_", "steps"))}
            artifact = wandb.Artifact(f"model-{self._id}", "model", metadata=scores)
            for name in sorted({WEIGHTS, EMA_WEIGHTS, CONFIG} & set(store.entries())):
                with artifact.new_file(name, "wb") as file:
                    file.write(store.read(name))
            self._run.log_artifact(artifact)

    @contextmanager
    def _doing_without(self, what: str) -> Iterator[None]:
        """These need a writable folder for W&B's own copies, which a container may lack."""
        try:
            yield
        except Exception as error:
            log.warning(f"W&B has not taken {what} ({first_line(error)}). The run's folder has everything.")

    def close(self, summary: Mapping[str, Any] | None, preempted: bool) -> None:
        """`summary` is None for a run that did not reach its end."""
        if self._run is not None:
            with self._giving_up_on_failure():
                # The list of skipped steps has the names of the user's files.
                self._run.summary.update({key: value for key, value in (summary or {}).items() if key != "skipped"})
                if preempted:
                    self._run.mark_preempting()  # with an exit code, a sweep then queues the trial again
                if self._run is not self._users_run:
                    self._run.finish(exit_code=0 if summary else 1)  # `end_training` would destroy the process group


def _end_idle_client() -> None:
    """After a start that timed out, the client's process holds on to the run's id, and refuses it to the next."""
    import wandb

    if wandb.run is None:
        wandb.teardown()


def _has_login() -> bool:
    import wandb
    from wandb.sdk.lib import wbauth

    host = wandb.setup().settings.base_url
    return wbauth.authenticate_session(host=host, source="portable-trainer", prompt=False) is not None
