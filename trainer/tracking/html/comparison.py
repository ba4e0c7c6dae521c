"""The report of several runs: their table, and their curves drawn over each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainer.tracking.html.confusion import class_details
from trainer.tracking.html.curves import Drawn, charts
from trainer.tracking.html.rendering import rendered
from trainer.tracking.learning import learning
from trainer.tracking.logged_run import LoggedRun
from trainer.tracking.weakest import weakest


@dataclass(frozen=True)
class Compared:
    name: str
    cells: Sequence[str]  # its row in the table, after the name
    keys: Mapping[str, Any]  # those in which the runs differ
    colour: int | None  # None where there are more runs than colours, and it is drawn in grey
    run: LoggedRun | None  # None if its record cannot be read


def render_comparison(header: Sequence[str], compared: Sequence[Compared], notes: Sequence[str]) -> bytes:
    """`header` has a title for each cell, and `notes` are the sentences under the table."""
    drawn = [Drawn(part, one.colour, one.name) for one in compared if one.run for part in one.run.folds or [one.run]]
    detailed = [
        (one, [*learning(one.run), *weakest(one.run)], class_details(one.run.validation))
        for one in compared
        if one.run and one.colour is not None
    ]
    keys = list(dict.fromkeys(key for one in compared for key in one.keys))
    return rendered(
        "comparison",
        header=header,
        compared=compared,
        notes=notes,
        more_keys=[key for key in keys if key not in header],
        charts=charts(drawn, splits_apart=True),
        detailed=detailed,
    )
