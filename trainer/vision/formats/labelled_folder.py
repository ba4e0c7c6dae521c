"""A folder of images with tables in it: which table describes which split, and whether it wins over the folders."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from trainer.data.files import Files
from trainer.data.formats import table_columns
from trainer.data.formats.naming import plain, split_in
from trainer.data.formats.table import JSON_LINES, NoListError, read_text
from trainer.data.labels.numbered import ClassOrderError, as_known
from trainer.data.labels.parsing import labels_from_names
from trainer.data.reading import Reading
from trainer.data.records import Records, Split, SplitOpeners
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats.folder import class_names, open_folders
from trainer.vision.formats.folder_roles import AS_CLASSES, FolderRoles, are_parts, class_parents, has_classes
from trainer.vision.formats.image_table import Finder, ImageTable, known_classes_in, open_tables
from trainer.vision.formats.listing import entries_in, files_below, folders_in, has_images, image_folders, images_in

_TABLES = (".csv", ".tsv", *JSON_LINES)
_BESIDE_IMAGES = ("metadata.csv", "metadata.jsonl", "_classes.csv", "labels.csv")
_ANSWERS = re.compile(r"submi(t|ssion)|pred(s|ict|$)|(^|[^a-z])oof")
_OF_TRAINING = re.compile(r"train|label|metadata|^_classes")
_PROSE = re.compile(r"(readme|licen[cs]e|notice|copying|citation|changelog|requirements)\b.*txt$")
_FEW_FOLDERS, _MOST_SEARCHED_DEPTH = 20, 6
_MOST_DEPTH, _MOST_FILES = 3, 50  # more in one folder are annotations, one for each image


class LabelledFolder:
    def __init__(self, root: Path, roles: FolderRoles, config: Reading) -> None:
        self._root, self._roles, self._config, self._finder = root, roles, config, Finder(root, config)
        self._files = list(dict.fromkeys(self._text_files()))
        self._tables: dict[Path, ImageTable | None] = {}

    def _text_files(self) -> Iterator[Path]:
        wrappers, splits = self._roles.wrappers, [path for paths in self._roles.splits.values() for path in paths]
        for folder in dict.fromkeys([*wrappers, *splits, *class_parents(splits)]):
            yield from _text_files_in(folder, 0)
            are_classes = len(image_folders(folder, most=2)) > 1
            for inner in (path for entry in folders_in(folder) if (path := Path(entry.path)) not in wrappers):
                yield from (inner / name for name in _BESIDE_IMAGES if (inner / name).is_file())
                if not has_images(inner):
                    yield from _text_files_in(inner, _MOST_DEPTH - 1)
                elif not are_classes:  # such as images/, which is no class
                    yield from _text_files_in(inner, 0)

    def _split_of(self, path: Path) -> Split | None:
        return split_in(path.relative_to(self._root).as_posix())

    def _read(self, path: Path) -> ImageTable | None:
        """Returns none for a file that lists no images, or holds a model's answers."""
        if path not in self._tables:
            self._tables[path] = None
            with suppress(NoListError if path.suffix.lower() in _TABLES else UserError):
                found = self._finder.read(path)
                self._tables[path] = None if "probability" in map(plain, found.table.header or ()) else found
        return self._tables[path]

    def _candidates(self, split: Split | None, with_text: bool = True) -> list[ImageTable]:
        named = [
            path for path in self._files if self._split_of(path) == split and not _ANSWERS.search(path.stem.lower())
        ]
        for is_table in (True, False)[: 1 + with_text]:
            if found := list(filter(None, (self._read(p) for p in named if (p.suffix.lower() in _TABLES) == is_table))):
                return found
        return []

    def open(self, has_other_data: bool) -> SplitOpeners | None:
        """Returns none if neither tables nor class folders give labels."""
        train = self._roles.of("train")
        by_folders = (
            has_classes(train, self._config.known) if train else any(map(has_classes, self._roles.splits.values()))
        )
        if by_folders and not (train and are_parts(class_parents(train)[0])):
            if not (training := self._against_folders()):
                return self._by_folders()
        else:
            named = self._candidates("train") or self._candidates(None)
            training = [one for one in named if not (has_other_data or by_folders) or one.located("train")[2]]
        if not (training or has_other_data or self._config.known):
            # Such as an export that failed. Neither the parts' names nor validation's table may take its place.
            for path in self._files:
                if (
                    path.suffix.lower() in _TABLES
                    and _OF_TRAINING.search(path.name.lower())
                    and self._split_of(path) in ("train", None)
                ):
                    self._finder.read(path)
        if not training:
            return self._by_folders() if by_folders else None if has_other_data else self._without_training()
        tables: dict[Split, list[ImageTable]] = {"train": self._best(training)}
        for split in ("val", "test"):
            if own := self._candidates(split, with_text=training[0].table.path.suffix.lower() not in _TABLES):
                tables[split] = self._best(own)
        found = open_tables(tables, self._config)
        if "val" not in found and (folders := self._roles.splits.get("val")):
            log.warning(
                f"No table gives {folders[0]} as validation. Add val.csv, or a column `split` to "
                f"{training[0].table.path.name}."
            )
        return found

    def _without_training(self) -> SplitOpeners | None:
        """A table alone is for training, whatever it is called."""
        for split in ("val", "test"):
            if own := self._candidates(split):
                return open_tables({"train": self._best(own)}, self._config)
            if self._config.known and (
                opener := self._listed_in_order(split, self._config, self._roles.of(split) or [self._root])
            ):
                return {"train": opener}
        return None

    def _best(self, tables: list[ImageTable]) -> list[ImageTable]:
        """Keeps the tables that name their labels. Several must be parts of one, named alike, beside their images."""
        for prefers in (self._names_labels, lambda one: one.table.path.parent == self._root):
            tables = (list(filter(prefers, tables)) or tables) if len(tables) > 1 else tables
        paths = [one.table.path for one in tables]
        if len(tables) > 1 and not (
            len({path.name for path in paths}) == 1 and all(has_images(p.parent) for p in paths)
        ):
            raise UserError(
                f"{self._root} holds several sets: {some_of(path.relative_to(self._root) for path in paths)}. "
                "Name one file in data.source, and one in data.val."
            )
        return tables

    def _names_labels(self, one: ImageTable) -> bool:
        with suppress(UserError):
            return bool(table_columns.named_label_columns(one.table, self._config))
        return False

    def _against_folders(self) -> list[ImageTable]:
        """Returns the tables that say something else of the images than their class folders do."""
        for split in ("train", None):
            tables = self._candidates(split, with_text=False)
            if split and (meant := [one for one in tables if self._is_meant(one)]):
                return meant
            is_asked_for = self._config.other_columns or self._config.image_dir != "auto"
            tables = [one for one in tables if self._config.image_dir != "auto" or self._covers(one)]
            if self._config.label_columns or is_asked_for:
                if winning := [one for one in tables if is_asked_for or self._names_labels(one)]:
                    return winning
            elif winning := [one for one in tables if self._says_otherwise(one)]:
                if not self._config.checks or all(map(self._is_plainly_for_labels, winning)):
                    log.info(f"The labels are those of {winning[0].table.path}, and not the folders. {AS_CLASSES}")
                    return winning
                raise UserError(
                    f"{winning[0].table.path} gives the images other labels than their folders' names. To use the "
                    f"table, name it in data.source, or its column in data.labels. {AS_CLASSES}"
                )
        return []

    def _is_plainly_for_labels(self, one: ImageTable) -> bool:
        """Its name and its column's say so, and no folder has the name of one of its labels."""
        table = one.table
        if not (_OF_TRAINING.search(table.path.name.lower()) and self._names_labels(one)):
            return False
        labels = {cell for at in table_columns.named_label_columns(table, self._config) for cell in table.column(at)}
        folders = set(map(self._folder_of, one.located("train")[1]))
        return folders.isdisjoint(labels)

    def _is_meant(self, one: ImageTable) -> bool:
        """It is named for training, and gives its paths in full."""
        return one.table.path.parent == self._root and one.is_as_written

    def _covers(self, one: ImageTable) -> bool:
        """Tells whether it lists most images of the folders that it reaches into, and is no mere note on a few."""
        try:
            _, paths, is_found = one.located("train")
        except UserError:
            # Class folders may number their files alike. A table that lists each number once is about something else.
            with suppress(UserError):
                if not (self._names_labels(one) and len(set(one.written)) == len(one.written)):
                    return False
            raise
        reached = {self._folder_of(path) for path in paths} - {None}
        return (
            is_found and 2 * len(paths) > sum(self._folder_of(p) in reached for p in self._finder.indexes[-1].paths) > 0
        )

    @cached_property
    def _class_parents(self) -> list[str]:
        return [os.path.join(parent, "") for parent in class_parents(self._roles.of("train"))]  # noqa: PTH118

    def _folder_of(self, path: str) -> str | None:
        """Returns the class folder that a training image is in."""
        return next(
            (path.removeprefix(one).partition("/")[0] for one in self._class_parents if path.startswith(one)), None
        )

    def _says_otherwise(self, one: ImageTable) -> bool:
        table, free = one.table, table_columns.free_columns(one.table, self._config)
        if not (columns := table_columns.named_label_columns(table, self._config)):
            columns = [at for at in free if not table.header or table_columns.may_be_labels(table.header[at])]
            is_varied = len(columns) == 1 and len(set(table.column(columns[0]))) > len(table.rows) / 2
            if len(columns) != 1 or (is_varied and not table_columns.are_fractions(table.column(columns[0]))):
                return False
        labelled = zip(
            map(self._folder_of, one.located("train")[1]), zip(*map(table.column, columns), strict=True), strict=True
        )
        pairs = {(folder, label) for folder, label in labelled if folder}
        if all(len(label) == 1 and label[0].partition(" ")[0] == folder for folder, label in pairs):
            return False
        return not len(pairs) == len({folder for folder, _ in pairs}) == len({label for _, label in pairs})

    def _by_folders(self) -> SplitOpeners:
        found, used = open_folders(self._roles, self._config), set()
        known = self._config.known or tuple(class_names(self._roles))
        config = self._config.model_copy(update={"known": known})
        for split, folders in self._roles.splits.items():
            if split == "train" or has_classes(folders, known):
                continue
            if one := next(self._labelling(split, config), None):
                found |= open_tables({split: [one]}, config)
                used.add(one.table.path)
            elif opener := self._listed_in_order(split, config, folders):
                found[split] = opener
        if self._config.checks and "train" in found:
            self._check_deeper_tables()
        if self._config.split_by == "content" and "train" in found:
            found = {split: partial(self._with_groups, opener, split) for split, opener in found.items()}
        on_top = [path for path in self._files if path.parent == self._root and path.suffix.lower() in _TABLES]
        if not used and (unused := [path.name for path in on_top if self._read(path)]):
            log.warning(f"{self._root} is read as class folders. To use {some_of(unused)}, name it in data.source.")
        return found

    def _check_deeper_tables(self) -> None:
        """A table within one of a few class folders, which labels most of the images, shows them to be no classes."""
        parents = class_parents(self._roles.of("train"))
        if not parents or len(folders_in(parents[0])) > _FEW_FOLDERS:
            return
        deeper = [path for path in files_below(parents[0], _MOST_SEARCHED_DEPTH) if _may_be_a_table(path)]
        counts = Counter(path.parent for path in deeper)
        for path in (path for path in deeper if counts[path.parent] <= _MOST_FILES and path not in self._files):
            try:
                paths = (one := self._read(path)) and one.table.width > 1 and one.located("train")
            except UserError:  # it is not known to be about these images
                continue
            if paths and paths[2] and 2 * len(set(paths[1])) > len(self._finder.indexes[-1].paths):
                raise UserError(
                    f"{path} lists most of the images of {self._root}, so the folders "
                    f"{some_of(folder.name for folder in image_folders(parents[0]))} are likely no classes. "
                    f"Name that table in data.source. {AS_CLASSES}"
                )

    def _with_groups(self, opener: Callable[[], Records], split: Split) -> Records:
        """A table beside class folders may tell which images are of one patient."""
        source = opener()
        for one in (*self._candidates(split, with_text=False), *self._candidates(None, with_text=False)):
            if not (columns := table_columns.likely_groups(one.table, self._config, ())):
                continue
            with suppress(UserError):
                rows = {os.path.normpath(path): row for row, path in enumerate(one.located(split)[1])}
                own = np.array([rows.get(os.path.normpath(source.name(index)), -1) for index in range(len(source))])
                cells = {key: np.array([*one.table.column(at), ""])[own] for key, at in columns.items()}
                source.columns = cells | dict(source.columns)
        return source

    def _labelling(self, split: Split, config: Reading) -> Iterator[ImageTable]:
        """Yields the tables that give classes to a split's loose images."""
        index = self._finder.indexes[-1]
        for path in sorted(
            self._files, key=lambda path: (self._split_of(path) != split, path.suffix.lower() not in _TABLES)
        ):
            if (
                self._split_of(path) in (split, None)
                and not _ANSWERS.search(path.stem.lower())
                and (one := self._read(path))
            ):
                try:
                    _, paths, is_found = one.located(split)
                    is_of_split = is_found and all(index.split_of(path) in (split, None) for path in paths)
                    fits = is_of_split and (self._names_labels(one) or known_classes_in(one.table, config))
                except UserError as error:
                    is_meant = self._split_of(path) == split and path.suffix.lower() in _TABLES
                    if is_meant or isinstance(error, ClassOrderError):
                        raise
                    continue
                if fits:
                    yield one

    def _listed_in_order(self, split: Split, config: Reading, folders: Sequence[Path]) -> "partial[Records] | None":
        """Opens a file with a label on each line, for the images in the order of their names."""
        lists = [path for path in self._files if self._split_of(path) == split and path.suffix.lower() == ".txt"]
        images = [path for folder in folders for path in images_in(str(folder))] if lists else []
        for path in sorted(lists, key=lambda path: "truth" in path.name):
            with suppress(NoListError):
                cells = read_text(path, config).split()
                if len(cells) == len(images) and (names := as_known(cells, config, path, may_count=True)):
                    if len({len(image) for image in images}) > 1:
                        raise UserError(
                            f"{path} has a label a line, and names such as {Path(images[-1]).name} have no sure order. "
                            "Write each image's name before its label."
                        )
                    return partial(_open_listed, path, images, names)
        return None


def _open_listed(path: Path, images: list[str], names: list[str]) -> Records:
    log.info(f"The {len(images):,} labels of {path} go to the images in the order of their names.")
    return EncodedSource(Files(path, images), labels_from_names(names, str(path)))


def _may_be_a_table(file: Path | os.DirEntry[str]) -> bool:
    return file.name.lower().endswith((*_TABLES, ".txt")) and not _PROSE.match(file.name.lower())


def _text_files_in(folder: Path, depth: int) -> Iterator[Path]:
    by_ending = defaultdict(list)
    for entry in entries_in(folder):
        if _may_be_a_table(entry) and entry.is_file():
            by_ending[entry.name[-4:].lower()].append(Path(entry.path))
    yield from (path for paths in by_ending.values() if len(paths) <= _MOST_FILES for path in paths)
    if depth and len(inner := folders_in(folder)) <= _MOST_FILES:
        yield from (path for entry in inner for path in _text_files_in(Path(entry.path), depth - 1))
