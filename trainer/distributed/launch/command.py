"""What the launcher was asked for, read from its own command line: it tells its processes only what it did."""

import os
import re
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from trainer.config import Config
from trainer.distributed.launch.placement import Placement
from trainer.errors import UserError
from trainer.utils import log


@dataclass(frozen=True)
class AccelerateCommand:
    processes: int | None = None
    machines: int | None = None
    precision_flag: str | None = None
    precision_in_file: str | None = None


def accelerate_command() -> AccelerateCommand:
    found = _ancestor("accelerate", "accelerate-launch", "accelerate.commands.launch")
    if "ACCELERATE_MIXED_PRECISION" not in os.environ or not found:
        return AccelerateCommand()
    from accelerate.commands.config import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    words, folder = found
    flags, file = launch_command_parser().parse_args(words[words[0] == "launch" :]), None
    if flags.config_file or (Path(default_config_file).is_file() and not flags.cpu):
        with suppress(OSError):  # it may have been a pipe
            file = load_config_from_file(str(folder / (flags.config_file or default_config_file)))
    return AccelerateCommand(
        flags.num_processes or getattr(file, "num_processes", None),
        flags.num_machines or getattr(file, "num_machines", None),
        flags.mixed_precision,
        getattr(file, "mixed_precision", None),
    )


def processes_left_to_start(asked: AccelerateCommand, place: Placement, config: Config) -> int | None:
    """Reports a launcher that fell short. Gives the count, if the trainer can make up for it."""
    _check_deepspeed()
    if asked.processes and asked.processes > place.processes:
        shortfall = f"`accelerate launch` was asked for {asked.processes} processes, and started {place.processes}."
        if place.launched:
            raise UserError(f"{shortfall} Make num_processes a multiple of num_machines.")
        if (asked.machines or 1) > 1:
            raise UserError(f"{shortfall} Across machines, give it --multi_gpu, even on CPUs.")
        if config.backend.processes == "auto":
            log.warning(
                f"{shortfall} The trainer starts them itself. With --multi_gpu the launcher would, on CPUs too."
            )
        return asked.processes
    tasks = os.environ.get("SLURM_NTASKS", "1")
    in_a_step = place.launched or "SLURM_STEP_NUM_TASKS" in os.environ
    if tasks != "1" and not in_a_step and config.backend.processes == "auto":
        log.warning(f"The SLURM job has {tasks} tasks, and only this one was started. Put srun before the command.")
    return None


def _check_deepspeed() -> None:
    if "CROSS_SIZE" not in os.environ or not (found := _ancestor("deepspeed", "ds")):
        return
    parser, (words, folder) = ArgumentParser(add_help=False, allow_abbrev=False), found
    parser.add_argument("-H", "--hostfile")
    parser.add_argument("--num_nodes", type=int, default=1)
    flags, nodes = parser.parse_known_args(words)[0], int(os.environ["CROSS_SIZE"])
    if flags.hostfile and nodes == 1 and not (folder / flags.hostfile).exists():
        raise UserError(f"deepspeed found no {flags.hostfile}, and so started this node alone. Correct --hostfile.")
    if flags.num_nodes > nodes:
        raise UserError(f"deepspeed was asked for {flags.num_nodes} nodes, and has {nodes}. List more in its hostfile.")


def _ancestor(*programs: str) -> tuple[list[str], Path] | None:
    """Returns the arguments and working folder of the nearest process above this one that runs such a program."""
    if not {"ACCELERATE_MIXED_PRECISION", "CROSS_SIZE"} & os.environ.keys():
        return None
    for process in psutil.Process().parents():
        with suppress(psutil.Error):
            words = process.cmdline()
            for position, word in enumerate(words[:3]):  # after the interpreter, and its -m
                if Path(word).name in programs and words[position + 1 :]:
                    return words[position + 1 :], Path(process.cwd())
    return None


def without_deepspeed_flags(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the other words, and the JSON files that the flags name. Scripts take those flags anywhere."""
    kept, files, rest = [], [], list(words)
    while rest:
        name, equals, value = (word := rest.pop(0)).partition("=")
        if name.startswith("--") and name.replace("_", "-") in ("--local-rank", "--deepspeed-config", "--deepspeed"):
            takes_next = not equals and rest and (name != "--deepspeed" or re.fullmatch(r"[^-=][^=]*json", rest[0]))
            value = rest.pop(0) if takes_next else value
            if name.endswith("config") and not value:
                raise UserError(f"{name} needs the path of a JSON file after it.")
            if value and not name.endswith("rank"):  # LOCAL_RANK is set as well
                files.append(value)
        else:
            kept.append(word)
    return kept, files
