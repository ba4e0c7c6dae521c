"""`trainer export`: the file gets its name only once its own runtime has loaded and scored it."""

import statistics
import tempfile
import time
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.commands.tables import table
from trainer.data import Request
from trainer.data.records import Records, evenly_spaced
from trainer.distributed.world import alone
from trainer.errors import RunError, UserError
from trainer.export.writing import calibration, in_float, write_file
from trainer.inference.classifier import Classifier
from trainer.inference.runtimes import is_export
from trainer.inference.settings import EvalSettings
from trainer.inference.sources import open_split
from trainer.utils import atomic_write, log, printable, writing_output
from trainer.utils.openmp import giving_way

_CPU = torch.device("cpu")
_TOLERANCE = 1e-3  # of a batch's largest score
_TIMED_BATCHES = (1, 32)
_ROUNDS, _SECONDS_A_ROUND = 5, 0.1
_NOTABLE_LOSS = 0.01
_HEADLINES = {"multiclass": ("val_top1", "top-1"), "multilabel": ("val_map", "mAP"), "regression": ("val_r2", "R²")}


@giving_way()
def export(settings: EvalSettings, kind: str, int8: bool, out: Path) -> dict[str, Any]:
    if settings.trained.modality_name == "text":
        raise UserError("A model of text is exported for transformers. Use --format hf, with a folder for --out.")
    if out.is_dir():
        raise UserError(f"--out {out} is a folder. Name a file, such as {out / f'model.{kind}'}.")
    plain = in_float(settings)
    source = open_split(settings, "val", plain)
    with writing_output(out, is_export), tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as folder:
        # The float file is checked for an int8 export too: that tells a wrong graph from int8's own loss.
        files = {f"{kind} float": Path(folder, f"float.{kind}")}
        files |= {f"{kind} int8": Path(folder, f"int8.{kind}")} if int8 else {}
        with atomic_write(out, draft=list(files.values())[-1]):
            for name, path in files.items():
                log.info(f"Exporting to {name}.")
                write_file(settings, plain, kind, path, calibration(settings, plain) if name.endswith("int8") else None)
            rows = _compare(settings, plain, files, kind, source)
    key, title = _HEADLINES[plain.target.kind]
    if (loss := rows[0].get(key, 0) - rows[-1].get(key, 0)) > _NOTABLE_LOSS:
        remedy = (
            "" if settings.trained.ranges else " Training on with quantize.mode=qat usually wins most of that back."
        )
        log.warning(f"In int8, {title} is {100 * loss:.1f} points lower.{remedy}")
    return {"file": str(out), "format": kind, "int8": int8, "threads": torch.get_num_threads(), "models": rows}


def _compare(
    settings: EvalSettings, plain: Classifier, files: Mapping[str, Path], kind: str, source: Records
) -> list[dict[str, Any]]:
    assert isinstance(plain.model, nn.Module)
    loaded = {
        name: replace(settings.trained, origin=name, weights=None, export=(path, kind)).classifier(_CPU)
        for name, path in files.items()
    }
    sizes = {name: path.stat().st_size for name, path in files.items()}
    sizes["pytorch float"] = sum(value.nbytes for value in (*plain.model.parameters(), *plain.model.buffers()))
    parity = _ParityCheck(plain, loaded[f"{kind} float"])
    scored = {"pytorch float": replace(plain, model=parity.both)} | loaded
    latencies = _latencies({"pytorch float": plain} | loaded, source)
    rows = []
    for name, classifier in scored.items():
        log.info(f"Scoring {name} on {len(source):,} {plain.modality.noun}.")
        scores = {f"val_{key}": value for key, value in settings.score(classifier, source, alone())[0].items()}
        rows.append({"name": name, **scores, "bytes": sizes[name], "latency_ms": latencies[name]})
    rows[1]["largest_difference"] = parity.largest
    if kind == "onnx" and "onnx int8" in files:
        from trainer.export.onnx_file import convolutions

        rows[-1]["int8_convolutions"], rows[-1]["convolutions"] = convolutions(files["onnx int8"])
    return rows


class _ParityCheck:
    """Holds the exported model to the trained one's scores, for every validation image."""

    def __init__(self, trained: Classifier, exported: Classifier) -> None:
        self._trained, self._exported, self.largest = trained, exported, 0.0

    def both(self, inputs: Tensor) -> Tensor:
        expected = self._trained(inputs)
        difference = (self._exported(inputs) - expected).abs().max().item()
        if not difference <= _TOLERANCE * max(*self._trained.target.std or [1.0], expected.abs().max().item()):
            raise RunError(
                f"The exported model's scores differ from the trained one's by {difference:.3g}, so no file is "
                "written. In eval mode, its forward pass must draw no random numbers, and keep no state."
            )
        self.largest = max(self.largest, difference)
        return expected


def _latencies(classifiers: Mapping[str, Classifier], source: Records) -> dict[str, dict[str, float]]:
    """Medians in milliseconds, by batch size. The models take turns, so that a busy spell slows them alike."""
    loader = next(iter(classifiers.values())).described()[1].loader(source := source.sample(), 0, _CPU)
    found: dict[str, dict[str, float]] = {name: {} for name in classifiers}
    for size in _TIMED_BATCHES:
        indices = np.resize(evenly_spaced(len(source), size), size)
        [(inputs, _)] = loader.batches([Request(0, indices)])
        times: dict[str, list[float]] = {name: [] for name in classifiers}
        for _ in range(_ROUNDS):
            for name, classifier in classifiers.items():
                times[name] += _timed(classifier, inputs.contiguous())
        for name, seconds in times.items():
            found[name][str(size)] = 1000 * statistics.median(seconds)
    return found


def _timed(classifier: Classifier, inputs: Tensor) -> list[float]:
    moments = [time.perf_counter()]
    while len(moments) < 3 or (moments[-1] - moments[0] < _SECONDS_A_ROUND and len(moments) < 20):
        classifier(inputs)
        moments.append(time.perf_counter())
    return [end - start for start, end in pairwise(moments[1:])]  # the first warms the caches


def export_as_text(found: Mapping[str, Any]) -> str:
    def cells(row: Mapping[str, Any]) -> list[str]:
        scores = [format(row[f"val_{name}"], ".2%" if name.startswith("top") else ".4f") for name in names]
        return [row["name"], *scores, f"{row['bytes'] / 1e6:.2f}", *(f"{ms:.2f}" for ms in row["latency_ms"].values())]

    trained, exported, *_ = rows = found["models"]
    names = [*(key[4:] for key in trained if key.startswith("val_") and key not in ("val_loss", "val_samples")), "loss"]
    title = [
        "model",
        *(name.replace("top", "top-") for name in names),
        "MB",
        *(f"ms for {size}" for size in trained["latency_ms"]),
    ]
    notes = [
        f"{trained['val_samples']:,} validation images; CPU threads: {found['threads']}. "
        f"The float file's scores differ by {exported['largest_difference']:.1e} at most."
    ]
    if "convolutions" in rows[-1]:
        notes.append("{int8_convolutions} of {convolutions} convolutions run in int8.".format(**rows[-1]))
    elif found["int8"]:
        notes.append("PyTorch computes this int8 graph in float until it is compiled with Inductor's freezing.")
    return "\n".join([*table([title, *map(cells, rows)]), "", *notes, printable(f"Wrote {found['file']}")])
