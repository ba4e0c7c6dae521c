"""Finding and reading YAML files, the user's and the shipped ones."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.keys import did_you_mean
from trainer.errors import UserError
from trainer.utils import log
from trainer.utils.text import decode_text

_MOST_BYTES, _MOST_DEPTH, _MOST_VALUES = 1 << 20, 20, 10_000
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries the configs inside the package; a checkout has them beside it.
SHIPPED = _PACKAGE / "_configs" if (_PACKAGE / "_configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_configs() -> dict[str, Path]:
    return {path.relative_to(SHIPPED).with_suffix("").as_posix(): path for path in sorted(SHIPPED.rglob("*.yaml"))}


def find_config(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    shipped = shipped_configs()
    short = path.as_posix().removeprefix("configs/").removesuffix(".yaml")
    if short in shipped:
        return shipped[short]
    if path.is_dir():
        raise UserError(f"{name} is a folder, not a config file. To train on its images, write data.source={name}")
    raise UserError(
        f"{name} is not a file, a shipped config or a key=value override.{did_you_mean(short, shipped)} "
        f"The shipped configs are: {', '.join(shipped)}."
    )


def read_small_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            if len(raw := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise UserError(f"{path} has more than {_MOST_BYTES >> 20} MB, and so is not a config. Check the path.")
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    text = decode_text(raw)
    _refuse_pasting_faults(text, path)
    return text


def read_config(path: Path) -> dict[Any, Any]:
    try:
        text = read_small_text(path)
        check_size(text, str(path))
        if (root := yaml.compose(text, yaml.SafeLoader)) is None:
            log.warning(f"{path} is empty, and sets nothing.")
        elif not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} must hold `key: value` lines, with a space after each colon.")
        return OmegaConf.to_container(OmegaConf.create(in_decimal(text)), resolve=False)  # type: ignore[return-value]
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line} is not valid YAML: {error.problem}.{_yaml_hint(error)}") from None
    except (yaml.YAMLError, OmegaConfBaseException, UnicodeError, RecursionError) as error:
        raise UserError(f"{path} is not valid YAML: {str(error).splitlines()[0]}") from None


def in_decimal(text: str) -> str:
    """YAML 1.1 reads 010 as 8, and 1:30 as 90. They become 10, and text."""
    for token in reversed(list(yaml.scan(text, yaml.SafeLoader))):
        if isinstance(token, yaml.ScalarToken) and token.plain:
            value = re.sub(r"^([-+]?)0[0_]*(?=[0-7][0-7_]*$)", r"\1", token.value)
            value = re.sub(r"^[-+]?\d[\d_]*(:[0-5]?\d)+(\.\d*)?$", r'"\g<0>"', value)
            if value != token.value:
                text = text[: token.start_mark.index] + value + text[token.end_mark.index :]
    return text


def check_references(values: dict[str, Any]) -> None:
    """Bounds what the ${...} of these dotted keys expand to, before any is resolved."""
    texts = {key: str(value) for key, value in values.items()}

    @cache
    def size(key: str, depth: int) -> int:
        total = len(texts[key])
        for reference in re.findall(r"\$\{([^{}$]*)", texts[key]) if depth < _MOST_DEPTH else ():
            name = re.split(r"[:,]", reference.removeprefix("oc.select:"))[0].strip(" .'\"")
            name = f".{re.sub(r'[][]+', '.', name).strip('.')}."
            total += sum(size(other, depth + 1) for other in texts if name in f".{other}." or f".{other}." in name)
        return total

    if large := [key for key in texts if "${" in texts[key] and size(key, 0) > _MOST_BYTES]:
        raise UserError(f"The ${{...}} in {large[0]} would expand past {_MOST_BYTES >> 20} MB. Make it simpler.")


def check_size(text: str, origin: str) -> None:
    """Counts what the aliases would expand to from the parser's events, before anything is built."""
    values, by_anchor = 0, {}
    around: list[tuple[str | None, int]] = []  # each open list or mapping: its anchor, and the values before it
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            around.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = around.pop()
            by_anchor[anchor] = values - before
        if isinstance(event, yaml.NodeEvent):
            values += by_anchor.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(around) > _MOST_DEPTH or values > _MOST_VALUES:
            raise UserError(
                f"{origin} is past the limits of {_MOST_DEPTH} levels and {_MOST_VALUES:,} values, "
                "with its aliases written out. Make it simpler."
            )


def _refuse_pasting_faults(text: str, path: Path) -> None:
    """Refuses what a web page or a chat leaves behind. YAML's own errors would not name it."""
    for number, line in enumerate(text.splitlines(), 1):
        if line.startswith("```"):
            raise UserError(f"{path}, line {number} is a Markdown fence. Remove the lines of backticks.")
        if re.search(r"^ *\xa0|:\xa0", line.partition("#")[0]):
            raise UserError(f"{path}, line {number} has a non-breaking space. Replace it with a plain one.")


def _yaml_hint(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return " Use spaces, not tabs."
    if "double-quoted" in str(error.context):
        return " Put a path with backslashes in single quotes."
    return ""
