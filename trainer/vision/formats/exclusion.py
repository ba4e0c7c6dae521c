"""What a listing leaves out: the files that `data.exclude` names, and the cache, if it lies within the source."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePosixPath

from trainer.config.schema import DataConfig
from trainer.storage.cache import cache_folder, is_cache
from trainer.utils import log


class Exclusion:
    def __init__(self, config: DataConfig) -> None:
        given = (config.exclude,) if isinstance(config.exclude, str) else config.exclude
        plain = {one: one.lower().replace("\\", "/").strip().removeprefix("**/").removesuffix("/**") for one in given}
        self.patterns = {one: pattern for one, pattern in plain.items() if PurePosixPath(pattern).parts}
        self.cache, self._unused = str(cache_folder(config)), dict.fromkeys(given)

    @contextmanager
    def applied(self) -> Iterator["Exclusion"]:
        token = _applied.set(self)
        try:
            yield self
        finally:
            _applied.reset(token)

    def matches(self, path: str) -> bool:
        """A pattern matches the end of a path, in any letter case."""
        found = [one for one, pattern in self.patterns.items() if PurePosixPath(path.lower()).match(pattern)]
        for one in found:
            self._unused.pop(one, None)
        return bool(found)

    def warn_of_unused(self, where: str, key: str) -> None:
        """`key` is the setting that named the data. A pattern is meant for `data.source` at least."""
        for pattern in self._unused if key == "data.source" else ():
            log.warning(f"data.exclude has {pattern}, which matches nothing in the training data of {where}.")


# Every look at a folder must leave out the same, and those looks are spread over all the formats.
_applied: ContextVar[Exclusion | None] = ContextVar("exclusion", default=None)


def is_left_out(path: str, is_folder: bool) -> bool:
    if (exclusion := _applied.get()) and exclusion.patterns and exclusion.matches(path):
        return True
    return is_folder and is_cache(path, exclusion.cache if exclusion else "")


def is_left_out_below(path: str, root: str) -> bool:
    """For a file that no listing has reached: it is left out with any folder between the root and it."""
    if not ((exclusion := _applied.get()) and exclusion.patterns):
        return False
    own = PurePosixPath(path)
    inner = (parent for parent in own.parents if PurePosixPath(root) in parent.parents)
    return any(exclusion.matches(str(one)) for one in (own, *inner))
