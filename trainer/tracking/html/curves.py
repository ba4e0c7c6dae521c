"""Which charts a page has, and which lines go into each."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trainer.tracking.html.chart import Chart, Series, chart
from trainer.tracking.logged_run import LoggedRun, is_finite

_STYLES = {"train": "training", "val": "validation", "val_ema": "EMA"}
_NOT_DRAWN = ("top5", "samples")
TITLES = {
    "top1": "top-1 accuracy",
    "token_accuracy": "token accuracy",
    "balanced_accuracy": "balanced accuracy",
    "map": "mAP",
    "f1": "F1",
    "auc": "AUC",
    "r2": "R²",
    "mae": "MAE",
    "rmse": "RMSE",
}


class Drawn(NamedTuple):
    run: LoggedRun
    colour: int | None  # None is grey
    label: str


def charts(drawn: Sequence[Drawn], splits_apart: bool) -> list[Chart]:
    """With `splits_apart`, training and validation get a chart each, so that a run is one line in it."""
    keys = dict.fromkeys(key for one in drawn for row in one.run.rows for key in row)
    names = {key: key.rpartition("/")[2] for key in keys if key.partition("/")[0] in _STYLES and "/" in key}
    across = "epoch" if _have_other_epochs([one.run for one in drawn]) else "step"

    def of(
        title: str, own: Sequence[str], text: Callable[[float], str], from_zero: bool, is_loss: bool = False
    ) -> Chart | None:
        series = [
            Series(one.colour, one.label, _STYLES.get(key.partition("/")[0], ""), _points(one.run, across, key))
            for one in sorted(drawn, key=lambda one: one.colour is not None)  # the grey ones go behind
            for key in own
        ]
        return chart(
            title[0].upper() + title[1:] if title != "mAP" else title, series, text, from_zero, across, is_loss
        )

    def of_metrics() -> Iterator[Chart | None]:
        for name in sorted({*names.values()} - {*_NOT_DRAWN}, key=lambda name: (name != "loss", name != "top1", name)):
            own, title = [key for key in names if names[key] == name], TITLES.get(name, name.replace("_", " "))
            groups = {title: own}
            if splits_apart:
                training = [key for key in own if key.startswith("train/")]
                validation = [key for key in own if key not in training]
                groups = {f"validation {title}": validation}
                groups |= {f"training {title}": training} if name == "loss" or not validation else {}
            text = _percent if name in ("top1", "token_accuracy") else "{:.4g}".format
            is_loss = name == "loss"
            yield from (
                of(heading, group, text, from_zero=is_loss, is_loss=is_loss) for heading, group in groups.items()
            )

    # A run on text logs two speeds, of which one says enough.
    units = ("images", "tokens" if "tokens_per_second" in keys else "samples")
    speeds = (of(f"{unit} per second", [f"{unit}_per_second"], "{:,.6g}".format, from_zero=True) for unit in units)
    return list(filter(None, [*of_metrics(), of("learning rate", ["lr"], "{:.4g}".format, from_zero=True), *speeds]))


def _have_other_epochs(runs: Sequence[LoggedRun]) -> bool:
    """Runs with other batch sizes have seen the same samples at the same epoch, and not at the same step."""
    return len({run.config.get("train.batch_size") for run in runs}) > 1


def _points(run: LoggedRun, across: str, key: str) -> list[tuple[float, float]]:
    return [(row[across], row[key]) for row in run.rows if is_finite(row.get(key)) and is_finite(row.get(across))]


def _percent(share: float) -> str:
    return f"{100 * share:.4g}%"
