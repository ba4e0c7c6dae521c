"""What a listing leaves out: the files that `data.exclude` names, and the cache, if it lies within the source."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import PurePosixPath

from trainer.config.data import DataConfig
from trainer.storage.cache import cache_folder, is_cache


class Exclusion:
    def __init__(self, config: DataConfig) -> None:
        given = (config.exclude,) if isinstance(config.exclude, str) else config.exclude
        plain = {one: one.lower().replace("\\", "/").strip().removeprefix("**/").removesuffix("/**") for one in given}
        self.patterns = {one: pattern for one, pattern in plain.items() if PurePosixPath(pattern).parts}
        self.cache, self.unused = str(cache_folder(config)), dict.fromkeys(given)

    @contextmanager
    def applied(self) -> Iterator[None]:
        token = _applied.set(self)
        try:
            yield
        finally:
            _applied.reset(token)

    def matches(self, path: str) -> bool:
        """A pattern matches the end of a path, in any letter case."""
        found = [one for one, pattern in self.patterns.items() if PurePosixPath(path.lower()).match(pattern)]
        for one in found:
            self.unused.pop(one, None)
        return bool(found)


# Every look at a folder must leave out the same, and those looks are spread over all the formats.
_applied: ContextVar[Exclusion | None] = ContextVar("exclusion", default=None)


def is_left_out(path: str, is_folder: bool) -> bool:
    if (exclusion := _applied.get()) and exclusion.patterns and exclusion.matches(path):
        return True
    return is_folder and is_cache(path, exclusion.cache if exclusion else "")


def is_left_out_below(path: str, root: str) -> bool:
    """Tells of a file that no listing has reached whether it, or a folder between the root and it, is left out."""
    if not ((exclusion := _applied.get()) and exclusion.patterns):
        return False
    own = PurePosixPath(path)
    inner = (parent for parent in own.parents if PurePosixPath(root) in parent.parents)
    return any(exclusion.matches(str(one)) for one in (own, *inner))
