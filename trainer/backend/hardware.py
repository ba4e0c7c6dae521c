"""Which precision and memory format pay here. The choices never depend on the layout."""

import math
import re
import resource
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from trainer.config.schema import BackendConfig
from trainer.errors import UserError
from trainer.models.probe import ModelProbe
from trainer.utils import log

# Below these, the casts cost more than bf16 saves: see benchmarks/step_settings.py.
_LEAST_MULTIPLY_ADDS = 25_000_000  # in a forward pass
_LEAST_MULTIPLY_ADDS_AN_ACTIVATION = 128  # on a CPU; depthwise nets fall short of it, and most lose
# The exception is a net like MobileNetV2, whose activations are so large that halving them pays.
_LEAST_ACTIVATIONS_AN_INPUT, _LEAST_ACTIVATIONS = 32, 64_000_000
# Dense, in half precision with fp32 sums, from NVIDIA's data sheets. The first name that fits counts.
_PEAK_TFLOPS = {
    **{"B200": 2250, "H200 NVL": 835, "H100 NVL": 835, "H100 PCIe": 756, "H200": 989, "GH200": 989, "H100": 989},
    **{"A100": 312, "A40": 150, "A10": 125, "L40S": 362, "L40": 181, "L4": 121, "T4": 65, "V100-SXM2": 125},
    **{"RTX 4090": 165, "RTX 3090": 71},
}


def choose_precision(
    asked: str, device: torch.device, probe: ModelProbe, batch_size: int, began_in_fp32: bool = False
) -> str:
    if asked == "auto":
        large = probe.multiply_adds * batch_size >= _LEAST_MULTIPLY_ADDS
        dense = device.type != "cpu" or probe.multiply_adds >= _LEAST_MULTIPLY_ADDS_AN_ACTIVATION * probe.activations
        # A resumed run that began in fp32 stays in it.
        wide = _has_large_activations(probe, batch_size) and not began_in_fp32
        return "bf16" if has_fast_bf16(device) and large and (dense or wide) else "fp32"
    if asked == "bf16" and not runs_bf16(device):
        raise UserError(f"This {device.type} device has no bf16. Set backend.precision to fp16 or fp32.")
    if asked != "fp32" and device.type == "cpu" and not (asked == "bf16" and has_fast_bf16(device)):
        log.warning(f"{asked} runs on this CPU, but may be far slower than fp32.")
    return asked


def _has_large_activations(probe: ModelProbe, batch_size: int) -> bool:
    """Only nets with kernels of at most 3x3 are known to gain."""
    small_kernels = all(max(getattr(layer, "kernel_size", (1,))) <= 3 for layer in probe.called)
    wide = probe.activations >= _LEAST_ACTIVATIONS_AN_INPUT * math.prod(probe.input_shape or [probe.activations])
    return small_kernels and wide and probe.activations * batch_size >= _LEAST_ACTIVATIONS


def runs_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and runs_bf16(device)


def has_spinning_kernels(model: nn.Module, device: torch.device) -> bool:
    """With AVX-512, the threads of oneDNN's convolution gradient wait for each other up to twice an image."""
    is_wide = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_wide and any(isinstance(module, nn.modules.conv._ConvNd) for module in model.modules())


def peak_memory(device: torch.device) -> int:
    """Returns the most bytes that were in use: by tensors on a GPU, and otherwise by the whole process."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but its allocator gives nothing back
        return torch.mps.driver_allocated_memory()
    with suppress(OSError):  # on Linux, getrusage would count the parent's peak too
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peak_flops(config: BackendConfig, device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    known = (peak for model, peak in _PEAK_TFLOPS.items() if re.search(rf"\b{model}\b(?!.*(MIG|Laptop))", name))
    return tflops * 1e12 if (tflops := config.peak_tflops or next(known, None)) else None


def channels_last_pays(device: torch.device, precision: str) -> bool:
    """Tells whether a model with convolutions gains from it, as it does in cuDNN on tensor cores."""
    return device.type == "cpu" or (device.type == "cuda" and precision != "fp32")
