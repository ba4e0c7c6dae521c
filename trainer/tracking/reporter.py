"""What the loop tells of each step and each log row."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainer.tracking.console import ConsoleProgress

DIGEST = "digest"  # a row's key, under backend.exact. It is for `trainer audit`, and no tracker gets it


class Reporter:
    """With no arguments it reports nothing, which is what every process but the first does."""

    def __init__(
        self,
        display: ConsoleProgress | None = None,
        keep: Callable[[Mapping[str, Any]], None] = lambda _row: None,
        sinks: Sequence[Callable[[Mapping[str, Any]], None]] = (),
        at_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._display, self._keep, self._sinks, self._at_close = display, keep, sinks, at_close

    def advance(self, step: int) -> None:
        if self._display:
            self._display.advance(step)

    def close(self) -> None:
        if self._display:
            self._display.close()
        self._at_close()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        row = {"step": step, "time": time.time(), **metrics}
        self._keep(row)
        for sink in self._sinks:
            sink({key: value for key, value in row.items() if key != DIGEST})
        if self._display and "lr" in row:  # and not a callback's values alone
            self._display.show(row)
