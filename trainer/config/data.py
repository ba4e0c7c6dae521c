"""The `data` section."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.config.images import ImageKeys
from trainer.config.section import Auto, Count, Fraction, Natural, Positive, Probability, Section, Text, key
from trainer.config.text import TextKeys


class RecordKeys(Section):
    """These say where the samples are, and how they are labelled and split, in any modality."""

    alternatives = (("source", "mix"),)

    modality: Text = key(
        "auto", "`images`, `text`, or `module:class` for your own. auto goes by the task and the model"
    )
    source: Text | None = key(None, "A folder, a file, a name or a URL")
    mix: Annotated[dict[Text, Positive], Field(min_length=1)] | None = key(
        None, "For text, `{source: weight}` in place of one source. A weight is its share of the rows that are drawn"
    )
    val: Text | None = key(None, "Another source for validation, or `holdout`")
    test: Text | None = key("auto", "Another source to score once at the end; null for none")
    exclude: Text | tuple[Text, ...] = key((), "Patterns of files and folders to leave out, such as `*_mask.png`")
    holdout: Fraction = key(0.1, "The share of each class held out if there is no validation split")
    min_val_classes: Probability = key(0.5, "The share of training's classes that validation must have")
    split_by: Literal["content", "position"] = key(
        "content", "`position` may part copies and groups that are not named, and holds out a stream's whole shards"
    )
    images: Text | None = key(None, "The images' column (by name, or by number from 1), array or variable")
    labels: Text | Annotated[tuple[Text, ...], Field(min_length=1)] | None = key(
        None, "The same for the labels, or a list of columns; or `folders`"
    )
    spellings: Literal["auto", "merge", "keep", "exact"] = key(
        "auto", "What happens to labels such as `Cat` and `cat`. auto refuses them, and `exact` keeps stray spaces too"
    )
    numbered_classes: Literal["sorted"] | tuple[Text, ...] | None = key(
        None,
        "The classes that a label file's numbers, or a plain state dict's outputs, stand for: `sorted`, or their names",
    )
    group: Text | None = key(
        None, "A column, such as a patient, whose groups are never split; or `none`. Default: those found"
    )
    folds: Annotated[int, Field(ge=2)] | Text | None = key(None, "Cross-validation: a number of folds, or a column")
    fold: Natural | Text | None = key(None, "The one to validate on. With none, all are trained in turn")
    subset: Text | None = key(None, "The configuration of a set on the hub")
    encoding: Text | None = key(None, "A table's, such as `cp1251`, if it is not found")
    screen: bool | Literal["auto", "lazy"] = key(
        "auto",
        "Find the unreadable samples before training. `lazy` replaces them as they come, and is auto for large sets",
    )
    stream: Auto | bool = key("auto", "Read shards as they are needed. auto: if they would not fit the cache's disk")
    archives: Literal["auto", "plain"] = key(
        "auto",
        "`plain` ends a tar's keys at the first dot, gives shards the first one's classes, and merges inner zips",
    )
    mix_shards: Auto | Count = key("auto", "How many streamed shards a batch draws from. It changes the run")
    cache_mb: Auto | Positive = key("auto", "The cache's limit. auto: half of the room that it has and could have")
    max_unreadable: Probability = key(0.01, "The share of a split that may be left out, rounded up")
    cache_dir: Text | None = key(None, "Default: `~/.cache/portable-trainer`")
    workers: Auto | Natural = key("auto", "Loader processes for each training process")

    @property
    def origin(self) -> str | None:
        """Names the source, or those that are mixed."""
        return " + ".join(self.mix) if self.mix else self.source

    @property
    def group_column(self) -> str | None:
        return None if self.group == "none" else self.group

    @property
    def other_columns(self) -> dict[str, str]:
        """These are the columns that go with each sample beside its label, by the key that names them."""
        named = {"group": self.group_column, "folds": self.folds}
        return {key: name for key, name in named.items() if isinstance(name, str)}

    @property
    def has_plain_archives(self) -> bool:
        return self.archives == "plain"

    @field_validator("folds", "fold", mode="before")
    @classmethod
    def _numbers_as_numbers(cls, value: Any) -> Any:
        return int(value) if isinstance(value, str) and re.fullmatch(r"0|[1-9][0-9]{0,8}", value) else value

    @field_validator("images", "labels", "group", "numbered_classes", mode="before")
    @classmethod
    def _names_as_text(cls, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [str(item) if type(item) is int else item for item in value]
        return str(value) if type(value) is int else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.fold is not None and self.folds is None:
            raise ValueError("fold is one of data.folds: set that to a number or a column")
        if isinstance(self.folds, int) and self.fold not in (None, *range(min(self.folds, 10_000))):
            raise ValueError(f"fold must be a number from 0 to {self.folds - 1}")
        if self.folds and self.val not in (None, "holdout"):
            raise ValueError("each fold validates in turn: name the other samples in data.test, and remove data.val")
        return self


class DataConfig(TextKeys, ImageKeys, RecordKeys):
    """The section has the common keys, and those of each built-in modality."""
