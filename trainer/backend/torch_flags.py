"""PyTorch's process-wide switches, set for the length of a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from trainer.backend.exact.kernels import deterministic_kernels
from trainer.config import Config
from trainer.utils.openmp import giving_way


@contextmanager
def torch_flags(whole: Config) -> Iterator[None]:
    config, cudnn = whole.backend, torch.backends.cudnn
    with ExitStack() as stack:
        stack.enter_context(giving_way())
        # cuDNN searches its kernels again for each new shape, and a user's own dataset may have many.
        if whole.data.source and torch.cuda.is_available():
            stack.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            cudnn.benchmark = True
        if config.detect_anomaly:
            stack.enter_context(torch.autograd.set_detect_anomaly(True))
        if threads := config.threads if config.threads != "auto" else int(config.exact):
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if config.exact and not config.deterministic:  # filling every new tensor would only cost time
            switches: Any = torch.utils.deterministic
            stack.callback(setattr, switches, "fill_uninitialized_memory", switches.fill_uninitialized_memory)
            switches.fill_uninitialized_memory = False
        if config.deterministic or config.exact or config.check_every_steps:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS is not deterministic without it
        if config.deterministic or config.exact:
            stack.enter_context(deterministic())
        yield


@contextmanager
def deterministic() -> Iterator[None]:
    cudnn, is_on = torch.backends.cudnn, torch.are_deterministic_algorithms_enabled()
    with ExitStack() as stack:
        for flag, value in (("deterministic", True), ("benchmark", False)):
            stack.callback(setattr, cudnn, flag, getattr(cudnn, flag))
            setattr(cudnn, flag, value)
        warns = torch.is_deterministic_algorithms_warn_only_enabled()
        stack.callback(torch.use_deterministic_algorithms, is_on, warn_only=warns)
        torch.use_deterministic_algorithms(True)
        stack.enter_context(deterministic_kernels())
        yield


@contextmanager
def tf32(asked: bool | str, precision: str) -> Iterator[None]:
    """Left alone, PyTorch uses it for convolutions and not for products of matrices."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    # The newer switches can always be read, and setting the older ones sets both kinds.
    before = matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]
    wanted = precision != "fp32" or before[0]  # the latter only if the user's program has turned it on
    matmul.allow_tf32 = cudnn.allow_tf32 = wanted if asked == "auto" else asked is True
    try:
        yield
    finally:
        matmul.allow_tf32, cudnn.allow_tf32 = before
