"""Small tools that every layer uses. What is exported here loads without torch."""

from trainer.utils.files import atomic_write, writing_output
from trainer.utils.messages import first_line, log, printable, some_of, without_warnings
from trainer.utils.progress import ProgressLog
from trainer.utils.resources import if_out_of_memory, usable_cores, usable_memory

__all__ = [
    "ProgressLog",
    "atomic_write",
    "first_line",
    "if_out_of_memory",
    "log",
    "printable",
    "some_of",
    "usable_cores",
    "usable_memory",
    "without_warnings",
    "writing_output",
]
