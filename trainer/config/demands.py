"""Settings from beside the config: a launcher's, or a DeepSpeed file's. They fill its gaps, and never override it."""

import json
from typing import Any

from trainer.config.layers import FROM_AN_OBJECT, Setting, Settings, flattened, merge, validate
from trainer.config.schema import Config
from trainer.errors import UserError


class Demands:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.config = validate(settings)
        values, defaults = flattened(self.config), flattened(Config())
        # A Config object does not tell which of its keys were given.
        self._given = {
            key: Setting(values[key], setting.origin)
            for key, setting in settings.items()
            if values.get(key) not in (None, "auto")
            and values[key] is not False
            and (setting.origin != FROM_AN_OBJECT or values[key] != defaults[key])
        }
        self._added: Settings = {}

    def get(self, key: str) -> Setting | None:
        """Returns what anyone has said of the key so far."""
        return self._added.get(key) or self._given.get(key)

    def add(self, key: str, value: Any, origin: str) -> None:
        if (earlier := self.get(key)) and earlier.value != value:
            raise _disagreement(key, earlier, f"{origin} asks for {_shown(value)}")
        self._added[key] = earlier or Setting(value, origin)

    def suggest(self, key: str, value: Any, origin: str) -> None:
        if not self.get(key):
            self.add(key, value, origin)

    def clear(self, key: str) -> None:
        self._given.pop(key, None)
        self._added.pop(key, None)
        self._settings = {name: setting for name, setting in self._settings.items() if name != key}

    def applied(self, section: str = "") -> Config:
        """With a section, the others stay as the config has them: they may be only half filled in."""
        settings = dict(self._settings)
        new = {key: value for key, value in self._added.items() if key not in self._given and key.startswith(section)}
        merge(settings, new)
        for key in self._given.keys() - settings.keys():  # such as momentum, when another optimizer is asked for
            other, setting = next(item for item in new.items() if item[0].partition(".")[0] == key.partition(".")[0])
            raise _disagreement(key, self._given[key], f"{setting.origin} asks for {other}={_shown(setting.value)}")
        return validate(settings)


def _disagreement(key: str, first: Setting, second: str) -> UserError:
    return UserError(f"{key} is {_shown(first.value)} ({first.origin}), but {second}. Set it in one place.")


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
