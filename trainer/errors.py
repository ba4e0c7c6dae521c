"""The failures that the command line shows as one message, each with its exit status."""

import re

from trainer.redaction import redacted


class TrainerError(Exception):
    exit_status = 1

    def __init__(self, *texts: object) -> None:
        super().__init__(*redacted(texts))


class UserError(TrainerError):
    """A mistake in the config, the data or the arguments. The message names the cause and the fix."""

    exit_status = 2


class MissingExtraError(UserError):
    """A package is missing. That is no fault of the file that needs it, which must not be left out as unreadable."""


class RunError(TrainerError):
    """A fault while running, whose cause is known."""


def is_out_of_memory(error: BaseException) -> bool:
    """Goes by the text, because PyTorch's allocators for the CPU and MPS raise a plain RuntimeError."""
    pattern = "can't allocate memory|Cannot allocate memory|not enough memory|out of memory|std::bad_alloc"
    return isinstance(error, MemoryError) or re.search(pattern, str(error)) is not None


class NotFiniteError(RunError):
    """Every process meets it at the same step."""


def not_finite(what: str, step: int) -> RunError:
    return NotFiniteError(f"{what} not finite at step {step}. Lower optim.lr, or set optim.clip_norm or a warm-up.")


class PeerLostError(RunError):
    """What the other processes meet when one has failed. It is never the cause."""


class Stopped(SystemExit):
    """A signal stopped the run, and it is saved. As a SystemExit, it ends a script with the status 75."""

    STATUS = 75  # EX_TEMPFAIL: try again later

    def __init__(self, step: int) -> None:
        super().__init__(self.STATUS)
        self.step = step

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Stopped, (self.step,)
