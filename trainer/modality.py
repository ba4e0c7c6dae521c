"""What a kind of data brings, such as images. The engine and the commands find one by its name, and import none."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.sources import Weights
from trainer.config import Config
from trainer.config.data import DataConfig
from trainer.config.schema import ModelConfig
from trainer.data import Batch, DataModule
from trainer.data.formats.table import Table
from trainer.data.loader import RecordLoader
from trainer.data.reading import Formats
from trainer.data.splits.copies import identities
from trainer.data.splits.opening import Splits
from trainer.data.targets import Target
from trainer.distributed.world import World
from trainer.errors import UserError
from trainer.models.calling import Forward
from trainer.models.factory import import_factory
from trainer.models.probe import shape_of
from trainer.storage.cache import cache_folder
from trainer.tasks.base import Task
from trainer.tasks.choice import TaskRequest, scoring_task, supervised_task

_BUILT_IN = {"images": "trainer.vision.modality:Images", "text": "trainer.text.modality:Text"}

# Checking data leaves no trace. Training may fill caches, and scoring reads samples as a trained model has seen them.
Purpose: TypeAlias = Literal["checking", "training", "scoring"]


class Recipe(NamedTuple):
    name: str  # of a shipped config
    reason: str  # follows "because"
    other: str  # the one to try next


class Preprocessor(Protocol):
    """Turns samples into a trained model's inputs. It is made from what `DataModule.preprocessing` has recorded."""

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns the shape of one sample, as the model takes it."""

    def model_dump(self) -> dict[str, Any]: ...

    def loader(self, records: Any, workers: int, device: torch.device) -> RecordLoader:
        """Returns the loader that validation would have."""

    def batch(self, prepared: list[Tensor], device: torch.device) -> Any:
        """Joins what `Modality.prepared` has given."""


class Modality(ABC):
    """Turns records into batches, and a name into a model. The methods that are not abstract suit most."""

    noun = "samples"  # what messages call them
    named_by = "path"  # the title of the column that names a sample among predictions
    reading = DataConfig()  # says how the files that `predict` is given are read
    builds_from_weights = False  # `new_model` takes `model.weights` itself, and leaves the matrices in their files

    @abstractmethod
    def formats(self, config: Config, purpose: Purpose, recorded: dict[str, Any] | None = None) -> Formats:
        """Tells how its files are read. `recorded` is the preprocessing of the weights that are used."""

    @abstractmethod
    def data_module(self, config: Config, splits: Splits[Any], world: World, model: ModelConfig | None) -> DataModule:
        """Makes the loaders, by `module_of_splits`. `model` is None if the user brings one."""

    def build_model(
        self,
        config: ModelConfig,
        num_classes: int | None,
        input_shape: tuple[int, ...] | None,
        cache: Path,
        sample: Callable[[int], Any] | None = None,
    ) -> nn.Module:
        """Builds `model.name` for these classes and this shape of a sample. `sample` gives training inputs."""
        raise NotImplementedError

    def new_model(self, config: Config, data: DataModule, example: Batch) -> nn.Module:
        """Builds a run's model. A modality that needs more than `build_model` is given has this in its place."""
        outputs = len(data.classes) if data.classes else None
        return self.build_model(config.model, outputs, shape_of(example.inputs), cache_folder(config.data), data.sample)

    def trained_model(self, weights: Weights, named: ModelConfig | None) -> nn.Module | None:
        """Returns the module with these weights in it, unless `build_model` is to make it."""
        return None

    def recipe(self, config: Config) -> Recipe | None:
        """Looks at the data of a command that names no model, and returns the recipe that suits it."""
        return None

    def settled(self, config: Config, model: Any, earlier: RunRecord | None, world: World) -> dict[str, Any]:
        """Returns the settings that must be known before the data is opened. Every process must call this.

        `model` is the user's own, if there is one, and `earlier` the run that is resumed.
        """
        return {}

    @abstractmethod
    def preprocessor(self, recorded: Any, origin: str) -> Preprocessor:
        """Reads the preprocessing that is stored in `origin`."""

    @abstractmethod
    def find_inputs(self, given: Any) -> Iterator[tuple[str | None, Any]]:
        """Yields each sample among what `predict` is given, with its name if it has one."""

    @abstractmethod
    def prepared(self, sample: Any, preprocessors: Sequence[Any], /) -> list[Tensor]:
        """Prepares one sample for each of several models. It raises UnreadableError for one that cannot be read."""

    def check_named(self, words: Sequence[str]) -> None:  # noqa: B027
        """Raises for a word of `trainer predict` that names no sample, before any is predicted."""

    def make_task(self, request: TaskRequest, world: World) -> Task:
        """Every process must call this."""
        return supervised_task(request)

    def scoring_task(self, config: Config, target: Target) -> Task:
        """Returns the task by which `eval` and `export` score a trained model."""
        return scoring_task(config, target)

    def with_tta(self, forward: Forward, tta: bool | str) -> Forward:
        return forward

    def settings_from_weights(self, config: Config, recorded: dict[str, Any], trains: bool) -> dict[str, Any]:
        """Returns values for the keys left on auto, from the preprocessing that some weights were trained with."""
        return {}

    def overridden(self, recorded: dict[str, Any] | None, config: Config, given: Collection[str], origin: str) -> Any:
        """Returns a trained model's preprocessing, as the keys that a command was given have changed it."""
        return recorded

    def without_download(self, config: ModelConfig, shape: tuple[int, ...] | None) -> ModelConfig:
        """Returns the settings that build the same module, for weights that are at hand."""
        return config.model_copy(update={"pretrained": False})

    def is_published(self, name: str) -> bool:
        """Tells whether this names a pretrained model. Only then is `published` asked."""
        return False

    def published(self, config: ModelConfig) -> tuple[Weights, dict[str, int]]:
        """Returns a pretrained model as its makers evaluate it, and the other names of its classes."""
        raise NotImplementedError

    def check_pretrained_head(self, config: ModelConfig, classes: list[str] | None) -> None:  # noqa: B027
        """Raises unless the published head scores these classes, in this order."""

    def examine(self, records: Any, /) -> tuple[dict[str, Any], np.ndarray]:
        """Reads a whole split for `trainer data check`, and returns its figures and a digest of each sample."""
        return {}, identities([records])[0]

    def describe(self, split: str, figures: Mapping[str, Any]) -> list[str]:
        """Returns those figures as lines of text."""
        return []

    def locate_submission(self, sample: Path, places: Sequence[str], config: Config) -> tuple[Table, list[str]]:
        """Reads a competition's sample submission, and finds the file of each of its rows."""
        raise UserError(f"--submission is not for {self.noun}. Remove it.")


def modality_name(name: str) -> str:
    return "images" if name == "auto" else name


def load_modality(name: str) -> Modality:
    """Takes the value of `data.modality`."""
    if built_in := _BUILT_IN.get(modality_name(name)):
        return pkgutil.resolve_name(built_in)()
    if ":" not in name:
        raise UserError(
            f"There is no modality {name}. Set data.modality to {', '.join(_BUILT_IN)}, or to module:class."
        )
    if not isinstance(made := import_factory(name, "data.modality")(), Modality):
        raise UserError(f"data.modality={name} gives a {type(made).__name__}. It must be a trainer.modality.Modality.")
    return made
