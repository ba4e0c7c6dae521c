"""One training loop for one process, DDP, ZeRO and FSDP. Importing this package does not import torch."""

from trainer.api import fit, load
from trainer.config import Config, load_config
from trainer.errors import RunError, Stopped, UserError
from trainer.objects import Result

__all__ = ["Config", "Result", "RunError", "Stopped", "UserError", "fit", "load", "load_config"]
