"""Which device a process takes, and why a machine's GPUs may be of no use to it."""

import os
import re
from contextlib import suppress
from pathlib import Path

import torch

from trainer.config.schema import BackendConfig
from trainer.distributed.launch.placement import Placement
from trainer.errors import UserError
from trainer.utils import log

DRIVER, PCI_DEVICES = Path("/proc/driver/nvidia/version"), Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CONTROLLER = "0x10de", "0x03"
_LEAST_DRIVER = {"11": 450, "12": 525, "13": 580}  # by CUDA's major version


def best_device() -> str:
    """Returns the first kind of device that PyTorch can use."""
    return next(name for name, works in _available().items() if works)


def _available() -> dict[str, bool]:
    return {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}


def choose_device(config: BackendConfig, place: Placement) -> torch.device:
    kind = best_device() if config.device == "auto" else config.device
    if not _available()[kind]:
        fix = (kind == "cuda" and why_no_cuda()) or "Set backend.device=auto."
        raise UserError(f"backend.device is {kind}, but PyTorch finds no such device here. {fix}")
    if kind == "cpu" and config.device == "auto" and not hides_every_gpu() and (cause := why_no_cuda()):
        raise UserError(f"{cause} To run on the CPU, set backend.device=cpu.")
    if kind == "mps" and (place.processes > 1 or config.strategy != "auto"):
        raise UserError("MPS runs one process, without DDP or ZeRO. Set backend.device=cpu to use those.")
    if kind != "cuda":
        return torch.device(kind)
    visible, needed = torch.cuda.device_count(), max(place.local_processes, place.local_rank + 1)
    # srun and mpirun may show each process its own GPUs alone. `check_one_gpu_each` finds out whether they do.
    if needed > visible and place.launcher not in ("srun", "mpirun"):
        raise UserError(
            f"{needed} processes on this machine need a GPU each, and {visible} are visible. "
            "Start fewer, or set backend.device=cpu."
        )
    return torch.device("cuda", place.local_rank % visible)


def check_one_gpu_each(identifiers: list[str]) -> None:
    """`identifiers` are the UUIDs of the processes' GPUs, by rank."""
    for rank, gpu in enumerate(identifiers):
        if (first := identifiers.index(gpu)) != rank:
            raise UserError(
                f"Processes {first} and {rank} have the same GPU, and each needs its own. "
                "Ask for as many GPUs as tasks, such as with --gpus-per-node."
            )


def warn_of_unused_gpus(config: BackendConfig, place: Placement, device: torch.device) -> None:
    visible = torch.cuda.device_count() if device.type == "cuda" else 0
    if place.local_processes < visible and config.processes == "auto":
        fix = "Start a process for each." if place.launched else "Add backend/ddp to use them all."
        log.warning(f"This run uses {place.local_processes} of the machine's {visible} GPUs. {fix}")


def hides_every_gpu() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def why_no_cuda() -> str | None:
    """Returns the cause and the fix where torch has found no GPU, or None if the machine has none."""
    driver = None
    with suppress(OSError):
        driver = re.search(r"\b(\d{3})\.\d+", DRIVER.read_text())
    if hides_every_gpu():
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it."
    if not (driver or _has_nvidia_card()):
        return None
    if not (cuda := torch.version.cuda):
        return "The machine has an NVIDIA GPU, but this build of PyTorch has no CUDA. Install one that has."
    if not driver:
        return "The machine has an NVIDIA GPU, but no driver for it is loaded. Install one."
    if int(driver[1]) < (least := _LEAST_DRIVER.get(cuda.partition(".")[0], 0)):
        return (
            f"The NVIDIA driver is {driver[0]}, and this PyTorch's CUDA {cuda} needs {least} or later. "
            "Upgrade the driver, or install a PyTorch that is built for an older CUDA."
        )
    return (
        "The machine has an NVIDIA GPU that this process cannot reach. Give a container --gpus all and the NVIDIA "
        "runtime, and ask a scheduler for a GPU."
    )


def _has_nvidia_card() -> bool:
    with suppress(OSError):
        for card in PCI_DEVICES.iterdir():
            vendor, kind = ((card / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CONTROLLER):
                return True
    return False
