"""What goes into `fit` beside the config, and what comes out. Free of torch."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trainer.config import Config
from trainer.config.keys import did_you_mean
from trainer.config.schema import EvalConfig, TaskConfig
from trainer.errors import UserError

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class UserObjects:
    """`fit`'s keyword arguments. Each is checked where it is used."""

    model: Any = None  # a module, or until `with_factory` a function that builds one
    train_data: Any = None
    val_data: Any = None
    loss: Any = None
    metrics: Any = None
    collate: Any = None
    count: Any = None
    optimizer: Any = None
    scheduler: Any = None
    callbacks: Any = None
    step: Any = None
    batch_loss: Any = None

    @property
    def given(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]

    def check(self, config: Config) -> None:
        if self.train_data is None:
            if self.val_data is not None or self.collate is not None:
                raise UserError("val_data and collate go with train_data. With data.source, set data.val.")
            with_data(config.model_copy(update={"task": TaskConfig()}))
            if isinstance(self.loss, str):
                raise UserError(f'loss="{self.loss}" goes with train_data. With data.source, pass a function.')
        elif config.data.modality == "text":
            raise UserError(
                "The recipes for text, and a checkpoint in model.name, read data.source. With train_data, remove them "
                "and pass model=."
            )
        is_pretrained = config.model.pretrained and config.data.modality != "text"
        if self.model is not None and (is_pretrained or config.model.args or config.model.stem):
            raise UserError("model.pretrained, stem and args do not apply to a model that is passed in. Remove them.")

        if self.step is not None or self.batch_loss is not None:
            self._check_step(config)

    def _check_step(self, config: Config) -> None:
        is_phased = isinstance(self.step, Mapping)
        steps = self.step if is_phased else {"step": self.step}
        if not (steps and all(callable(one) and re.fullmatch(r"\w+", str(name)) for name, one in steps.items())):
            raise UserError("step must be a function of the model and a batch, or a dict of such under plain names.")
        if self.batch_loss is not None and (is_phased or self.count is not None or not callable(self.batch_loss)):
            raise UserError(
                "batch_loss is a function of the outputs of one step. It goes with neither phases nor count."
            )
        replaced = {"loss": self.loss, "metrics": self.metrics, "train.loss": config.train.loss}
        replaced |= {
            "train.label_smoothing": config.train.label_smoothing,
            "train.class_weights": config.train.class_weights,
        }
        replaced |= {
            "distill": config.distill.model or config.distill.weights,
            "quantize.mode": config.quantize.mode != "float",
        }
        replaced |= {"eval.tta": config.eval.tta, "eval.metrics": config.eval.metrics != EvalConfig().metrics}
        for name in (name for name, value in replaced.items() if value):
            raise UserError(f"step gives the loss and every other figure, so {name} does not apply. Remove it.")

    def check_trained(self, config: Config) -> None:
        if self.model is None and not (config.model.weights or config.model.pretrained):
            raise UserError("There is no trained model to evaluate. Pass model=, or set model.weights to a run.")

    def with_factory(self, config: Config) -> "UserObjects":
        """Adds what `task.factory` gives, and builds a model that is a function. Every process draws the same."""
        from torch import nn

        from trainer.utils.seeding import Stream, derive, seed_globals

        if config.task.factory:
            seed_globals(derive(config.seed, Stream.WEIGHTS))
        objects = self._with_factory(config, config.task.factory) if config.task.factory else self
        if not callable(objects.model) or isinstance(objects.model, nn.Module):
            return objects
        try:
            inspect.signature(objects.model).bind()
        except TypeError as error:
            raise UserError(
                f"model is a function that is {error}. Pass a torch.nn.Module, or one without arguments."
            ) from None
        seed_globals(derive(config.seed, Stream.WEIGHTS))
        return replace(objects, model=objects.model())

    def _with_factory(self, config: Config, name: str) -> "UserObjects":
        from trainer.models.factory import import_factory

        factory, known = import_factory(name, "task.factory"), list(vars(self))
        try:
            inspect.signature(factory).bind(**config.task.args)
        except TypeError as error:
            raise UserError(f"task.args do not fit {name}{inspect.signature(factory)}: {error}.") from None
        if not isinstance(made := factory(**config.task.args), Mapping):
            raise UserError(
                f"{name} gave a {type(made).__name__}. It must give a dict with some of {', '.join(known)}."
            )
        for key in made:
            if key not in known:
                raise UserError(f"{name} gave {key!r}, which fit does not take.{did_you_mean(str(key), known)}")
            if getattr(self, key) is not None and key != "callbacks":
                raise UserError(f"Both {name} and the call give {key}. Give it in one place.")
        if self.callbacks and "callbacks" in made:  # as when a sweep has added its own
            made = {**made, "callbacks": [*(made["callbacks"] or ()), *self.callbacks]}
        (objects := replace(self, **made)).check(config)
        return objects


def with_data(config: Config) -> Config:
    if config.data.origin is None and config.task.factory is None:
        raise UserError("There is no data. Set data.source to your images or texts, or try: trainer train digits")
    return config


@dataclass(frozen=True)
class Result:
    dir: str
    """The run's folder."""
    summary: dict[str, Any]
    """What summary.json holds."""
    config: Config
    """The resolved config."""
    _model: "nn.Module"
    _fill: "Callable[[nn.Module], None] | None" = None

    @cached_property
    def model(self) -> "nn.Module":
        """A plain module with the last step's weights. After a sharded run on text, its first use reads it."""
        if self._fill:
            self._fill(self._model)
        return self._model
