"""`backend.compile`: torch.compile for the training passes, for the length of a run."""

import os
import shutil
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

from trainer.backend.layout import Layout
from trainer.config.schema import BackendConfig
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.utils import first_line, log

# Compiling takes up to a minute, and saves a tenth. Two cores do this much in a quarter of an hour.
_LEAST_FLOPS_A_CORE = 7e13
_MOST_VARIANTS = 32  # of one function. transformers wraps many layers in the same one


def repays_compiling(config: BackendConfig, layout: Layout, world: World, flops: float) -> bool:
    """Settles `backend.compile=auto` for a run of so many operations. Every process must call this."""
    is_plain = layout.strategy in ("single", "ddp") and not (config.exact or config.detect_anomaly or layout.blocks)
    if not (layout.repeated and is_plain and world.device.type == "cpu"):
        return False
    can = shutil.which(os.environ.get("CXX", "g++")) and Path(sysconfig.get_path("include"), "Python.h").exists()
    return all(world.all_gather(bool(can) and flops >= _LEAST_FLOPS_A_CORE * world.cores * world.processes))


@contextmanager
def compiled(model: nn.Module, mode: bool | str, repeated: Sequence[str] = ()) -> Iterator[None]:
    """Compiles in place, so that the model keeps its names, and its wrappers their hooks.

    If some blocks are `repeated`, only they are compiled: once for them all, and for inputs of any length.
    """
    from torch._inductor import list_mode_options

    log.info("The first step compiles the model, which can take minutes. backend.compile=false does without.")
    # Inductor's own generator would give other dropout masks than the same run has without it.
    options = list_mode_options("default" if mode is True else str(mode)) | {"fallback_random": True}
    with ExitStack() as stack:
        stack.callback(torch.compiler.reset)
        if repeated:
            stack.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS, optimize_ddp=False))
        for part in map(model.get_submodule, repeated or [""]):
            stack.callback(setattr, part, "_compiled_call_impl", part._compiled_call_impl)
            part.compile(dynamic=True if repeated else None, options=options)
        yield


@contextmanager
def explaining_compiler_errors() -> Iterator[None]:
    from torch._dynamo.exc import BackendCompilerFailed

    try:
        yield
    except BackendCompilerFailed as error:
        raise UserError(
            f"The model cannot be compiled: {first_line(error.inner_exception)}. On a CPU it takes a C++ compiler, "
            "and on a GPU Triton. Install that, or set backend.compile=false."
        ) from error
