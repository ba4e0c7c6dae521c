"""The user's callbacks, and the run as they see it."""

import numbers
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from trainer.backend.base import Backend
from trainer.checkpoint.format import Progress
from trainer.errors import UserError
from trainer.models.calling import described
from trainer.utils.seeding import Stream, derive, globals_restored, seed_globals

_EVENTS = ("on_start", "on_step", "on_eval", "on_end")


def checked_callbacks(callbacks: Any) -> list[Any]:
    if not isinstance(callbacks := callbacks or [], list | tuple):
        raise UserError(f"callbacks is {described(callbacks)}. Pass a list.")
    for callback in callbacks:
        name, unknown = (
            type(callback).__name__,
            [key for key in dir(callback) if key.startswith("on_") and key not in _EVENTS],
        )
        if isinstance(callback, type) or unknown or not any(hasattr(callback, event) for event in _EVENTS):
            found = f"has {unknown[0]}, which is never called" if unknown else "is no object with such a method"
            raise UserError(f"A callback has some of {', '.join(_EVENTS)}, and this {name} {found}.")
        if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
            raise UserError(f"The callback {name} has one of state_dict and load_state_dict. Give it both.")
    return list(callbacks)


class Run:
    """A callback's one argument. Every process calls each callback."""

    def __init__(self, backend: Backend, progress: Progress) -> None:
        self._backend, self._progress = backend, progress
        self._row: Mapping[str, Any] = {}
        self._logged: dict[str, float] = {}
        self._wants_to_stop = False

    @property
    def step(self) -> int:
        """This is the number of finished steps."""
        return self._progress.step

    @property
    def is_main(self) -> bool:
        return self._backend.world.is_main

    @property
    def metrics(self) -> Mapping[str, Any]:
        """This is the step's log row so far, or else the last one."""
        return MappingProxyType(dict(self._row or self._progress.last_row))

    def log(self, values: Mapping[str, Any]) -> None:
        """Adds numbers to this step's row. Those of the first process count."""
        for name, value in values.items():
            if not (isinstance(value, numbers.Real) or (isinstance(value, Tensor) and value.numel() == 1)):
                raise UserError(f"run.log got {described(value)} for {name}, and takes numbers.")
            if name in ("step", "time", "epoch", "lr"):
                raise UserError(f"run.log got {name}, which the run logs itself. Use another name.")
            self._logged[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def stop(self) -> None:
        """Finishes the run at this step, as early stopping does. One process's call is enough."""
        self._wants_to_stop = True

    def full_model(self) -> AbstractContextManager[nn.Module]:
        """Yields a plain module with whole weights, to read. Every process must enter it, and not the first alone."""
        return self._backend.full_model()


class Callbacks:
    def __init__(self, callbacks: Sequence[Any], backend: Backend, progress: Progress) -> None:
        self._methods = {event: [getattr(one, event) for one in callbacks if hasattr(one, event)] for event in _EVENTS}
        self._is_first_step = bool(self._methods["on_start"])  # a stop from there takes effect after it
        self._run, self._world, self._progress = Run(backend, progress), backend.world, progress
        self._seed = backend.config.seed

    def call(self, event: str, row: dict[str, Any] | None = None) -> None:
        """Calls the callbacks. What they log goes into `row`, or else into the next. Every process must call this."""
        run = self._run
        if (methods := self._methods[event]) or (event == "on_step" and self._is_first_step):
            run._row = row or {}
            # Their draws follow from the step, on any layout, and leave the run's own generators as they were.
            with globals_restored():
                seed_globals(derive(self._seed, Stream.CALLBACK, _EVENTS.index(event), run.step), self._world.device)
                for method in methods:
                    method(run)
            if event == "on_eval":  # every process judges the best checkpoint by these
                run._logged = self._world.broadcast(run._logged)
            if event in ("on_step", "on_eval") and self._world.all_reduce(torch.tensor(run._wants_to_stop)).item():
                self._progress.stopped = True
        self._is_first_step &= event == "on_start"
        if row is not None and run._logged:
            row |= run._logged
            run._logged = {}
