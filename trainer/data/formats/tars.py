"""Reading tar files, plain or gzipped, within the limits. No member is ever extracted."""

import gzip
import io
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO

from trainer.config.data import DataConfig
from trainer.data.formats.limits import Unpacking, check_expansion
from trainer.data.formats.zips import unpacked_once
from trainer.errors import UserError
from trainer.utils import first_line

_CHUNK = 1 << 20


@contextmanager
def unzipped(file: BinaryIO, where: str) -> Iterator[IO[bytes]]:
    """Yields the content of a tar, which may be gzipped."""
    try:
        is_packed, size = file.read(2) == b"\x1f\x8b", file.seek(0, io.SEEK_END)
        file.seek(0)
        yield io.BufferedReader(Unpacking(gzip.GzipFile(fileobj=file), where, size), _CHUNK) if is_packed else file
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise UserError(f"{where} is cut short or damaged ({first_line(error)}). Fetch it again.") from None


def check_whole(path: Path) -> None:
    """tarfile takes a file that is cut between two members for a whole one. A whole one ends in a block of zeros."""
    tail = b""
    with path.open("rb") as raw, unzipped(raw, str(path)) as stream:
        if stream.seekable():
            stream.seek(max(0, stream.seek(0, io.SEEK_END) - tarfile.BLOCKSIZE))
        while chunk := stream.read(_CHUNK):
            tail = (tail + chunk)[-tarfile.BLOCKSIZE :]
        if tail != bytes(tarfile.BLOCKSIZE):
            raise EOFError("it has no end mark")


def members_of(path: Path) -> Iterator[tuple[str, bytes]]:
    """Yields each file's name and content."""
    check_whole(path)
    with (
        path.open("rb") as raw,
        unzipped(raw, str(path)) as stream,
        tarfile.open(fileobj=stream, mode="r|", bufsize=_CHUNK) as archive,
    ):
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
        with path.open("rb") as raw, unzipped(raw, str(path)) as stream, (folder / "plain").open("wb") as plain:
            shutil.copyfileobj(stream, plain, _CHUNK)

    return unpacked_once(path, config, unzip) / "plain"
