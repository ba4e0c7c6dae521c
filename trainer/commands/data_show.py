"""`trainer data show`: the first samples of a run, as its model would get them."""

import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, UnidentifiedImageError

from trainer.checkpoint.sources import read_weights
from trainer.config import Config, updated
from trainer.data import Request
from trainer.data.records import Split, evenly_spaced
from trainer.data.splits.holdout import SplitRecord
from trainer.data.splits.opening import open_splits
from trainer.data.targets import label_text
from trainer.errors import UserError
from trainer.utils import log, printable, usable_cores, writing_output
from trainer.utils.extras import require
from trainer.vision.formats.images import ImageFormats, check_images
from trainer.vision.models import input_defaults
from trainer.vision.module import prepare_images
from trainer.vision.preprocessing import settings_from_weights

_COLUMNS, _CELL_INCHES, _DOTS_AN_INCH, _CAPTION_LETTERS = 8, 1.6, 100, 22
_SHOWN_DEVIATIONS = 3  # of float data, which has no black and white of its own


def show_data(config: Config, split: Split, count: int, out: Path) -> None:
    require("`trainer data show`", "matplotlib")
    check_images(config, "show")
    weights = read_weights(config.model.weights, config.run.retry_seconds) if config.model.weights else None
    recorded, earlier = (weights.preprocessing, weights.split) if weights else (None, None)
    config = updated(config, settings_from_weights(config, recorded)) if recorded else config
    splits = open_splits(config, ImageFormats(config, recorded), SplitRecord(**earlier) if earlier else None)
    wanted = input_defaults(config.model)
    data = prepare_images(config, splits, torch.device("cpu"), usable_cores(), wanted, keep_in_memory=False)
    loader = {"train": data.train, "val": data.val, "test": data.test}[split]
    if loader is None:
        raise UserError(f"There is no {split} split. Show another, or set data.{split}.")
    count = min(count, len(loader))
    uses = np.asarray(data.sampler.epoch_order(0))[:count] if split == "train" else evenly_spaced(len(loader), count)
    request = Request(0, uses % len(loader), uses)
    with closing(loader.batches([request], prefetch=False)) as batches:
        inputs, targets = next(batches)

    assert data.preprocessing and data.classes
    images = inputs.permute(0, 2, 3, 1).numpy()
    if splits.train.dtype == np.uint8:
        images = (images * data.preprocessing["std"] + data.preprocessing["mean"]) / config.data.scale
        images = images[..., ::-1] if config.data.channel_order == "bgr" else images
    else:
        images = images / (2 * _SHOWN_DEVIATIONS) + 0.5
    if (channels := images.shape[3]) not in (1, 3):
        images = images[..., : 3 if channels > 3 else 1]
        log.info(f"The picture shows the first {images.shape[3]} of the {channels} channels.")
    captions = [_caption(target, data.classes, splits.train.kind) for target in targets.tolist()]
    write_grid(images, captions, out)
    log.info(f"{count} {split} samples; {data.description}")


def _caption(target: int | list[float], classes: list[str], kind: str) -> str:
    if isinstance(target, int):
        return classes[target]
    if kind == "regression" or (kind == "multilabel" and set(target) <= {0, 1}):
        return label_text(np.array(target, float if kind == "regression" else int), classes)
    shares = sorted(zip(target, classes, strict=True), reverse=True)
    return " + ".join(f"{share:.0%} {name}" for share, name in shares if share >= 0.005)


def write_grid(images: np.ndarray, captions: Sequence[str], path: Path) -> None:
    """`images` is count x height x width x 1 or 3, from 0 to 1."""
    from matplotlib.figure import Figure

    columns = min(_COLUMNS, len(images))
    rows = math.ceil(len(images) / columns)
    figure = Figure((columns * _CELL_INCHES, rows * (_CELL_INCHES + 0.3)), dpi=_DOTS_AN_INCH, layout="constrained")
    for number, (image, caption) in enumerate(zip(images, captions, strict=True), 1):
        axes = figure.add_subplot(rows, columns, number)
        axes.imshow(np.broadcast_to(np.round(255 * image.clip(0, 1)).astype(np.uint8), (*image.shape[:2], 3)))
        lines = textwrap.wrap(printable(caption), _CAPTION_LETTERS, max_lines=2, placeholder="...")
        axes.set_title("\n".join(lines), fontsize=9, parse_math=False)
        axes.set_axis_off()
    with writing_output(path, _is_a_grid), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # it is drawn as a box
        figure.savefig(path, format="png")


def _is_a_grid(path: Path) -> bool:
    """Knows a grid by its maker and its size, which the grids of every release have."""
    with suppress(UnidentifiedImageError, Image.DecompressionBombError), Image.open(path) as image:
        cells = image.width / (_CELL_INCHES * _DOTS_AN_INCH), image.height / ((_CELL_INCHES + 0.3) * _DOTS_AN_INCH)
        whole = all(abs(count - round(count)) < 0.01 for count in cells) and cells[0] < _COLUMNS + 0.5
        return (
            whole and (round(cells[0]) == _COLUMNS or cells[1] < 1.5) and "Matplotlib" in image.info.get("Software", "")
        )
    return False
