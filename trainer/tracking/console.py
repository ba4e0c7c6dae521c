"""Progress on stderr: a live bar at a terminal, plain lines elsewhere."""

import math
import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import numpy as np
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainer.config.plan import Plan
from trainer.data import DataModule
from trainer.tracking.learning import shown_metric
from trainer.tracking.timing import Pace, duration
from trainer.utils import log

_SECONDS_BETWEEN_LINES = 10.0
_LEAST_SECONDS_TO_FORECAST = 10.0


class ConsoleProgress:
    def __init__(self, plan: Plan, start: int, data: DataModule) -> None:
        self._plan, self._pace, self._data = plan, Pace(plan, start), data
        self._last_line, self._has_forecast = -math.inf, False
        self._metrics = ""
        self._live: Live | None = None
        console = Console(stderr=True, soft_wrap=False)
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            self._live = Live(self, console=console, refresh_per_second=4, redirect_stdout=sys.stdout.isatty())
            self._live.start()

    def advance(self, step: int) -> None:
        self._pace.stepped(step)
        if not self._has_forecast and self._pace.is_steady:
            self._has_forecast = True
            self._forecast()

    def show(self, row: Mapping[str, Any]) -> None:
        units = [unit for unit in ("samples", "tokens") if f"{unit}_per_second" in row] or ["images"]
        speed = "".join(f"{shown_rate(row[f'{unit}_per_second'])} {unit}/s  " for unit in units)
        speed += f"data wait {row['data_wait']:.0%}"
        speed += f"  MFU {row['mfu']:.0%}" if "mfu" in row else ""
        speed += f"  peak {row['peak_memory_bytes'] / 1e9:.1f} GB" if "peak_memory_bytes" in row else ""
        classes = self._data.classes
        self._metrics = f"{format_metrics(row, 'train/', classes)}  lr {row['lr']:.3g}  {speed}"
        if validated := any(key.startswith("val/") for key in row):
            self._pace.validated()
        now = time.monotonic()
        due = self._pace.step == self._plan.steps or now - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._live is None and due:
            log.info(f"{self._position()}  {self._metrics}  {self._time_left()}")
            self._last_line = now
        if validated:
            guessing = self._guessing() if self._pace.validations == 1 and "val/top1" in row else ""
            log.info(f"{self._position()}  validation  {format_metrics(row, 'val/', classes)}{guessing}")
        if any(key.startswith("val_ema/") for key in row):
            log.info(f"{self._position()}  with EMA    {format_metrics(row, 'val_ema/', classes)}")

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, 1, None):
            line.add_column(ratio=ratio, no_wrap=True)
        line.add_row(self._position(), ProgressBar(self._plan.steps, self._pace.step), self._time_left())
        yield line
        yield Text(self._metrics)

    def _forecast(self) -> None:
        if (seconds := self._pace.seconds_left() or 0) < _LEAST_SECONDS_TO_FORECAST:
            return
        validation = ", plus its validations" if self._data.val_sets and not self._pace.validations else ""
        early = " It may stop early." if self._plan.patience else ""
        log.info(f"At this pace, the run will take about {duration(seconds)} more{validation}.{early}")

    def _guessing(self) -> str:
        samples = self._data.val_samples
        if samples is None or samples.labels.ndim != 1:
            return ""
        counts = np.unique(samples.labels, return_counts=True)[1]
        if len(counts) < 2:  # a stream has only placeholders for its labels
            return ""
        return f"  (guessing gets {counts.max() / counts.sum():.1%})"

    def _position(self) -> str:
        step = self._pace.step
        return f"step {step}/{self._plan.steps}  epoch {step / self._plan.steps_per_epoch:.1f}"

    def _time_left(self) -> str:
        seconds = self._pace.seconds_left()
        return "-:--:-- left" if seconds is None else f"{timedelta(seconds=round(min(seconds, 1e12)))} left"


def shown_rate(rate: float) -> str:
    return format(rate, ",.0f" if rate >= 10 else ".2g")


def has_trivial_top5(classes: list[str] | None) -> bool:
    return 0 < len(classes or ()) <= 5


def format_metrics(row: Mapping[str, Any], prefix: str, classes: list[str] | None) -> str:
    hidden = ("samples", *["top5"] * has_trivial_top5(classes))
    scores = {key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)}
    scores = {name: value for name, value in scores.items() if name.rpartition("/")[2] not in hidden}
    return "  ".join(f"{name} {shown_metric(name, value)}" for name, value in scores.items())
