"""The settings that a format's reader is given."""

from typing import Self

from trainer.config import Config
from trainer.config.schema import DataConfig
from trainer.errors import UserError

FOLDERS = "folders"  # as data.labels, it makes every folder a class, whatever its name and any table say


class Reading(DataConfig):
    kind: str = "auto"
    known: tuple[str, ...] = ()  # the classes of training, or of the model, once there are any

    @classmethod
    def of(cls, config: Config, known: tuple[str, ...] = ()) -> Self:
        kind = "multiclass" if config.data.compat and config.task.kind == "auto" else config.task.kind
        return cls(**config.data.model_dump(), kind=kind, known=known)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return () if self.labels in (None, FOLDERS) else (self.labels,) if isinstance(self.labels, str) else self.labels

    @property
    def label_array(self) -> str | None:
        if len(self.label_columns) > 1:
            raise UserError(
                "data.labels names several columns, and this data has arrays. Name one, with a row an image."
            )
        return next(iter(self.label_columns), None)
