"""Where the launcher has placed this process, read from the environment. Free of torch."""

import os
import re
from dataclasses import dataclass

from trainer.errors import UserError

# Set by the command for the processes that it starts itself.
RENDEZVOUS_VARIABLE = "PORTABLE_TRAINER_RENDEZVOUS"
# Open MPI, then MPICH and Intel MPI, then MVAPICH: the rank, the count, and the same within the node.
_MPI_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"),
)
_SLURM_VARIABLES = ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    processes: int = 1
    local_rank: int = 0
    local_processes: int = 1
    launcher: str | None = None  # "torchrun" for all that set its variables, "mpirun" or "srun"

    @property
    def launched(self) -> bool:
        return self.launcher is not None

    @property
    def on_one_node(self) -> bool:
        return self.local_processes == self.processes

    def variables(self) -> dict[str, str]:
        """As torchrun would set them."""
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        values = (self.rank, self.processes, self.local_rank, self.local_processes)
        return dict(zip(names, map(str, values), strict=True))


def placement() -> Placement:
    """The innermost launcher counts: srun may start mpirun or torchrun. A lone task of theirs may start processes."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local = _number("LOCAL_RANK", 0), _number("LOCAL_WORLD_SIZE", _number("LOCAL_SIZE", 1))
        return _checked(Placement(_number("RANK", 0), _number("WORLD_SIZE", 1), *local, "torchrun"))
    for names in _MPI_VARIABLES:
        if set(names) <= env.keys():
            rank, count, local_rank, local_count = (_number(name, 0) for name in names)
            return _checked(Placement(rank, count, local_rank, local_count, "mpirun")) if count > 1 else Placement()
    if set(_SLURM_VARIABLES) <= env.keys() and _number("SLURM_STEP_NUM_TASKS", 1) > 1:
        rank, count, local_rank = (_number(name, 0) for name in _SLURM_VARIABLES)
        return _checked(Placement(rank, count, local_rank, _slurm_tasks_here(count), "srun"))
    for name in (*(names[1] for names in _MPI_VARIABLES), "SLURM_STEP_NUM_TASKS"):
        if _number(name, 1) > 1:
            raise UserError(
                f"{name} is {env[name]}, but no variable gives this process's rank, so each would train alone. "
                "Set RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE, as torchrun does."
            )
    return Placement()


def _number(variable: str, default: int) -> int:
    try:
        return int(os.environ.get(variable) or default)
    except ValueError:
        raise UserError(f"{variable} is {os.environ[variable]!r}. Set it to a whole number, or unset it.") from None


def _checked(place: Placement) -> Placement:
    if not 0 <= place.rank < place.processes:
        raise UserError(
            f"This process is rank {place.rank} of {place.processes}. Number the ranks from 0, below WORLD_SIZE."
        )
    return place


def _slurm_tasks_here(tasks: int) -> int:
    """SLURM writes 2, 2 and 1 tasks as 2(x2),1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    node = _number("SLURM_NODEID", 0)
    return by_node[node] if node < len(by_node) else max(1, tasks // _number("SLURM_STEP_NUM_NODES", 1))


def first_slurm_host(hosts: str) -> str:
    """Returns the first host of a list such as gpu-[07-09,12],spare."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).partition(",")[0]
