"""Standard paths, numbered output directories and atomic writes."""

import itertools
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
MODEL_FILE = "model.safetensors"


def get_cache_directory() -> Path:
    """Return the user's cache directory for this package."""
    import platformdirs

    return platformdirs.user_cache_path("nbrf_jax")


def get_private_cache_directory(name: str) -> Path | None:
    """Create the cache subdirectory `name`. Return None if it is read-only or not private."""
    directory = get_cache_directory() / name
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    is_private = os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & 0o077)
    return directory if is_private and os.access(directory, os.W_OK) else None


def get_resource_directory(name: str) -> Path:
    """Return the directory `name`, which is inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def resolve_model_path(path: Path) -> Path:
    """Return the model file in `path` if that is a run directory, and otherwise `path`."""
    return path / MODEL_FILE if path.is_dir() else path


def reserve_unique_path(path: Path, is_directory: bool = True) -> Path:
    """Create the first of NAME, NAME-2, NAME-3 and so on that does not exist, atomically.

    Args:
        path: the first candidate. Missing parent directories are created.
        is_directory: if false, an empty file is created, and the number precedes the suffix.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    stem, suffix = (path.name, "") if is_directory else (path.stem, path.suffix)
    numbers = itertools.count(2)
    while True:
        with suppress(FileExistsError):
            (path.mkdir if is_directory else path.touch)(exist_ok=False)
            return path
        path = path.with_name(f"{stem}-{next(numbers)}{suffix}")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8, without translating line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="")
