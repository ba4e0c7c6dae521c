"""Filling in a competition's sample submission, in its order and with its columns."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from trainer.config import Config
from trainer.data.formats.naming import plain
from trainer.data.formats.table_columns import are_fractions
from trainer.errors import UserError
from trainer.inference.classifier import Ensemble
from trainer.inference.predicting import Prediction
from trainer.modality import Modality
from trainer.tasks.answer_table import THRESHOLD, as_cell, tags_cell, value_cell
from trainer.utils import log, some_of
from trainer.utils.text import folded


class Submission:
    def __init__(self, sample: Path, places: Sequence[str], config: Config, modality: Modality) -> None:
        """The samples are looked for in `places`, or with none, beside the sample."""
        if not sample.is_file():
            raise UserError(f"--submission {sample} does not exist. Name the competition's sample_submission.csv.")
        self.table, self.paths = modality.locate_submission(sample, places, config)
        self.header = self.table.header or []
        if len(self.header) < 2:
            raise UserError(f"{sample} has no header that names a column for the answers. Add one.")

    def rows(self, models: Ensemble, predictions: Iterable[Prediction], probabilities: bool) -> Iterator[list[str]]:
        """Cells that are no answers stay as the sample has them."""
        target, classes = models.target, models.classes
        free = [number for number in range(len(self.header)) if number != self.table.images]
        by_class = self._columns_by_class(free, classes)
        if not by_class and len(free) > 1:
            raise UserError(
                f"{self.table.path} has the columns {some_of(self.header[n] for n in free)}, and the model has "
                f"{some_of(classes)}. Give it one column for the answers, or name them alike."
            )
        if not by_class and len(classes) > 1 and target.kind == "regression":
            raise UserError(
                f"{self.table.path} has one column, and the model gives {some_of(classes)}. Add one for each."
            )
        if not by_class and target.kind == "multiclass" and not probabilities:
            is_unlike = are_fractions(cells := self.table.column(free[0])) and not set(cells) <= set(classes)
            probabilities = is_unlike and len(classes) == 2
        if not by_class and (probabilities or target.kind == "regression"):
            if len(classes) > 1 + (target.kind == "multiclass"):
                raise UserError(
                    f"One column cannot hold the probabilities of {len(classes)} classes. Remove --probabilities."
                )
            by_class = {free[0]: len(classes) - 1}
            if target.kind != "regression":
                log.info(f"{self.header[free[0]]} gets the probability of {classes[-1]}.")
        yield self.header
        for (_, cells), prediction in zip(self.table.rows, predictions, strict=True):
            if (scores := prediction.scores) is None:
                raise UserError(f"A submission needs an answer for {prediction.path}. Replace the file.")
            filled = {column: value_cell(scores[number]) for column, number in by_class.items()}
            if not by_class:
                is_one = target.kind == "multiclass"
                filled[free[0]] = (
                    as_cell(str(prediction.label)) if is_one else tags_cell(scores > THRESHOLD, target, classes)
                )
            yield [filled.get(column, cell) for column, cell in enumerate(cells)]

    def _columns_by_class(self, free: list[int], classes: Sequence[str]) -> dict[int, int]:
        """Returns each class's column, such as `dog`, `Dog` or `c0` for 0, if every class has one."""
        for spelt in (str, folded, plain, lambda name: plain(name).lstrip("abcdefghijklmnopqrstuvwxyz")):
            columns = {spelt(self.header[number]): number for number in free}
            if (
                len(found := {columns.get(spelt(name)): n for n, name in enumerate(classes) if spelt(name)})
                == len(classes)
                and None not in found
            ):
                return {column: number for column, number in found.items() if column is not None}
        return {}
