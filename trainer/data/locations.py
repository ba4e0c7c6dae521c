"""From a location to its splits: a path, a pattern, a store's URL, a set on the hub, or a name."""

import glob
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.keys import did_you_mean
from trainer.data.formats import hugging_face
from trainer.data.formats.exclusion import is_left_out
from trainer.data.formats.naming import expanded
from trainer.data.labels.kinds import as_kind
from trainer.data.labels.spellings import unify_spellings
from trainer.data.reading import Reading
from trainer.data.records import Records, SplitOpeners
from trainer.data.remote_copy import copy_from_store
from trainer.data.stream.listing import shards_to_stream
from trainer.data.stream.records import open_streams
from trainer.errors import UserError
from trainer.storage import SCHEMES
from trainer.utils import first_line, log


def open_location(location: str, key: str, reading: Reading, indexes: Mapping[str, Any] | None = None) -> SplitOpeners:
    """`key` is the setting that named it, and `indexes` are those of the shards that a run has streamed."""
    with reading.exclusion.applied():
        if reading.formats.can_stream and (listing := shards_to_stream(location, reading)):
            return open_streams(listing, reading, indexes or {})
        with _explaining(location):
            found = _open(location, key, reading)
    return {split: partial(_opened, opener, location, reading) for split, opener in found.items()}


def open_mix(reading: Reading) -> SplitOpeners:
    """Opens the sources of `data.mix` as one training split."""
    parts = []
    for location in reading.mix or ():
        with reading.exclusion.applied(), _explaining(location):
            found = _open(location, "data.mix", reading)
            if "train" not in found:
                raise UserError(f"{location} in data.mix has no training split. Name the file that should train.")
            parts.append(found.pop("train")())
        if found:
            log.info(f"Only the training split of {location} is mixed in. To validate on another, set data.val.")
    return {"train": partial(_opened, partial(reading.formats.mixed, parts, reading), str(reading.origin), reading)}


@contextmanager
def _explaining(location: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename or location}: {first_line(error)}. Check the path and its permissions."
        ) from None


def _open(location: str, key: str, reading: Reading) -> SplitOpeners:
    path, formats = Path(location).expanduser(), reading.formats
    if location.startswith(SCHEMES):
        return formats.open_path(copy_from_store(location, reading), reading)
    if "://" in location and not location.startswith(hugging_face.PREFIX):
        if not formats.can_stream:
            raise UserError(
                f"{key}={location}: a URL begins with s3://, gs://, az:// or hf://. Download it, and give its path."
            )
        raise UserError(
            f"{key}={location}: a web server is read only as a stream of .tar or .parquet shards, and other "
            "URLs only with s3://, gs://, az:// or hf://. Download it, and give its path."
        )
    if path.exists():
        return formats.open_path(path, reading)
    if location.lower() in formats.set_names:
        return formats.open_named(location.lower(), reading)
    if shards := _matching(str(path)):
        if not (kept := [shard for shard in shards if not is_left_out(str(shard), is_folder=False)]):
            raise UserError(f"data.exclude leaves out every file of {location}. Change the pattern.")
        return formats.open_files(kept, reading)
    if hugging_face.may_be_on_the_hub(location):
        return hugging_face.open_hub(location, key, reading)
    backslashes = " Write the path with forward slashes." if "\\" in location else ""
    named = f", or one of {', '.join(formats.set_names)}" if formats.set_names else ""
    raise UserError(
        f"{key}={location} does not exist.{did_you_mean(location, formats.set_names)}{backslashes} Give a folder, a "
        f"file, a URL, a Hugging Face set as owner/name{named}."
    )


def _matching(pattern: str) -> list[Path]:
    """Returns the files of a pattern with stars, or with a range such as {000..127}, all of which must exist."""
    if (names := expanded(pattern)) != [pattern]:
        return list(map(Path, names))
    return [Path(name) for name in sorted(glob.glob(pattern)) if Path(name).is_file()]  # noqa: PTH207


def _opened(opener: Callable[[], Records], location: str, reading: Reading) -> Records:
    """Sorts by class. Class folders have no other order, and so the same samples give the same run in any format."""
    with reading.exclusion.applied(), _explaining(location):
        records = opener()
    as_kind(records, reading.kind, location, reading.known)
    unify_spellings(records, reading, reading.known)
    if records.kind != "multiclass" or records.keeps_order or (np.diff(records.labels) >= 0).all():
        return records
    return records.take(np.argsort(records.labels, kind="stable"))
