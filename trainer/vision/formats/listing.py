"""Finding the image files in folders."""

import glob
import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from trainer.data.formats.exclusion import is_left_out
from trainer.data.formats.naming import is_clutter
from trainer.errors import UserError
from trainer.utils.text import composed
from trainer.vision.decoding.decode import SIGNATURE

# A file with one of these that cannot be decoded is reported, and not passed over.
IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif", ".jxl"),
)
# A search for the folders that hold images opens none of these: a set may have a million annotations.
_TEXT_EXTENSIONS = (".xml", ".txt", ".json", ".jsonl", ".csv", ".tsv", ".md")
_MANY, _MOST_FOLDERS = 1000, 30


def _scan(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            yield from (one for one in entries if not (is_clutter(one.name) or is_left_out(one.path, _is_folder(one))))
    except OSError as error:
        raise UserError(f"Cannot list {folder}: {error.strerror}.") from None


def _by_name(entry: os.DirEntry[str]) -> tuple[str, str]:
    return composed(entry.name), entry.name


def entries_in(folder: str | Path) -> list[os.DirEntry[str]]:
    return sorted(_scan(folder), key=_by_name)


def folders_in(folder: str | Path) -> list[os.DirEntry[str]]:
    return sorted(filter(_is_folder, _scan(folder)), key=_by_name)


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link to itself
        return False


def is_image(entry: os.DirEntry[str] | Path) -> bool:
    try:
        if entry.name.lower().endswith(IMAGE_EXTENSIONS):
            return entry.is_file() or (entry.is_symlink() and not os.path.exists(entry))  # noqa: PTH110
        if not entry.is_file():
            return False
        with open(entry, "rb", buffering=0) as file:  # noqa: PTH123
            return SIGNATURE.match(file.read(16)) is not None
    except OSError:
        return entry.name.lower().endswith(IMAGE_EXTENSIONS)


def images_in(folder: str, parents: tuple[Path, ...] = (), quickly: bool = False) -> Iterator[str]:
    """`quickly` gives them in any order."""
    real = Path(folder).resolve()
    # A link back to this folder or to one above it would list images twice, or under other classes.
    if any(parent.is_relative_to(real) for parent in parents):
        return
    for entry in _scan(folder) if quickly else entries_in(folder):
        if not (quickly and entry.name.endswith(_TEXT_EXTENSIONS)) and is_image(entry):
            yield entry.path
        elif _is_folder(entry):
            yield from images_in(entry.path, (*parents, real), quickly)


def holds_many(folder: Path) -> bool:
    """More entries than a folder of splits or parts has. Listing those of a class again would hold up the start."""
    return next(islice(_scan(folder), _MANY, None), None) is not None


def files_below(folder: str | Path, depth: int) -> Iterator[Path]:
    """Yields the files that are no images, from the first entries of each folder, so that it is quick in any set."""
    level = [folder]
    for _ in range(depth + 1):
        found = sorted((entry for one in level[:_MOST_FOLDERS] for entry in islice(_scan(one), _MANY)), key=os.fspath)
        level = [entry.path for entry in found if _is_folder(entry)]
        yield from (Path(one) for one in found if not (one.name.lower().endswith(IMAGE_EXTENSIONS) or _is_folder(one)))


def has_images(folder: Path) -> bool:
    return any(images_in(str(folder), quickly=True))


def image_folders(parent: Path, most: int | None = None) -> list[Path]:
    """Returns the folders directly in it that have an image at any depth."""
    return list(islice(filter(has_images, (Path(folder.path) for folder in folders_in(parent))), most))


def find_images(given: str | os.PathLike[str]) -> Iterator[str]:
    """Yields the images of a path, folder or pattern. What matches nothing is passed on, for the decoder to name."""
    path = os.path.expanduser(given)  # noqa: PTH111 (Path would rewrite the user's spelling)
    is_pattern = glob.has_magic(path) and not os.path.lexists(path)
    matches = sorted(glob.glob(path, recursive=True)) if is_pattern else []  # noqa: PTH207
    for match in matches or [path]:
        if not Path(match).is_dir():
            if not matches or is_image(Path(match)):
                yield match
        elif not (matches and "**" in path):  # which lists the files below as well
            yield from images_in(match)
