"""The report of one run: an HTML file that fetches nothing and runs no script."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.tracking.console import has_trivial_top5
from trainer.tracking.html.confusion import class_details
from trainer.tracking.html.curves import TITLES, Drawn, charts
from trainer.tracking.html.rendering import rendered
from trainer.tracking.learning import better_weights, learning
from trainer.tracking.logged_run import LoggedRun, is_finite
from trainer.tracking.next_commands import next_commands
from trainer.tracking.timing import time_taken
from trainer.tracking.weakest import weakest

COLOURS = 10  # as many as the style sheet has
_HEADLINES = {
    "val_top1": ("top-1", "{:.2%}"),
    "val_top5": ("top-5", "{:.2%}"),
    **{
        f"val_{key}": (TITLES.get(key, key), "{:.4f}")
        for key in ("map", "f1", "auc", "balanced_accuracy", "kappa", "r2")
    },
    **{f"val_{key}": (TITLES[key], "{:.4g}") for key in ("mae", "rmse")},
    "val_loss": ("loss", "{:.4f}"),
    "val_perplexity": ("perplexity", "{:,.2f}"),
    "val_token_accuracy": ("token accuracy", "{:.2%}"),
    "val_margin": ("margin", "{:.4f}"),
    "val_ema_top1": ("top-1, EMA", "{:.2%}"),
    "test_top1": ("test top-1", "{:.2%}"),
    "steps": ("steps", "{:,}"),
    "parameters": ("parameters", "{:,}"),
    **{f"{unit}_per_second": (f"{unit}/s", "{:,.0f}") for unit in ("images", "tokens")},
    "samples_per_second": ("samples/s", "{:,.1f}"),
    **{key: (key, "{}") for key in ("strategy", "processes", "precision", "device")},
}


def render(run: LoggedRun) -> bytes:
    listed = [Drawn(one, number % COLOURS, one.name) for number, one in enumerate([run, *run.folds])]
    return rendered(
        "page",
        run=run,
        listed=listed,
        headlines=_headlines([one.run for one in listed]),
        time_taken=time_taken(run),
        learning=learning(run),
        best=better_weights(run),
        weakest=weakest(run),
        commands=next_commands(run),
        charts=charts(listed, splits_apart=False),
        classes=class_details(run.validation),
    )


def _headlines(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    def metrics(run: LoggedRun) -> Mapping[str, Any]:
        so_far = {key.replace("/", "_"): value for row in run.rows for key, value in row.items()}
        return run.summary or so_far | {"steps": so_far.get("step", 0)}

    each = [metrics(run) for run in runs]
    return {
        title: [form.format(own[key]) if is_finite(own.get(key)) else str(own.get(key) or "") for own in each]
        for key, (title, form) in _HEADLINES.items()
        if any(key in own for own in each) and not (key == "val_top5" and has_trivial_top5(each[0].get("classes")))
    }
