"""The JSON files of a run and a checkpoint, as docs/checkpoint-format.md specifies them."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trainer.checkpoint.migrate import migrate_record
from trainer.errors import RunError, UserError
from trainer.storage import Store

FORMAT_VERSION = 5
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
                return cls.model_validate(content if version == FORMAT_VERSION else cls._migrated(content))
        except (ValueError, KeyError, TypeError):
            pass
        raise DamagedError(f"{location} is cut short or altered")

    @classmethod
    def _migrated(cls, content: dict[str, Any]) -> dict[str, Any]:
        return content | {"run": migrate_record(content["run"])} if "run" in content else migrate_record(content)


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


@dataclass
class SkippedStep:
    step: int
    cause: Literal["loss", "gradient", "spike"]  # the first two were not finite
    samples: list[dict[str, Any]] = field(default_factory=list)  # the index and name of each that was found to blame
    is_general: bool = False  # no sample was found that gives a finite step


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
    first_answers: list[str] = field(default_factory=list)  # a language model's, before step 1
    skipped: list[SkippedStep] = field(default_factory=list)
    recent_norms: dict[str, list[float]] = field(default_factory=dict)  # for train.spike_sigma, by phase
    changed_at: int = 0  # the last step from which the run went on with changes, so that no audit can span it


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
    borrowed: list[str] = []  # those of the frozen ones that no file holds, as they come from the base
    split: dict[str, Any] | None = None
    input_shape: list[int] | None = None  # of one sample, if it is one tensor
    objects: dict[str, str] = {}  # the user's optimizer, scheduler and callbacks, each by its class and settings
    numerics: dict[str, Any] = {}  # under backend.exact, what else the bits depend on
    target: dict[str, Any] | None = None  # the kind of labels. None is multiclass
    traits: dict[str, Any] = {}  # what the user's model, loss, optimizer and scheduler were measured to do
    # A migration fills in the next three.
    kept: dict[str, Any] = {}  # the settings that a resume takes where its command leaves them at their defaults
    stands_for: dict[str, Any] = {}  # the values that the run's command now gives in place of the recorded ones
    knows_test_split: bool = True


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
