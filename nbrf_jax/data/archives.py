"""Validation of zip archives, and their extraction into the cache directory."""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from lzma import LZMAError
from pathlib import Path

from nbrf_jax.data import storage
from nbrf_jax.data.image_directory import listing
from nbrf_jax.errors import InputError
from nbrf_jax.files import get_cache_directory, get_private_cache_directory

_ENCRYPTED_FLAG, _UTF8_NAME_FLAG = 0x1, 0x800
_DISK_BLOCK_BYTES = 4096  # the minimum disk usage of a file
_EXTRACT_HINT = "extract it manually and pass the directory"


def extract_archive(path: Path) -> Path:
    """Extract the zip file at `path` unless it is already cached, and return the directory.

    Raises:
        InputError: If the archive is corrupt, encrypted or too large, or contains a symbolic link
            or a path outside the extraction directory.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            members = _list_members(archive)
            total_bytes = sum(member.file_size for member in members.values())
            _check_size_limits(len(members), total_bytes, path.stat().st_size)
            manifest = [(name, member.CRC, member.file_size) for name, member in members.items()]
            directory = get_extraction_directory(ascii(manifest))
            if all(_has_file_size(directory / name, size) for name, _, size in manifest):
                return directory
            disk_bytes = total_bytes + _DISK_BLOCK_BYTES * len(members)
            with write_directory_atomically(directory, disk_bytes) as staging_directory:
                for name, member in members.items():
                    target_path = staging_directory / name
                    target_path.parent.mkdir(parents=True, exist_ok=True)
                    # `zipfile` stops at the declared size, and verifies the checksum there.
                    with archive.open(member) as source, target_path.open("xb") as target:
                        shutil.copyfileobj(source, target)
            return directory
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, LZMAError, EOFError) as error:
        raise InputError(
            f"the archive is corrupt or truncated ({error}); download it again"
        ) from error
    except (RuntimeError, OSError, ValueError) as error:  # such as an unsupported compression
        raise InputError(f"the archive cannot be read ({error}); {_EXTRACT_HINT}") from error


def get_extraction_directory(cache_key: str) -> Path:
    """Return the cache directory, which may not exist yet, for the files with this `cache_key`."""
    if (parent := get_private_cache_directory("unpacked")) is None:
        raise InputError(
            f"{get_cache_directory() / 'unpacked'} must be a private, writable directory; change "
            "its owner or permissions, or extract the data manually"
        )
    return parent / hashlib.sha256(cache_key.encode()).hexdigest()[:24]


@contextmanager
def write_directory_atomically(directory: Path, byte_count: int) -> Iterator[Path]:
    """Yield a staging directory that replaces `directory` if the block succeeds.

    Args:
        directory: The destination. If it already exists, it is assumed to be corrupt.
        byte_count: The free disk space to require.
    """
    storage.check_disk_space(directory.parent, byte_count)
    is_corrupt = directory.exists()
    with tempfile.TemporaryDirectory(dir=directory.parent) as temporary_directory:
        staging_directory = Path(temporary_directory, "files")
        staging_directory.mkdir()
        yield staging_directory
        if is_corrupt:
            shutil.rmtree(directory, ignore_errors=True)
        try:
            staging_directory.rename(directory)
        except OSError:
            if not directory.is_dir():  # otherwise a concurrent process created it first
                raise


def _check_size_limits(file_count: int, total_bytes: int, archive_bytes: int) -> None:
    if total_bytes > storage.MAX_ARRAY_BYTES or file_count > listing.MAX_FILE_COUNT:
        raise InputError(
            f"the archive has {file_count:,} files and {total_bytes / 2**30:,.1f} GiB, over the "
            f"limit of {listing.MAX_FILE_COUNT:,} files and "
            f"{storage.MAX_ARRAY_BYTES // 2**30} GiB; "
            "extract a subset"
        )
    if total_bytes > storage.MAX_DEFLATE_RATIO * archive_bytes:
        raise InputError(
            f"the archive declares {total_bytes:,} bytes, over {storage.MAX_DEFLATE_RATIO:,} "
            f"times its size of {archive_bytes:,}; if you trust it, {_EXTRACT_HINT}"
        )


def _list_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return the validated regular files by their normalized POSIX path."""
    members = {}
    for member in archive.infolist():
        name = member.filename
        if not member.flag_bits & _UTF8_NAME_FLAG:
            with suppress(UnicodeError):  # macOS writes UTF-8 without setting the flag
                name = name.encode("cp437").decode()
        components = [part for part in re.split(r"[/\\]", name) if part not in ("", ".")]
        if ".." in components or any(os.path.splitdrive(part)[0] for part in components):
            raise InputError(f"member {name!r} points outside the archive; recreate the archive")
        if not components or name.endswith(("/", "\\")) or "__MACOSX" in components:
            continue
        if stat.S_ISLNK(member.external_attr >> 16):
            raise InputError(f"the archive contains the symbolic link {name!r}; {_EXTRACT_HINT}")
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise InputError(f"the archive requires a password; {_EXTRACT_HINT}")
        members["/".join(components)] = member
    return members


def _has_file_size(path: Path, byte_count: int) -> bool:
    return path.is_file() and path.stat().st_size == byte_count
