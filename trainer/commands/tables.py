"""Tables of plain text. Free of torch, because the process that prints a profile may only have started others."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trainer.utils import printable


def table(rows: Sequence[Sequence[object]]) -> list[str]:
    """The first column is set to the left, and the others to the right."""
    columns = (Column(justify="right" if number else "left") for number in range(len(rows[0])))
    grid = Table.grid(*columns, padding=(0, 2))
    for row in rows:
        grid.add_row(*(Text(printable(str(cell))) for cell in row))  # as Text, a name is never markup
    Console(file=(out := io.StringIO()), width=1 << 16, color_system=None, force_jupyter=False).print(grid)
    return [line.rstrip() for line in out.getvalue().splitlines()]


def profile_as_text(found: Mapping[str, Any]) -> str:
    def rows(title: str, spreads: Mapping[str, Mapping[str, float]], whole: float) -> list[str]:
        lines = []
        for name, spread in spreads.items():
            mean, *others = (f"{spread[f'{key}_ms']:.3f}" for key in ("mean", "std", "min", "max"))
            lines.append([name, mean, spread["calls"], *others, f"{spread['mean_ms'] * spread['calls'] / whole:.1%}"])
        return table([[title, "mean ms", "calls", "std ms", "min ms", "max ms", "share"], *lines])

    step, modules = found["step"], found["modules"]
    title = "{strategy}, processes: {processes}, {device}, {precision}: {images_per_second:,.0f} samples/s"
    phases = rows("phase", {**found["phases"], "step": step}, step["mean_ms"] * step["calls"])
    by_module = rows("module (forward)", modules, sum(s["mean_ms"] * s["calls"] for s in modules.values()))
    return "\n".join([title.format(**found), "", *phases, "", *by_module])


def range_test_as_text(found: Mapping[str, Any]) -> str:
    every = max(1, len(found["lr"]) // 20)
    rows = [[f"{lr:.1e}", f"{loss:.4g}"] for lr, loss in zip(found["lr"], found["smoothed_loss"], strict=True)]
    verdict = (
        "Suggested: optim.lr={suggested_lr:g}, a tenth of the learning rate at the lowest loss."
        if found["suggested_lr"]
        else "No suggestion: the loss did not fall by more than its noise. Raise --lr-steps or train.batch_size."
    )
    lines = table([["optim.lr", "loss"], *rows[::every]])
    return "\n".join([*lines, "", verdict.format(**found), f"Plot: {printable(found['plot'])}"])
