"""Sets as WebDataset tars and Parquet files. An image's pixels tell its number."""

import io
from pathlib import Path

import datasets
import numpy as np
import torch
from PIL import Image

from support.formats import open_images, write_tar
from trainer import load_config
from trainer.config.plan import make_plan
from trainer.vision.models.defaults import InputDefaults
from trainer.vision.module import prepare_images

SETTINGS = ["data.stream=true", "data.holdout=0", "data.mean=0", "data.std=1", "data.scale=255", "train.batch_size=8"]


def image_of(number, side=8):
    """A BMP, so that all have one size."""
    Image.fromarray(np.full((side, side, 3), (number % 256, number // 256, number % 3 * 100), np.uint8)).save(
        out := io.BytesIO(), "BMP"
    )
    return out.getvalue()


def write_shards(root, counts, kind="tar", label=lambda number: number % 3, image=image_of, name="train", start=0):
    Path(root).mkdir(parents=True, exist_ok=True)
    for shard, count in enumerate(counts):
        numbers, path = range(start, start := start + count), Path(root, f"{name}-{shard:03}.{kind}")
        if kind == "parquet":
            rows = {"image": [{"bytes": image(n), "path": None} for n in numbers], "label": list(map(label, numbers))}
            datasets.Dataset.from_dict(rows).to_parquet(path, batch_size=6)
        else:
            files = ((f"{n:05}.bmp", image(n), f"{n:05}.cls", str(label(n)).encode()) for n in numbers)
            write_tar(path, {name: content for one in files for name, content in (one[:2], one[2:])})
    return Path(root)


def streamed(source, *overrides):
    config = load_config(SETTINGS, {"data": {"source": str(source), "cache_dir": "cache"}}, *overrides)
    return config, prepare_images(config, open_images(config), torch.device("cpu"), 1, InputDefaults())


def numbers_in(batch):
    pixel = batch.inputs[:, :, 0, 0].round().long()
    return (pixel[:, 0] + 256 * pixel[:, 1]).tolist()


def batches(source, *overrides, rank=0, processes=1, start=0):
    """One process's micro-batches, each as its images' numbers and its labels."""
    config, data = streamed(source, *overrides)
    plan = make_plan(config, len(data.train), processes)
    for batch in data.train.batches(data.sampler.requests(plan, plan.local_micro_batches(rank, processes), start)):
        yield numbers_in(batch), batch.targets.tolist()
