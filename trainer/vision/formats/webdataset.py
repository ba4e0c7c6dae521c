"""A WebDataset tar's images and labels, found in the same way whether it is read whole or streamed."""

import json
import os
import re
from typing import Any, NamedTuple

from trainer.errors import UserError
from trainer.utils import first_line, some_of
from trainer.vision.formats.listing import IMAGE_EXTENSIONS
from trainer.vision.formats.naming import LABEL_NAMES, named_as, usual
from trainer.vision.formats.reading import Reading
from trainer.vision.source import UnlabelledError
from trainer.vision.stream.tars import AmbiguousKeyError, Members, samples_in

_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+([eE][+-]?[0-9]{1,2})?)?")


class Fields(NamedTuple):
    """Where a sample has its image and its label: columns, or the endings of files."""

    images: str | None  # None for any image's ending
    labels: str  # such as cls, or json.label


class EvictedError(Exception):
    """The file has been emptied, because the cache needed its room."""


class Tar:
    """The samples of a plain tar that is open."""

    def __init__(self, descriptor: int, where: str, leniently: bool = False) -> None:
        self._descriptor, self._where, self._leniently = descriptor, where, leniently
        try:
            self.samples = samples_in(descriptor, leniently)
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

    def image_ending(self, row: int, named: str | None) -> str:
        return named or next((one for one in self.samples[row] if f".{one}" in IMAGE_EXTENSIONS), "")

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
    def pictures(self) -> list[str]:
        """The endings of the first sample's images."""
        return [ending for ending in self._first if f".{ending}".endswith(IMAGE_EXTENSIONS)]

    @property
    def _first(self) -> Members:
        """It passes over a file on its own, such as a README."""
        whole = (one for one in self.samples if len(one) > 1 or self._leniently)
        return next(whole, self.samples[0] if self.samples else Members("", {}))

    def other_fields(self) -> list[str]:
        """Returns the endings of the first sample's other files, and the keys of its JSON."""
        names = [ending for ending in self._first if ending not in self.pictures]
        for ending in [name for name in names if name.endswith("json")]:
            if isinstance(value := _parsed(self.read(self._first, ending) or b"", ending, False), dict):
                names += [f"{ending}.{name}" for name in value]
        return names

    def image_field(self, config: Reading) -> str | None:
        if config.images:
            return named_as(config.images, self._first, "data.images", self._where)
        if len(pictures := self.pictures) != 1:
            raise UserError(
                f"Which file of a sample in {self._where} is the image? "
                f"Set data.images to one of {some_of(self._first)}."
            )
        return pictures[0] if "." in pictures[0] else None

    def label_fields(self, config: Reading) -> list[str]:
        names = self.other_fields()
        if config.label_columns and names:
            return [named_as(name, names, "data.labels", self._where) for name in config.label_columns]
        by_field = {name.rpartition(".")[2]: name for name in reversed(names)}
        if not (found := usual(by_field, LABEL_NAMES, "data.labels", self._where)):
            fix = f"Set data.labels to one of {some_of(names, 12)}." if names else "Unpack a tar of class folders."
            raise UnlabelledError(f"{self._where} has no file known as labels. {fix}")
        return [by_field[found]]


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
