"""From a run, a file or a pretrained model's name to a classifier."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainer.checkpoint.format import RunRecord
from trainer.checkpoint.ownership import RECORD
from trainer.checkpoint.pretrained import find_checkpoint
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.sources import RETRY_SECONDS, Choice, Weights, read_weights
from trainer.checkpoint.weights import load_exactly
from trainer.config import Config
from trainer.config.schema import ModelConfig, QuantizeConfig
from trainer.config.text import names_a_checkpoint
from trainer.data.formats.hugging_face import may_be_on_the_hub
from trainer.data.splits.holdout import SplitRecord
from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.inference.classifier import Classifier
from trainer.inference.rebuild import check_trusted, rebuild
from trainer.inference.runtimes import Exported, format_of, open_export
from trainer.modality import load_modality
from trainer.models.units import in_own_units
from trainer.quantize import RANGES, simulate_int8
from trainer.storage import open_store

MODEL_FILES = (".safetensors", ".onnx", ".pt2", ".pt", ".pth")


@dataclass(frozen=True)
class Trained:
    """What is known of a model before it is built. It has weights, or is an exported file."""

    origin: str
    weights: Weights | None = None
    export: tuple[Path, str] | None = None
    aliases: dict[str, int] = field(default_factory=dict)  # other names of its classes

    trusted_modality: str = "auto"  # the one that the user has named

    def __getstate__(self) -> dict[str, Any]:
        """A runtime cannot be sent to another process."""
        return {name: value for name, value in vars(self).items() if name != "exported"}

    @property
    def modality_name(self) -> str:
        name = self.weights.modality if self.weights else self.exported.modality
        if name != self.trusted_modality:
            check_trusted(self.origin, "data.modality", name)
        return name

    @property
    def generates(self) -> bool:
        """Tells whether it is a language model, and no classifier."""
        return bool(self.weights and self.weights.modality == "text" and not self.weights.classes)

    @cached_property
    def exported(self) -> Exported:
        assert self.export
        return open_export(*self.export)

    @property
    def record(self) -> RunRecord | None:
        return self.weights.record if self.weights else None

    @property
    def ranges(self) -> tuple[torch.Tensor, torch.Tensor] | None:
        """Returns the lowest and highest values that quantized training or calibration has found."""
        tensors = self.weights.tensors if self.weights else {}
        return (tensors[f"{RANGES}.low"], tensors[f"{RANGES}.high"]) if f"{RANGES}.low" in tensors else None

    @property
    def split(self) -> SplitRecord | None:
        if self.export:
            return self.exported.split
        return SplitRecord(**self.weights.split) if self.weights and self.weights.split else None

    def classifier(
        self, device: torch.device, model: nn.Module | ModelConfig | None = None, rounding: bool = True
    ) -> Classifier:
        """Without `rounding`, a quantized run computes in float. An exported file runs on the CPU."""
        modality = load_modality(self.modality_name)
        if self.export:
            exported = self.exported
            known = modality.preprocessor(exported.preprocessing, self.origin)
            return Classifier(exported.run, exported.classes, known, self.origin, modality, target=exported.target)
        weights = self.weights
        assert weights
        preprocessing = modality.preprocessor(weights.preprocessing, self.origin) if weights.preprocessing else None
        shape = preprocessing.shape if preprocessing else None
        module = model if isinstance(model, nn.Module) else rebuild(weights, modality, shape, model)
        is_loaded = module is not model
        if self.ranges and rounding and not hasattr(module, RANGES):
            if not preprocessing:
                raise UserError(
                    f"{self.origin} is quantized, for inputs of an unknown shape. Pass the model that fit gave."
                )
            simulate_int8(module.cpu(), torch.zeros(2, *preprocessing.shape), QuantizeConfig(mode="qat"))
            is_loaded = False
        if not is_loaded:
            load_exactly(module, weights)
        target = Target(**weights.target or {})
        in_own_units(module.to(device).eval(), target.mean, target.std)
        return Classifier(module, weights.classes, preprocessing, self.origin, modality, device, target=target)


def with_folds(location: str) -> list[str]:
    """Returns the runs that a location stands for: its folds, or else itself."""
    is_folder = "://" in location or Path(location).expanduser().is_dir()
    if not (is_folder and (folds := (folder := RunFolder(open_store(location, RETRY_SECONDS))).fold_names())):
        return [location]
    if not folder.read_summary():
        raise UserError(f"Not all folds of {location} are finished. Run the command that began them, or name some.")
    return [folder.fold_location(name) for name in folds]


def _is_a_checkpoint(location: str, path: Path) -> bool:
    """Tells a folder of transformers, or a name on the hub, from a run and from a mistyped path to one."""
    if path.exists():
        return (path / "config.json").is_file() and not (path / RECORD).exists()
    is_ours = location.startswith("runs/") or path.suffix.lower() in MODEL_FILES
    return names_a_checkpoint(location) and may_be_on_the_hub(location) and not is_ours


def find_trained(location: str, choice: Choice = "last", config: Config | None = None) -> Trained:
    """`config` has the arguments of a pretrained model, and the modality that the user trusts."""
    path, config = Path(location).expanduser(), config or Config()
    trained = partial(Trained, location, trusted_modality=config.data.modality)
    if _is_a_checkpoint(location, path):
        if choice != "last":
            raise UserError(f"{location} holds one set of weights. For the {choice} ones, name a run's folder.")
        named = config.model.model_copy(update={"name": location})
        modality = load_modality("images" if find_checkpoint(location, named.revision, False).is_for_images else "text")
        weights, aliases = modality.published(named)
        return trained(weights, aliases=aliases)
    if "://" not in location and not path.is_dir():
        kind, modality = format_of(path), load_modality(config.data.modality)
        is_published = not path.exists() and modality.is_published(location)
        if choice != "last" and (kind or is_published):
            raise UserError(f"{location} holds one set of weights. For the {choice} ones, name a run's folder.")
        if kind:
            return trained(export=(path, kind))
        if is_published:
            weights, aliases = modality.published(config.model.model_copy(update={"name": location}))
            return trained(weights, aliases=aliases)
    return trained(read_weights(location, RETRY_SECONDS, None, choice))
