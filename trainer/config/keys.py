"""The schema seen as dotted keys, and the nearest right key for a wrong one."""

import difflib
from collections.abc import Iterable, Iterator
from typing import Any

from trainer.config.schema import Config
from trainer.config.section import Section


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, field in section.model_fields.items():
        yield prefix + name, field.annotation
        if _is_section(field.annotation):
            yield from _walk(field.annotation, f"{prefix}{name}.")  # type: ignore[arg-type]


def _is_section(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Section)


SECTIONS: dict[str, type[Section]] = {key: kind for key, kind in _walk(Config, "") if _is_section(kind)}
LEAVES: dict[str, Any] = {key: kind for key, kind in _walk(Config, "") if not _is_section(kind)}
GIVEN_TO_FIT = "(given to fit)"  # the model.name of a run whose model was passed as an object
_FREE_FORM = ("task.args", "model.args", "optim.args", "distill.args", "backend.zero_options")
_LAYOUT_KEYS = (
    "workers",
    "resident_mb",
    "pack",
    "pack_mb",
    "cache_dir",
    "cache_mb",
    "mirror",
    "screen",
    "max_unreadable",
    "min_val_classes",
)


def default_of(key: str) -> Any:
    section, _, name = key.rpartition(".")
    return SECTIONS.get(section, Config).model_fields[name].default


def is_free_form(key: str) -> bool:
    return any(key == free or key.startswith(free + ".") for free in _FREE_FORM)


def is_layout(key: str) -> bool:
    """Tells whether the key says how or where a run is carried out, and not what it computes."""
    sections = ("run.", "backend.", "checkpoint.", "eval.", "log.", "train.max_bad_steps")
    computes = key in ("backend.sync_batchnorm", "eval.tta")
    return (key.startswith(sections) and not computes) or key.removeprefix("data.") in _LAYOUT_KEYS


def nearest_key(wrong: str) -> str:
    """Weighs the last word most, so that `train.lr` finds `optim.lr`, and `train.epoch` finds `train.epochs`."""

    def likeness(a: str, b: str) -> float:
        return difflib.SequenceMatcher(None, a.lower(), b.lower()).ratio()

    section, _, name = wrong.rpartition(".")

    def score(key: str) -> float:
        key_section, _, key_name = key.rpartition(".")
        # Two empty sections are no likeness, or every section would beat a key that lacks its own.
        return 2 * likeness(name, key_name) + (likeness(section, key_section) if section else 0)

    return max([*LEAVES, *SECTIONS], key=score)


def did_you_mean(wrong: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(wrong, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""
