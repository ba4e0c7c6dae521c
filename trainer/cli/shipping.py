"""The commands that take a trained model."""

import glob
import json
import os
import re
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
from trainer.utils import printable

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
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="Which samples to score.")] = "val",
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
            metavar="[RUN ...] IMAGE_PROMPT_OR_FILE ... [key=value ...]",
            help="Files, folders, patterns and texts. Any more runs are averaged.",
        ),
    ] = None,
    top_k: Annotated[int, typer.Option(min=1, help="How many labels an image gets.")] = 1,
    output: Annotated[
        Literal["csv", "json"] | None, typer.Option("--format", help="Default: csv; for one prompt, its answer.")
    ] = None,
    weights: Weights = "last",
    batch_size: Annotated[int | None, typer.Option(min=1, help="Default: 64, and 8 prompts.")] = None,
    strict: Annotated[bool, typer.Option(help="Exit with 2 if any image got no label.")] = True,
    tta: Annotated[bool, typer.Option("--tta", help="Average with the mirror image, as eval.tta=true.")] = False,
    submission: Annotated[Path | None, typer.Option(help="Print this sample submission, filled in.")] = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Give its one column the second of two classes' probability.")
    ] = False,
    embeddings: Annotated[Path | None, typer.Option(help="Also write each image's embedding to this .npz.")] = None,
    max_new_tokens: Annotated[int | None, typer.Option(min=1, help="The limit for an answer. Default: 256.")] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, help="Draw the tokens at random. Default: the likeliest.")
    ] = None,
) -> None:
    """Label images or texts and print CSV, or answer prompts. A run's folds are averaged.

    \b
    trainer predict runs/flowers photos/ > labels.csv
    trainer predict runs/a runs/b --tta --submission sample_submission.csv > submission.csv
    trainer predict runs/chat "What is 17 times 3?"
    """
    words = words or []
    if (probabilities and not submission) or (submission and (output == "json" or top_k > 1)):
        raise UserError("--probabilities goes with --submission, and --format and --top-k do not. Remove it.")
    layers = [word for word in words if re.match(r"\s*([a-z_]+\.[\w.]+|seed)\s*=", word) and not _exists(word)]
    paths = [word for word in words if word not in layers]
    from trainer.commands.predict import Options, predict

    given = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    generating = {name: value for name, value in given.items() if value is not None}
    options = Options(weights, top_k, batch_size, output, strict, submission, probabilities, embeddings, generating)
    predict(run, paths, [*["eval.tta=true"] * tta, *layers], options)


def export(
    run: Run,
    out: Annotated[Path, typer.Option(help="The file to write, or for hf the folder.")],
    overrides: Overrides = None,
    kind: Annotated[
        Literal["onnx", "pt2", "hf"] | None, typer.Option("--format", help="Default: by --out's ending.")
    ] = None,
    int8: Annotated[bool, typer.Option("--int8", help="With the run's own ranges, or else calibrated.")] = False,
    merge: Annotated[bool, typer.Option("--merge", help="For hf: the whole model, and not its adapter.")] = False,
    dtype: Annotated[Literal["fp32", "bf16"], typer.Option(help="For hf. bf16 halves the size, and rounds.")] = "fp32",
    weights: Weights = "last",
    as_json: AsJson = False,
) -> None:
    """Write ONNX, torch.export or a folder for transformers, and check it by loading it again.

    \b
    trainer export runs/flowers --int8 --out flowers.onnx
    trainer export runs/chat --format hf --merge --out tuned
    """
    named = {".onnx": "onnx", ".pt2": "pt2"}.get(out.suffix.lower())
    if not (chosen := kind or named) or (named and named != chosen):
        raise UserError(
            f"--out is {out}. End it in .onnx or .pt2, as --format says if it is given, or add --format hf."
        )
    if int8 if chosen == "hf" else merge or dtype != "fp32":
        raise UserError("--merge and --dtype go with --format hf, and --int8 does not. Remove it.")
    from trainer.commands.export import export, export_as_text
    from trainer.commands.factory_runs import export_rows
    from trainer.inference.factory_run import find_factory_run
    from trainer.inference.settings import eval_settings

    if chosen == "hf":
        if not (trained := eval_settings(run, overrides or [], weights).trained.weights):
            raise UserError(f"{run} is an export itself. Name the run that it came from.")
        if trained.modality == "text":
            from trainer.export.hf_text import export_text_model

            found = export_text_model(trained, out.expanduser(), merge, dtype)
        else:
            from trainer.export.hf_images import export_image_model

            found = export_image_model(trained, out.expanduser(), dtype)
        return print(json.dumps(found) if as_json else printable(f"Wrote the {found['holds']} to {found['folder']}"))
    if own := find_factory_run(run, overrides or [], weights):
        return print(json.dumps(export_rows(own, chosen, int8, out.expanduser())))
    settings = eval_settings(run, overrides or [], weights)
    found = export(settings, chosen, int8 or settings.config.quantize.mode != "float", out.expanduser())
    print(json.dumps(found) if as_json else export_as_text(found))


def report(
    runs: Annotated[list[str], typer.Argument(metavar="RUN ...", help="Runs, or folders of runs such as a sweep's.")],
    out: Annotated[str | None, typer.Option(help="Default: report.html, in the folder if just one is named.")] = None,
) -> None:
    """Write one self-contained web page about a run, or one that compares several, and print its path.

    \b
    trainer report runs/flowers
    trainer report runs/a runs/b --out both.html
    trainer report runs
    """
    from trainer.commands.report import write_report

    print(write_report(runs, out))


def _is_setting(word: str) -> bool:
    return (is_override(word) and not _exists(word) and "://" not in word.partition("=")[0]) or word.endswith(
        (".yaml", ".yml")
    )


def _exists(word: str) -> bool:
    path = os.path.expanduser(word)  # noqa: PTH111
    return os.path.lexists(path) or any(glob.iglob(path, recursive=True))  # noqa: PTH207
