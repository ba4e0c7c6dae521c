"""What a listing leaves out: the files that `data.exclude` names, and the cache, if it lies within the source."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePosixPath

from trainer.config.schema import DataConfig
from trainer.storage.cache import cache_folder, is_cache

# Every look at a folder must leave out the same, and those looks are spread over all the formats.
_settings: ContextVar[tuple[tuple[str, ...], str]] = ContextVar("exclusion", default=((), ""))


@contextmanager
def excluding(config: DataConfig) -> Iterator[None]:
    given = (config.exclude,) if isinstance(config.exclude, str) else config.exclude
    patterns = (one.lower().replace("\\", "/").strip().removeprefix("**/").removesuffix("/**") for one in given)
    token = _settings.set((tuple(one for one in patterns if PurePosixPath(one).parts), str(cache_folder(config))))
    try:
        yield
    finally:
        _settings.reset(token)


def is_left_out(path: str, is_folder: bool) -> bool:
    """A pattern matches the end of a path, in any letter case."""
    patterns, cache = _settings.get()
    if patterns and any(map(PurePosixPath(path.lower()).match, patterns)):
        return True
    return is_folder and is_cache(path, cache)


def is_left_out_below(path: str, root: str) -> bool:
    """For a file that no listing has reached: it is left out with any folder between the root and it."""
    if not _settings.get()[0]:
        return False
    own = PurePosixPath(path)
    inner = (parent for parent in own.parents if PurePosixPath(root) in parent.parents)
    return any(is_left_out(str(one), is_folder=False) for one in (own, *inner))
