"""Labels of validation images that name training's classes in another way, as ImageNet's files do."""

import re
from pathlib import Path

from trainer.data.reading import Reading
from trainer.errors import UserError
from trainer.utils import first_line
from trainer.utils.text import decode_text


class ClassOrderError(UserError):
    """A list is known to hold the labels as numbers, and not which class each stands for."""


def as_known(cells: list[str], config: Reading, origin: Path, may_count: bool) -> list[str] | None:
    """Returns the classes that the cells mean, or None. `may_count` lets a number be a class's place in a list."""
    names, distinct = set(known := config.known), set(cells)
    are_numbers = all(re.fullmatch(r"[0-9]{1,9}", cell) for cell in distinct)
    if are_numbers and re.search(r"ilsvrc.*ground.?truth", origin.name, re.IGNORECASE):
        ids = _devkit_ids(origin)
        return [ids.get(int(cell), cell) for cell in cells]
    if distinct <= names:
        return cells
    if {cell.partition(" ")[0] for cell in distinct} <= names:  # a class, and then its boxes
        return [cell.partition(" ")[0] for cell in cells]
    if not (are_numbers and may_count) or all(map(str.isdigit, known)):
        return None
    numbers, order = set(map(int, distinct)), config.numbered_classes
    if order is None and numbers != set(range(len(known))):
        return None
    if order is None and config.checks:
        raise ClassOrderError(
            f"{origin} has the labels 0 to {max(numbers)}, and nothing says which class each is. If they count the "
            f"sorted names from {known[0]} on, as Caffe's lists do, set data.numbered_classes=sorted. Otherwise set it "
            "to the names in their order."
        )
    listed = order if isinstance(order, tuple) else known
    if max(numbers) >= len(listed):
        raise ClassOrderError(
            f"{origin} has the label {max(numbers)}, and data.numbered_classes stands for {len(listed)} classes, "
            "counted from 0. Correct either."
        )
    return [listed[int(cell)] for cell in cells]


def _devkit_ids(origin: Path) -> dict[int, str]:
    """The development kit numbers the classes from 1, in an order of its own."""
    if (listed := origin.with_name("map_clsloc.txt")).is_file():
        return {int(n): name for name, n in re.findall(r"(?m)^(\w+) (\d+)", decode_text(listed.read_bytes()))}
    if not (meta := origin.with_name("meta.mat")).is_file():
        raise UserError(
            f"{origin} numbers the classes in the development kit's own order. Put the kit's meta.mat beside it."
        )
    from scipy.io import loadmat, matlab

    try:
        return {int(row[0]): str(row[1]) for row in loadmat(meta, squeeze_me=True)["synsets"]}
    except (KeyError, ValueError, TypeError, IndexError, matlab.MatReadError) as error:
        raise UserError(f"{meta} is damaged ({first_line(error)}). Fetch the development kit again.") from None
