"""What this machine and installation are, and what can run on them. `trainer env` prints it, and each run keeps it."""

import os
import platform
import re
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from trainer.backend.hardware import has_fast_bf16, runs_bf16
from trainer.backend.zero.setup import load_deepspeed
from trainer.distributed.device import why_no_cuda
from trainer.utils import first_line, usable_cores, usable_memory

_PACKAGES = (
    *("portable-trainer", "torch", "torchvision", "accelerate", "deepspeed", "timm"),
    *("datasets", "wandb", "numpy", "pillow", "netCDF4", "obstore", "onnxruntime", "torchao"),
)
_WORKS = "yes"


def describe(device: torch.device, try_deepspeed: bool) -> dict[str, dict[str, Any]]:
    """Importing DeepSpeed is the surer test, and takes seconds."""
    cudnn = torch.backends.cudnn
    return {
        "versions": {"python": platform.python_version(), **{name: _version(name) for name in _PACKAGES}},
        "machine": {
            "system": platform.platform(),
            "cpu": _cpu_name(),
            "cpu_count": os.cpu_count(),
            "usable_cores": usable_cores(),
            "torch_threads": torch.get_num_threads(),
            "instructions": torch.backends.cpu.get_cpu_capability(),
            "memory_gb": round(usable_memory() / 1e9, 1),
        },
        "devices": {
            "chosen": device.type,
            "gpus": [_gpu(index) for index in range(torch.cuda.device_count())],
            "cuda": _cuda(),
            "cuda_version": torch.version.cuda,
            "tf32": device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32",
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "mps": _WORKS if torch.backends.mps.is_available() else "no: it needs macOS with an Apple GPU",
        },
        "cudnn": {
            "version": cudnn.version() if torch.cuda.is_available() else None,
            **{flag: getattr(cudnn, flag) for flag in ("enabled", "benchmark", "deterministic")},
        },
        "switches": {
            "detect_anomaly": torch.is_anomaly_enabled(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        },
        "backends": _backends(device, try_deepspeed),
        "precisions": _precisions(device),
    }


def numerics(device: torch.device) -> dict[str, Any]:
    """Returns what decides which kernels run."""
    if device.type == "cuda":
        kind = {"device": torch.cuda.get_device_name(device), "cudnn": torch.backends.cudnn.version()}
    else:
        kind = {"device": _cpu_name(), "instructions": torch.backends.cpu.get_cpu_capability()}
    libraries = ("portable-trainer", "torchvision", "timm", "transformers", "numpy", "pillow", "simplejpeg")
    return kind | {
        "threads": torch.get_num_threads(),
        "torch": str(torch.__version__),
        **{name: _version(name) for name in libraries},
    }


def headline(facts: dict[str, dict[str, Any]]) -> str:
    machine, versions = facts["machine"], facts["versions"]
    parts = [*dict.fromkeys(facts["devices"]["gpus"]), f"{machine['usable_cores']} cores of {machine['cpu']}"]
    switches = [name for name, on in facts["switches"].items() if on]
    return ", ".join([*parts, f"{machine['memory_gb']} GB", f"torch {versions['torch']}", *switches])


@cache
def _version(package: str) -> str | None:
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return None


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return platform.processor() or platform.machine()


def _gpu(index: int) -> str:
    gpu = torch.cuda.get_device_properties(index)
    return f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)"


def _cuda() -> str:
    if torch.cuda.is_available():
        return _WORKS
    return f"no: {why_no_cuda() or 'there is no NVIDIA GPU'}"


def _backends(device: torch.device, try_deepspeed: bool) -> dict[str, str]:
    transport, ddp = "nccl" if device.type == "cuda" else "gloo", _WORKS
    if device.type == "mps":
        ddp = "no: MPS runs one process; set backend.device=cpu"
    elif not (dist.is_available() and dist.is_backend_available(transport)):
        ddp = f"no: this build of PyTorch has no {transport}"
    zero = ddp
    if ddp == _WORKS and _version("deepspeed") is None:
        zero = "no: DeepSpeed is not installed, and needs Linux"
    elif ddp == _WORKS and try_deepspeed:
        try:
            load_deepspeed(device)
        except Exception as error:  # its import probes compilers and drivers
            zero = f"no: DeepSpeed does not load: {first_line(error)}"
    return {"single": _WORKS, "ddp": ddp, "zero1": zero, "zero2": zero, "zero3": zero, "fsdp": ddp}


def _precisions(device: torch.device) -> dict[str, str]:
    bf16 = _WORKS if runs_bf16(device) else f"no: this {device.type} device has no bf16"
    if device.type != "cpu":
        return {"fp32": _WORKS, "bf16": bf16, "fp16": _WORKS}
    slow = "yes, but may be far slower than fp32"
    return {
        "fp32": _WORKS,
        "bf16": bf16 if has_fast_bf16(device) else f"{slow}: this CPU has no AVX-512 bf16",
        "fp16": slow,
    }
