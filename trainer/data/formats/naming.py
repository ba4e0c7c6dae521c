"""What names say: which files to ignore, which split a name means, and which column holds what."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from trainer.config.keys import did_you_mean
from trainer.data.records import Split
from trainer.errors import UserError
from trainer.utils import some_of

# Within a split, in order of preference.
SPLIT_NAMES: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "t10k": "test",
}
# These are in lower case, without spaces and punctuation.
LABEL_NAMES = (
    *("label", "labels", "y", "class", "cls", "classname", "classid", "labelname", "labelid"),
    *("category", "target", "targets", "finelabel", "finelabels", "species"),
)

_CLUTTER = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information", "lost+found"}


def is_clutter(name: str) -> bool:
    return name.startswith((".", "~$")) or name in _CLUTTER


def words_of(name: str) -> list[str]:
    return re.findall(r"t10k|[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def plain(name: str) -> str:
    return "".join(words_of(name))


def split_in(name: str) -> Split | None:
    """Returns the split that the last such word names, so `train_test_split/val-0001` is validation."""
    return next((SPLIT_NAMES[word] for word in reversed(words_of(name)) if word in SPLIT_NAMES), None)


def without_split(name: str) -> str:
    return "".join(word for word in words_of(name) if word not in SPLIT_NAMES)


def expanded(pattern: str) -> list[str]:
    """Returns the names that a range such as {000..127} stands for."""
    if not (match := re.search(r"\{(\d{1,6})\.\.(\d{1,6})\}", pattern)):
        return [pattern]
    numbers = (str(number).zfill(len(match[1])) for number in range(int(match[1]), int(match[2]) + 1))
    return [pattern.replace(match[0], number) for number in numbers]


def files_by_split(files: Sequence[Path], root: Path | None) -> dict[Split, list[Path]]:
    """A file alone is for training whatever it is called, and so is one whose path names no split."""
    if len(files) == 1:
        return {"train": list(files)}
    named = {path: split_in(path.relative_to(root).as_posix()) if root else None for path in files}
    if "train" in named.values() and (others := [path.name for path, split in named.items() if split is None]):
        raise UserError(
            f"{root} has files for training, and others whose names say no split: {some_of(others)}. "
            "Move them away, or name the files in data.source and data.val."
        )
    groups: dict[Split, list[Path]] = defaultdict(list)
    for path, split in named.items():
        groups[split or "train"].append(path)
    return dict(groups)


def only_one(files: Sequence[Path]) -> Path:
    if len(files) > 1:
        raise UserError(
            f"{files[0].parent} holds several sets: {some_of(path.name for path in files)}. "
            "Name one file in data.source, and one in data.val."
        )
    return files[0]


def named_as(wanted: str, names: Collection[str], key: str, where: str) -> str:
    for spelling in (str, plain, without_split):
        if matches := [name for name in names if spelling(name) == spelling(wanted)]:
            return matches[0]
    raise UserError(f"{key} is {wanted}, but {where} has only {some_of(names, 12)}.{did_you_mean(wanted, names)}")


def usual(names: Iterable[str], known: Sequence[str], key: str, where: str) -> str | None:
    """Returns the one name that is among the known ones. Of several, only the plainest is taken unasked."""
    matches = [name for name in names if without_split(name) in known]
    if len(matches) > 1:
        matches = [name for name in matches if without_split(name) in known[:2]] or matches
    if len(matches) > 1:
        raise UserError(f"{where} has {' and '.join(matches)}. Set {key} to the one that is meant.")
    return matches[0] if matches else None


def title_of(shards: Sequence[Path]) -> str:
    """Names a split's files in a message."""
    return f"{shards[0]} and {len(shards) - 1} more" if len(shards) > 1 else str(shards[0])
