"""One contender's run in new processes, forked from one that has done everybody's imports."""

import multiprocessing
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import psutil
import torch

from contenders.work import Work
from trainer.utils.resources import usable_cores

Contender: TypeAlias = Callable[[Work], list[float]]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["contenders.bare", "contenders.running", "trainer.engine.run", "wandb"])


@dataclass(frozen=True)
class Run:
    work: Work
    began: float
    marks: list[float]
    private_bytes: int  # at the peak, over all its processes and workers
    device_bytes: int
    cpu_seconds: float  # of the first process and all that it started, from the end of the imports

    @property
    def cpu_rate(self) -> float:
        """Images for each CPU second."""
        return self.work.batch * self.work.steps / self.cpu_seconds

    @property
    def first_rate(self) -> float:
        """Images a second up to the first mark, with all that comes before the first step."""
        return self.work.batch * self.work.mark_every / (self.marks[0] - self.began)

    @property
    def later_rate(self) -> float:
        return self.work.batch * self.work.mark_every * (len(self.marks) - 1) / (self.marks[-1] - self.marks[0])


def run(contender: Contender, work: Work, scratch: Path, processes: int = 1) -> Run:
    results, peak = _context.SimpleQueue(), 0
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": probe.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    meeting |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        places = [meeting | {"RANK": r, "LOCAL_RANK": r} for r in range(processes)] if processes > 1 else [{}]
        members = [_context.Process(target=_serve, args=(contender, work, folder, p, results)) for p in places]
        for member in members:
            member.start()
        while (alive := [m for m in members if m.is_alive()]) and not any(m.exitcode for m in members):
            peak = max(peak, sum(_private_bytes(member.pid) for member in alive))
            alive[0].join(1)
        if any(member.exitcode for member in members):
            for member in members:
                member.kill()
            raise SystemExit(f"{contender} failed.")
    began, marks, device_bytes, cpu_seconds = results.get()
    return Run(work, began, marks, peak, device_bytes, cpu_seconds)


def _serve(contender: Contender, work: Work, folder: str, place: dict[str, Any], results: Any) -> None:
    os.chdir(folder)
    os.environ.update({key: str(value) for key, value in place.items()})
    os.dup2(2, 1)  # stdout is for the tables
    multiprocessing.set_start_method("fork", force=True)
    if place:
        torch.set_num_threads(max(1, usable_cores() // place["WORLD_SIZE"]))
        if torch.cuda.is_available():
            torch.cuda.set_device(place["RANK"])
    used, began, marks = _cpu_seconds(), time.time(), contender(work)
    if not place.get("RANK"):
        device_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
        results.put((began, marks, device_bytes, _cpu_seconds() - used))


def _cpu_seconds() -> float:
    """A process's first four times are its own, and those of its children that have ended."""
    total = 0.0
    for process in (root := psutil.Process(), *root.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def _private_bytes(pid: int | None) -> int:
    """Pages that several processes share count once. Mapped files, the pack among them, do not: they can be dropped."""
    total = 0
    with suppress(psutil.Error, OSError):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
            total += 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(("Pss_Anon", "Pss_Shmem")))
    return total
