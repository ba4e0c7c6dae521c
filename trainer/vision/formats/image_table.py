"""Tables of images and their labels as splits."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from trainer.data.files import Files
from trainer.data.formats import table_columns
from trainer.data.formats.exclusion import is_left_out_below
from trainer.data.formats.naming import SPLIT_NAMES, plain
from trainer.data.formats.table import Table, read_table
from trainer.data.labels.numbered import as_known
from trainer.data.reading import Reading
from trainer.data.records import Labels, Records, Split, SplitOpeners, UnlabelledError
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.utils.imports import without_collecting
from trainer.vision.encoded import EncodedSource
from trainer.vision.formats.image_index import ImageIndex, as_written, looked_up


class Finder:
    """Reads the tables of one set, and finds their images."""

    def __init__(self, root: Path, config: Reading) -> None:
        self.config, self.indexes = config, [ImageIndex(root)]
        if config.image_dir != "auto":
            places = (root / config.image_dir, Path(config.image_dir).expanduser())
            if (folder := next(filter(Path.is_dir, places), None)) is None:
                raise UserError(f"data.image_dir={config.image_dir} is no folder, here or in {root}. Correct it.")
            self.indexes.insert(0, ImageIndex(folder))

    def read(self, path: Path) -> "ImageTable":
        return ImageTable(read_table(path, self.config, lambda id: any(one.has(id) for one in self.indexes)), self)


@dataclass
class ImageTable:
    table: Table
    finder: Finder
    _found: dict[Split, tuple[dict[Split, list[int]], list[str], bool]] = field(default_factory=dict)

    @cached_property
    def written(self) -> list[str]:
        with without_collecting():
            names = [name.replace("\\", "/") for name in self.table.column(self.table.images)]
        for (line, _), name in zip(self.table.rows, names, strict=True):
            if not name:
                raise self.table.fault(line, "there is no path. Fill it in, or remove the row")
            if "://" in name:
                raise self.table.fault(
                    line, f"{name} is a URL. Give paths relative to the table, which may itself be in S3"
                )
        if not names:
            raise UserError(f"{self.table.path} lists no images. Add rows below its header.")
        return names

    @cached_property
    def _as_written(self) -> list[str] | None:
        return as_written(self.written, self.table.path.parent)

    @property
    def is_as_written(self) -> bool:
        return self._as_written is not None

    def located(self, own: Split) -> tuple[dict[Split, list[int]], list[str], bool]:
        """Returns each split's rows, each row's path, and whether the images were found. `own` is the table's split."""
        if own not in self._found:
            with without_collecting():
                self._found[own] = self._locate(own)
        return self._found[own]

    def _locate(self, own: Split) -> tuple[dict[Split, list[int]], list[str], bool]:
        table, written, (first, *others) = self.table, self.written, self.finder.indexes
        rows, named = self._rows_by_split(own), bool(others)
        if not named and (paths := self._as_written):
            return rows, paths, True
        paths, is_found = [f"{table.path.parent}/{name}" for name in written], False
        for split, numbers in rows.items():
            names = [written[number] for number in numbers]
            # data.image_dir may be training's folder alone.
            for index in [first] if split == "train" else [first, *others]:
                if found := (named and as_written(names, index.root)) or looked_up(names, index, split, table.path):
                    is_found = True
                    for number, path in zip(numbers, found, strict=True):
                        paths[number] = path
                    break
        if is_found and list(rows) == ["train"] and table_columns.split_column(table) is None:
            by_folder: dict[Split, list[int]] = defaultdict(list)
            for number, path in enumerate(paths):
                by_folder[first.split_of(path) or "train"].append(number)
            rows = dict(by_folder) if "train" in by_folder else rows
        return rows, paths, is_found

    def _rows_by_split(self, own: Split) -> dict[Split, list[int]]:
        if (column := table_columns.split_column(self.table)) is None:
            return {own: list(range(len(self.written)))}
        rows: dict[Split, list[int]] = defaultdict(list)
        for number, (line, cells) in enumerate(self.table.rows):
            if cells[column].lower() not in SPLIT_NAMES:
                raise self.table.fault(line, f"the split is {cells[column]!r}. Write train, val or test")
            rows[SPLIT_NAMES[cells[column].lower()]].append(number)
        return dict(rows)


def open_tables(tables: dict[Split, list[ImageTable]], config: Reading) -> SplitOpeners:
    """Several tables of one split are its parts. Only those of training may have rows of other splits."""
    found: SplitOpeners = {}
    training = tables.get("train", [])

    def open_split(opener: Callable[[Reading], Records]) -> Records:
        """Training is opened first, and its classes then help to read the others' cells."""
        nonlocal config
        source = opener(config)
        config = config if config.known else config.knowing(source)
        return source

    for split in tables.keys() - {"train"}:
        found[split] = partial(
            open_split, partial(_open_whole, tables[split], split, training[0].table if training else None)
        )
    for split in dict.fromkeys(split for one in training for split in one.located("train")[0]):
        if split in found:
            if table_columns.split_column(training[0].table) is None:
                continue  # its own table says more than a folder's name
            raise UserError(
                f"{training[0].table.path} has {split} rows, and {tables[split][0].table.path} is there too. "
                "Keep one of the two."
            )
        parts = [(one, one.located("train")[0].get(split, []), one.located("train")[1]) for one in training]
        found[split] = partial(open_split, partial(_open, parts, split, None))
    return found


def _open_whole(tables: Sequence[ImageTable], split: Split, training: Table | None, config: Reading) -> Records:
    parts = []
    for one in tables:
        rows, paths, _ = one.located(split)
        if len(rows) > 1:
            raise UserError(
                f"{one.table.path} has rows of several splits. Name it alone in data.source, or remove that column."
            )
        parts.append((one, next(iter(rows.values())), paths))
    return _open(parts, split, training, config)


def _label_columns(table: Table, config: Reading, training: Table | None) -> tuple[list[str], list[list[str]]]:
    """Returns the names of the labels' columns, and their cells."""
    own = [plain(name) for name in table.header or ()]
    if training and training.header and own:
        theirs = [plain(name) for name in training.header]
        wanted = [theirs[number] for number in table_columns.label_columns(training, config)]
        if set(wanted) <= set(own):
            numbers = [own.index(name) for name in wanted]
            return [training.header[theirs.index(name)] for name in wanted], list(map(table.column, numbers))
        if set(own) <= set(theirs) and set(wanted).isdisjoint(own):
            raise UnlabelledError(f"{table.path} has no labels. Give every image one.")
    if cells := known_classes_in(table, config):
        return ["label"], [cells]
    numbers = table_columns.label_columns(table, config)
    unnamed = ["target"] if len(numbers) == 1 else [f"column_{number + 1}" for number in numbers]
    return [table.header[number] for number in numbers] if table.header else unnamed, list(map(table.column, numbers))


def known_classes_in(table: Table, config: Reading) -> list[str] | None:
    """Where no name shows the labels, they are the column that names the classes of training."""
    if (
        not config.known
        or config.kind not in ("auto", "multiclass")
        or table_columns.named_label_columns(table, config)
    ):
        return None
    free = table_columns.free_columns(table, config)
    may_count = table.header is None and len(free) == 1
    free = [at for at in free if not table.header or table_columns.may_be_labels(table.header[at])]
    found = [cells for at in free if (cells := as_known(table.column(at), config, table.path, may_count))]
    # A box's corner may be a class's number by chance.
    found = [cells for cells in found if may_count or not all(map(str.isdigit, set(cells)))]
    return found[0] if len(found) == 1 else None


def _open(
    parts: Sequence[tuple[ImageTable, list[int], list[str]]], split: Split, training: Table | None, config: Reading
) -> Records:
    first, paths, places = parts[0][0].table, [], []
    cells: dict[int, list[str]] = defaultdict(list)
    others: dict[str, list[str]] = defaultdict(list)
    with without_collecting():
        for one, rows, located in parts:
            table = one.table
            names, columns = _label_columns(table, config, training or (first if table is not first else None))
            root = str(one.finder.indexes[-1].root)
            if config.exclude and not (rows := [row for row in rows if not is_left_out_below(located[row], root)]):
                raise UserError(f"data.exclude leaves out every image of {table.path}. Change the pattern.")
            paths += [located[row] for row in rows]
            places += [(table, table.rows[row][0]) for row in rows]
            for number, column in enumerate(columns):
                cells[number] += [column[row] for row in rows]
            beside = table_columns.likely_groups(table, config, names) | table_columns.other_columns(table, config)
            for key, number in beside.items():
                others[key] += [table.rows[row][1][number] for row in rows]
        labels = table_columns.labels_in(list(cells.values()), names, places, config)
        if split == "train" and len(table_columns.free_columns(first, config)) > 1 and not config.label_columns:
            log.info(f"The labels are {some_of(names, 8)} in {first.path}. data.labels names others.")
        extra = {key: np.array(values) for key, values in others.items() if len(values) == len(paths)}
        labels = labels._replace(columns=extra)
        files = Files(first.path, paths, part=split if len(parts[0][1]) < len(first.rows) else "train")
    return _without_repeats(EncodedSource(files, labels), files, labels, places.__getitem__)


def _without_repeats(
    source: EncodedSource, files: Files, labels: Labels, place_of: Callable[[int], tuple[Table, int]]
) -> Records:
    """An image on several rows has the tags of all. Of any other kind of label, it may have only one."""
    # One file has one stamp under any spelling of its path. Only those that share one need a closer look.
    _, group, sizes = np.unique(files.stamps, return_inverse=True, return_counts=True)
    first: dict[str, int] = {}
    kept = np.ones(len(source), bool)
    for number in np.flatnonzero(sizes[group] > 1).tolist():
        folder, name = os.path.split(files.get(number))
        with suppress(ValueError):
            folder = os.path.realpath(folder)
        if (earlier := first.setdefault(f"{folder}/{name}", number)) == number:
            continue
        if source.kind == "multilabel":
            source.labels[earlier] |= source.labels[number]
            kept[number] = False
        elif (labels.values[earlier] != labels.values[number]).any():
            (table, line), other = place_of(earlier), place_of(number)[1]
            raise UserError(
                f"{table.path} labels {files.get(number)} as {source.label_text(earlier)} on line {line}, and as "
                f"{source.label_text(number)} on line {other}. Keep one, or for several set task.kind=multilabel."
            )
    return source if kept.all() else source.take(np.flatnonzero(kept))
