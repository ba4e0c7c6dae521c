"""A zip file of any set, unpacked once into the cache."""

import shutil
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from trainer.config.data import DataConfig
from trainer.data.formats.limits import check_expansion
from trainer.data.formats.naming import is_clutter, plain, split_in
from trainer.errors import UserError
from trainer.storage.cache import entry_folder, hold_if_possible, locked_cache, short_hash, written_in
from trainer.storage.eviction import make_room
from trainer.utils import ProgressLog, first_line, log

_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, struct.error)
_NAMES_ARE_UTF8 = 0x800


def is_archive(path: Path) -> bool:
    """Tells whether it is a zip of anything but NumPy's arrays. A damaged one is known by its name."""
    try:
        with zipfile.ZipFile(path) as archive:
            are_arrays = all(name.endswith(".npy") for name in archive.namelist())
    except _FAULTS:
        return path.suffix.lower() == ".zip"
    return path.suffix.lower() not in (".npz", ".xlsx", ".ods") and not are_arrays


def unpacked_once(path: Path, config: DataConfig, unpack: Callable[[Path], None]) -> Path:
    """Returns the cache's folder with the contents of an archive. `unpack` fills it, if the archive has changed."""
    # The two sets of rules unpack differently, and a run may need either.
    home = entry_folder(config, "unpacked", str(path.resolve()) + " 4" * (not config.has_plain_archives))
    status = path.stat()
    version = home / short_hash(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    hold_if_possible(home)
    if not version.is_dir():
        with locked_cache(home):
            if not version.is_dir():
                for outdated in written_in(home):
                    shutil.rmtree(outdated)
                make_room(config, status.st_size)
                log.info(f"Unpacking {path} into {version}.")
                unpack(draft := home / "draft")
                draft.rename(version)
    return version


def unpacked(path: Path, config: DataConfig) -> Path:
    def unpack(folder: Path) -> None:
        size = _unpack(path, folder, path, 0, config.has_plain_archives)
        # A competition's download may hold a zip for each folder and table.
        for inner in sorted([*folder.glob("*.zip"), *folder.glob("*/*.zip")]):
            size = _unpack(inner, inner.parent, path, size, config.has_plain_archives)
            inner.unlink()

    return unpacked_once(path, config, unpack)


def _unpack(path: Path, folder: Path, outer: Path, size_before: int, leniently: bool) -> int:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [one for one in archive.infolist() if not any(map(is_clutter, one.filename.split("/")))]
            if any(one.header_offset < 0 for one in members):
                raise zipfile.BadZipFile("its directory points outside the file")
            size = sum(one.file_size for one in members)
            check_expansion(outer, size_before + size)
            folder.mkdir(exist_ok=True)
            if size > (free := shutil.disk_usage(folder).free):
                raise OSError(f"{outer} needs {size / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")
            names = [(one.filename if leniently else _name_of(one)).replace("\\", "/") for one in members]
            if path != outer and _needs_a_folder(path.stem, names, leniently):
                folder = folder / path.stem
            work = ProgressLog("unpacking files", len(members))
            for one, name in zip(members, names, strict=True):
                one.filename = name
                if not leniently and (there := folder / name.lstrip("/")).is_file() and ".." not in name.split("/"):
                    _check_same(there, one, outer)
                archive.extract(one, folder)  # it keeps every name inside the folder, and makes no links
                work.advance()
    except _FAULTS as error:
        raise UserError(
            f"{outer} is cut short, damaged or encrypted ({first_line(error)}). Fetch it again, or unpack it yourself."
        ) from None
    return size_before + size


def _name_of(member: zipfile.ZipInfo) -> str:
    """macOS and Linux write UTF-8 without the flag for it, and zipfile then takes the name for IBM's code page."""
    with suppress(UnicodeError):
        return member.filename if member.flag_bits & _NAMES_ARE_UTF8 else member.filename.encode("cp437").decode()
    return member.filename


def _needs_a_folder(stem: str, names: list[str], leniently: bool) -> bool:
    """An inner zip's name may be all that says its split or class, unless its one folder says the same."""
    top, *others = {name.partition("/")[0] for name in names} or {stem}
    if others or leniently or len(names) == 1:
        return bool(others)
    return plain(top) != plain(stem) and not (split_in(top) and split_in(top) == split_in(stem))


def _check_same(there: Path, member: zipfile.ZipInfo, outer: Path) -> None:
    if zlib.crc32(there.read_bytes()) != member.CRC:
        raise UserError(
            f"{outer} holds two different files named {member.filename}, and one would be lost. "
            "Unpack it yourself, and keep the two apart."
        )
