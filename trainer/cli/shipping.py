"""The commands that take a trained model."""

import glob
import json
import os
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from trainer.api import on_every_process
from trainer.cli.options import AsJson
from trainer.config import Config
from trainer.config.layers import is_override
from trainer.distributed.launch.placement import placement
from trainer.errors import UserError

Run = Annotated[
    str, typer.Argument(metavar="RUN", help="A run, a checkpoint, a file of weights, an export, or a pretrained model.")
]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="Such as data.source=photos/.")]
Weights = Annotated[Literal["last", "best", "ema"], typer.Option(help="Which of a run's weights.")]


def evaluate(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] [key=value ...]", help="A run, a file of weights, an export or a pretrained model."
        ),
    ] = None,
    weights: Weights = "last",
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="Which images to score.")] = "val",
) -> None:
    """Score a trained model, and print its loss and metrics, with those of each class, as JSON.

    \b
    trainer eval runs/flowers --weights best
    trainer eval flowers.onnx data.source=more-photos/
    trainer eval timm/resnet18.a1_in1k data.source=imagenet/ backend.processes=8
    """
    layers = list(words or [])
    run = layers.pop(0) if layers and not _is_setting(layers[0]) else None
    found = on_every_process(
        partial(_evaluate, run=run, layers=layers, weights=weights, split=split), layers, trains=False
    )
    if placement().rank == 0:
        print(json.dumps(found))


def _evaluate(config: Config, run: str | None, layers: list[str], weights: Any, split: Any) -> dict[str, Any]:
    from trainer.commands.eval import evaluate_trained

    return evaluate_trained(config.backend, run, layers, weights, split)


def predict(
    run: Run,
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN ...] IMAGE_OR_FOLDER ... [key=value ...]",
            help="Files, folders and patterns. Any more runs are averaged.",
        ),
    ] = None,
    top_k: Annotated[int, typer.Option(min=1, help="How many labels an image gets.")] = 1,
    output: Annotated[Literal["csv", "json"], typer.Option("--format")] = "csv",
    weights: Weights = "last",
    batch_size: Annotated[int, typer.Option(min=1)] = 64,
    strict: Annotated[bool, typer.Option(help="Exit with 2 if any image got no label.")] = True,
    tta: Annotated[bool, typer.Option("--tta", help="Average with the mirror image, as eval.tta=true.")] = False,
    submission: Annotated[Path | None, typer.Option(help="Print this sample submission, filled in.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Give its one column the second of two classes' probability.")
    ] = False,
    embeddings: Annotated[Path | None, typer.Option(help="Also write each image's embedding to this .npz.")] = None,
) -> None:
    """Label images, and print CSV: path,label,probability. A run's folds are averaged.

    \b
    trainer predict runs/flowers photos/ > labels.csv
    trainer predict runs/a runs/b --tta --submission sample_submission.csv > submission.csv
    """
    words = words or []
    if (probabilities and not submission) or (submission and (output != "csv" or top_k > 1)):
        raise UserError("--probabilities goes with --submission, and --format and --top-k do not. Remove it.")
    layers = [word for word in words if is_override(word) and "/" not in word.partition("=")[0] and not _exists(word)]
    paths = [word for word in words if word not in layers]
    from trainer.commands.predict import Options, predict

    options = Options(weights, top_k, batch_size, output, strict, submission, probabilities, embeddings)
    predict(run, paths, [*["eval.tta=true"] * tta, *layers], options)


def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    overrides: Overrides = None,
    kind: Annotated[Literal["onnx", "pt2"] | None, typer.Option("--format", help="Default: by --out's ending.")] = None,
    int8: Annotated[bool, typer.Option("--int8", help="With the run's own ranges, or else calibrated.")] = False,
    weights: Weights = "last",
    as_json: AsJson = False,
) -> None:
    """Write ONNX or torch.export, load the file again, and print its accuracy, size and latency."""
    named = {".onnx": "onnx", ".pt2": "pt2"}.get(out.suffix.lower())
    if not (chosen := kind or named) or (named and named != chosen):
        raise UserError(f"--out is {out}. End it in .onnx or .pt2, as --format says if it is given.")
    from trainer.commands.export import export, export_as_text
    from trainer.commands.factory_runs import export_rows
    from trainer.inference.factory_run import find_factory_run
    from trainer.inference.settings import eval_settings

    if own := find_factory_run(run, overrides or [], weights):
        return print(json.dumps(export_rows(own, chosen, int8, out.expanduser())))
    settings = eval_settings(run, overrides or [], weights)
    found = export(settings, chosen, int8 or settings.config.quantize.mode != "float", out.expanduser())
    print(json.dumps(found) if as_json else export_as_text(found))


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN ...", help="Several are drawn over each other.")],
    out: Annotated[str | None, typer.Option(help="Default: report.html, in the run's folder if there is one.")] = None,
) -> None:
    """Write one self-contained web page about some runs, and print its path."""
    from trainer.commands.report import write_report

    print(write_report(runs, out))


def _is_setting(word: str) -> bool:
    return (is_override(word) and not _exists(word) and "://" not in word.partition("=")[0]) or word.endswith(
        (".yaml", ".yml")
    )


def _exists(word: str) -> bool:
    path = os.path.expanduser(word)  # noqa: PTH111
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207
