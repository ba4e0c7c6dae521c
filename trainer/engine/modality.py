"""What the engine needs for one kind of data, which it is given and does not import. See `trainer.vision.modality`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from trainer.config import Config
from trainer.config.schema import ModelConfig
from trainer.data import DataModule
from trainer.data.module import Inherited
from trainer.distributed.world import World


class Modality(Protocol):
    def prepare_data(self, config: Config, world: World, model: ModelConfig | None, inherited: Inherited) -> DataModule:
        """Opens `data.source`. Every process must call this. `model` is None if the user brings one."""

    def fold_names(self, config: Config, world: World) -> list[str]:
        """Those of `data.folds`. Every process must call this."""

    def inherit_preprocessing(self, config: Config, recorded: dict[str, Any] | None) -> Config:
        """Fills the keys left on auto from the preprocessing that some weights were trained with."""

    def build_model(
        self,
        config: ModelConfig,
        classes: list[str] | None,
        inputs: Any,
        cache: Path,
        sample: Callable[[int], Any] | None = None,
    ) -> nn.Module:
        """Builds `model.name` for these classes, and for batches like `inputs`. `sample` gives more of those."""

    def pretrained_facts(self, config: ModelConfig) -> tuple[int | None, dict[str, Any]]:
        """The number of classes and the preprocessing of a model's published weights."""

    def pretrained_outputs(self, config: ModelConfig, classes: list[str]) -> list[int]:
        """Returns the published head's output for each of these classes, which are as many as it has."""

    def input_converter(self, source: dict[str, Any], target: dict[str, Any]) -> nn.Module:
        """Turns inputs of one preprocessing into those of another."""
