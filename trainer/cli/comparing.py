"""The commands for several runs."""

import json
from typing import Annotated

import typer

from trainer.cli.options import AsJson, Layers
from trainer.commands.sweep_space import MOST_TRIALS, parsed
from trainer.distributed.launch.placement import placement
from trainer.errors import RunError, UserError
from trainer.utils import log, printable
from trainer.utils.shell import path_argument, trainer_command

_TRIALS = 20


def runs(
    folder: Annotated[str, typer.Argument(help="A folder or URL that has runs in it.")] = "runs",
    as_json: Annotated[bool, typer.Option("--json", help="Print everything, as a JSON list.")] = False,
) -> None:
    """List runs with their state, their validation score and the keys in which they differ."""
    from trainer.commands.runs import list_runs, runs_as_text

    found = list_runs(folder)
    print(json.dumps(found) if as_json else runs_as_text(found))


def sweep(
    layers: Layers = None,
    grid: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help="Try every combination.")] = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="KEY=LOW:HIGH", help="Let Optuna choose, in a range or among A,B.")
    ] = None,
    trials: Annotated[
        int | None, typer.Option(min=1, max=MOST_TRIALS, help=f"For --search. Default: {_TRIALS}")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a run for each of several settings, and name the best. The same command again resumes the sweep.

    \b
    trainer sweep digits --grid optim.lr=0.01,0.1 --grid train.batch_size=32,64
    trainer sweep digits --search optim.lr=0.001:1 --trials 12
    """
    if bool(grid) == bool(search) or (grid and trials):
        raise UserError(
            "Give either --grid KEY=A,B or --search KEY=LOW:HIGH, once for each key. --trials is for --search."
        )
    space = parsed("--grid" if grid else "--search", grid or search or ())
    from trainer.commands.runs import runs_as_text
    from trainer.commands.sweep import Sweep, outcome

    own = Sweep(layers or [], space)
    found = outcome(own.folder, list(own.grid() if grid else own.search(trials or _TRIALS)))
    verdict = (
        f"The best is {found['best']}" if found["best"] else "None is named best, as they are not all scored alike."
    )
    if has_scores := any(one["score"] is not None for one in found["trials"]):
        verdict = f"\n\n{printable(verdict)}"
    if placement().rank == 0:
        print(json.dumps(found) if as_json else runs_as_text(found["trials"]) + verdict * has_scores, flush=True)
        if has_scores:
            log.info(f"To see their curves together, run: {trainer_command('report', path_argument(own.folder))}")
    if not has_scores:
        raise RunError(
            "No trial has a finite score. Mend the causes that are given above, or try lower learning rates."
        )
