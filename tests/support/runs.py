"""Starting runs, and reading what they wrote."""

import io
import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple

import pytest
from safetensors.torch import load_file

import trainer
from support.forks import ForkedPython
from support.groups import in_group
from trainer import cli

BIN = Path(sys.executable).parent
ROOT = Path(__file__).parents[2]


def config_for(pictures):
    """BatchNorm, dropout, augmentation, accumulation, two decay groups and a schedule, for 20 steps."""
    return {
        "data": {"source": pictures},
        "augment": {"pad": 2, "flip": True},
        "model": {"name": "support.nets:Net"},
        "optim": {"lr": 0.1, "weight_decay": 0.01, "decay_bias_and_norm": False},
        "schedule": {"warmup_steps": 3},
        "train": {"steps": 20, "batch_size": 16, "micro_batch_size": 4, "label_smoothing": 0.1},
        "backend": {"precision": "fp32", "device": "cpu", "timeout_seconds": 120},
        "log": {"every_steps": 5},
    }


def fit_all(processes, root, base, cases):
    """Trains every case, a name with its overrides. Gives the folders by name."""
    runs = Runs(root, base, {f"{name}-on-{processes}": Run(processes, settings) for name, settings in cases.items()})
    return {name: runs / f"{name}-on-{processes}" for name in cases}


class Run(NamedTuple):
    processes: int
    settings: list
    resumes: tuple[str, int] | None = None  # another run's name, and the step at which a copy of it is cut
    objects: dict | None = None  # for fit


class Runs:
    """`runs / name` is the folder of a run, which is trained when a test first asks for it."""

    def __init__(self, root, base, runs):
        self._root, self._base, self._runs, self._done = root, base, runs, set()

    def __truediv__(self, name):
        folder, base = self._root / name, self._base
        if name not in self._done:
            processes, settings, resumes, objects = self._runs[name]
            if resumes:
                cut_at(resumes[1], self / resumes[0], folder)
            in_group(processes, lambda: trainer.fit(base, settings, f"run.dir={folder}", **objects or {}).dir)
            self._done.add(name)
        return folder


def command(*arguments, program=None, script=BIN / "trainer", env=None, timeout=300):
    """A Python script in a forked process, or else `program` in a new one."""
    words = [str(word) for word in (*(program or [script]), *arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with (subprocess.Popen if program else ForkedPython)(words, env=os.environ | (env or {}), **pipes) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        finally:
            process.kill()
    return subprocess.CompletedProcess(words, process.returncode, output, errors)


def in_this_process(*arguments):
    """The command without the seconds that a new process takes to import torch. Gives status, stdout and stderr."""
    output, errors, before = io.StringIO(), io.StringIO(), sys.argv
    sys.argv = ["trainer", *map(str, arguments)]
    try:
        with redirect_stdout(output), redirect_stderr(errors):
            cli.main()
    except SystemExit as ending:
        return ending.code, output.getvalue(), errors.getvalue()
    finally:
        sys.argv = before


def answer(*arguments):
    """The JSON that the command prints, if this is the process that prints."""
    status, output, errors = in_this_process(*arguments)
    assert status == 0, errors
    return json.loads(output or "null")


def succeed(*arguments, **options):
    done = command(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("checkpoints/*/checkpoint.json"))


def cut_at(step, finished, copy):
    """A copy of a finished run's folder, as a kill after the checkpoint of `step` would have left it."""
    shutil.copytree(finished, copy)
    assert step in saved_steps(copy)
    for later in saved_steps(copy):
        if later > step:
            shutil.rmtree(Path(copy, f"checkpoints/step-{later:08}"))
    Path(copy, "summary.json").unlink()
    Path(copy, "model.safetensors").unlink()
    return copy


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def untimed_rows(folder):
    """The log rows, without what depends on the clock."""
    timed = (
        "time",
        "images_per_second",
        "samples_per_second",
        "tokens_per_second",
        "data_wait",
        "step_seconds",
        "data_seconds",
        "hours_left",
    )
    return [{key: value for key, value in row.items() if key not in timed} for row in rows(folder)]


def weights(folder):
    return load_file(Path(folder) / "model.safetensors")


def summary(folder):
    return json.loads((Path(folder) / "summary.json").read_text())


def rows(folder):
    return [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]


def difference(first, second):
    """The largest difference in any weight or buffer, between two run folders or state dicts."""
    first, second = (state if isinstance(state, dict) else weights(state) for state in (first, second))
    assert {name: value.shape for name, value in first.items()} == {name: value.shape for name, value in second.items()}
    gaps = [(a.double() - second[name].double()).abs().where(a != second[name], 0).max() for name, a in first.items()]
    assert not any(gap.isnan() for gap in gaps)
    return max(gaps).item()


def quick_where(is_quick, cases):
    """Marks the other cases of a matrix as slow, so that `make test` keeps a cross-section and CI runs them all."""
    return [case if is_quick(*case) else pytest.param(*case, marks=pytest.mark.slow) for case in cases]
