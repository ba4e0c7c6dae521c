"""Finding the files that a table means: by their path, by the end of it, or by an id without folder or extension."""

import os
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from pathlib import Path

from trainer.data.records import Split
from trainer.errors import UserError
from trainer.utils import some_of
from trainer.utils.text import folded
from trainer.vision.formats.folder_roles import is_of_masks, split_of_folder
from trainer.vision.formats.listing import IMAGE_EXTENSIONS, images_in

_SAMPLED = 200
# A spreadsheet drops a number's leading zeros, and pandas may add a point.
_NUMBER = re.compile(r"0*(\d+)(\.0)?", re.ASCII)


class ImageIndex:
    """The images below a folder, which is listed only once something is looked up."""

    def __init__(self, root: Path) -> None:
        self.root, self._prefix = root, os.path.join(root, "")  # noqa: PTH118
        self._by_ending: dict[int, dict[str, str | list[str]]] = {}
        self._splits: dict[str, Split | None] = {}

    @cached_property
    def paths(self) -> list[str]:
        return list(images_in(str(self.root), quickly=True))

    def find(self, parts: Sequence[str]) -> list[str]:
        """Returns the images whose paths end so, in any letter case and with any extension."""
        if (depth := len(parts)) not in self._by_ending:
            index: dict[str, str | list[str]] = {}
            for path in self.paths if depth else ():
                earlier = index.setdefault(key := _key(path.rsplit("/", depth)[-depth:]), path)
                if isinstance(earlier, list):
                    earlier.append(path)
                elif earlier is not path:
                    index[key] = [earlier, path]
            self._by_ending[depth] = index
        found = self._by_ending[depth].get(_key(parts), []) if depth else []
        return [found] if isinstance(found, str) else found

    def has(self, written: str) -> bool:
        return bool(self.find(_parts(written)[-1:]))

    def split_of(self, path: str) -> Split | None:
        """Returns the split of the first folder that is named for one."""
        if (folder := path.removeprefix(self._prefix).rpartition("/")[0]) not in self._splits:
            self._splits[folder] = next(filter(None, map(split_of_folder, folder.split("/"))), None)
        return self._splits[folder]


def _parts(written: str) -> list[str]:
    return [part for part in written.replace("\\", "/").split("/") if part not in ("", ".")]


def _key(parts: Sequence[str]) -> str:
    folder, slash, name = folded("/".join(parts)).rpartition("/")
    stem = name.rpartition(".")[0] if name.endswith(IMAGE_EXTENSIONS) else name
    return folder + slash + (number[1] if (number := _NUMBER.fullmatch(stem)) else stem)


def as_written(written: Sequence[str], folder: Path) -> list[str] | None:
    """Returns the paths from this folder on, if most of the files are there."""
    locate = partial(_located, os.path.join(folder, ""), cache(_names_in))  # noqa: PTH118
    sample = _some_of(written)
    return list(map(locate, written)) if 2 * sum(map(os.path.isfile, map(locate, sample))) >= len(sample) else None


def looked_up(written: Sequence[str], index: ImageIndex, split: Split, table: Path) -> list[str] | None:
    """Returns the paths if most are found. The others get a path that does not exist, and count as unreadable.

    All paths lose the same number of leading folders, so that a missing cats/1.jpg never becomes dogs/1.jpg.
    """
    sample = list(map(_parts, _some_of(written)))
    for skipped in range(max(map(len, sample))):
        if 2 * sum(bool(index.find(parts[skipped:])) for parts in sample) >= len(sample):
            break
    else:
        return None
    found = [index.find(_parts(name)[skipped:]) for name in written]
    # Where the splits number their images alike, an id means the image of its own split alone.
    reused = any(
        len(paths) > 1 and len(set(map(index.split_of, paths[:1000]))) > 1
        for paths in found[:: len(found) // 100_000 + 1]
    )
    located = []
    for name, paths in zip(written, found, strict=True):
        if reused or len(paths) > 1:
            paths = _narrowed(paths, name, index, split, reused)
        if len(paths) > 1:
            raise UserError(
                f"{table} names {name}, which may be {some_of(sorted(paths), 3)}. Set data.image_dir to the folder "
                "that is meant, or give the path in the table."
            )
        located.append(paths[0] if paths else f"{table.parent}/{name}")
    return located


def _narrowed(paths: list[str], written: str, index: ImageIndex, split: Split, reused: bool) -> list[str]:
    name = _parts(written)[-1] if paths else ""
    paths = [path for path in paths if index.split_of(path) in (split, None)] if reused else paths
    preferences: tuple[Callable[[str], bool], ...] = (
        lambda path: index.split_of(path) == split,
        lambda path: not is_of_masks(os.path.relpath(path, index.root).rpartition("/")[0]),
        lambda path: name in (own := path.rpartition("/")[2], own.rpartition(".")[0]),
    )
    for prefers in preferences:
        paths = (list(filter(prefers, paths)) or paths) if len(paths) > 1 else paths
    return paths


def _some_of(written: Sequence[str]) -> Sequence[str]:
    return written[:: len(written) // _SAMPLED + 1]


def _located(folder: str, names_in: Callable[[str], dict[str, str | None]], written: str) -> str:
    """Windows and macOS take a name in any letter case and either form of its accents, so tables come that way."""
    path = written if written.startswith("/") else folder + written
    if os.path.lexists(path):
        return path
    found = "/" if written.startswith("/") else folder
    for part in filter(None, written.split("/")):
        actual = part if os.path.lexists(found + part) else names_in(found).get(folded(part))
        if actual is None:
            return path
        found += actual + "/"
    return found.rstrip("/")


def _names_in(folder: str) -> dict[str, str | None]:
    """Maps folded names to real ones, and a spelling that fits several files to None."""
    names: dict[str, str | None] = {}
    try:
        for name in os.listdir(folder or "."):  # noqa: PTH208
            names[folded(name)] = None if folded(name) in names else name
    except OSError:
        pass
    return names
