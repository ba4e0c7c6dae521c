"""Merging files, environment variables and overrides into one checked Config."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException
from pydantic import ValidationError

from trainer.checkpoint.migrate import RETIRED_KEYS, migrate_config
from trainer.config.files import check_references, check_size, find_config, in_decimal, read_config
from trainer.config.keys import LEAVES, SECTIONS, default_of, is_free_form, nearest_key
from trainer.config.schema import Config
from trainer.config.section import accepts
from trainer.config.text import text_defaults
from trainer.errors import UserError
from trainer.redaction import redacted

Layer: TypeAlias = Config | Mapping[str, Any] | str | Path
ConfigLike: TypeAlias = Layer | Sequence["ConfigLike"]

ENV_PREFIX = "TRAINER__"
FROM_AN_OBJECT = "the Config"


@dataclass(frozen=True)
class Setting:
    value: Any
    origin: str


Settings: TypeAlias = dict[str, Setting]


def load_config(*layers: ConfigLike) -> Config:
    """Merges the layers: files, mappings and Configs in order, then TRAINER__* variables, then key=value strings."""
    return validate(gather(*layers))


def gather(*layers: ConfigLike) -> Settings:
    """Returns each key that the layers give, with the one that gave it last."""
    flat = list(in_order(layers))
    _refuse_expanded_braces([str(layer) for layer in flat if is_override(layer)])
    merged: Settings = {}
    for layer in flat:
        if not is_override(layer):
            merge(merged, _migrated(_read_layer(layer)))
    for name, text in sorted(os.environ.items()):
        if name.startswith(ENV_PREFIX):
            key = name.removeprefix(ENV_PREFIX).lower().replace("__", ".")
            merge(merged, _migrated(_read_override(key, text, f"the variable {name}")))
    for layer in flat:
        if is_override(layer):
            key, _, text = str(layer).partition("=")
            merge(merged, _migrated(_read_override(key.strip(), text, "the command line")))
    return merged


def _migrated(layer: Settings) -> Settings:
    """A layer may be the config.yaml of a stored run, with keys of an earlier release."""
    values = migrate_config({key: setting.value for key, setting in layer.items()})
    for key in values.keys() & RETIRED_KEYS:
        raise UserError(f"{key} ({layer[key].origin}) is no longer a key. Remove it: a stored run keeps its own rules.")
    return {
        key: Setting(value, layer[key].origin if key in layer else "a retired key") for key, value in values.items()
    }


def _refuse_expanded_braces(overrides: list[str]) -> None:
    """A shell makes data.source=train-{0..7}.tar into eight overrides, of which the last would win."""
    for first, second in pairwise(overrides):
        key, ending = first.partition("=")[0], PurePath(first).suffix
        if key in ("data.source", "data.val", "data.test") and second.startswith(f"{key}=") and first != second:
            numbered = re.sub(r"\d+", "", first) == re.sub(r"\d+", "", second) and ending[1:].isalpha()
            if numbered or (ending in (".tar", ".tgz", ".gz", ".parquet") and second.endswith(ending)):
                raise UserError(
                    f"{first} is followed by {second}, as when a shell expands braces. "
                    f"Put the pattern in quotes: '{key}=train-{{000..127}}.tar'. Or give {key} once."
                )


def updated(config: Config, changes: Mapping[str, Any]) -> Config:
    """Returns a checked copy with some dotted keys changed. pydantic's own copy would skip the checks."""
    values = config.model_dump()
    for key, value in changes.items():
        _put(values, key, value)
    return Config.model_validate(values)


def flattened(config: Config) -> dict[str, Any]:
    """Every dotted key with its value, as JSON would hold it."""
    tree = config.model_dump(mode="json")
    return {key: reduce(getitem, key.split("."), tree) for key in LEAVES}


def to_yaml(config: Config) -> str:
    """Leaves out the keys that are null by default and still are, and the secrets of URLs."""
    tree: dict[str, Any] = {}
    for key, value in redacted(flattened(config)).items():
        if value is not None or default_of(key) is not None:
            _put(tree, key, value)
    return OmegaConf.to_yaml(_literal(tree))


def _literal(value: Any) -> Any:
    """Escapes text that would otherwise be read back as an interpolation."""
    if isinstance(value, dict):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_literal(item) for item in value]
    return value.replace("${", "\\${") if isinstance(value, str) else value


def in_order(layers: Any) -> Iterator[Any]:
    for layer in layers:
        yield from in_order(layer) if isinstance(layer, list | tuple) else [layer]


def is_override(layer: Any) -> bool:
    return isinstance(layer, str) and "=" in layer and not os.path.isfile(layer)  # noqa: PTH113 (long text is no error)


def _read_layer(layer: Any) -> Settings:
    if isinstance(layer, Config):
        return dict(_flatten("", _literal(layer.model_dump()), FROM_AN_OBJECT))
    if isinstance(layer, Mapping):
        return dict(_flatten("", layer, "the config mapping"))
    if not isinstance(layer, str | Path):
        raise UserError(f"A config is a path, a name, a mapping or a list of those, not a {type(layer).__name__}.")
    path = find_config(layer)
    return dict(_flatten("", read_config(path), str(path)))


def _read_override(key: str, text: str, origin: str) -> Settings:
    kind = LEAVES.get(key)
    # A folder named 007 or no is text, whatever YAML would make of it.
    if (
        accepts(kind, str)
        and not (text.startswith("{") and accepts(kind, dict))
        and not text.startswith(("[", "'", '"'))
        and text != "null"
    ):
        return {key: Setting(text, origin)}
    if text.startswith("[") and accepts(kind, str):  # YAML would take the pattern *.png for an alias
        text = re.sub(r"(?<=[\[,])\s*(\*[^,\]'\"]*?)\s*(?=[,\]])", r"'\1'", text)
    try:
        check_size(text, f"The value of {key}")
        value = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={in_decimal(text)}"]))["value"]  # type: ignore[index, call-overload]
    except (yaml.YAMLError, OmegaConfBaseException):
        raise UserError(f"Cannot read the value of {key}={text} ({origin}). Write a list as [1,2].") from None
    return dict(_flatten(key, value, origin))


def _flatten(key: str, value: Any, origin: str) -> Iterator[tuple[str, Setting]]:
    if _has_keys_below(key, value):
        for name, item in value.items():
            yield from _flatten(f"{key}.{name}" if key else str(name), item, origin)
    elif key in LEAVES or key in RETIRED_KEYS or is_free_form(key):
        yield key, Setting(str(value) if isinstance(value, PurePath) else value, origin)
    elif key and key not in SECTIONS:
        raise _unknown(key, origin)
    elif key and value is not None:
        example = next(iter(SECTIONS[key].model_fields))
        raise UserError(f"{key} ({origin}) is a section, not a value. Set one of its keys, such as {key}.{example}.")


def _has_keys_below(key: str, value: Any) -> bool:
    if not isinstance(value, Mapping):
        return False
    if is_free_form(key):
        return bool(value) and all(isinstance(name, str) and "." not in name for name in value)
    return not key or key in SECTIONS


def _unknown(key: str, origin: str) -> UserError:
    return UserError(f"Unknown key {key} in {origin}. Did you mean {nearest_key(key)}?")


def merge(merged: Settings, layer: Settings) -> None:
    for outdated in _outdated(merged, layer):
        for key in [key for key in merged if key == outdated or key.startswith(outdated + ".")]:
            del merged[key]
    merged.update(layer)


def _outdated(merged: Settings, layer: Settings) -> list[str]:
    """Returns the keys of earlier layers that this layer replaces without naming them."""
    outdated = list(layer)
    batch, micro = layer.get("train.batch_size"), merged.get("train.micro_batch_size")
    if batch and micro and type(batch.value) is type(micro.value) is int and micro.value and batch.value % micro.value:
        outdated.append("train.micro_batch_size")
    if batch and "train.batch_tokens" not in layer:
        outdated.append("train.batch_tokens")
    if "augment.policy" in layer:
        outdated.append("augment.policy_share")
    for name, section in SECTIONS.items():
        for pair in section.alternatives:
            keys = [f"{name}.{key}" for key in pair]
            if any(key in layer and layer[key].value is not None for key in keys):
                outdated += keys
        selector = f"{name}.{section.selector}"
        if selector in layer:
            variant = layer[selector].value
            # With no earlier choice, earlier keys were meant for whichever variant would follow.
            before = merged[selector].value if selector in merged else None
            if before != variant:
                keys = section.outdated_by(variant) if before else section.foreign_to(variant)  # type: ignore[assignment]
                outdated += [f"{name}.{key}" for key in keys]
    return outdated


def _put(tree: dict[str, Any], key: str, value: Any) -> None:
    *parents, name = key.split(".")
    for parent in parents:
        if not isinstance(tree.get(parent), dict):
            tree[parent] = {}
        tree = tree[parent]
    tree[name] = value


def validate(merged: Settings) -> Config:
    tree: dict[str, Any] = {}
    implied = text_defaults({key: setting.value for key, setting in merged.items()})
    merged = merged | {key: Setting(value, "the default for text") for key, value in implied.items()}
    for key, setting in merged.items():
        _put(tree, key, setting.value)
    check_references({key: setting.value for key, setting in merged.items()})
    try:
        return Config.model_validate(OmegaConf.to_container(OmegaConf.create(tree), resolve=True))
    except OmegaConfBaseException as error:
        hint = " For an environment variable, write ${oc.env:NAME}." if isinstance(error, InterpolationKeyError) else ""
        cause = str(error).splitlines()[0].rpartition("interpolation: ")[2].strip('"')
        raise UserError(f"{_located(str(error.full_key), merged)}: {cause}.{hint}") from None
    except ValidationError as error:
        raise UserError(_explain(error, merged)) from None


def _located(key: str, merged: Settings) -> str:
    origins = [setting.origin for name, setting in merged.items() if name == key or name.startswith(key + ".")]
    return f"{key} ({', '.join(dict.fromkeys(origins))})" if origins else key


def _explain(error: ValidationError, merged: Settings) -> str:
    """Writes a line for each key. pydantic reports each branch of a union apart, so their reasons are joined."""
    reasons: dict[str, list[str]] = {}
    for problem in error.errors():
        parts = [str(part) for part in problem["loc"]]
        prefixes = (".".join(parts[:end]) for end in range(len(parts), 0, -1))
        key = next((prefix for prefix in prefixes if prefix in LEAVES or prefix in SECTIONS), "The config")
        reason = problem["msg"].removeprefix("Value error, ").replace("a valid tuple", "a list")
        if problem["type"] == "string_type":
            reason = "Input should be text: put it in quotes"
        reasons.setdefault(key, []).append(reason.partition(", unable to parse")[0])
    lines = []
    for key, found in reasons.items():
        first, *others = dict.fromkeys(found)
        wanted = ", or ".join([first, *(reason.removeprefix("Input should be ") for reason in others)])
        given = f" is {merged[key].value!r}" if key in merged else ""
        lines.append(f"{_located(key, merged)}{given}: {wanted.replace('Input should', 'it should')}.")
    return "\n".join(lines)
