"""Sets that Hugging Face's `datasets` loads: from the hub, Parquet, `save_to_disk` folders and WebDataset tars."""

import glob
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from trainer.data.formats.limits import check_expansion
from trainer.data.formats.naming import SPLIT_NAMES, files_by_split, title_of
from trainer.data.formats.tars import check_whole
from trainer.data.reading import Reading
from trainer.data.records import Records, SplitOpeners
from trainer.errors import TrainerError, UserError
from trainer.storage.cache import entry_folder, locked_cache
from trainer.utils import first_line, log, some_of
from trainer.utils.extras import require

PREFIX = "hf://"


def may_be_on_the_hub(location: str) -> bool:
    """A location that begins with a folder of this machine is a mistyped path, and no name on the hub."""
    is_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", location, re.ASCII) and not Path(location).parent.exists()
    return location.startswith(PREFIX) or bool(is_name)


def name_and_revision(location: str) -> tuple[str, str | None]:
    name, _, revision = location.removeprefix(PREFIX).removeprefix("datasets/").partition("@")
    return name, revision or None


def is_saved(folder: Path) -> bool:
    return (folder / "dataset_dict.json").is_file() or all(
        (folder / name).is_file() for name in ("state.json", "dataset_info.json")
    )


def open_hub(location: str, key: str, config: Reading) -> SplitOpeners:
    name, revision = name_and_revision(location)
    problem = f"{key}={location} does not exist here, and Hugging Face cannot give it"
    with _datasets(problem, "Check the name, data.subset, the network and HF_TOKEN.", local=False) as datasets:
        loaded = datasets.load_dataset(name, config.subset, revision=revision, cache_dir=_own_cache(name, config))
    return _by_split(loaded, location, Path(), config)


def open_saved(folder: Path, config: Reading) -> SplitOpeners:
    with _datasets(f"{folder} is cut short or damaged", "Save it again.") as datasets:
        loaded = datasets.load_from_disk(str(folder.absolute()), keep_in_memory=False)
    return _by_split(loaded if isinstance(loaded, dict) else {"train": loaded}, str(folder), folder, config)


def open_parquet(files: Sequence[Path], root: Path | None, config: Reading) -> SplitOpeners:
    by_split = files_by_split(files, root)
    return {split: partial(open_split, "parquet", shards, config) for split, shards in by_split.items()}


def open_split(builder: str, shards: list[Path], config: Reading) -> Records:
    where = title_of(shards)
    advice = "Fetch it again. An archive of class folders must be unpacked first."
    folder = entry_folder(config, "arrow", f"{shards[0].resolve()} {len(shards)}")
    with locked_cache(folder), _datasets(f"{where} cannot be read as {builder}", advice) as datasets:
        for shard in shards:
            (check_parquet if builder == "parquet" else check_whole)(shard)

        def load(own: Iterable[Path]) -> Any:
            # The library keeps its Arrow copy until a file's time of change moves.
            patterns = [glob.escape(str(shard.absolute())) for shard in own]
            return datasets.load_dataset(builder, data_files=patterns, split="train", cache_dir=str(folder))

        # It would give every shard the first one's list of classes.
        is_one = builder != "parquet" or config.has_plain_archives
        parts = [load(shards)] if is_one else [load(own) for _, own in groupby(shards, class_lists)]
        from trainer.data.formats.arrow_columns import with_one_class_list

        dataset = parts[0] if len(parts) == 1 else with_one_class_list(parts)
    return config.formats.from_dataset(dataset, where, shards[0].parent, config)


def class_lists(path: Path) -> dict[str, list[str]]:
    from pyarrow import parquet

    check_parquet(path)
    return declared_classes(parquet.read_schema(path))


def declared_classes(schema: Any) -> dict[str, list[str]]:
    """Returns the names of each column's classes, where `datasets` has noted them in a Parquet file's schema."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    items = {name: one[0] if isinstance(one, list) else one.get("feature", one) for name, one in features.items()}
    return {name: one["names"] for name, one in items.items() if one.get("_type") == "ClassLabel"}


def check_parquet(path: Path) -> None:
    from pyarrow import parquet

    try:
        metadata = parquet.read_metadata(path)
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Fetch it again.") from None
    check_expansion(path, sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups)))


def _own_cache(name: str, config: Reading) -> str | None:
    """Unless a cache is named, the hub's sets go where the user's other programs find them."""
    if not config.cache_dir:
        return None
    with locked_cache(folder := entry_folder(config, "arrow", PREFIX + name)):
        return str(folder)


def _by_split(loaded: dict[str, Any], where: str, folder: Path, config: Reading) -> SplitOpeners:
    by_name = {str(name).lower(): name for name in loaded}
    chosen = {split: by_name[name] for name, split in reversed(SPLIT_NAMES.items()) if name in by_name}
    if len(loaded) == 1:
        chosen = {"train": next(iter(loaded))}
    if "train" not in chosen:
        raise UserError(f"{where} has the splits {some_of(loaded)}, and none is for training. Save one as `train`.")
    if unused := [name for name in loaded if name not in chosen.values()]:
        log.warning(f"These splits of {where} are left out: {some_of(unused)}.")
    return {
        split: partial(config.formats.from_dataset, loaded[name], f"{where}:{name}", folder, config)
        for split, name in chosen.items()
    }


@contextmanager
def _datasets(problem: str, advice: str, local: bool = True) -> Iterator[Any]:
    require("Reading Parquet, tar shards or a Hugging Face set", "datasets")
    import datasets

    counts, quiet = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, datasets.are_progress_bars_disabled()
    # The library would report even the loading of a local file to its makers.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts and not local
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    try:
        yield datasets
    except (TrainerError, MemoryError):
        raise
    except Exception as error:  # the hub's client, Arrow and tarfile each have their own
        wrapped = isinstance(error, datasets.exceptions.DatasetGenerationError) and error.__cause__
        cause = " ".join(str(wrapped or error).split())[:400].rstrip(".") or first_line(error)
        raise UserError(f"{problem}: {cause}. {advice}") from None
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
        if not quiet:
            datasets.enable_progress_bars()
