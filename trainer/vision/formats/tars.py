"""Reading tar files, plain or gzipped, within the limits. No member is ever extracted."""

import gzip
import io
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from trainer.config.schema import DataConfig
from trainer.errors import UserError
from trainer.utils import first_line
from trainer.vision.formats.zips import unpacked_once
from trainer.vision.limits import Unpacking, check_expansion

_CHUNK = 1 << 20


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            yield io.BufferedReader(Unpacking(gzip.GzipFile(fileobj=file), path), _CHUNK) if packed else file
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise UserError(f"{path} is cut short or damaged ({first_line(error)}). Fetch it again.") from None


def check_whole(path: Path) -> None:
    """tarfile takes a file that is cut between two members for a whole one. A whole one ends in a block of zeros."""
    tail = b""
    with _unpacked(path) as stream:
        if stream.seekable():
            stream.seek(max(0, stream.seek(0, io.SEEK_END) - tarfile.BLOCKSIZE))
        while chunk := stream.read(_CHUNK):
            tail = (tail + chunk)[-tarfile.BLOCKSIZE :]
        if tail != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it has no end mark")


def members_of(path: Path) -> Iterator[tuple[str, bytes]]:
    """Each file's name and content."""
    check_whole(path)
    with _unpacked(path) as stream, tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as archive:
        for member in archive:
            check_expansion(path, member.offset_data + member.size)
            if member.isfile() and (file := archive.extractfile(member)):
                yield member.name, file.read()


def as_plain_tar(path: Path, config: DataConfig) -> Path:
    """Returns the tar itself, or a copy in the cache if it is gzipped."""
    with path.open("rb") as file:
        is_packed = file.read(2) == b"\x1f\x8b"
    if not is_packed:
        check_whole(path)
        return path

    def unzip(folder: Path) -> None:
        folder.mkdir()
        check_whole(path)
        with _unpacked(path) as stream, (folder / "plain").open("wb") as plain:
            shutil.copyfileobj(stream, plain, _CHUNK)

    return unpacked_once(path, config, unzip) / "plain"
