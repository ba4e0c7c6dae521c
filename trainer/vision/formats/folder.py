"""Class folders, with or without split folders above them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from trainer.data.files import Files
from trainer.data.formats.naming import plain
from trainer.data.labels.parsing import sorted_classes
from trainer.data.reading import Reading
from trainer.data.records import Labels, Records, Split, SplitOpeners, UnlabelledError
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.utils.text import composed
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats.folder_roles import (
    AS_CLASSES,
    FolderRoles,
    class_parents,
    doubt_about_classes,
    project_folders,
)
from trainer.vision.formats.listing import entries_in, folders_in, images_in, is_image
from trainer.vision.formats.masks import check_no_masks


def open_folders(roles: FolderRoles, config: Reading, literally: bool = False) -> SplitOpeners:
    """`literally` takes every folder in a split for a class."""
    home, used = roles.wrappers[-1], {path for paths in roles.splits.values() for path in paths}
    if used and (others := [folder.name for folder in folders_in(home) if Path(folder.path) not in used]):
        log.warning(f"These folders in {home} are not used as splits, and are left out: {some_of(others)}.")

    def open_split(split: Split) -> Records:
        folders = roles.of(split)
        if literally:
            return _without_masks(_open_classes(folders), config, across_classes=False)
        if len({plain(folder.name).strip("0123456789") for folder in folders}) > 1:
            raise UserError(
                f"{home} has several {split} folders: {some_of(folder.name for folder in folders)}. Name one in "
                f"data.source, and one in data.val. {AS_CLASSES}"
            )
        parents = class_parents(folders, config.known if split == "train" else config.known or class_names(roles))
        is_in_doubt = split == "train" and config.checks and not config.known
        if is_in_doubt and (doubt := doubt_about_classes(parents[0])):
            raise UserError(f"{doubt} If a table has the labels, name it in data.source. {AS_CLASSES}")
        source = _open_classes(parents, f" {AS_CLASSES}" if used else "")
        if is_in_doubt and (
            own := project_folders(parents[0], dict(zip(source.classes, source.counts(), strict=True)))
        ):
            raise UserError(
                f"{parents[0]} looks like a project, whose own folders would become classes: {some_of(own)}. Name the "
                f"data's folder in data.source, or leave those out with data.exclude. {AS_CLASSES}"
            )
        return _without_masks(source, config, across_classes=True)

    return {split: partial(open_split, split) for split in roles.splits} or {"train": partial(open_split, "train")}


def _without_masks(source: EncodedSource, config: Reading, across_classes: bool) -> Records:
    if config.checks:
        check_no_masks(source, across_classes)
    return source


def class_names(roles: FolderRoles) -> list[str]:
    """Returns the folders that training's classes would be."""
    parents = class_parents(roles.of("train"))
    return sorted_classes(composed(folder.name) for parent in parents for folder in folders_in(parent))


def _open_classes(parents: Sequence[Path], advice: str = "") -> EncodedSource:
    root, folders = parents[0], defaultdict(list)
    for folder in (folder for parent in parents for folder in folders_in(parent)):
        folders[composed(folder.name)].append(folder.path)
    counts = dict.fromkeys(folders, 0)

    def paths() -> Iterator[str]:
        for name in sorted(folders):
            for path in (path for folder in folders[name] for path in images_in(folder)):
                counts[name] += 1
                yield path

    files = Files(root, paths())
    classes = sorted_classes(name for name, count in counts.items() if count)
    loose = [entry.name for parent in parents for entry in entries_in(parent) if is_image(entry)]
    if not classes:
        kind = UnlabelledError if loose else UserError
        raise kind(
            f"{root} has no class folders with images, and no other data set. Put each class's images into a folder "
            f"of its own, such as {root / 'cat' / '1.jpg'}, or list them with their labels in a CSV file.{advice}"
        )
    if empty := sorted(folders.keys() - set(classes)):
        log.warning(f"These folders in {root} hold no images, and are not classes: {some_of(empty)}.")
    if loose:
        log.warning(f"These images in {root} are in no class folder, and are left out: {some_of(loose)}.")
    numbers = {name: number for number, name in enumerate(classes)}
    listed = sorted(classes)
    labels = np.repeat([numbers[name] for name in listed], [counts[name] for name in listed])
    return EncodedSource(files, Labels(labels, classes))
