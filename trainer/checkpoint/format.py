"""The JSON files of a run and a checkpoint, as docs/checkpoint-format.md specifies them."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trainer.errors import RunError, UserError
from trainer.storage import Store

FORMAT_VERSION = 4
# The sections of tensors. Each has its own files.
MODEL, OPTIMIZER, PROCESSES = "model", "optimizer", "processes"
GROUPS, EMA, EMA_PROCESSES = "groups", "ema", "ema-processes"
OBJECTS = "objects"
FROZEN = "frozen"  # the part of the model's section that the checkpoints of a run share


class DamagedError(RunError):
    """A stored file is missing, or is not what was written."""


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, protected_namespaces=())


class _Document(_Part):
    def encode(self) -> bytes:
        # JSON has no NaN or infinity, so they are written as text.
        content = {"format_version": FORMAT_VERSION, **json.loads(json.dumps(self.model_dump()), parse_constant=str)}
        return json.dumps(content | {"sha256": _digest(content)}, indent=1).encode() + b"\n"

    @classmethod
    def read(cls, store: Store, name: str) -> Self:
        raw, location = store.read(name), store.locate(name)
        try:
            content = json.loads(raw or b"")
            version, recorded = content["format_version"], content.pop("sha256", None)
            if version > FORMAT_VERSION:
                raise UserError(
                    f"{location} has format version {version}, and this release reads up to {FORMAT_VERSION}. "
                    "Upgrade portable-trainer."
                )
            if recorded == _digest(content):
                return cls.model_validate(content)
        except (ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{location} is cut short or altered")


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass
class Progress:
    """How far a run has come. A checkpoint holds it, so that a resumed run logs what an unbroken one would."""

    step: int = 0
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # a sum and a count of steps, by metric
    last_row: dict[str, int | float] = field(default_factory=dict)
    timed_steps: int = 0
    timed_seconds: float = 0.0
    timed_totals: dict[str, float] = field(default_factory=dict)  # each other rate of the rows, times its seconds
    # For early stopping: the last evaluation that counted as an improvement, with its metric by name.
    improved_step: int = 0
    improved_to: dict[str, float] = field(default_factory=dict)
    stopped: bool = False  # by a callback
    empty_steps: int = 0  # those whose loss had no term, as when every label is ignored
    unreadable: list[dict[str, str]] = field(default_factory=list)  # the split, name and reason of each that it has met


class DataRecord(_Part):
    samples: int
    fingerprint: str


class RunRecord(_Document):
    """What a run is. A resume is compared with it."""

    config: dict[str, Any]  # resolved, by dotted key
    automatic: list[str]  # the keys that were left on auto
    steps: int
    micro_batch_sizes: list[int]  # each that the run has used, the present one last
    data: dict[str, DataRecord]  # by split
    classes: list[str] | None
    preprocessing: dict[str, Any] | None
    tensors: dict[str, list[int]]  # the shape of each parameter and buffer
    frozen: list[str]
    wandb_id: str
    # Version 1 has neither.
    split: dict[str, Any] | None = None
    input_shape: list[int] | None = None  # of one sample, if it is one tensor
    # From version 3: the user's optimizer, scheduler and callbacks, each by its class and settings.
    objects: dict[str, str] = {}
    numerics: dict[str, Any] = {}  # under backend.exact, what else the bits depend on
    target: dict[str, Any] | None = None  # the kind of labels. None is multiclass
    # From version 4: what the user's model, loss, optimizer and scheduler were measured to do.
    traits: dict[str, Any] = {}

    @property
    def rules(self) -> int:
        """The format version whose rules the run was begun under, and keeps."""
        return self.config.get("data.rules", 3)

    @property
    def is_version_1(self) -> bool:
        return "split" not in self.model_fields_set

    @property
    def is_compat(self) -> bool:
        """Whether its data is read as the first release read it."""
        return self.config.get("data.compat", self.preprocessing is not None)

    @property
    def known_split(self) -> dict[str, Any] | None:
        """With what a run of version 1 knows of a hold-out, in case it had one."""
        if self.split or not (self.preprocessing and "val" in self.data and self.config["data.holdout"]):
            return self.split
        train, val = self.data["train"], self.data["val"]
        known = {"share": self.config["data.holdout"], "samples": train.samples + val.samples}
        return known | {"fingerprint": val.fingerprint, "classes": self.classes}


class Best(_Part):
    metric: str
    mode: Literal["max", "min"]
    value: float
    step: int


class TensorFile(_Part):
    name: str
    section: str
    bytes: int
    sha256: str
    folder: str | None = Field(None, pattern=r"^frozen-\d+$")  # beside the checkpoint's own, if the file is shared


class SavedLossScale(_Part):
    scale: float
    good_steps: int


class Manifest(_Document):
    """Written last: a checkpoint counts once it has one."""

    progress: Progress
    best: Best | None
    loss_scale: SavedLossScale | None
    processes: int
    run: RunRecord
    files: list[TensorFile]
