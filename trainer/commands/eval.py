"""`trainer eval`: one process's part in scoring a trained model."""

import math
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.sources import Choice
from trainer.config.layers import updated
from trainer.config.schema import BackendConfig
from trainer.data.records import Split
from trainer.distributed.nodes import on_each_node, run_long_on_main
from trainer.distributed.world import World, explaining_lost_peers, join
from trainer.errors import UserError
from trainer.export.writing import calibration, in_float, write_file
from trainer.inference.classifier import Classifier
from trainer.inference.factory_run import find_factory_run
from trainer.inference.settings import EvalSettings, eval_settings
from trainer.inference.sources import open_split
from trainer.utils import log
from trainer.utils.openmp import giving_way


def evaluate_trained(
    backend: BackendConfig, location: str | None, layers: list[str], choice: Choice, split: Split
) -> dict[str, Any]:
    """`backend` has the launcher's settings. Whatever trained the model, each process holds all of it."""
    if run := find_factory_run(location, layers, choice, for_scoring=True):
        if split != "val":
            raise UserError(f"A run of task.factory is scored on its validation data. Remove --split {split}.")
        from trainer.engine.score import score  # other runs are scored without Accelerate

        # The launcher's settings take the place of those on the command line.
        layout = backend.model_dump() | {"precision": run.config.backend.precision}
        return score(updated(run.config, {"backend": layout}), run.objects)
    with explaining_lost_peers(), giving_way():
        world = join(BackendConfig(device=backend.device, timeout_seconds=backend.timeout_seconds))
        settings = world.broadcast(run_long_on_main(world, lambda: eval_settings(location, layers, choice)))
        assert settings
        if settings.trained.generates:
            from trainer.commands.language_models import evaluate_language_model

            return evaluate_language_model(settings, split, world)
        int8 = settings.config.quantize.mode in ("int8", "calibration")
        real_int8 = int8 and not settings.trained.export
        classifier = (
            _in_real_int8(settings, world) if real_int8 else settings.classifier(world.device, backend.precision)
        )
        classifier.described()
        source = on_each_node(world, lambda: open_split(settings, split, classifier))
        where = f"{classifier.device.type}, {'int8' if int8 else classifier.precision}"
        log.info(f"Scoring {settings.trained.origin} on {len(source):,} {classifier.modality.noun}; {where}")
        scores, predictions = settings.score(classifier, source, world)
    metrics = {f"{split}_{name}": value if math.isfinite(value) else None for name, value in scores.items()}
    return metrics | {"per_class": predictions.scored.per_class()}


def _in_real_int8(settings: EvalSettings, world: World) -> Classifier:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "int8.onnx")

        def quantized() -> bytes:
            plain = in_float(settings)
            write_file(settings, plain, "onnx", path, calibration(settings, plain))
            return path.read_bytes()

        path.write_bytes(world.broadcast(run_long_on_main(world, quantized)) or b"")
        return replace(settings.trained, weights=None, export=(path, "onnx")).classifier(torch.device("cpu"))
