"""The config of a command that uses a trained model: the run's own, under what the user adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trainer.backend.hardware import runs_bf16
from trainer.checkpoint.sources import Choice
from trainer.config import Config, flattened, load_config, updated
from trainer.config.layers import Layer, gather
from trainer.config.schema import ModelConfig
from trainer.data.files import FileRecords
from trainer.data.loader import default_workers
from trainer.data.locations import open_location
from trainer.data.reading import Reading
from trainer.data.records import Records
from trainer.data.unreadable import most_left_out
from trainer.distributed.world import World
from trainer.engine.evaluate import evaluate
from trainer.errors import UserError
from trainer.inference.classifier import Classifier
from trainer.inference.loading import Trained, find_trained
from trainer.modality import Modality, load_modality
from trainer.redaction import redacted
from trainer.tasks.classification import check_logits
from trainer.tasks.predictions import Predictions
from trainer.utils import ProgressLog, log, some_of
from trainer.utils.seeding import globals_restored

_BATCH_SIZE = 64
# These data keys say where the run's data is, and how it is read.
_OF_THE_SOURCE = (
    *("source", "val", "test", "holdout", "images", "labels", "subset", "encoding", "axes", "fill", "image_dir"),
    *("group", "folds", "fold", "stream", "exclude", "spellings", "numbered_classes", "min_val_classes"),
    *("split_by", "archives", "decoder", "folders_first", "mix", "text", "prompt", "response"),
)
_OF_ANY_SOURCE = ("dtype", "screen", "max_unreadable", "cache_dir", "cache_mb", "mirror")
_OF_USE: tuple[str, ...] = ("data.", "model.", "eval.", "task.kind", "backend.", "quantize.", "augment.eval_crop")
_OF_USE += ("run.retry_seconds", "run.checks", "text.")


@dataclass(frozen=True)
class EvalSettings:
    trained: Trained
    config: Config
    given: frozenset[str]  # the keys that the user has set

    @property
    def model(self) -> ModelConfig | None:
        return self.config.model if "model.name" in self.given else None

    def classifier(self, device: torch.device, precision: str | None = None) -> Classifier:
        """On auto, it computes in the run's own precision, and so gives the logged score."""
        trained, mode, precision = self.trained, self.config.quantize.mode, precision or self.config.backend.precision
        if mode != "float" and trained.modality_name == "text":
            raise UserError("quantize.mode is for images. Remove it.")
        if mode == "qat" and not trained.ranges:
            raise UserError(f"{trained.origin} has no int8 ranges to simulate. Set quantize.mode=int8 to calibrate it.")
        precision = self.precision_on(device, precision)
        if precision != "fp32" and (trained.export or trained.ranges):
            raise UserError(f"{trained.origin} has its own precision. Set backend.precision=auto.")
        rounding = mode != "float" or "quantize.mode" not in self.given
        classifier = trained.classifier(device, self.model, rounding)
        classifier.modality.reading = self.config.data
        return replace(classifier, precision=precision, tta=self.config.eval.tta)

    def precision_on(self, device: torch.device, asked: str) -> str:
        if asked != "auto":
            return asked
        precision = self.trained.record.config["backend.precision"] if self.trained.record else "fp32"
        if precision == "bf16" and not runs_bf16(device):
            log.warning("The run was scored in bf16, which this device lacks. It now computes in fp32.")
            return "fp32"
        return precision

    def score(self, classifier: Classifier, source: Records, world: World) -> tuple[dict[str, float], Predictions]:
        """Scores by the loop that validates a run. Every process must call this."""
        config, world = self.config, replace(world, device=classifier.device)
        workers = default_workers(world.cores, world.device) if config.data.workers == "auto" else config.data.workers
        loader = classifier.described()[1].loader(source, workers, world.device)
        target, modality, progress = classifier.target, classifier.modality, ProgressLog("scoring", len(source))
        task = modality.scoring_task(config, target)
        task.place(world.device, classifier.precision)
        predictions = task.predictions(source)
        assert predictions

        def forward(inputs: Any) -> Tensor:
            logits = modality.with_tta(classifier, config.eval.tta)(inputs)
            check_logits(logits, len(source.classes), may_have_more=target.kind == "multiclass")
            progress.advance(len(logits) * world.processes)
            return logits

        size = _BATCH_SIZE if config.eval.batch_size == "auto" else config.eval.batch_size
        with globals_restored():
            metrics = evaluate(forward, loader, task, world, size, config.seed, predictions)
        unreadable = {name: reason for own in world.all_gather(loader.unreadable) for name, reason in own.items()}
        if len(unreadable) > most_left_out(len(source), config.data) or not metrics["samples"]:
            raise UserError(
                f"{len(unreadable):,} {modality.noun} cannot be read: {some_of(unreadable)}. "
                "Replace them, or raise data.max_unreadable."
            )
        if unreadable:
            log.warning(f"{len(unreadable):,} {modality.noun} cannot be read, and are left out: {some_of(unreadable)}.")
        predictions.gather(world)
        return metrics, predictions

    @property
    def on_its_own_data(self) -> bool:
        record, data = self.trained.record, self.config.data
        own = redacted([data.source, data.mix, data.val])
        return bool(record and redacted([record.config.get(f"data.{key}") for key in ("source", "mix", "val")]) == own)


def eval_settings(location: str | None, layers: Sequence[Layer], choice: Choice) -> EvalSettings:
    given, own = gather(layers), load_config(layers)
    if idle := [key for key, s in given.items() if s.origin == "the command line" and not key.startswith(_OF_USE)]:
        raise UserError(f"{idle[0]} applies to training alone. Remove it.")
    if not (location := location or own.model.weights or (own.model.name if own.model.pretrained else None)):
        raise UserError("There is no model. Name a run or an exported file, or set model.pretrained=true.")
    trained = find_trained(location, choice, own)
    modality = load_modality(trained.modality_name)
    if trained.weights:
        preprocessing = modality.overridden(trained.weights.preprocessing, own, given, trained.origin)
        trained = replace(trained, weights=replace(trained.weights, preprocessing=preprocessing))
    elif modality.overridden(recorded := trained.exported.preprocessing, own, given, trained.origin) is not recorded:
        raise UserError("An exported file has its preprocessing fixed. Remove the keys that would change it.")
    inherited = {key: value for key, value in _inherited(trained, own).items() if key not in given}
    config = updated(own, inherited | {"data.modality": trained.modality_name})
    lacks_classes = (
        trained.weights and trained.weights.preprocessing and not (trained.weights.classes or trained.generates)
    )
    if trained.weights and lacks_classes and (config.data.source or isinstance(config.data.numbered_classes, tuple)):
        trained = replace(trained, weights=replace(trained.weights, classes=_classes_for(location, config, modality)))
    return EvalSettings(trained, config, frozenset(given))


def _classes_for(location: str, config: Config, modality: Modality) -> list[str]:
    """Returns the classes of weights that name none."""
    if isinstance(named := config.data.numbered_classes, tuple):
        return list(named)
    found = open_location(
        str(config.data.source), "data.source", Reading.of(config, modality.formats(config, "checking"))
    )
    source = (found.get("train") or next(iter(found.values())))()
    classes, are_folders = (
        source.classes,
        isinstance(source, FileRecords) and not (source.label_column or source.classes_declared),
    )
    if are_folders and not named and classes != sorted(classes):
        raise UserError(
            f"{location} names no classes. The folders are in the order {some_of(classes, 12)} by value, and "
            f"{some_of(sorted(classes), 12)} for ImageFolder. Set data.numbered_classes to sorted for the first, "
            "or to the names in the order that it was trained with."
        )
    log.info(f"{location} names no classes, so they are taken to be those of the data: {some_of(classes)}.")
    return classes


def _inherited(trained: Trained, own: Config) -> dict[str, Any]:
    if not trained.record:
        return {}
    recorded = flattened(updated(Config(), trained.record.config))
    same_source = redacted(own.data.origin) in (None, redacted(recorded["data.source"]))
    keys = [f"data.{key}" for key in _OF_ANY_SOURCE + (_OF_THE_SOURCE if same_source else ())]
    size, keys = recorded["eval.batch_size"], keys + ["run.checks"] * same_source
    if own.data.val:  # it takes the place of the fold
        keys = [key for key in keys if key not in ("data.folds", "data.fold")]
    return {key: recorded[key] for key in (*keys, "eval.metrics", "eval.tta")} | {
        "eval.batch_size": recorded["train.micro_batch_size"] if size == "auto" else size
    }
