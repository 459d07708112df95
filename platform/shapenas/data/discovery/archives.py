"""Zip and tar archives, each extracted once into the cache."""

import errno
import hashlib
import logging
import os
import posixpath
import shutil
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, TYPE_CHECKING, NamedTuple

from filelock import FileLock

from shapenas.data.cache_errors import report_cache_errors
from shapenas.data.discovery.directories import is_ignored_name
from shapenas.data.discovery.file_types import TABLE_SUFFIXES
from shapenas.errors import DataError
from shapenas.geometry.limits import (
    MAX_ARCHIVE_FILE_COUNT,
    MAX_COMPRESSION_RATIO,
    MAX_EXTRACTED_BYTES,
    MAX_FILE_BYTES,
    MAX_NESTING_DEPTH,
)
from shapenas.readers.images import IMAGE_SUFFIXES
from shapenas.readers.registry import SHAPE_SUFFIXES
from shapenas_trainables.cache_directory import get_cache_directory

if TYPE_CHECKING:
    import tarfile
    import zipfile

logger = logging.getLogger(__name__)

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tbz2", ".tar.xz", ".txz", ".tar.zst")

# Members of other types become empty files, so that they are still counted and named.
_EXTRACTED_SUFFIXES = (*SHAPE_SUFFIXES, *IMAGE_SUFFIXES, *TABLE_SUFFIXES, ".bin", ".json", ".h5", ".hdf5")
_ZIP_UTF8_FLAG = 0x800
_MAX_LINK_HOPS = 8
_UNRESTRICTED_BYTES = 1 << 30  # Up to this size, any ratio is allowed: sparse grids compress very well.


class _Member(NamedTuple):
    name: str
    byte_count: int
    open_content: Callable[[], IO[bytes] | None]
    content_id: int  # The position of the content in the archive, which links share with their target.


def get_archives_directory() -> Path:
    """Return the cache directory below which archives are extracted."""
    return get_cache_directory() / "archives"


def is_archive(path: Path) -> bool:
    """Return whether `path` is a file with the suffix of a zip or tar archive."""
    return path.name.lower().endswith(ARCHIVE_SUFFIXES) and path.is_file()


def extract_archive(path: Path) -> Path:
    """Return a directory with the name and content of the archive `path`.

    Links become regular files, so nothing in the directory leads outside it.

    Raises:
        DataError: If the archive is damaged, encrypted or over a limit, or names a path outside itself.
    """
    extract = _extract_zip if path.suffix.lower() == ".zip" else _extract_tar
    return extract_once([path], path.name, partial(extract, path))


def extract_once(source_paths: Sequence[Path], name: str, extract: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`, which `extract` fills once for each version of `source_paths`."""
    signature = _make_signature(source_paths)
    directory = get_archives_directory() / signature / name
    temporary_directory = directory.with_name(".partial")
    with report_cache_errors(directory):
        directory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(directory.with_name(".lock")):
            if directory.exists():
                return directory
            logger.info("Unpacking %s into the cache", name)
            shutil.rmtree(temporary_directory, ignore_errors=True)
            temporary_directory.mkdir()
            try:
                extract(temporary_directory)
                if _make_signature(source_paths) != signature:
                    raise DataError(f"{name} changed while it was read; try again once it is complete")
                temporary_directory.rename(directory)
            finally:
                shutil.rmtree(temporary_directory, ignore_errors=True)
    return directory


def check_extraction_limits(path: Path, byte_count: int, file_count: int) -> None:
    """Raise `DataError` if `byte_count` bytes or `file_count` files are too many to extract from `path`."""
    if byte_count > _UNRESTRICTED_BYTES and byte_count > min(
        MAX_EXTRACTED_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size
    ):
        raise DataError(
            f"{path} unpacks to {byte_count / 2**30:,.1f} GB or more, over the limit; "
            "unpack it yourself if that is right"
        )
    if file_count > MAX_ARCHIVE_FILE_COUNT:
        raise DataError(f"{path} holds more than the limit of {MAX_ARCHIVE_FILE_COUNT:,} files")


def _make_signature(paths: Sequence[Path]) -> str:
    statuses = [(path.name, path.stat()) for path in paths]
    fields = [
        (name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        for name, status in statuses
    ]
    return hashlib.sha256(ascii((fields, _EXTRACTED_SUFFIXES)).encode()).hexdigest()[:16]


def _extract_zip(path: Path, output_directory: Path) -> None:
    import lzma
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive:
            members = (
                _Member(_decode_zip_name(entry), entry.file_size, partial(archive.open, entry), index)
                for index, entry in enumerate(archive.infolist())
                if not entry.is_dir()
            )
            _extract_members(path, members, output_directory)
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, RuntimeError) as error:
        raise DataError(f"{path} is a damaged or encrypted zip archive: {error}") from None


def _decode_zip_name(entry: zipfile.ZipInfo) -> str:
    """Return the name of `entry`. macOS and Linux write UTF-8 without setting the flag."""
    if not entry.flag_bits & _ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            return entry.filename.encode("cp437").decode()
    return entry.filename


def _extract_tar(path: Path, output_directory: Path) -> None:
    import lzma
    import tarfile
    import zlib
    from compression.zstd import ZstdError

    try:
        with tarfile.open(path) as archive:
            _extract_members(path, _list_tar_members(path, archive), output_directory)
    except (tarfile.TarError, zlib.error, lzma.LZMAError, ZstdError, EOFError, OSError) as error:
        if getattr(error, "errno", None):  # The decompressors' own OSError has none.
            raise
        raise DataError(f"{path} is a damaged tar archive: {str(error).splitlines()[0]}") from None


def _list_tar_members(path: Path, archive: tarfile.TarFile) -> list[_Member]:
    entries, byte_count = [], 0
    for entry in archive:  # Reaching the next header decompresses this member, so check its size first.
        entries.append(entry)
        byte_count += entry.size
        check_extraction_limits(path, byte_count, len(entries))
    # tarfile takes a missing or damaged header for the end of the archive.
    archive.fileobj.seek(archive.offset)
    if archive.fileobj.read(512) != bytes(512):
        raise EOFError("it has no end marker")
    archive.fileobj.read(1 << 20)  # The checksum of a compressed stream follows the padding.

    entries_by_name = {posixpath.normpath(entry.name): entry for entry in entries}
    members = []
    for entry in entries:
        target = entry
        for _ in range(_MAX_LINK_HOPS):
            if target.issym() or target.islnk():
                base = posixpath.dirname(target.name) if target.issym() else ""
                target = entries_by_name.get(
                    posixpath.normpath(posixpath.join(base, target.linkname)), target
                )
        if target.isfile():
            members.append(
                _Member(entry.name, target.size, partial(archive.extractfile, target), target.offset)
            )
        elif not entry.isdir():  # A device, or a link to no file of the archive.
            members.append(_Member(entry.name, 0, lambda: None, entry.offset))
    return members


def _extract_members(path: Path, members: Iterable[_Member], output_directory: Path) -> None:
    members_by_name: dict[PurePosixPath, _Member] = {}
    for member in members:
        name = PurePosixPath(member.name.replace("\\", "/"))
        if name.is_absolute() or ".." in name.parts or (name.parts and name.parts[0].endswith(":")):
            raise DataError(f"{path} holds {str(name)!r}, which leads outside the archive")
        if not name.parts or any(map(is_ignored_name, name.parts)):
            continue
        if name.suffix.lower() not in _EXTRACTED_SUFFIXES:
            member = member._replace(byte_count=0)
        if member.byte_count > MAX_FILE_BYTES or len(name.parts) > MAX_NESTING_DEPTH:
            raise DataError(f"{path} holds {str(name)[:200]!r}, which is over the limit of size or nesting")
        if members_by_name.setdefault(name, member) is not member:
            raise DataError(f"{path} holds {str(name)!r} twice")
    byte_count = sum(member.byte_count for member in members_by_name.values())
    check_extraction_limits(path, byte_count, len(members_by_name))
    if byte_count > shutil.disk_usage(output_directory).free:
        raise OSError(
            errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} for the {byte_count / 2**30:.1f} GB of {path.name}"
        )

    # In archive order, since seeking backward restarts a compressed stream.
    extracted_paths: dict[int, Path] = {}
    for name, member in sorted(members_by_name.items(), key=lambda item: item[1].content_id):
        target_path = output_directory / name
        try:
            target_path.parent.mkdir(parents=True, exist_ok=True)
            target = target_path.open("xb")
        except FileExistsError, NotADirectoryError:
            raise DataError(f"{path} holds {str(name)!r}, which collides with another of its names") from None
        with target:
            if not member.byte_count:
                continue
            earlier_path = extracted_paths.setdefault(member.content_id, target_path)
            source = member.open_content() if earlier_path == target_path else earlier_path.open("rb")
            assert source
            with source:
                shutil.copyfileobj(source, target)
