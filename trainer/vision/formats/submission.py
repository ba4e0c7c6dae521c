"""Finding the images that a competition's sample submission names."""

from collections.abc import Sequence
from pathlib import Path

from trainer.config import Config
from trainer.data.formats.table import NoListError, Table, read_table
from trainer.data.reading import Reading
from trainer.errors import UserError
from trainer.utils import some_of
from trainer.vision.formats.image_index import ImageIndex, as_written, looked_up
from trainer.vision.formats.images import ImageFormats
from trainer.vision.formats.listing import find_images


def locate_submission(sample: Path, places: Sequence[str], config: Config) -> tuple[Table, list[str]]:
    index, where = ImageIndex(sample.parent), ", ".join(places) or str(sample.parent)
    if places:
        index.paths = [path for place in places for path in find_images(place)]
    try:
        table = read_table(sample, Reading.of(config, ImageFormats(config), images=None), index.has)
    except NoListError:
        raise UserError(f"{sample} names no image that is in {where}. Name the test images after the run.") from None
    ids = table.column(table.images)
    paths = (not places and as_written(ids, sample.parent)) or looked_up(ids, index, "test", sample) or []
    known = set(index.paths)
    if lost := [
        one for one, path in zip(ids, paths or ids, strict=True) if path not in known and not Path(path).is_file()
    ]:
        raise UserError(f"{sample} names images that are not in {where}: {some_of(lost)}. Name their folder too.")
    return table, paths
