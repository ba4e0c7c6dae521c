"""The `trainer` command. Results go to stdout, and everything else to stderr."""

import errno
import os
import re
import sys
import time
from contextlib import suppress

import typer

from trainer.cli import comparing, data, shipping, training
from trainer.distributed.launch.command import without_deepspeed_flags
from trainer.distributed.launch.placement import placement
from trainer.errors import PeerLostError, RunError, Stopped, TrainerError, UserError
from trainer.utils import printable
from trainer.utils.imports import exit_without_collecting
from trainer.utils.signals import discard, ignore_stop_signals

_SECONDS_FOR_THE_FIRST_PROCESS = 5

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
data_app = typer.Typer(
    no_args_is_help=True, rich_markup_mode=None, help="Look at the data, or pack it, before training on it."
)
app.add_typer(data_app, name="data")

app.command()(training.train)
app.command("eval")(shipping.evaluate)
for _command in (shipping.predict, shipping.export, shipping.report):
    app.command()(_command)
for _check in (training.verify, training.audit, training.profile, training.env):
    app.command()(_check)
app.command()(comparing.runs)
app.command()(comparing.sweep)
app.command()(data.cache)
data_app.command()(data.check)
data_app.command()(data.pack)
data_app.command()(data.show)


@app.callback()
def _program() -> None:
    """One training loop that gives the same run on one process, DDP, DeepSpeed ZeRO and FSDP."""


def _waits_to_report() -> bool:
    with suppress(UserError):  # the placement itself may be what is wrong
        return placement().local_rank > 0
    return False


def _as_overrides(words: list[str]) -> list[str]:
    """Turns the flags of the deepspeed launcher, and the --key=value of `wandb agent`, into key=value."""
    kept, files = without_deepspeed_flags(words)
    for place, word in enumerate(kept):
        # No option of a command has a dot in its name, is the seed, or takes a mapping.
        if flag := re.fullmatch(r"--(\w+\.[\w.]+|seed|\w+(?==\{))=(.*)", word, re.DOTALL):
            kept[place] = f"{flag[1]}={'null' if flag[2] == 'None' else flag[2]}"
    return kept + [f"backend.deepspeed_config={file}" for file in files]


def _run(words: list[str]) -> None:
    try:
        try:
            app(_as_overrides(words), prog_name="trainer")
        finally:
            sys.stdout.flush()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or error.filename:
            raise
        discard(1)  # or Python would try again as it exits
        raise RunError(f"Cannot write the output: {error.strerror}. Send it elsewhere, or free some space.") from None


def main() -> None:
    exit_without_collecting()
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a file's name need not be text
    try:
        _run(sys.argv[1:])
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
