"""The settings that matter most to a run, and what was chosen where its config left them open."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from trainer.utils.shell import shell_word

CHOICES = "choices"  # their section in environment.json


class Choices(BaseModel):
    main: dict[str, Any]  # by dotted key, whether the user or a recipe has set them
    automatic: dict[str, Any]  # what auto came to
    own_objects: list[str]  # the names of the arguments that `fit` was given

    @classmethod
    def stored(cls, content: Any) -> Self | None:
        with suppress(ValidationError):
            return cls.model_validate(content)
        return None

    def groups(self) -> dict[str, list[str]]:
        """Returns the start of each sentence, with its settings as they would be typed."""
        groups = {"The main settings are": self.main, "The trainer chose": self.automatic}
        return {start: as_overrides(settings) for start, settings in groups.items() if settings}


def as_overrides(settings: Mapping[str, Any]) -> list[str]:
    return [
        shell_word(f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}")
        for key, value in settings.items()
    ]
