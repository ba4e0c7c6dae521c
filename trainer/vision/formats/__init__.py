"""From a location to its splits. Each format has a module, which loads its libraries only when it is used."""

import glob
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config import Config
from trainer.config.keys import did_you_mean
from trainer.errors import UserError
from trainer.storage import SCHEMES
from trainer.utils import first_line
from trainer.vision.formats import downloads, hugging_face
from trainer.vision.formats.exclusion import Exclusion, is_left_out
from trainer.vision.formats.naming import expanded
from trainer.vision.formats.reading import Reading
from trainer.vision.formats.recognise import open_files, open_path
from trainer.vision.formats.remote_copy import copy_from_store
from trainer.vision.kinds import as_kind
from trainer.vision.source import Source, Split, SplitOpeners
from trainer.vision.spellings import unify_spellings

_NAMES = (downloads.DIGITS, *downloads.NAMED_SETS)


def open_location(
    location: str, key: str, config: Config, known: Sequence[str] = (), indexes: Mapping[str, Any] | None = None
) -> SplitOpeners:
    """`key` is the setting that named it. `known` are the classes of training or of a model, where there are any.

    `indexes` are those of the shards that a run has streamed.
    """
    from trainer.vision.stream.listing import shards_to_stream
    from trainer.vision.stream.source import open_streams

    reading = Reading.of(config, tuple(known))
    with Exclusion(reading).applied() as exclusion:
        if listing := shards_to_stream(location, reading, config.run.retry_seconds):
            exclusion.warn_of_unused(location, key)
            return open_streams(listing, reading, indexes or {})
        with _explaining(location):
            is_digits = location == downloads.DIGITS and not Path(location).exists()
            found = downloads.open_digits() if is_digits else _open(location, key, reading, config.run.retry_seconds)

    def opened(split: Split) -> Source:
        with exclusion.applied():
            source = _opened(found[split], location, reading, not is_digits)
        if split == "train":
            exclusion.warn_of_unused(location, key)
        return source

    return {split: partial(opened, split) for split in found}


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or location}: {first_line(error)}. Check the path and its permissions."
        ) from None


def _open(location: str, key: str, settings: Reading, retry_seconds: float) -> SplitOpeners:
    path = Path(location).expanduser()
    if location.startswith(SCHEMES):
        return open_path(copy_from_store(location, settings, retry_seconds), settings)
    if "://" in location and not location.startswith(hugging_face.PREFIX):
        raise UserError(
            f"{key}={location}: a web server is read only as a stream of .tar or .parquet shards, and other "
            "URLs only with s3://, gs://, az:// or hf://. Download it, and give its path."
        )
    if path.exists():
        return open_path(path, settings)
    if location.lower() in downloads.NAMED_SETS:
        return downloads.open_named(location.lower(), settings)
    if shards := _matching(str(path)):
        kept = [shard for shard in shards if not is_left_out(str(shard), is_folder=False)]
        if not kept:
            raise UserError(f"data.exclude leaves out every file of {location}. Change the pattern.")
        return open_files(kept, None, settings)
    if hugging_face.may_be_on_the_hub(location):
        return hugging_face.open_hub(location, key, settings)
    backslashes = " Write the path with forward slashes." if "\\" in location else ""
    raise UserError(
        f"{key}={location} does not exist.{did_you_mean(location, _NAMES)}{backslashes} Give a folder, a file, a "
        f"URL, a Hugging Face set as owner/name, or one of {', '.join(_NAMES)}."
    )


def _matching(pattern: str) -> list[Path]:
    """The files of a pattern with stars, or with a range such as {000..127}, all of which must exist."""
    if (names := expanded(pattern)) != [pattern]:
        return list(map(Path, names))
    return [Path(name) for name in sorted(glob.glob(pattern)) if Path(name).is_file()]  # noqa: PTH207


def _opened(opener: Callable[[], Source], location: str, reading: Reading, in_class_order: bool) -> Source:
    """Class folders have no other order, so that one makes the same images the same run in any format."""
    with _explaining(location):
        source = opener()
    as_kind(source, reading.kind, location, reading.known)
    unify_spellings(source, reading, reading.known)
    if source.kind != "multiclass" or not in_class_order or (np.diff(source.labels) >= 0).all():
        return source
    return source.take(np.argsort(source.labels, kind="stable"))
