"""The time to match a table's ids to their files, against the number of rows.

python benchmarks/table_scale.py [--counts 100000 1000000] [--folder SCRATCH]
"""

import argparse
import json
import random
import tempfile
import time
from pathlib import Path

from trainer import load_config
from trainer.data.locations import open_location
from trainer.data.reading import Reading
from trainer.vision.formats.images import ImageFormats

PARTS = 10


def write_set(root: Path, count: int) -> None:
    """Ids without folder or extension, in no order, for files in several folders. The files are empty."""
    for part in range(PARTS):
        (root / f"images_part_{part}").mkdir()
    ids = random.Random(0).sample(range(1 << 40), count)
    for id in ids:
        (root / f"images_part_{id % PARTS}/{id:010x}.jpg").touch()
    (root / "train.csv").write_text("image_id,label\n" + "".join(f"{id:010x},c{id % 97}\n" for id in ids))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--folder", help="where the files are written")
    arguments = parser.parse_args()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as root:
            write_set(Path(root), count)
            began = time.perf_counter()
            source = open_location(root, "data.source", Reading.of(config := load_config(), ImageFormats(config)))[
                "train"
            ]()
            seconds = time.perf_counter() - began
            assert len(source) == count and all(Path(source.name(index)).exists() for index in range(0, count, 997))
            print(json.dumps({"rows": count, "seconds": round(seconds, 1)}), flush=True)


if __name__ == "__main__":
    main()
