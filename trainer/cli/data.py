"""`trainer data` and `trainer cache`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from trainer.cli.options import AsJson, Layers
from trainer.config import load_config
from trainer.engine.objects import with_data
from trainer.engine.recipe import with_recipe
from trainer.errors import UserError


def check(layers: Layers = None, as_json: AsJson = False) -> None:
    """Read every sample, and print counts, sizes or lengths, unreadable files and duplicates."""
    config = with_data(with_recipe(layers or []))
    from trainer.commands.data_check import check_data, findings_as_text

    found = check_data(config)
    print(json.dumps(found) if as_json else findings_as_text(found))
    if found["problems"]:
        raise UserError("\n".join(found["problems"]))


def pack(layers: Layers = None) -> None:
    """Decode the images into the cache now, and print what it holds as JSON. A run would do it as it goes."""
    config = with_data(with_recipe(layers or []))
    from trainer.commands.data_pack import pack_data

    print(json.dumps(pack_data(config)))


def show(
    layers: Layers = None,
    out: Annotated[Path | None, typer.Option(help="The PNG file for images. Default: samples.png")] = None,
    count: Annotated[int | None, typer.Option(min=1, max=256, help="Default: 32 images, or 5 rows.")] = None,
    split: Annotated[Literal["train", "val", "test"], typer.Option(help="Only training augments.")] = "train",
) -> None:
    """Show samples as the model gets them: images as a picture, and text with its trained tokens marked."""
    config = with_data(with_recipe(layers or []))
    if config.data.modality == "text":
        if out:
            raise UserError("--out is for images, and rows of text are printed. Remove it.")
        from trainer.commands.text_show import rows_as_text

        return print(rows_as_text(config, split, count or 5))
    out = out or Path("samples.png")
    if out.suffix.lower() != ".png":
        raise UserError(f"--out is {out}, and the picture is a PNG. End the name in .png.")
    from trainer.commands.data_show import show_data

    show_data(config, split, count or 32, out)
    print(out)


def cache(
    layers: Layers = None,
    clear: Annotated[bool, typer.Option("--clear", help="First remove all that is not in use.")] = False,
    as_json: AsJson = False,
) -> None:
    """List what the cache holds: packs, shards and copies of data. It takes data.cache_dir."""
    from trainer.commands.cache import cache_as_text, describe_cache

    found = describe_cache(load_config(layers or []).data, clear)
    print(json.dumps(found) if as_json else cache_as_text(found))
