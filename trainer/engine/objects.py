"""What goes into `fit` beside the config, and what comes out. Free of torch."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from trainer.config import Config
from trainer.config.keys import did_you_mean
from trainer.config.schema import TaskConfig
from trainer.errors import UserError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class UserObjects:
    """`fit`'s keyword arguments. Each is checked where it is used."""

    model: "nn.Module | None" = None
    train_data: Any = None
    val_data: Any = None
    loss: Any = None
    metrics: Any = None
    collate: Any = None
    count: Any = None
    optimizer: Any = None
    scheduler: Any = None
    callbacks: Any = None

    def check(self, config: Config) -> None:
        if self.train_data is None:
            if self.val_data is not None or self.collate is not None:
                raise UserError("val_data and collate go with train_data. With data.source, set data.val.")
            with_data(config.model_copy(update={"task": TaskConfig()}))
            if isinstance(self.loss, str):
                raise UserError(f'loss="{self.loss}" goes with train_data. With data.source, pass a function.')
        if self.model is not None and (config.model.pretrained or config.model.args or config.model.stem):
            raise UserError("model.pretrained, stem and args do not apply to a model that is passed in. Remove them.")

    def check_trained(self, config: Config) -> None:
        if self.model is None and not (config.model.weights or config.model.pretrained):
            raise UserError("There is no trained model to evaluate. Pass model=, or set model.weights to a run.")

    def with_factory(self, config: Config) -> "UserObjects":
        """Adds what `task.factory` gives. Every process calls it, with the same random numbers."""
        if not (name := config.task.factory):
            return self
        from trainer.models.factory import import_factory
        from trainer.utils.seeding import Stream, derive, seed_globals

        factory, known = import_factory(name, "task.factory"), list(vars(self))
        try:
            inspect.signature(factory).bind(**config.task.args)
        except TypeError as error:
            raise UserError(f"task.args do not fit {name}{inspect.signature(factory)}: {error}.") from None
        seed_globals(derive(config.seed, Stream.WEIGHTS))
        if not isinstance(made := factory(**config.task.args), Mapping):
            raise UserError(
                f"{name} gave a {type(made).__name__}. It must give a dict with some of {', '.join(known)}."
            )
        for key in made:
            if key not in known:
                raise UserError(f"{name} gave {key!r}, which fit does not take.{did_you_mean(str(key), known)}")
            if getattr(self, key) is not None:
                raise UserError(f"Both {name} and the call give {key}. Give it in one place.")
        (objects := replace(self, **made)).check(config)
        return objects


def with_data(config: Config) -> Config:
    if config.data.source is None and config.task.factory is None:
        raise UserError("There is no data. Set data.source to a folder of images, or try: trainer train digits")
    return config


@dataclass(frozen=True)
class Result:
    dir: str
    """The run's folder."""
    summary: dict[str, Any]
    """What summary.json holds."""
    config: Config
    """The resolved config."""
    model: "nn.Module"
    """A plain module with the last step's weights."""
