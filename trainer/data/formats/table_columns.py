"""Which columns of a table hold the labels, and what kind of labels they are."""

import re
from collections.abc import Sequence

import numpy as np

from trainer.data.formats.naming import LABEL_NAMES, SPLIT_NAMES, named_as, plain, usual, words_of
from trainer.data.formats.table import JSON_LINES, Table, column_at
from trainer.data.labels.parsing import labels_from_array, labels_from_names
from trainer.data.labels.tags import labels_from_tags
from trainer.data.reading import Reading
from trainer.data.records import Labels, UnlabelledError
from trainer.data.splits.groups import columns_beside
from trainer.errors import UserError
from trainer.utils import some_of

_SPLIT_COLUMNS = ("split", "set", "subset", "partition", "dataset")
_ALSO_LABELS = ("dx", "diagnosis", "tags", "tag", "grade", "breed", "findinglabels", "classes", "categories", "genres")
# The last word of a column that tells something else of a sample.
_NOT_LABELS = {"id", "index", "unnamed", "fold", "kfold", "width", "height", "url", "author", "photographer", "licence"}
_NOT_LABELS |= {"license", "source", "date", "caption", "text", "md", "sha", "hash", "bytes", "format", "path", "note"}
_NOT_LABELS |= {"notes", "comment", "comments", "remark", "remarks", "description", *SPLIT_NAMES}
_BITS = {"0": 0, "1": 1, "0.0": 0, "1.0": 1, "0,0": 0, "1,0": 1, "false": 0, "true": 1, "no": 0, "yes": 1, "-1": -1}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_WITH_COMMA = re.compile(r"[+-]?(\d+|\d{1,3}([. ]\d{3})+),\d+([eE][+-]?\d+)?", re.ASCII)
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", re.ASCII)


def split_column(table: Table) -> int | None:
    for number, (name, value) in enumerate(zip(table.header or (), table.start[0][1], strict=False)):
        if plain(name) == "split" or (plain(name) in _SPLIT_COLUMNS and value.lower() in SPLIT_NAMES):
            return number
    return None


def other_columns(table: Table, config: Reading) -> dict[str, int]:
    """Returns the columns that data.group and data.folds name. Only training's table needs to have them."""
    names = [plain(name) for name in table.header or ()]
    found = {key: names.index(plain(name)) for key, name in config.other_columns.items() if plain(name) in names}
    at = column_at(config.group or "", table.header, table.width, table.path)
    return found if at is None else found | {"group": at}


def likely_groups(table: Table, config: Reading, labels: Sequence[str]) -> dict[str, int]:
    """Returns the columns that may hold groups, by their keys among a source's columns."""
    free = {table.header[at]: at for at in free_columns(table, config)} if table.header else {}
    found = columns_beside([name for name in free if plain(name) not in map(plain, labels)], config)
    return {key: free[name] for key, name in found.items()}


def free_columns(table: Table, config: Reading) -> list[int]:
    taken = {table.images, split_column(table), *other_columns(table, config).values()}
    return [number for number, cell in enumerate(table.header or table.start[0][1]) if cell and number not in taken]


def may_be_labels(name: str) -> bool:
    return not _NOT_LABELS.intersection([word for word in words_of(name) if not word.isdigit()][-1:])


def named_label_columns(table: Table, config: Reading) -> list[int]:
    """Returns the columns that data.labels, a usual name or their zeros and ones show to be labels, if any."""
    places = [column_at(name, table.header, table.width, table.path) for name in config.label_columns]
    if places and None not in places:
        if table.images in places:
            cause = f"Column {table.images + 1} of {table.path} has the {config.formats.noun}."
            raise UserError(f"{cause} Set {_by_number(table, config)}")
        return [at for at in places if at is not None]
    if table.header is None:
        return []
    where, free = str(table.path), {table.header[number]: number for number in reversed(free_columns(table, config))}
    names = [name for name in table.header if name in free]
    if config.label_columns and names:
        try:
            return [free[named_as(name, names, "data.labels", where)] for name in config.label_columns]
        except UserError as error:
            raise UnlabelledError(str(error)) from None
    if found := usual(names, LABEL_NAMES, "data.labels", where):
        return [free[found]]
    for some in (names, list(filter(may_be_labels, names))):
        columns = [free[name] for name in some if not re.search(r"(^|_)(fold|train|val|valid|test)$", name.lower())]
        if len(columns) > 1 and all(_BITS.keys() >= {row[1][at].lower() for row in table.rows} for at in columns):
            return columns
    found = usual(names, _ALSO_LABELS, "data.labels", where)
    return [free[found]] if found else []


def label_columns(table: Table, config: Reading) -> list[int]:
    free, header = free_columns(table, config), table.header
    if named := named_label_columns(table, config):
        return named
    if header is None:
        if len(free) > 1 or not (config.images or "0").isdigit() or config.label_columns:
            raise UserError(
                f"{table.path} has no header to tell its columns by. Add one, with `path` and `label` in it. "
                f"Or set {_by_number(table, config)}"
            )
        return free
    if len(free) == 1:
        return [] if re.search(r"(^|[ _.-])(id|index)$", header[free[0]].lower()) else free
    likely = [number for number in free if may_be_labels(header[number])]
    samples = [[row[1][number] for row in table.rows[:1000]] for number in likely]
    is_measured = _are_numbers if config.kind == "regression" else are_fractions
    if (
        not free
        or len(likely) == 1
        or (likely and config.kind in ("auto", "regression") and all(map(is_measured, samples)))
    ):
        return likely
    raise UserError(
        f"Which column of {table.path} has the labels? Set data.labels to one of "
        f"{some_of((header[number] for number in free), 12)}, or to a list of them."
    )


def _by_number(table: Table, config: Reading) -> str:
    examples = (f"{at + 1} (such as {table.start[0][1][at]})" for at in free_columns(table, config))
    return f"data.labels to the number of the labels' column, counted from 1: {some_of(examples, 12)}."


def _are_numbers(cells: Sequence[str]) -> bool:
    """Most of them: the others are then faults."""
    fitting = sum(any(form.fullmatch(cell) for form in (_NUMBER, _WITH_COMMA, _THOUSANDS)) for cell in cells)
    return fitting > 0.8 * len(cells)


def are_fractions(cells: Sequence[str]) -> bool:
    numbers = (cell for cell in cells if _NUMBER.fullmatch(cell))
    with_commas = (cell for cell in cells if _WITH_COMMA.fullmatch(cell) or _THOUSANDS.fullmatch(cell))
    return _are_numbers(cells) and (
        any(float(cell) % 1 for cell in numbers) or any(re.search(r"[.,]\d*[1-9]", cell) for cell in with_commas)
    )


def labels_in(
    columns: list[list[str]], names: list[str], places: Sequence[tuple[Table, int]], config: Reading
) -> Labels:
    """`places` has each sample's table and line."""
    where, kind = str(places[0][0].path), config.kind
    if not any(map(any, columns)):
        raise UnlabelledError(f"{where} has no labels. Give every sample one.")
    first = columns[0]
    is_json_list = places[0][0].path.suffix.lower() in JSON_LINES and first[0].startswith("[")
    if len(columns) == 1 and (kind == "multilabel" or (kind == "auto" and is_json_list)):
        cells = {cell: number for number, cell in enumerate(dict.fromkeys(first))}
        return labels_from_tags(list(cells), np.array([cells[cell] for cell in first]), where, config.known)
    if lines := sorted({places[row][1] for cells in columns if not all(cells) for row, c in enumerate(cells) if not c}):
        raise UserError(f"{where} has no label on line {some_of(lines)}. Fill it in, or remove the row.")
    if len(columns) > 1:
        return _from_several(columns, names, places, kind)
    if kind == "regression" or (kind == "auto" and are_fractions(first[:: len(first) // 5000 + 1])):
        return Labels(_numbers(first, places, kind)[:, None], names, declared=True)
    return labels_from_names(first, where)._replace(column=names[0])


def _from_several(columns: list[list[str]], names: list[str], places: Sequence[tuple[Table, int]], kind: str) -> Labels:
    where = str(places[0][0].path)
    if kind == "regression" or not all(_BITS.keys() >= {cell.lower() for cell in set(cells)} for cells in columns):
        return labels_from_array(np.stack([_numbers(cells, places, kind) for cells in columns], 1), where, names, kind)
    bits = np.stack([np.array([_BITS[cell.lower()] for cell in cells], np.int8) for cells in columns], 1)
    labels = labels_from_array(bits, where, names, kind)
    # Sorted, so that one-hot columns give the run that the same names give in a cell or as folders.
    return labels if labels.values.ndim > 1 else labels_from_names([names[label] for label in labels.values], where)


def _numbers(cells: list[str], places: Sequence[tuple[Table, int]], kind: str) -> np.ndarray:
    def fault(cell: str, text: str) -> UserError:
        table, line = places[cells.index(cell)]
        return table.fault(line, f"{cell} {text}")

    written = cells
    if commas := [cell for cell in cells if "," in cell]:
        decimal, thousands = (all(map(form.fullmatch, commas)) for form in (_WITH_COMMA, _THOUSANDS))
        if decimal and thousands and not any("." in cell for cell in cells):
            raise fault(commas[0], "may have a decimal comma or one for thousands. Write it with a point, or none")
        if thousands:
            written = [cell.replace(",", "") for cell in cells]
        elif decimal and kind == "auto" and places[0][0].delimiter == ",":
            raise fault(commas[0], "may be a number or two tags. Set task.kind to regression or multilabel")
        elif decimal:
            written = [re.sub(r"[. ](?=\d{3}(\D|$))", "", cell).replace(",", ".") for cell in cells]
    for cell, text in zip(cells, written, strict=True):
        if not _NUMBER.fullmatch(text) or abs(float(text)) > np.finfo(np.float32).max.item():
            raise fault(cell, "is not a number, as the other labels are. Correct it, or set task.kind=multiclass")
    return np.array(written, np.float64)
