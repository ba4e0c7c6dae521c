"""The classic sets by name. All but the digits are downloaded into the node's cache, and checked."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.request import urlretrieve

import numpy as np

from trainer.data.reading import Reading
from trainer.data.records import Labels, SplitOpeners
from trainer.errors import RunError
from trainer.storage.cache import cache_folder, locked_cache
from trainer.utils import ProgressLog, first_line, log
from trainer.vision.formats.cifar import open_cifar
from trainer.vision.formats.idx import is_idx_images, open_idx
from trainer.vision.source import ArraySource

DIGITS = "uci-digits"

_RETRIES, _MOST_BYTES = 2, 512 << 20
_IDX_FILES = [f"{split}-{part}-ubyte.gz" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]


@dataclass(frozen=True)
class NamedSet:
    address: str
    md5_by_file: dict[str, str]
    classes: Sequence[str] | None = None


def _idx_files(sums: str) -> dict[str, str]:
    return dict(zip(_IDX_FILES, sums.split(), strict=True))


NAMED_SETS = {
    "mnist": NamedSet(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        _idx_files(
            "f68b3c2dcbeaaa9fbdd348bbdeb94873 d53e105ee54ea40749a09fcbcd1e9432 "
            "9fb629c4189551a2d022fa330f9573f3 ec29112dd5afa0611ce80d1b7f02629c"
        ),
    ),
    "fashion-mnist": NamedSet(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com",
        _idx_files(
            "8d4fb7e6c68d591d4c3dfef9ec88bf0d 25c81989df183df01b3e8a0aad5dffbe "
            "bef4ecab320f06d8554ea6380940ec79 bb300cfdad3c16e7a12a480ee83cd310"
        ),
        ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    "cifar10": NamedSet(
        "https://www.cs.toronto.edu/~kriz", {"cifar-10-python.tar.gz": "c58f30108f718f92721af3b95e74349a"}
    ),
    "cifar100": NamedSet(
        "https://www.cs.toronto.edu/~kriz", {"cifar-100-python.tar.gz": "eb9058c3a382ffc7106e4002c42a8d85"}
    ),
}


def open_named(name: str, config: Reading) -> SplitOpeners:
    if name == DIGITS:
        return _open_digits()
    named, folder = NAMED_SETS[name], cache_folder(config) / "downloads" / name
    address = f"{config.mirror.rstrip('/')}/{name}" if config.mirror else named.address
    files = [_fetch(f"{address}/{file}", folder / file, md5) for file, md5 in named.md5_by_file.items()]
    if images := list(filter(is_idx_images, files)):
        return open_idx(images, folder, config, named.classes)
    return open_cifar(files, folder, config)


def _fetch(url: str, path: Path, md5: str) -> Path:
    import pooch

    if path.is_file() and pooch.file_hash(path, "md5") == md5:  # the cache may then be read-only
        return path
    log.info(f"Downloading {url}")
    pooch.get_logger().setLevel(logging.ERROR)
    files = pooch.Pooch(path.parent, "", {path.name: f"md5:{md5}"}, {path.name: url}, retry_if_failed=_RETRIES)
    copying = (lambda source, draft, _: urlretrieve(source, draft)) if url.startswith("file:") else None
    with locked_cache(path.parent):
        try:
            files.fetch(path.name, downloader=copying, progressbar=_Progress(url))
        except (OSError, ValueError) as error:
            if getattr(error, "errno", None):  # the disk's
                raise
            fault = "its checksum is not the published one" if "known hash" in str(error) else first_line(error)
            raise RunError(
                f"Cannot download {url}: {fault}. Put the file into {path.parent}, set data.mirror, "
                "or set data.source to a copy of your own."
            ) from None
        path.chmod(path.parent.stat().st_mode & 0o666)  # pooch makes it private, and a cache may be shared
    return path


class _Progress(ProgressLog):
    """With the methods of tqdm that pooch calls."""

    def __init__(self, url: str) -> None:
        super().__init__(f"downloading {url}, in bytes")

    def update(self, size: int) -> None:
        self.advance(size)
        if self._done > _MOST_BYTES:
            raise ValueError("it is far larger than the published file")

    def reset(self) -> None:
        self._done = 0

    close = reset


def _open_digits() -> SplitOpeners:
    """Opens UCI's optical digits (Alpaydin and Kaynak, 1998), which ship so that a first run needs no network."""
    # A row is 64 ink counts from 0 to 16, then the digit.
    rows = np.loadtxt(Path(__file__).with_name("uci_digits.csv.gz"), delimiter=",", dtype=np.int64)
    images = np.round(rows[:, :64] * (255 / 16)).astype(np.uint8).reshape(-1, 8, 8, 1)
    source = ArraySource(images, Labels(rows[:, 64], list("0123456789")), DIGITS)
    source.keeps_order = True
    return {"train": lambda: source}
