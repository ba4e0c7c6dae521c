"""The sets of tests/stored/run-v3-sets, run-v3-folds, run-v4 and run-v5, which must stay as they are."""

import io
import struct
import tarfile
import zlib
from pathlib import Path

import numpy as np

_COMMON = ["model.name=convnet", "model.args.widths=[4]", "train.steps=4", "train.batch_size=16", "log.report=false"]
_COMMON += ["checkpoint.every_steps=2", "backend.precision=fp32"]
# Version 3 read the table's -1 as a class, dropped transparency, parted patients and copies, and held out whole shards.
VERSION_3 = {
    "table": [*_COMMON, "data.source=set/train.csv"],
    "stream": [*_COMMON, "data.source=set/shards", "data.stream=true"],
}
FOLDS = [*_COMMON, "data.source=set/labelled.csv", "data.folds=3"]
VERSION_4 = [*_COMMON, "data.source=set/labelled.csv"]


def _png(number):
    """It is not compressed, so that its bytes depend on no library."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    pixels = (np.arange(12 * 12 * 4).reshape(12, 48) ** 2 * (2 * number + 1) // 7 % 256).astype(np.uint8)
    raw = b"".join(b"\0" + row.tobytes() for row in pixels)
    stored = b"\x78\x01\x01" + struct.pack("<HH", len(raw), len(raw) ^ 0xFFFF) + raw + zlib.adler32(raw).to_bytes(4)
    header = struct.pack(">IIBBBBB", 12, 12, 8, 6, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", stored) + chunk(b"IEND", b"")


def write_sets():
    Path("set/shards").mkdir(parents=True)
    for number in range(48):
        Path(f"set/{number}.png").write_bytes(_png(number % 40))
    for name, lowest in (("train", -1), ("labelled", 0)):
        rows = [f"{number}.png,{number % 3 + lowest},p{number // 4}\n" for number in range(48)]
        Path(f"set/{name}.csv").write_text("path,label,patient_id\n" + "".join(rows))
    for shard in range(4):
        with tarfile.open(f"set/shards/train-{shard}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(12 * shard, 12 * shard + 12):
                for name, content in ((f"{number}.png", _png(number % 40)), (f"{number}.cls", b"%d" % (number % 3))):
                    (info := tarfile.TarInfo(name)).size = len(content)
                    archive.addfile(info, io.BytesIO(content))
