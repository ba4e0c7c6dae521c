"""What the folders of an image set stand for: splits, parts of one split, mere wrappers, or classes."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainer.data.formats.naming import SPLIT_NAMES, words_of
from trainer.data.records import Split
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.utils.text import composed
from trainer.vision.formats.listing import folders_in, has_images, holds_many, image_folders

AS_CLASSES = "If the folders are the classes, set data.labels=folders."
_FILLERS = {"image", "images", "img", "imgs", "photos", "pictures", "pics", "files", "set", "data", "dataset", "split"}
_PARTS = {"part", "parts", "batch", "chunk", "shard", "fold", "vol", "volume", "subset", "archive"} | _FILLERS
_OTHER_SPLITS = {"dev", "eval", "evaluation", "holdout", "pred", "predict", "unlabeled", "unlabelled"}
_JOINED = re.compile(f"^({'|'.join(SPLIT_NAMES)})({'|'.join(sorted(_FILLERS))})$")
_OF_A_PROJECT = {"doc", "docs", "documentation", "src", "assets", "figures", "figs", "notebooks", "scripts", "examples"}
_OF_A_PROJECT |= {
    "static",
    "tests",
    "venv",
    "env",
    "node_modules",
    "runs",
    "wandb",
    "outputs",
    "results",
    "logs",
    "demo",
}
_MARKS_OF_A_PROJECT = (".git", ".github", "pyproject.toml", "setup.py", "package.json", "requirements.txt")
_FEW_FOLDERS, _MOST_COMPARED, _FAR_FEWER = 4, 20, 5


@dataclass(frozen=True)
class FolderRoles:
    wrappers: list[Path]  # from the root down to the folder that holds the splits or the classes
    splits: dict[Split, list[Path]]  # empty if there are none

    def of(self, split: Split) -> list[Path]:
        return self.splits.get(split, []) if self.splits else self.wrappers[-1:] * (split == "train")


def find_roles(root: Path, known: Collection[str] = ()) -> FolderRoles:
    wrappers = [root]
    while not (splits := plain_splits(wrappers[-1]) or _named_splits(wrappers[-1])):
        if (inner := _only_folder(wrappers[-1], known) or _folder_of_splits(wrappers[-1])) is None:
            break
        wrappers.append(inner)
    return FolderRoles(wrappers, splits)


def plain_splits(root: Path) -> dict[Split, list[Path]]:
    folders = {folder.name.lower(): Path(folder.path) for folder in folders_in(root)}
    splits = {split: folders[name] for name, split in reversed(SPLIT_NAMES.items()) if name in folders}
    # A class may be called "train" or "valid", but only a split has class folders inside, or another split beside it.
    are_splits = ("train" in splits and len(splits) > 1) or any(map(folders_in, splits.values()))
    return {split: [folder] for split, folder in splits.items()} if are_splits else {}


def _words(name: str) -> list[str]:
    return " ".join(_JOINED.sub(r"\1 \2", word) for word in words_of(name)).split()


def split_of_folder(name: str) -> Split | None:
    return next((SPLIT_NAMES[word] for word in reversed(_words(name)) if word in SPLIT_NAMES), None)


def is_of_masks(name: str) -> bool:
    return bool({"mask", "masks"} & set(words_of(name)))


def _named_splits(root: Path) -> dict[Split, list[Path]]:
    """Finds splits such as train_images and test_images. Among many others, bullet_train is a class."""
    if not any(split_of_folder(folder.name) for folder in folders_in(root)):
        return {}
    folders = image_folders(root)
    named = {path: split for path in folders if (split := split_of_folder(path.name)) and not is_of_masks(path.name)}
    rest = {
        path: [word for word in _words(path.name) if word not in SPLIT_NAMES and not word.isdigit()] for path in named
    }
    others = [path for path in folders if _OTHER_SPLITS & set(_words(path.name))]
    trains = [path for path in named if named[path] == "train"]
    has_partner = trains and len(trains) < len(named) + len(others)
    is_twin = any(rest[path] == rest[train] for train in trains for path in named if named[path] != "train")
    says_so = any(words and _PARTS.issuperset(words) for words in rest.values())
    are_most = 2 * (len(named) + len(others)) > len(folders)
    if not (is_twin or (has_partner and are_most) or (says_so and (are_most or len(folders) <= _FEW_FOLDERS))):
        return {}
    splits: dict[Split, list[Path]] = defaultdict(list)
    for path, split in named.items():
        splits[split].append(path)
    return dict(splits)


def _only_folder(root: Path, known: Collection[str]) -> Path | None:
    """Returns the one folder that holds all the images, in folders of its own."""
    found = image_folders(root, most=2)
    if len(found) != 1 or composed(found[0].name) in known or not image_folders(found[0], most=1):
        return None
    return None if root.resolve().is_relative_to(found[0].resolve()) else found[0]


def _folder_of_splits(root: Path) -> Path | None:
    """Returns the one folder that is a whole set, beside others such as samples."""

    def is_a_set(folder: Path) -> bool:
        if holds_many(folder):
            return False
        splits = plain_splits(folder) or _named_splits(folder)
        return len(splits) > 1 and any(len(image_folders(own, most=2)) > 1 for own in splits.get("train", ()))

    folders = folders_in(root)
    sets = [path for folder in folders if is_a_set(path := Path(folder.path))] if len(folders) <= _MOST_COMPARED else []
    if len(sets) > 1:
        raise UserError(
            f"{root} holds several sets with splits: {some_of(path.name for path in sets)}. Name one in data.source. "
            + AS_CLASSES
        )
    if sets and (others := [path.name for path in image_folders(root) if path != sets[0]]):
        log.warning(f"{sets[0]} is read, and the folders beside it are left out: {some_of(others)}.")
    return sets[0] if sets else None


def class_parents(folders: Sequence[Path], known: Collection[str] = ()) -> list[Path]:
    """Returns the folders that a split's class folders would be in, below its wrappers and parts."""
    parents = []
    for folder in folders:
        while inner := _only_folder(folder, known):
            folder = inner
        parts = image_folders(folder) if are_parts(folder) else []
        is_filled = parts and all(image_folders(part, most=1) for part in parts) and parts[0].name not in known
        parents += class_parents(parts, known) if is_filled else [folder]
    return parents


def are_parts(parent: Path) -> bool:
    """Tells whether its folders are named as pieces of one thing are: scans_part_1, batch_0, images_001."""
    names = [_words(folder.name) for folder in folders_in(parent)]
    stems = [tuple(word for word in words if not word.isdigit() and len(word) > 1) for words in names]
    pieces = [stem for stem, words in zip(stems, names, strict=True) if _PARTS & set(stem) and len(stem) < len(words)]
    return len(pieces) > 1 and len(set(pieces)) == 1 and 2 * len(pieces) >= len(names)


def has_classes(folders: Sequence[Path], known: Collection[str] = ()) -> bool:
    """Looks only as far as the first image of two classes, or of one that is known."""
    names = {composed(path.name) for parent in class_parents(folders, known) for path in image_folders(parent, most=2)}
    return len(names) > 1 or bool(names.intersection(known))


def doubt_about_classes(parent: Path) -> str | None:
    folders = [Path(folder.path) for folder in folders_in(parent)]
    names = some_of(folder.name for folder in folders)
    if are_parts(parent):
        return f"The folders of {parent} are named like parts of a set, and not like its classes: {names}."
    if 1 < len(folders) <= _MOST_COMPARED and not (holds_many(folders[0]) and not split_of_folder(folders[0].name)):
        first, *others = ({inner.name for inner in folders_in(folder)} for folder in folders)
        if len(first) > 1 and all(other == first for other in others) and has_images(folders[0]):
            return f"Each folder of {parent} ({names}) holds {some_of(sorted(first))}, and either may be the classes."
        if all(split_of_folder(folder.name) for folder in folders):
            return f"The folders of {parent} are named like splits, and not like classes: {names}."
    return None


def project_folders(parent: Path, images: Mapping[str, int]) -> list[str]:
    """Returns the would-be classes that are a repository's own folders. `images` counts each one's images.

    A name such as `logs` may be a class, so it takes a second sign: a project's files, many such names, or few images.
    """
    named, largest = [name for name in images if name.lower() in _OF_A_PROJECT], max(images.values())
    is_project = any((parent / mark).exists() for mark in _MARKS_OF_A_PROJECT) or 2 * len(named) > len(images)
    has_few = len(images) <= _MOST_COMPARED
    return [name for name in named if is_project or (has_few and _FAR_FEWER * images[name] <= largest)]
