"""`trainer data show` for text: some rows as the model gets them."""

from trainer.config import Config
from trainer.data.records import Split, evenly_spaced
from trainer.data.splits.opening import open_splits
from trainer.errors import UserError
from trainer.text.inspection import describe, figures_of, shown_row
from trainer.text.modality import Text
from trainer.utils import printable


def rows_as_text(config: Config, split: Split, count: int) -> str:
    if (records := open_splits(config, Text().formats(config, "checking")).sources.get(split)) is None:
        raise UserError(f"There is no {split} split. Show another, or set data.{split}.")
    rows = [shown_row(records, index) for index in evenly_spaced(len(records), count)]
    return printable("\n".join(describe(split, figures_of(records) | {"examples": rows})))
