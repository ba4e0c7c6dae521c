"""Reading a DeepSpeed JSON file as people save it."""

from pathlib import Path
from typing import Any

import hjson

from trainer.config.files import read_small_text
from trainer.errors import UserError

_DEEPEST = 20


def read_deepspeed_file(path: Path) -> dict[str, Any]:
    """Returns the file's values by dotted key."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        names = [name for name, _ in pairs]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UserError(f"{path} has {twice[0]} twice. Keep one.")
        return dict(pairs)

    try:
        text = read_small_text(path)
        if not text.strip():
            raise UserError(f"{path} is empty. Name a DeepSpeed JSON file.")
        # As DeepSpeed reads it: files in use have comments and trailing commas.
        tree = hjson.loads(text, object_pairs_hook=unique)
    except hjson.HjsonDecodeError as error:
        raise UserError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}.") from None
    except UnicodeError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    except (IndexError, RecursionError):
        raise UserError(f"{path} is not valid JSON: it is cut short, or nested too deeply.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold one JSON object, with DeepSpeed's settings as its keys.")
    return _flat(tree, "")


def _flat(tree: dict[str, Any], prefix: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict) and prefix.count(".") < _DEEPEST:
            values |= _flat(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = value
    return values
