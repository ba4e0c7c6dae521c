"""`trainer profile --lr`: the one loop at a rising learning rate (Smith, 2017). Nothing of a run is written."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, UnidentifiedImageError
from torch.optim import Optimizer

from trainer.backend.torch_flags import torch_flags
from trainer.checkpoint.format import Progress
from trainer.config import Config, updated
from trainer.config.plan import Plan, for_steps
from trainer.distributed.world import explaining_lost_peers, join
from trainer.engine.announce import announce
from trainer.engine.control import Control
from trainer.engine.loop import train
from trainer.engine.objects import UserObjects
from trainer.engine.resolve import resolve_run
from trainer.errors import NotFiniteError, RunError, UserError
from trainer.optim.schedule import lr_factor
from trainer.optim.schedulers import Scheduler
from trainer.tracking.reporter import Reporter
from trainer.utils import if_out_of_memory, writing_output
from trainer.utils.extras import require

_LOWEST, _HIGHEST = 1e-6, 10.0
_DIVERGED = 4  # times the first loss
_SMOOTHED_STEPS = 9
_BELOW_THE_MINIMUM = 10  # at the minimum the run is about to diverge
_LEAST_FALL = 5  # in standard errors of the smoothed loss
_TITLE = "Learning-rate range test"


def range_test(config: Config, steps: int, plot: Path) -> dict[str, Any]:
    """Its learning rates are values of `optim.lr`: other groups and `lr_batch_size` follow as in a run."""
    require("`trainer profile --lr`", "matplotlib")
    if config.quantize.mode == "calibration":
        raise UserError("Calibration trains nothing, and so has no learning rate. Remove quantize.mode.")
    config = updated(config, for_steps(steps) | {"log.every_steps": 1, "schedule": {}, "ema": {}})
    config = updated(config, {"checkpoint": {"best": None}, "train.max_bad_steps": 0, "train.spike_sigma": None})
    with explaining_lost_peers(), torch_flags(config):
        world = join(config.backend)
        objects = replace(UserObjects().with_factory(config), scheduler=None, callbacks=None)
        spec = resolve_run(config, objects, world)
        announce(spec, saving=False)
        world.on_main(partial(_check_writable, plot))
        rates, control = np.geomspace(_LOWEST, _HIGHEST, steps), _UntilItDiverges(spec.plan)
        scheduler = _Rising(spec.optimization.optimizer, rates * lr_factor(spec.config, spec.plan))
        spec = replace(spec, optimization=replace(spec.optimization, scheduler=scheduler))
        data = replace(spec.data, val=None, named_val={})
        advice = f"Lower train.micro_batch_size (now {spec.plan.micro_batch_size})."
        with if_out_of_memory(advice), spec.backend() as backend, suppress(NotFiniteError):
            train(backend, data, spec.task, Progress(), Reporter(), control)
        if len(losses := np.array(control.losses)) < _SMOOTHED_STEPS:
            raise RunError(
                f"The loss diverged within {len(losses) + 1} steps, at a learning rate of only "
                f"{rates[len(losses)]:.0e}. Check the data and the loss, or set backend.detect_anomaly=true."
            )
        found = suggestion(rates[: len(losses)], losses) | {"plot": str(plot)}
        world.on_main(partial(_draw, found, plot))
    return found


class _Rising(Scheduler):
    def __init__(self, optimizer: Optimizer, rates: np.ndarray) -> None:
        self._optimizer, self._rates = optimizer, rates

    def _rate(self, finished_steps: int) -> float:
        return float(self._rates[finished_steps])


class _UntilItDiverges(Control):
    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.losses: list[float] = []

    def on_step(self, progress: Progress, row: dict[str, Any]) -> None:
        loss = row["train/loss"]  # NaN where a step has no label at all
        self.losses.append(loss if math.isfinite(loss) or not self.losses else self.losses[-1])

    def should_stop(self, progress: Progress) -> bool:
        first, last = self.losses[:_SMOOTHED_STEPS], self.losses[_SMOOTHED_STEPS:][-3:]
        return super().should_stop(progress) or bool(last and min(last) > _DIVERGED * np.abs(first).max())


def suggestion(rates: np.ndarray, losses: np.ndarray) -> dict[str, Any]:
    """There is none where the loss never falls by more than its noise."""
    # A median over both sides does not lag, and the last steps' explosion does not reach back through it.
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(losses, _SMOOTHED_STEPS // 2, "reflect"), _SMOOTHED_STEPS)
    smoothed = np.nanmedian(windows, 1)
    early = losses[: max(_SMOOTHED_STEPS, len(losses) // 8)]
    lowest, noise = int(np.nanargmin(smoothed)), 1.25 * np.nanstd(early) / math.sqrt(_SMOOTHED_STEPS)
    fell = np.nanmedian(early) - smoothed[lowest] > _LEAST_FALL * noise
    return {
        "suggested_lr": float(f"{rates[lowest] / _BELOW_THE_MINIMUM:.1e}") if fell else None,
        "lr_at_lowest_loss": float(rates[lowest]),
        "lr": rates.tolist(),
        "loss": losses.tolist(),
        "smoothed_loss": smoothed.tolist(),
    }


def _check_writable(path: Path) -> None:
    if path.suffix.lower() != ".png":
        raise UserError(f"The plot is a PNG. Give --plot a name that ends in .png, and not {path.name}.")
    with writing_output(path, _is_a_plot, "--plot"):
        pass


def _is_a_plot(path: Path) -> bool:
    with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(path) as image:
        return image.info.get("Title") == _TITLE
    return False


def _draw(found: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4), dpi=120, layout="constrained")
    axes = figure.add_subplot(title=_TITLE, xlabel="optim.lr", ylabel="training loss", xscale="log")
    axes.plot(found["lr"], found["loss"], color="silver", label="each step")
    axes.plot(found["lr"], found["smoothed_loss"], label="smoothed")
    if suggested := found["suggested_lr"]:
        axes.axvline(suggested, color="tab:red", linestyle="--", label=f"suggested: {suggested:g}")
    least, first = np.nanmin(found["loss"]), np.nanmax(found["loss"][:_SMOOTHED_STEPS])
    if span := first - least:  # the divergence would flatten the rest
        axes.set_ylim(least - 0.1 * span, first + span)
    axes.legend()
    with writing_output(path, _is_a_plot, "--plot"):
        figure.savefig(path, format="png", metadata={"Title": _TITLE})
