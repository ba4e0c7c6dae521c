"""A WebDataset tar's samples and labels, found in the same way whether it is read whole or streamed."""

import json
import os
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from trainer.data.formats.columns import columns_of_labels
from trainer.data.formats.naming import named_as
from trainer.data.formats.tar_members import AmbiguousKeyError, Members, samples_in
from trainer.data.reading import Reading
from trainer.data.splits.groups import columns_beside
from trainer.errors import UserError
from trainer.utils import first_line, some_of

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+([eE][+-]?[0-9]{1,2})?)?")


class Fields(NamedTuple):
    """Says where a sample has its content and its label. They are columns, or the endings of files."""

    images: str | None  # None for any sample's ending
    labels: str  # such as cls, or json.label


class EvictedError(Exception):
    """The file has been emptied, because the cache needed its room."""


class Tar:
    """The samples of a plain tar that is open."""

    def __init__(self, descriptor: int, where: str, config: Reading) -> None:
        self._descriptor, self._where, self._config = descriptor, where, config
        self._leniently, self._extensions = config.has_plain_archives, config.formats.extensions
        try:
            self.samples = samples_in(descriptor, self._leniently)
        except AmbiguousKeyError as key:
            raise UserError(
                f"{where} has several samples named {key}, and which of their files belong together is not clear. "
                "Give each sample a name of its own."
            ) from None
        except ValueError as error:
            if not os.fstat(descriptor).st_size:
                raise EvictedError from None
            raise UserError(f"{where} is cut short or damaged ({first_line(error)}). Write it again.") from None

    def read(self, members: Members, ending: str) -> bytes | None:
        if ending not in members:
            return None
        start, size = members[ending]
        if len(content := os.pread(self._descriptor, size, start)) < size:
            raise EvictedError
        return content

    def content_ending(self, row: int, named: str | None) -> str:
        return named or next((one for one in self.samples[row] if f".{one}" in self._extensions), "")

    def value(self, row: int, field: str) -> Any:
        """Returns a label or another field as JSON would hold it, and None if there is none."""
        members = self.samples[row]
        ending, *inner = [field] if field in members else field.split(".")
        if (content := self.read(members, ending)) is None:
            return None
        value = _parsed(content, ending, self._leniently)
        for name in inner:
            value = value.get(name) if isinstance(value, dict) else None
        return value

    @property
    def content_endings(self) -> list[str]:
        """These are the endings of the first sample's files of content."""
        return [ending for ending in self._first if f".{ending}".endswith(self._extensions)]

    @property
    def _first(self) -> Members:
        """It passes over a file on its own, such as a README."""
        whole = (one for one in self.samples if len(one) > 1 or self._leniently)
        return next(whole, self.samples[0] if self.samples else Members("", {}))

    def other_fields(self) -> list[str]:
        """Returns the endings of the first sample's other files, and the keys of its JSON."""
        names = [ending for ending in self._first if ending not in self.content_endings]
        for ending in [name for name in names if name.endswith("json")]:
            if isinstance(value := _parsed(self.read(self._first, ending) or b"", ending, False), dict):
                names += [f"{ending}.{name}" for name in value]
        return names

    def content_field(self) -> str | None:
        if self._config.images:
            return named_as(self._config.images, self._first, "data.images", self._where)
        if len(endings := self.content_endings) != 1:
            raise UserError(
                f"Which file of a sample in {self._where} holds its content? "
                f"Set data.images to one of {some_of(self._first)}."
            )
        return endings[0] if "." in endings[0] else None

    def label_fields(self) -> list[str]:
        return columns_of_labels(self.other_fields(), (), self._config, self._where)

    def fields_beside(self, labels: Collection[str]) -> dict[str, str]:
        """Returns the fields of groups and folds, by their keys."""
        return columns_beside([name for name in self.other_fields() if name not in labels], self._config)


def _parsed(content: bytes, ending: str, leniently: bool) -> Any:
    """Of plain text, only a plain number or a list is parsed, so that the names 1e3 and true stay as they are."""
    is_json, text = ending.endswith("json"), content.decode("utf-8-sig", "replace").strip()
    if not (is_json or leniently):
        if ending == "cls" and re.fullmatch(r"-?[0-9]{1,18}", text):
            return int(text)
        if not (_NUMBER.fullmatch(text) or text.startswith("[")):
            return text or None
    try:
        return json.loads(content)
    except (ValueError, RecursionError):
        return None if is_json else text or None
