"""What a finished run leaves: its weights, and last of all its summary."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from torch import Tensor

from trainer.checkpoint.format import EMA, MODEL, Best, Progress
from trainer.checkpoint.objects import EXTRA_STATE, extra_state_as_text
from trainer.checkpoint.ownership import CELL, EMA_WEIGHTS, PREDICTIONS, REPORT, SCORES, UNREADABLE, VALIDATION, WEIGHTS
from trainer.checkpoint.run_folder import RunFolder
from trainer.checkpoint.state import last_saved
from trainer.engine.resolve import RunSpec
from trainer.errors import TrainerError
from trainer.models.hugging_face import is_pretrained
from trainer.models.placeholders import is_deferred
from trainer.models.spectral_norm import fitted_vectors
from trainer.models.state import own_tensors, state_tensors
from trainer.redaction import redacted
from trainer.tasks.predictions import Predictions
from trainer.tracking.conclusion import conclude
from trainer.tracking.console import format_metrics
from trainer.tracking.html.page import render
from trainer.tracking.logged_run import read_run
from trainer.tracking.validation import Answer, Validation
from trainer.utils import log


@dataclass(frozen=True)
class Outcome:
    progress: Progress
    best: Best | None
    test_metrics: dict[str, float] = field(default_factory=dict)
    ema: dict[str, Tensor] = field(default_factory=dict)  # of the tensors that train
    predictions: Predictions | None = None  # of the last validation
    logged: dict[str, float] = field(default_factory=dict)  # by callbacks, at the end
    answers: list[Answer] = field(default_factory=list)


def write_results(folder: RunFolder, spec: RunSpec, outcome: Outcome, built_here: bool) -> dict[str, Any]:
    built_from = redacted(spec.config.model.model_dump(mode="json")) if built_here else None
    description = spec.record.model_dump(include={"classes", "preprocessing", "split", "input_shape", "target"})
    description |= {"model": built_from, "modality": spec.config.data.modality}
    if extra_state := spec.stateful.get(EXTRA_STATE):
        description["extra_state"] = extra_state_as_text(extra_state)
    tensors = state_tensors(spec.model)
    if spec.data.has_mappings and any(map(is_pretrained, spec.model.modules())):
        # A tied embedding is large, and transformers ties it again as it loads.
        tensors = {name: tensors[name] for name in own_tensors(spec.model) if name in tensors}
    borrowed = set(spec.record.borrowed)
    tensors = {name: tensor for name, tensor in tensors.items() if name not in borrowed}
    if is_deferred(spec.model):  # it was sharded, and no process has put it together
        tensors |= last_saved(folder.store, outcome.progress.step, MODEL)
    digest = folder.write_weights(WEIGHTS, tensors, description)
    if spec.config.ema.decay and is_deferred(spec.model):
        folder.write_weights(EMA_WEIGHTS, tensors | last_saved(folder.store, outcome.progress.step, EMA), description)
    elif outcome.ema:
        # By identity, because a tied weight is averaged under one of its names.
        averaged = {id(tensor): outcome.ema.get(name, tensor) for name, tensor in own_tensors(spec.model).items()}
        ema = {name: averaged.get(id(tensor), tensor) for name, tensor in tensors.items()}
        folder.write_weights(EMA_WEIGHTS, ema | fitted_vectors(spec.model, ema), description)
    else:
        folder.write_side_file(EMA_WEIGHTS, None)

    folder.write_json(UNREADABLE, spec.data.left_out + outcome.progress.unreadable)
    scored = outcome.predictions.scored if outcome.predictions else None
    folder.write_side_file(PREDICTIONS, scored.table() if scored else None)
    folder.write_side_file(SCORES, scored.encode() if scored and spec.config.data.folds else None)
    own_fields: dict[str, Any] = getattr(spec.model, "summary_fields", dict)()
    folder.write_json(CELL, own_fields.get("cell"))
    _announce(spec, outcome, own_fields)
    return folder.write_summary(outcome.logged | own_fields | _summarise(spec, outcome) | {"weights_sha256": digest})


def report_and_conclude(folder: RunFolder, config: Mapping[str, Any], validation: Validation | None) -> None:
    """Writes the report, and says how the run went. The run is whole without them, so a failure is only a warning."""
    run = page = None
    try:
        run = replace(read_run(folder, config), validation=validation)
        if config["log.report"]:
            folder.write_json(VALIDATION, validation.model_dump() if validation else None)
            page = folder.store.locate(REPORT) if folder.write_side_file(REPORT, render(run)) else None
    except TrainerError as error:
        log.warning(f"The run is finished, but has no report. {error} `trainer report --out` writes one elsewhere.")
    if run:
        conclude(run, page)


def _announce(spec: RunSpec, outcome: Outcome, own_fields: dict[str, Any]) -> None:
    if (progress := outcome.progress).step < spec.plan.steps:
        why = (
            "a callback asked for it" if progress.stopped else f"nothing has improved on step {progress.improved_step}"
        )
        log.info(f"Stopped early at step {progress.step}: {why}.")
    if progress.skipped:
        log.warning(f"{len(progress.skipped):,} of the {progress.step:,} steps were skipped. The summary lists them.")
    for prefix, title in (("test/", "test"), ("test_ema/", "test with EMA")):
        if scores := format_metrics(outcome.test_metrics, prefix, spec.data.classes):
            log.info(f"{title}  {scores}")
    for name, value in own_fields.items():
        log.info(f"{name}: {json.dumps(value)}")


def _summarise(spec: RunSpec, outcome: Outcome) -> dict[str, Any]:
    progress, metrics = outcome.progress, outcome.progress.last_row | outcome.test_metrics
    return {
        "steps": progress.step,
        "stopped_early": progress.step < spec.plan.steps,
        "parameters": spec.parameters,
        "classes": spec.data.classes,
        **({"task": spec.data.target.kind} if spec.data.target else {}),
        **spec.data.counted,
        "strategy": spec.layout.strategy,
        "processes": spec.world.processes,
        "precision": spec.layout.precision,
        "device": spec.world.device.type,
        **({"estimated_memory_bytes": spec.memory} if spec.memory else {}),
        "train_samples": len(spec.data.train),
        "val_samples": sum(map(len, spec.data.named_val.values())),
        **spec.data.overlap,
        "unreadable_samples": len(spec.data.left_out) + len(progress.unreadable),
        "skipped_steps": len(progress.skipped),
        **({"skipped": list(map(asdict, progress.skipped))} if progress.skipped else {}),
        **{
            key.replace("/", "_", 2 if spec.data.named_val else 1): value
            for key, value in metrics.items()
            if "/" in key
        },
        "best": outcome.best.model_dump() if outcome.best else None,
        **dict.fromkeys(spec.data.rate_names, progress.timed_steps * spec.plan.batch_size / progress.timed_seconds),
        **{name: total / progress.timed_seconds for name, total in progress.timed_totals.items()},
        **{name: value for name, value in progress.last_row.items() if name == "peak_memory_bytes"},
    }
