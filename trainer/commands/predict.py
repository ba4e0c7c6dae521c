"""`trainer predict`: answers as CSV or JSON, written as they come."""

import json
import os
import sys
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from trainer.checkpoint.ownership import FOLDS, MANIFEST, RECORD
from trainer.checkpoint.sources import Choice
from trainer.commands.factory_runs import predict_rows
from trainer.commands.submission import Submission
from trainer.config import load_config
from trainer.distributed.device import choose_device
from trainer.distributed.launch.placement import Placement
from trainer.errors import UserError
from trainer.inference.classifier import Classifier, Ensemble
from trainer.inference.factory_run import find_factory_run
from trainer.inference.loading import MODEL_FILES, with_folds
from trainer.inference.predicting import Prediction
from trainer.inference.settings import EvalSettings, eval_settings
from trainer.storage import SCHEMES
from trainer.tasks.answer_table import answer_columns, as_cell, path_cell, row_cells, write_rows
from trainer.utils import atomic_write, log, writing_output
from trainer.utils.openmp import giving_way

_BATCH_SIZE = 64
_ARRAYS = ["paths.npy", "embeddings.npy", "producer.npy"]


@dataclass(frozen=True)
class Options:
    weights: Choice
    top_k: int
    batch_size: int | None
    output: str | None
    strict: bool
    submission: Path | None
    probabilities: bool
    embeddings: Path | None
    generating: dict[str, Any]  # the options for a language model that were given


@giving_way()
def predict(run: str, words: list[str], layers: list[str], options: Options) -> None:
    """`words` are samples, and any more models."""
    if with_folds(run) == [run] and (own := find_factory_run(run, layers, options.weights)):
        return predict_rows(own, words, options.batch_size or _BATCH_SIZE)
    runs = [run, *filter(_is_a_model, words)]
    paths = [word for word in words if word not in runs[1:]]
    if options.embeddings:
        with writing_output(options.embeddings, _are_embeddings, "--embeddings"):
            pass  # it is refused before the work
    each = (eval_settings(fold, layers, options.weights) for one in runs for fold in with_folds(one))
    if (first := next(each)).trained.generates:
        if runs[1:] or options.submission or options.embeddings or options.top_k > 1:
            raise UserError(
                "A language model writes text. More models, --submission, --embeddings and --top-k are for classifiers."
            )
        from trainer.commands.language_models import print_generations

        sized = {"batch_size": options.batch_size} if options.batch_size else {}
        return print_generations(first, paths, options.output, **options.generating | sized)
    if options.generating:
        raise UserError("--max-new-tokens and --temperature are for a language model. Remove them.")
    models = Ensemble([_classifier(first), *map(_classifier, each)])
    modality = models.members[0].modality
    modality.check_named(paths)
    submission = Submission(options.submission, paths, load_config(layers), modality) if options.submission else None
    if not (submission or any(modality.find_inputs(paths))):
        where, noun = ", ".join(paths) or "the command", modality.noun
        raise UserError(f"There are no {noun} in {where}. Name {noun} or their folder.")
    if len(models.members) > 1:
        log.info(f"Averaging {len(models.members)} models.")
    failed, embedded = Counter[bool](), []

    def predictions() -> Iterator[Prediction]:
        images = submission.paths if submission else paths
        for prediction in models.stream(
            images, options.top_k, options.batch_size or _BATCH_SIZE, bool(options.embeddings)
        ):
            failed[prediction.error is not None] += 1
            if prediction.error:
                log.warning(f"Cannot read {prediction.path}: {prediction.error}.")
            elif options.embeddings:
                embedded.append((prediction.path, prediction.embedding))
            yield prediction

    if submission:  # whole or not at all
        write_rows(
            list(submission.rows(models, predictions(), options.probabilities)), sys.stdout, submission.table.delimiter
        )
    elif options.output != "json":
        write_rows(_rows(models, predictions()), sys.stdout)
    else:
        _write_json(models, predictions(), sys.stdout)
    if options.embeddings and embedded:
        _write_embeddings(options.embeddings, *zip(*embedded, strict=True))
    if failed[True]:
        message = f"{failed[True]:,} of {failed.total():,} {modality.noun} cannot be read, and have no label."
        if options.strict or not failed[False]:
            raise UserError(f"{message} Replace or remove them{', or add --no-strict' * bool(failed[False])}.")
        log.warning(message)


def _is_a_model(word: str) -> bool:
    folder = os.path.expanduser(word)  # noqa: PTH111
    is_a_run = any(os.path.isfile(f"{folder}/{name}") for name in (RECORD, FOLDS, MANIFEST))  # noqa: PTH113 (long text is no error)
    return is_a_run or word.lower().endswith(MODEL_FILES) or word.startswith(SCHEMES)


def _classifier(settings: EvalSettings) -> Classifier:
    backend = settings.config.backend
    if settings.config.quantize.mode != "float" or backend.processes not in ("auto", 1):
        raise UserError("predict runs the model as it is, in one process. For int8, export it, and name that file.")
    precision = "fp32" if backend.precision == "auto" else None  # as trainer.load and exports compute
    return settings.classifier(choose_device(backend, Placement()), precision)


def _rows(models: Ensemble, predictions: Iterable[Prediction]) -> Iterator[list[str]]:
    """A multiclass task has a row for each of an image's likeliest labels. An unreadable image has none."""
    title = models.members[0].modality.named_by
    named = path_cell if title == "path" else as_cell
    yield [title, *answer_columns(models.target, models.classes)[1:]]
    for one in predictions:
        if models.target.kind == "multiclass":
            yield from ([named(str(one.path)), as_cell(label), f"{share:.6f}"] for label, share in one.top)
        elif one.scores is not None:
            yield [named(str(one.path)), *row_cells(one.scores, models.target, models.classes)]


def _write_json(models: Ensemble, predictions: Iterable[Prediction], out: TextIO) -> None:
    """Writes one array, with a sample on each line."""
    separator = "["
    for one in predictions:
        found: dict[str, Any]
        if one.scores is None or one.values:
            found = {"values": one.values} if one.values else {"error": one.error}
        elif one.labels is not None:
            shares = (round(share, 6) for share in one.scores.tolist())
            found = {"labels": one.labels, "probabilities": dict(zip(models.classes, shares, strict=True))}
        else:
            top = [{"label": label, "probability": round(share, 6)} for label, share in one.top]
            found = top[0] | {"top": top}
        out.write(f"{separator}\n{json.dumps({models.members[0].modality.named_by: one.path} | found)}")
        out.flush()
        separator = ","
    out.write("[]\n" if separator == "[" else "\n]\n")


def _write_embeddings(path: Path, paths: Any, embeddings: Any) -> None:
    with writing_output(path, _are_embeddings, "--embeddings"), atomic_write(path) as draft, draft.open("wb") as file:
        np.savez(file, paths=np.array(paths), embeddings=np.stack(embeddings), producer="portable-trainer")


def _are_embeddings(path: Path) -> bool:
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return archive.namelist() == _ARRAYS
    return False
