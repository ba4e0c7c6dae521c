"""Progress on stderr: a live bar at a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from trainer.config.plan import Plan
from trainer.utils import log

_SECONDS_BETWEEN_LINES = 2.0
_SHARES = ("top1", "top5", "token_accuracy")


class ConsoleProgress:
    def __init__(self, plan: Plan, start: int) -> None:
        self.step = self._start = start
        self._plan = plan
        self._began = time.monotonic()
        self._last_line = -_SECONDS_BETWEEN_LINES
        self._metrics = ""
        self._live: Live | None = None
        console = Console(stderr=True, soft_wrap=False)
        if sys.stderr.isatty() and not console.is_dumb_terminal:
            self._live = Live(self, console=console, refresh_per_second=4, redirect_stdout=sys.stdout.isatty())
            self._live.start()

    def show(self, row: Mapping[str, Any]) -> None:
        units = [unit for unit in ("samples", "tokens") if f"{unit}_per_second" in row] or ["images"]
        speed = (
            "".join(f"{row[f'{unit}_per_second']:,.0f} {unit}/s  " for unit in units)
            + f"data wait {row['data_wait']:.0%}"
        )
        speed += f"  MFU {row['mfu']:.0%}" if "mfu" in row else ""
        speed += f"  peak {row['peak_memory_bytes'] / 1e9:.1f} GB" if "peak_memory_bytes" in row else ""
        self._metrics = f"{format_metrics(row, 'train/')}  lr {row['lr']:.3g}  {speed}"
        now = time.monotonic()
        validated = any(key.startswith("val/") for key in row)
        due = validated or self.step == self._plan.steps or now - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._live is None and due:
            log.info(f"{self._position()}  {self._metrics}  {self._time_left()}")
            self._last_line = now
        if validated:
            log.info(f"{self._position()}  validation  {format_metrics(row, 'val/')}")
        if any(key.startswith("val_ema/") for key in row):
            log.info(f"{self._position()}  with EMA    {format_metrics(row, 'val_ema/')}")

    def close(self) -> None:
        if self._live:
            self._live.stop()

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, 1, None):
            line.add_column(ratio=ratio, no_wrap=True)
        line.add_row(self._position(), ProgressBar(self._plan.steps, self.step), self._time_left())
        yield line
        yield Text(self._metrics)

    def _position(self) -> str:
        return f"step {self.step}/{self._plan.steps}  epoch {self.step / self._plan.steps_per_epoch:.1f}"

    def _time_left(self) -> str:
        if self.step == self._start:
            return "-:--:-- left"
        pace = (time.monotonic() - self._began) / (self.step - self._start)
        return f"{timedelta(seconds=round(min(pace * (self._plan.steps - self.step), 1e12)))} left"


def format_metrics(row: Mapping[str, Any], prefix: str) -> str:
    scores = {key.removeprefix(prefix): value for key, value in row.items() if key.startswith(prefix)}
    scores = {name: value for name, value in scores.items() if name.rpartition("/")[2] != "samples"}
    return "  ".join(f"{name} {value:{'.1%' if name in _SHARES else '.4g'}}" for name, value in scores.items())
