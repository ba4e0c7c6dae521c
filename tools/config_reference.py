"""Writes the key tables of docs/config.md, and configs/schema.json, from the schema. `make docs` runs it."""

import json
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from pydantic.fields import FieldInfo

from trainer.config.keys import LEAVES, SECTIONS
from trainer.config.schema import Config

ROOT = Path(__file__).parents[1]
_TABLE = re.compile(r"(<!-- keys: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
_REFERENCE = {"type": "string", "pattern": r"\$\{"}


def generated() -> dict[Path, str]:
    manual = ROOT / "docs/config.md"
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "portable-trainer", **_section("")}
    schema["$defs"] = {key: _value(key) for key in LEAVES}
    return {
        manual: _TABLE.sub(lambda found: found[1] + _table(found[2].split()) + found[3], manual.read_text()),
        ROOT / "configs/schema.json": json.dumps(schema, indent=1) + "\n",
    }


def _field(key: str) -> FieldInfo:
    section, _, name = key.rpartition(".")
    return SECTIONS.get(section, Config).model_fields[name]


def _type(key: str) -> dict[str, Any]:
    return TypeAdapter(_field(key).rebuild_annotation()).json_schema()


def _table(sections: list[str]) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for section in sections:
        for key in (key for key in LEAVES if key.partition(".")[0] == section):
            field, kind = _field(key), _type(key)
            options = kind.get("anyOf", [kind])
            choices = [f"`{choice}`" for option in options for choice in option.get("enum", ())]
            if choices and {"type": "boolean"} in options:
                choices = ["`false`", "`true`", *choices]
            listed = f". One of {', '.join(choices)}" if choices else ""
            default = "" if field.default is None else f"`{json.dumps(field.default)}`".replace('"', "")
            rows.append(f"| `{key}` | {default} | {field.description}{listed} |")
    return "\n".join(rows) + "\n"


def _section(prefix: str) -> dict[str, Any]:
    """Keys may be nested or dotted, so a section lists all that lie below it."""
    below = {key: _section(f"{key}.") for key in SECTIONS if key.startswith(prefix)}
    below |= {key: {"$ref": f"#/$defs/{key}"} for key in LEAVES if key.startswith(prefix)}
    return {
        "type": ["object", "null"],
        "properties": {key.removeprefix(prefix): value for key, value in below.items()},
        "patternProperties": {r"(^|\.)(args|zero_options)\.": {}},
        "additionalProperties": False,
    }


def _value(key: str) -> dict[str, Any]:
    field = _field(key)
    return {"description": field.description, "default": field.default, "anyOf": [_type(key), _REFERENCE]}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
