"""How the processes find each other before they form a group."""

import os
import socket
import zlib
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist

from trainer.distributed.launch.placement import RENDEZVOUS_VARIABLE, Placement, first_slurm_host
from trainer.errors import RunError, UserError
from trainer.utils import first_line

_LOOPBACK = "127.0.0.1"
_PORTS = range(20_000, 30_000)  # below those that the kernel hands out
# Equal for the processes of one launch, and for no other.
_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")


def address(place: Placement) -> tuple[str, int]:
    """mpirun and srun name no rendezvous, so one is derived from what their processes share."""
    env = os.environ
    host, port = env.get("MASTER_ADDR"), env.get("MASTER_PORT")
    if place.launcher == "torchrun" and not (host and port):
        raise UserError(
            "RANK and WORLD_SIZE are set, but MASTER_ADDR or MASTER_PORT is not. Set both, or use torchrun."
        )
    nodes = env.get("SLURM_STEP_NODELIST") if place.launcher == "srun" else None
    if not (host := host or (_LOOPBACK if place.on_one_node else nodes and first_slurm_host(nodes))):
        raise UserError(
            f"{place.launcher} started processes on several nodes, and they cannot tell which is the first. Give "
            "them its name: -x MASTER_ADDR=HOST with Open MPI, or -genv MASTER_ADDR HOST with MPICH."
        )
    if port and not (port.isdecimal() and 0 < int(port) < 2**16):
        raise UserError(f"MASTER_PORT is {port!r}. Set it to a port's number, such as 29500.")
    # Within a job, mpirun's own helpers are steps, and not the same ones on every node.
    job = [env.get(name, "") for name in _JOB_VARIABLES[: None if place.launcher == "srun" else -1]]
    if not any(job[:2]) and place.launcher == "mpirun" and place.on_one_node:  # MPICH names no job
        job += [str(parent.pid) for parent in psutil.Process().parents() if "hydra" in parent.name()][:1]
    return host, int(port or _PORTS[zlib.crc32(" ".join(job).encode()) % len(_PORTS)])


def rendezvous(place: Placement, timeout: timedelta) -> dict[str, Any]:
    """Returns the arguments with which `init_process_group` finds the others."""
    if place.processes == 1:
        return {"store": dist.HashStore()}
    if RENDEZVOUS_VARIABLE in os.environ:
        return {"init_method": os.environ[RENDEZVOUS_VARIABLE]}
    host, port = address(place)
    try:
        store = _open_store(host, port, place, timeout)
    except (OSError, dist.DistError) as error:
        taken = "address already in use" in str(error).lower()
        advice = (
            "Set MASTER_PORT to a free one."
            if taken
            else "Check that every node was started, and can reach that address. backend.timeout_seconds sets the wait."
        )
        raise RunError(
            f"The {place.processes} processes did not meet at {host}:{port}: {first_line(error)}. {advice}"
        ) from None
    if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_to_the_others(host, place, store)):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
    return {"store": store}


def _open_store(host: str, port: int, place: Placement, timeout: timedelta) -> dist.Store:
    # torchrun's own store outlives the processes that it restarts, and still holds their addresses.
    attempt = f"portable-trainer/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    if place.launcher == "torchrun":
        store, *_ = next(dist.rendezvous("env://", place.rank, place.processes, timeout=timeout))
        store.set_timeout(timeout)
        # A store that is made anew needs no prefix, and a node that has joined later counts fewer restarts.
        return dist.PrefixStore(attempt, store) if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True" else store
    # Left to itself, the store listens on every interface.
    listener = socket.create_server((host, port)).detach() if place.rank == 0 and host == _LOOPBACK else None
    return dist.TCPStore(host, port, place.processes, place.rank == 0, timeout, master_listen_fd=listener)


def _interface_to_the_others(host: str, place: Placement, store: dist.Store) -> str | None:
    """Gloo listens where the host's name resolves to. Often that is loopback, which no other node can reach."""
    if place.rank == place.processes - 1:
        store.set("last-address", _own_address_towards(host))
    if place.on_one_node:
        return _interface_of(_LOOPBACK)
    with suppress(OSError):
        if _interface_of(named := socket.gethostbyname(socket.gethostname())) and not named.startswith("127."):
            return None
    own = _own_address_towards(host)
    if own.startswith("127."):  # the first node's name is loopback to itself
        own = _own_address_towards(store.get("last-address").decode())
    return _interface_of(own)


def _own_address_towards(host: str) -> str:
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, _PORTS[0]))  # picks a route, and sends nothing
        return probe.getsockname()[0]
    return ""


def _interface_of(own: str) -> str | None:
    return next((name for name, found in psutil.net_if_addrs().items() if any(a.address == own for a in found)), None)
