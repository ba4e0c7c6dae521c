"""The config of a command that uses a trained model: the run's own, under what the user adds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trainer.backend.hardware import runs_bf16
from trainer.checkpoint.sources import Choice
from trainer.config import Config, flattened, load_config, updated
from trainer.config.layers import gather
from trainer.config.schema import ModelConfig
from trainer.data.loader import default_workers
from trainer.distributed.world import World
from trainer.engine.evaluate import evaluate
from trainer.errors import UserError
from trainer.inference.classifier import Classifier
from trainer.inference.loading import Trained, find_trained
from trainer.redaction import redacted
from trainer.tasks.choice import named_metrics, task_of_rows
from trainer.tasks.classification import check_logits
from trainer.tasks.predictions import Predictions
from trainer.tasks.supervised import classification
from trainer.tasks.tta import with_tta
from trainer.utils import ProgressLog, log, some_of
from trainer.utils.seeding import globals_restored
from trainer.vision.formats import open_location
from trainer.vision.screening import most_left_out
from trainer.vision.source import Source

_BATCH_SIZE = 64
# Where the run's data is, and how it is read.
_OF_THE_SOURCE: tuple[str, ...] = (
    "source",
    "val",
    "test",
    "holdout",
    "images",
    "labels",
    "subset",
    "encoding",
    "axes",
    "fill",
)
_OF_THE_SOURCE += ("image_dir", "group", "folds", "fold", "compat", "stream", "rules", "exclude", "spellings")
_OF_THE_SOURCE += ("numbered_classes", "min_val_classes")
_OF_ANY_SOURCE = ("dtype", "screen", "max_unreadable", "cache_dir", "cache_mb", "mirror")
_PREPROCESSING = ("image_size", "channels", "mean", "std", "interpolation", "channel_order", "scale", "alpha", "dtype")
_OF_USE = ("data.", "model.", "eval.", "task.kind", "backend.", "quantize.", "run.retry_seconds", "augment.eval_crop")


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
        if mode == "qat" and not trained.ranges:
            raise UserError(f"{trained.origin} has no int8 ranges to simulate. Set quantize.mode=int8 to calibrate it.")
        if precision == "auto":
            precision = trained.record.config["backend.precision"] if trained.record else "fp32"
            if precision == "bf16" and not runs_bf16(device):
                log.warning("The run was scored in bf16, which this device lacks. It now computes in fp32.")
                precision = "fp32"
        if precision != "fp32" and (trained.export or trained.ranges):
            raise UserError(f"{trained.origin} has its own precision. Set backend.precision=auto.")
        rounding = mode != "float" or "quantize.mode" not in self.given
        return replace(trained.classifier(device, self.model, rounding), precision=precision, tta=self.config.eval.tta)

    def score(self, classifier: Classifier, source: Source, world: World) -> tuple[dict[str, float], Predictions]:
        """By the loop that validates a run. Every process must call this."""
        config, world = self.config, replace(world, device=classifier.device)
        workers = default_workers(world.cores, world.device) if config.data.workers == "auto" else config.data.workers
        loader = classifier.described()[1].loader(source, workers, world.device)
        predictions, progress = Predictions(source, target := classifier.target), ProgressLog("scoring", len(source))

        def forward(inputs: Tensor) -> Tensor:
            check_logits(
                logits := with_tta(classifier, config.eval.tta)(inputs),
                len(source.classes),
                target.kind == "multiclass",
            )
            progress.advance(len(inputs) * world.processes)
            return logits

        if target.kind == "multiclass":
            task = classification(functional.cross_entropy, functional.cross_entropy, {})
        else:
            task = task_of_rows(target, scaled=False)
        task.whole_set = named_metrics(config, target.kind)
        task.to(world.device)
        size = _BATCH_SIZE if config.eval.batch_size == "auto" else config.eval.batch_size
        with globals_restored():
            metrics = evaluate(forward, loader, task, world, size, config.seed, predictions)
        unreadable = {name: reason for own in world.all_gather(loader.unreadable) for name, reason in own.items()}
        if len(unreadable) > most_left_out(len(source), config.data) or not metrics["samples"]:
            raise UserError(
                f"{len(unreadable):,} images cannot be read: {some_of(unreadable)}. "
                "Replace them, or raise data.max_unreadable."
            )
        if unreadable:
            log.warning(f"{len(unreadable):,} images cannot be read, and are left out: {some_of(unreadable)}.")
        predictions.gather(world)
        return metrics, predictions

    @property
    def on_its_own_data(self) -> bool:
        record, data = self.trained.record, self.config.data
        own = redacted([data.source, data.val])
        return bool(record and redacted([record.config["data.source"], record.config["data.val"]]) == own)


def eval_settings(location: str | None, layers: Sequence[str], choice: Choice) -> EvalSettings:
    given, own = gather(layers), load_config(layers)
    if idle := [key for key, s in given.items() if s.origin == "the command line" and not key.startswith(_OF_USE)]:
        raise UserError(f"{idle[0]} applies to training alone. Remove it.")
    if not (location := location or own.model.weights or (own.model.name if own.model.pretrained else None)):
        raise UserError("There is no model. Name a run or an exported file, or set model.pretrained=true.")
    trained = find_trained(location, choice, own.model)
    values = flattened(own)
    changes = {
        key: values[f"data.{key}"]
        for key in _PREPROCESSING
        if values[f"data.{key}"] != "auto" and f"data.{key}" in given
    }
    changes |= {"eval_crop": own.augment.eval_crop} if own.augment.eval_crop else {}
    if changes or not (trained.export or (trained.weights and trained.weights.preprocessing)):
        trained = _with_preprocessing(trained, changes)
    inherited = {key: value for key, value in _inherited(trained, own).items() if key not in given}
    config = updated(own, inherited)
    lacks_classes = trained.weights and trained.weights.preprocessing and not trained.weights.classes
    if trained.weights and lacks_classes and (config.data.source or isinstance(config.data.numbered_classes, tuple)):
        trained = replace(trained, weights=replace(trained.weights, classes=_classes_for(location, config)))
    return EvalSettings(trained, config, frozenset(given))


def _classes_for(location: str, config: Config) -> list[str]:
    """Returns the classes of weights that name none."""
    if isinstance(named := config.data.numbered_classes, tuple):
        return list(named)
    found = open_location(str(config.data.source), "data.source", config)
    source = (found.get("train") or next(iter(found.values())))()
    classes, are_folders = source.classes, source.decoding and not (source.label_column or source.classes_declared)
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
    same_source = redacted(own.data.source) in (None, redacted(recorded["data.source"]))
    keys = [f"data.{key}" for key in _OF_ANY_SOURCE + (_OF_THE_SOURCE if same_source else ())]
    size, recorded["data.compat"] = recorded["eval.batch_size"], trained.record.is_compat
    recorded["data.rules"] = trained.record.rules
    recorded["data.stream"] = trained.record.config.get("data.stream", False)
    if own.data.val:  # it takes the place of the fold
        keys = [key for key in keys if key not in ("data.folds", "data.fold")]
    return {key: recorded[key] for key in (*keys, "eval.metrics", "eval.tta")} | {
        "eval.batch_size": recorded["train.micro_batch_size"] if size == "auto" else size
    }


def _with_preprocessing(trained: Trained, changes: dict[str, Any]) -> Trained:
    """To try another size, or to describe a plain state dict."""
    if not trained.weights:
        raise UserError(f"An exported file has its preprocessing fixed. Remove the {next(iter(changes))} key.")
    if not changes:
        return trained
    values: dict[str, Any] = (trained.weights.preprocessing or {"channels": 3, "pillow_only": False}) | changes
    if lacking := [key for key in ("image_size", "mean", "std") if key not in values]:
        raise UserError(f"{trained.origin} records no preprocessing. Set data.{lacking[0]} as it was in training.")
    for key, count in (("image_size", 2), ("mean", values["channels"]), ("std", values["channels"])):
        listed = list(values[key]) if isinstance(values[key], list | tuple) else [values[key]]
        if len(listed) not in (1, count):
            raise UserError(f"data.{key} has {len(listed)} values. Give one, or {count}.")
        values[key] = listed * (count // len(listed))
    return replace(trained, weights=replace(trained.weights, preprocessing=values))
