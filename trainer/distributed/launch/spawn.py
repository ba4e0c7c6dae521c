"""Starting several processes on this machine, when no launcher did. Free of torch.

The work travels by cloudpickle, so lambdas and a notebook's classes arrive, and no script is imported twice.
"""

import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Any, TypeAlias, TypeVar

from trainer.distributed.launch.placement import RENDEZVOUS_VARIABLE, Placement
from trainer.errors import PeerLostError, RunError, Stopped, TrainerError, UserError
from trainer.utils import atomic_write, usable_cores
from trainer.utils.imports import exit_without_collecting
from trainer.utils.pickling import dumps
from trainer.utils.signals import handling

T = TypeVar("T")
_Children: TypeAlias = dict[int, Popen[bytes]]  # by rank
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5
_CHILD = (
    "import sys; sys.path[:] = sys.argv[2:]; from trainer.distributed.launch.spawn import serve; serve(sys.argv[1])"
)


def spawn(work: Callable[[], T], processes: int) -> T:
    """Runs `work` on each of the processes, and gives the first one's result or the first failure."""
    with tempfile.TemporaryDirectory(prefix="trainer-") as name:
        environments = {rank: _environment(rank, processes, Path(name)) for rank in range(processes)}
        return run_children(work, environments, Path(name), lambda own: [own])


def run_children(
    work: Callable[[], Any],
    environments: Mapping[int, Mapping[str, str]],
    folder: Path,
    all_gather: Callable[[Any], Any],
) -> Any:
    """Starts a process for each rank of `environments`. `from_all` gathers a value from the other starters."""
    try:
        (folder / "work").write_bytes(dumps(work))
    except (pickle.PicklingError, TypeError) as error:
        raise UserError(
            f"The objects cannot be sent to other processes: {error}. Start the script with torchrun instead."
        ) from None
    children: _Children = {}

    def pass_on(number: int, _frame: object) -> None:
        for child in children.values():
            child.send_signal(number)

    try:
        for rank, environment in environments.items():
            command = [sys.executable, "-c", _CHILD, str(folder), *sys.path]
            children[rank] = Popen(command, env=environment, stdin=PIPE)
        with handling(pass_on):
            _wait(children, folder, all_gather)
    finally:
        for child in children.values():
            child.kill()
            child.wait()
            assert child.stdin
            child.stdin.close()
    return pickle.loads((folder / "result").read_bytes()) if 0 in children else None


def _environment(rank: int, processes: int, folder: Path) -> dict[str, str]:
    defaults = {"OMP_NUM_THREADS": str(max(1, usable_cores() // processes))}
    # All the peers are on this machine, so nothing needs to listen on the network.
    if loopback := next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None):
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    return {
        **defaults,
        **os.environ,
        **Placement(rank, processes, rank, processes).variables(),
        RENDEZVOUS_VARIABLE: (folder / "rendezvous").as_uri(),
    }


def _wait(children: _Children, folder: Path, all_gather: Callable[[Any], Any]) -> None:
    polls_left = _GRACE_SECONDS / _POLL_SECONDS  # and not a time, which would run out at another poll on each node
    while True:
        states = all_gather((None in [child.poll() for child in children.values()], _failures(children, folder)))
        running, failures = any(state[0] for state in states), [failure for state in states for failure in state[1]]
        # A broken connection can be reported before its cause, and processes that were stopped end by themselves.
        if causes := [failure for failure in failures if not isinstance(failure, PeerLostError | Stopped)]:
            raise causes[0]
        if failures:
            polls_left -= 1
            if not running or polls_left < 0:
                raise failures[0]
        elif not running:
            return
        time.sleep(_POLL_SECONDS)


def _failures(children: _Children, folder: Path) -> list[BaseException]:
    """Deaths without a word, then the reported failures in the order that they happened."""
    silent: list[BaseException] = []
    for rank, child in children.items():
        if child.returncode and not (folder / f"failure-{rank}").exists():
            silent.append(RunError(f"Process {rank} {_ending(child.returncode)}"))
    reported = sorted((pickle.loads(path.read_bytes()) for path in folder.glob("failure-*")), key=lambda item: item[0])
    return silent + [failure for _, failure in reported]


def _ending(status: int) -> str:
    if status > 0:
        return f"exited with status {status}."
    advice = {
        signal.SIGKILL: " If the system ran out of memory, lower train.micro_batch_size or data.resident_mb.",
        signal.SIGABRT: " NCCL ends a process so when another has not answered within backend.timeout_seconds.",
    }
    return f"was killed by {signal.Signals(-status).name}.{advice.get(signal.Signals(-status), '')}"


def serve(name: str) -> None:
    """Runs in each started process, from its start to its end."""
    folder, rank = Path(name), int(os.environ["RANK"])
    exit_without_collecting()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        result = pickle.loads((folder / "work").read_bytes())()
    except BaseException as error:
        failure: Any = error
        if not isinstance(error, TrainerError | Stopped | KeyboardInterrupt):
            failure = RunError(f"Process {rank} failed:\n{traceback.format_exc().rstrip()}")
        with atomic_write(folder / f"failure-{rank}") as draft:
            draft.write_bytes(pickle.dumps((time.time(), failure)))
        sys.stderr.flush()
        # A normal exit would wait for peers that are stuck in a collective.
        os._exit(Stopped.STATUS if isinstance(error, Stopped) else 1)
    if rank == 0:
        (folder / "result").write_bytes(dumps(result))


def _end_with_parent() -> None:
    os.read(0, 1)  # returns when the parent's end of the pipe closes, however it died
    os._exit(1)
