"""From a trained model to a file of either format."""

import math
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from trainer.data import Request
from trainer.errors import UserError
from trainer.export.graph import Graph, Int8
from trainer.inference.classifier import Classifier
from trainer.inference.runtimes import metadata_for
from trainer.inference.settings import EvalSettings
from trainer.inference.sources import open_split
from trainer.models.calling import logits_of
from trainer.models.probe import Trial
from trainer.models.units import in_own_units
from trainer.utils import log
from trainer.utils.extras import require
from trainer.utils.seeding import Stream, derive, permutation

_CALIBRATION_BATCH = 32


def in_float(settings: EvalSettings) -> Classifier:
    if settings.trained.export:
        raise UserError(f"{settings.trained.origin} is already exported. Name the run that it came from.")
    return settings.trained.classifier(torch.device("cpu"), settings.model, rounding=False)


def write_file(settings: EvalSettings, classifier: Classifier, kind: str, path: Path, int8: Int8 | None) -> None:
    classes, preprocessing = classifier.described()
    model, target = classifier.model, classifier.target
    assert isinstance(model, nn.Module)
    split, modality = settings.trained.split, settings.trained.modality_name
    metadata = metadata_for(classes, preprocessing.model_dump(), bool(int8), split, target, modality)
    if kind == "onnx":
        require("Exporting to ONNX", "onnx", "onnxscript", "onnxruntime")
        from trainer.export.onnx_file import write
    else:
        from trainer.export.pt2_file import write
    # A regression's units are put back after quantization, which would round its values to 256 levels.
    in_own_units(model, (), ())
    try:
        write(Graph(_scores_only(model, preprocessing.shape), preprocessing.shape, metadata, target), path, int8)
    finally:
        in_own_units(model, target.mean, target.std)


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model(images))


def _scores_only(model: nn.Module, shape: tuple[int, ...]) -> nn.Module:
    return model if isinstance(Trial(model, torch.zeros(2, *shape)).run(), Tensor) else _Logits(model).eval()


def calibration(settings: EvalSettings, classifier: Classifier) -> Int8:
    """Calibrates on training samples, prepared as for validation, and never on those that are scored."""
    preprocessing, source = classifier.described()[1], open_split(settings, "train", classifier).sample()
    learnt = None if settings.config.quantize.mode == "calibration" else settings.trained.ranges
    chosen = permutation(derive(0, Stream.CALIBRATION), len(source))[: settings.config.quantize.calibration_samples]
    requests = [Request(0, part) for part in np.array_split(chosen, math.ceil(len(chosen) / _CALIBRATION_BATCH))]
    ranges = "the run's own ranges, and for any that it lacks, " if learnt else ""
    log.info(f"int8 takes {ranges}the ranges of {len(chosen):,} training images.")

    def batches() -> Iterator[Tensor]:
        with closing(preprocessing.loader(source, 0, torch.device("cpu")).batches(requests)) as loaded:
            yield from (batch.inputs for batch in loaded)

    return Int8(batches, learnt)
