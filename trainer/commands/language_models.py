"""`trainer eval` and `trainer predict` for a model that writes text."""

import json
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch

from trainer.data.records import Split
from trainer.distributed.device import choose_device
from trainer.distributed.launch.placement import Placement, placement
from trainer.distributed.nodes import on_each_node
from trainer.distributed.world import World
from trainer.engine.evaluate import evaluate
from trainer.errors import UserError
from trainer.inference.generator import Generation, Generator
from trainer.inference.settings import EvalSettings
from trainer.inference.sources import split_to_score
from trainer.models.calling import autocast
from trainer.models.placeholders import load_all
from trainer.tasks.answer_table import as_cell, write_rows
from trainer.text.formats import TextFormats
from trainer.text.inputs import is_a_file
from trainer.text.preprocessing import TextPreprocessing
from trainer.text.scoring import Shortcuts
from trainer.text.shortcuts import proven_shortcuts
from trainer.text.tasks import token_task
from trainer.text.trained import first_model, trained_model, with_trained
from trainer.utils import ProgressLog, log, printable

_BATCH_SIZE = 4


def evaluate_language_model(settings: EvalSettings, split: Split, world: World) -> dict[str, Any]:
    """With task.kind=language_model, a run of DPO is scored on tokens. Every process must call this."""
    config, weights = settings.config, settings.trained.weights
    assert weights
    recorded = TextPreprocessing.of(weights.preprocessing, weights.origin)
    if config.task.kind not in ("auto", "language_model", recorded.kind) or config.quantize.mode != "float":
        raise UserError(f"{weights.origin} is scored as {recorded.kind}. Remove task.kind and quantize.mode.")
    recorded = recorded if config.task.kind == "auto" else recorded.model_copy(update={"kind": config.task.kind})
    formats = TextFormats(recorded.kind, lambda: (recorded.encoder, recorded.piece_tokens))
    source = on_each_node(world, lambda: split_to_score(settings, split, formats))
    # For preferences, the task takes its reference from the model as it is given.
    model = (first_model if recorded.kind == "preference" else trained_model)(weights, recorded, world.device)
    task = token_task(
        recorded, model, proven_shortcuts(model, draws=False)[0] if config.text.shortcuts else Shortcuts()
    )
    with_trained(model, weights)
    precision, progress = settings.precision_on(world.device, config.backend.precision), ProgressLog("scoring batches")
    log.info(f"Scoring {weights.origin} on {len(source):,} rows; {world.device.type}, {precision}")
    load_all(task.model, world.device).to(world.device).eval()

    def forward(inputs: dict[str, torch.Tensor]) -> Any:
        progress.advance(world.processes)
        with torch.no_grad(), autocast(world.device, precision):
            return task.model(**inputs)

    size = _BATCH_SIZE if config.eval.batch_size == "auto" else config.eval.batch_size
    scores = evaluate(forward, recorded.loader(source, 0, world.device), task, world, size, config.seed)
    return {f"{split}_{name}": value if math.isfinite(value) else None for name, value in scores.items()}


def print_generations(settings: EvalSettings, words: Sequence[str], output: str | None, **options: Any) -> None:
    """By default one typed prompt's answer is printed as it is, and others as CSV. `options` are those of `stream`."""
    config, weights = settings.config, settings.trained.weights
    assert weights
    if not words:
        raise UserError("There is no prompt. Give one in quotes, or name a file of them.")
    if config.backend.processes not in ("auto", 1) or placement().processes > 1:
        raise UserError("predict runs in one process. Remove backend.processes.")
    precision = "fp32" if config.backend.precision == "auto" else config.backend.precision
    generator = Generator.of(weights, choose_device(config.backend, Placement()))
    answers = _counting_cuts(replace(generator, precision=precision, reading=config.data).stream(words, **options))
    if (first := next(answers, None)) is None:
        raise UserError(f"There are no prompts in {', '.join(words)}. Check the file.")
    each = chain([first], answers)
    if output == "json":
        for number, one in enumerate(each):
            print("[,"[number > 0], json.dumps(vars(one)), sep="\n", end="", flush=True)
        print("\n]")
    elif output is None and len(words) == 1 and not is_a_file(words[0]):
        print(*(printable(one.text) if sys.stdout.isatty() else one.text for one in list(each)))
    else:
        write_rows(chain([["prompt", "text"]], ([as_cell(one.prompt), as_cell(one.text)] for one in each)), sys.stdout)


def _counting_cuts(answers: Iterator[Generation]) -> Iterator[Generation]:
    cut = 0
    for one in answers:
        cut += one.is_cut
        yield one
    if cut:
        log.info(f"{cut:,} of the answers reached the limit of tokens. For longer ones, raise --max-new-tokens.")
