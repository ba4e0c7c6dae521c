"""The `trainer` command. Results go to stdout, and everything else to stderr."""

import json
import os
import re
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from trainer.api import fit_for_summary, on_every_process, with_data
from trainer.backend.launch_settings import follow_launcher
from trainer.backend.launcher import Placement, placement
from trainer.config import Config, load_config
from trainer.errors import PeerLostError, RunError, Stopped, TrainerError, UserError
from trainer.messages import printable
from trainer.signals import ignore_stop_signals

_SECONDS_FOR_THE_FIRST_PROCESS = 5
_STRATEGIES = ("ddp", "zero1", "zero2", "zero3", "fsdp")

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
data_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at the data before training on it.")
app.add_typer(data_app, name="data")

Layers = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG.yaml ...] [key=value ...]",
        help="Files or names of shipped configs, and overrides. Later ones win.",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print everything, as one JSON object.")]


@app.callback()
def _program() -> None:
    """One training loop that gives the same run on one process, DDP and DeepSpeed ZeRO."""


@app.command()
def train(layers: Layers = None) -> None:
    """Train a model, and print the run's summary as JSON. The same command again resumes the run.

    \b
    trainer train digits
    trainer train digits backend/zero3 backend.processes=2
    trainer train data.source=photos/ model.name=resnet18 train.epochs=30
    """
    summary = fit_for_summary(layers or [])
    if placement().rank == 0:
        print(json.dumps(summary))


@app.command()
def env(as_json: AsJson = False) -> None:
    """Print versions, devices, CPU and memory, and which backends and precisions work here."""
    from trainer.backend.environment import describe
    from trainer.backend.world import choose_device
    from trainer.report.text import environment_as_text

    facts = describe(choose_device(Config().backend, Placement()), try_deepspeed=True)
    print(json.dumps(facts) if as_json else environment_as_text(facts))


@app.command()
def profile(
    layers: Layers = None,
    steps: Annotated[int, typer.Option(min=1, help="Steps to measure.")] = 10,
    warmup: Annotated[int, typer.Option(min=1, help="Steps before those, which do not count.")] = 3,
    trace: Annotated[Path | None, typer.Option(help="Also write a Chrome trace to this JSON file.")] = None,
    as_json: AsJson = False,
) -> None:
    """Time a step's phases and the model's modules. No run is written."""
    found = on_every_process(partial(_profile, warmup=warmup, steps=steps, trace=trace), layers or [])
    from trainer.report.text import profile_as_text

    if placement().rank == 0:
        print(json.dumps(found) if as_json else profile_as_text(found))


def _profile(config: Config, warmup: int, steps: int, trace: Path | None) -> dict[str, Any]:
    from trainer import profiling

    return profiling.profile(config, warmup, steps, trace)


@app.command()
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
    config = with_data(follow_launcher(layers or []))
    from trainer.report.verdicts import verdicts_as_text
    from trainer.verify.layouts import verify

    found = verify(config, chosen, steps)
    if placement().rank == 0:
        print(json.dumps(found) if as_json else verdicts_as_text(found), flush=True)
    if not found["passed"]:
        raise RunError("Not every layout gave the same run.")


@data_app.command()
def check(layers: Layers = None, as_json: AsJson = False) -> None:
    """Read every image, and print counts, sizes, modes, mean and std, unreadable files and duplicates."""
    config = with_data(load_config(layers or []))
    from trainer.data.check import check_data
    from trainer.report.data_check import as_text

    found = check_data(config)
    print(json.dumps(found) if as_json else as_text(found))
    if found["problems"]:
        raise UserError("\n".join(found["problems"]))


@data_app.command()
def show(
    layers: Layers = None,
    out: Annotated[Path, typer.Option(help="The PNG file to write.")] = Path("samples.png"),
    count: Annotated[int, typer.Option(min=1, max=256, help="How many samples.")] = 32,
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="Only training augments.")] = "train",
) -> None:
    """Draw labelled samples as the model gets them, and print the picture's path."""
    config = with_data(load_config(layers or []))
    if out.suffix.lower() != ".png":
        raise UserError(f"--out is {out}, and the picture is a PNG. End the name in .png.")
    from trainer.inspection import show_data

    show_data(config, split, count, out)
    print(out)


def _waits_to_report() -> bool:
    with suppress(UserError):  # the placement itself may be what is wrong
        return placement().local_rank > 0
    return False


def _without_launcher_flags(words: list[str]) -> list[str]:
    """Those that scripts for the deepspeed launcher take. They may stand anywhere, even before the subcommand."""
    kept, overrides, rest = [], [], list(words)
    while rest:
        name, equals, value = (word := rest.pop(0)).partition("=")
        if name.startswith("--") and name.replace("_", "-") in ("--local-rank", "--deepspeed-config", "--deepspeed"):
            takes_next = not equals and rest and (name != "--deepspeed" or re.fullmatch(r"[^-=][^=]*json", rest[0]))
            value = rest.pop(0) if takes_next else value
            if name.endswith("config") and not value:
                raise UserError(f"{name} needs the path of a JSON file after it.")
            if value and not name.endswith("rank"):  # LOCAL_RANK is set as well
                overrides.append(f"backend.deepspeed_config={value}")
        else:
            kept.append(word)
    return kept + overrides


def main() -> None:
    try:
        app(_without_launcher_flags(sys.argv[1:]), prog_name="trainer")
    except Stopped:
        ignore_stop_signals()  # a launcher answers the first process's exit by signalling the rest
        raise
    except TrainerError as error:
        if _waits_to_report():
            # Usually every process meets the same error. The first reports it, and the launcher then ends the rest.
            time.sleep(_SECONDS_FOR_THE_FIRST_PROCESS)
        print(f"error: {printable(str(error))}", file=sys.stderr)
        if isinstance(error, PeerLostError) and placement().launched:
            sys.stderr.flush()
            os._exit(error.exit_status)  # a normal exit would wait out the collectives that are still queued
        sys.exit(error.exit_status)
