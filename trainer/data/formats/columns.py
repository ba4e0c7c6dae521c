"""Which columns hold the samples and the labels. Parquet files and tars ask here, whether whole or streamed."""

from collections.abc import Collection, Sequence

from trainer.data.formats.naming import LABEL_NAMES, named_as, usual
from trainer.data.reading import Reading
from trainer.data.records import UnlabelledError
from trainer.errors import UserError
from trainer.utils import some_of


def sample_column(names: Sequence[str], holding: Sequence[str], config: Reading, where: str) -> str:
    """`holding` are those of the columns whose cells look like samples."""
    if config.images:
        return named_as(config.images, names, "data.images", where)
    if len(holding) == 1:
        return holding[0]
    if found := usual(holding or names, config.formats.column_names, "data.images", where):
        return found
    raise UserError(f"Which column of {where} has the samples? Set data.images to one of {some_of(names, 12)}.")


def columns_of_labels(names: Sequence[str], declared: Collection[str], config: Reading, where: str) -> list[str]:
    """`declared` are those of the columns for which the file names classes."""
    own = [name for name in names if not name.startswith("__")]
    if config.label_columns and own:
        return [named_as(name, own, "data.labels", where) for name in config.label_columns]
    if len(with_classes := [name for name in own if name in declared]) == 1:
        return with_classes
    by_field = {name.rpartition(".")[2]: name for name in reversed(with_classes or own)}
    if found := usual(by_field, LABEL_NAMES, "data.labels", where):
        return [by_field[found]]
    advice = f"Set data.labels to one of {some_of(own, 12)}." if own else "Add one. Unpack a tar of class folders."
    raise (UserError if with_classes else UnlabelledError)(f"{where} has no column known as labels. {advice}")
