"""`backend.compile`: torch.compile for the training passes, for the length of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from trainer.errors import UserError
from trainer.utils import first_line, log


@contextmanager
def compiled(model: nn.Module, mode: bool | str) -> Iterator[None]:
    """Compiles in place, so that the model keeps its names, and its wrappers their hooks."""
    from torch._inductor import list_mode_options

    log.info("The first step compiles the model, which can take minutes.")
    own = model._compiled_call_impl
    # Inductor's own generator would give other dropout masks than the same run has without it.
    model.compile(options=list_mode_options("default" if mode is True else str(mode)) | {"fallback_random": True})
    try:
        yield
    finally:
        model._compiled_call_impl = own
        torch.compiler.reset()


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
