"""The commands that train, or look at how training would go."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from trainer.api import on_every_process, run_for_summary
from trainer.cli.options import AsJson, Layers
from trainer.config import Config
from trainer.distributed.launch.placement import placement
from trainer.engine.objects import with_data
from trainer.engine.recipe import with_recipe
from trainer.errors import RunError, UserError
from trainer.utils import printable

_STRATEGIES = ("ddp", "zero1", "zero2", "zero3", "fsdp")
_VERDICTS = {"same": "They give the same bits.", "rounding": "They give the same, up to rounding."}


def train(layers: Layers = None) -> None:
    """Train a model, and print the run's summary as JSON. The same command again resumes the run.

    \b
    trainer train digits
    trainer train digits backend/zero3 backend.processes=2
    trainer train data.source=photos/
    trainer train data.source=photos/ model.name=microsoft/resnet-50 train.epochs=5
    """
    summary = on_every_process(run_for_summary, layers or [])
    if placement().rank == 0:
        print(json.dumps(summary))


def env(as_json: AsJson = False) -> None:
    """Print versions, devices, CPU and memory, and which backends and precisions work here."""
    from trainer.commands.env import environment, environment_as_text

    facts = environment()
    print(json.dumps(facts) if as_json else environment_as_text(facts))


def profile(
    layers: Layers = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to measure.")] = 10,
    warmup: Annotated[int, typer.Option(min=1, help="Steps before those, which do not count.")] = 3,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace to this JSON file.")] = None,
    lr: Annotated[bool, typer.Option("--lr", help="Run a learning-rate range test instead.")] = False,
    lr_steps: Annotated[int, typer.Option(min=30, help="The steps of that test.")] = 100,
    plot: Annotated[Path | None, typer.Option(help="The PNG file for that test. Default: lr.png")] = None,
    as_json: AsJson = False,
) -> None:
    """Time a step's phases and the model's modules, or find a learning rate. No run is written."""
    if lr and trace:
        raise UserError("--trace cannot go with --lr. Remove one.")
    if plot and not lr:
        raise UserError("--plot is for the range test. Add --lr.")
    if lr:
        work = partial(_range_test, steps=lr_steps, plot=plot or Path("lr.png"))
    else:
        work = partial(_profile, warmup=warmup, steps=steps, trace=trace)
    found = on_every_process(work, layers or [])
    from trainer.commands.tables import profile_as_text, range_test_as_text

    if placement().rank == 0:
        print(json.dumps(found) if as_json else range_test_as_text(found) if lr else profile_as_text(found))


def _range_test(config: Config, steps: int, plot: Path) -> dict[str, Any]:
    from trainer.commands.lr_range_test import range_test

    return range_test(config, steps, plot)


def _profile(config: Config, warmup: int, steps: int, trace: Path | None) -> dict[str, Any]:
    from trainer.commands.profile import profile

    return profile(config, warmup, steps, trace)


def audit(
    run: Annotated[str, typer.Argument(help="A run's folder or URL.")],
    layers: Layers = None,
    first_step: Annotated[int, typer.Option("--from", min=0, help="Leave out the steps up to this checkpoint.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Compute a run's steps again, on the layout that is given here, and compare. The run is not changed.

    It exits with 1 where they differ, and with 2 where it cannot tell.
    """
    from trainer.commands.audit_settings import audit_layers

    settings, given = audit_layers(run, layers or [])
    found = on_every_process(partial(_audit, run=run, given=given, first_step=first_step), settings, trains=False)
    lines = [
        f"steps {min(one['from'] + 1, one['to']):,} to {one['to']:,}: {one.get('cause') or _VERDICTS[one['verdict']]}"
        for one in found["stretches"]
    ]
    if placement().rank == 0:
        print(json.dumps(found) if as_json else printable("\n".join(lines)), flush=True)
    if found["verdict"] == "differs":
        raise RunError("The run is not what its config, data and code give here.")
    if found["verdict"] == "unknown":
        raise UserError("The audit cannot tell whether all of the run is sound.")


def _audit(config: Config, run: str, given: list[str], first_step: int) -> dict[str, Any]:
    from trainer.commands.audit import audit

    return audit(config, run, given, first_step)


def verify(
    layers: Layers = None,
    backends: Annotated[str, typer.Option(help="Those to compare with one process.")] = ",".join(_STRATEGIES),
    steps: Annotated[int, typer.Option(min=2, help="Steps of each run.")] = 4,
    as_json: AsJson = False,
) -> None:
    """Check that each backend gives the same run and resumes another's, and recommend one. No run is written."""
    chosen = list(dict.fromkeys(name.strip() for name in backends.split(",")))
    if unknown := [name for name in chosen if name not in _STRATEGIES]:
        raise UserError(f"--backends has {unknown[0]!r}. Name some of {','.join(_STRATEGIES)}, with commas between.")
    config = with_data(with_recipe(layers or []))
    from trainer.commands.verify.layouts import verify
    from trainer.commands.verify.output import verdicts_as_text

    found = verify(config, chosen, steps)
    if placement().rank == 0:
        print(json.dumps(found) if as_json else verdicts_as_text(found), flush=True)
    if not found["passed"]:
        differed = any(row["verdict"] in ("mismatch", "failed") for row in found["layouts"])
        raise RunError("Not every layout gave the same run." if differed else "No backend ran, so none was checked.")
