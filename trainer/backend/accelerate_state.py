"""Accelerate's process-wide state, for the time of one run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from accelerate.state import AcceleratorState, GradientState


@contextmanager
def own_accelerate_state(environment: Mapping[str, str | None]) -> Iterator[None]:
    """Accelerate's state is process-wide. Clearing it lets one process run `fit` again with other settings."""

    def switch(variables: Mapping[str, str | None]) -> None:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        for key, value in variables.items():
            if value is None:
                os.environ.pop(key, None)
            else:
                os.environ[key] = value

    before = {key: os.environ.get(key) for key in environment}
    switch(environment)
    try:
        yield
    finally:
        switch(before)
