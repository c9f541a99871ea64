"""Naming and locking of output directories, so that no run is overwritten. Loads without JAX."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from nbrf_jax.config.run_config import RunConfig
from nbrf_jax.errors import InputError
from nbrf_jax.files import MODEL_FILE, PARTIAL_SUFFIX, reserve_unique_path, write_text_atomically

RUNS_DIRECTORY = Path("runs")
CONFIG_FILE = "config.toml"
CHECKPOINT_FILE = "checkpoint.safetensors"
LOCK_FILE = ".lock"


def format_directory_name(config: RunConfig) -> str:
    """Return the default directory name for `config`: [VARIANT-]DATASET."""
    components = filter(None, (config.variant, Path(config.dataset).stem))
    return re.sub(r"[^\w-]+", "_", "-".join(components))


def create_run_directory(config: RunConfig) -> Path:
    """Create a new directory for `config` in `RUNS_DIRECTORY`."""
    RUNS_DIRECTORY.mkdir(exist_ok=True)
    return reserve_unique_path(RUNS_DIRECTORY / format_directory_name(config))


def find_latest_run_directory(config: RunConfig) -> Path:
    """Find the most recently modified directory that `create_run_directory(config)` created."""
    name = format_directory_name(config)
    pattern = re.compile(re.escape(name) + r"(-\d+)?")
    directories = [path for path in RUNS_DIRECTORY.glob("*") if pattern.fullmatch(path.name)]
    return max(directories, key=lambda x: x.stat().st_mtime_ns, default=RUNS_DIRECTORY / name)


def find_resumable_config(directory: Path) -> Path:
    """Return the config file in `directory`, or raise `InputError` if the run cannot resume."""
    if not (directory / CONFIG_FILE).is_file():
        raise InputError(
            f"there is no run to resume in {directory}, which has no {CONFIG_FILE}; give the "
            "run's output directory, or start a new run"
        )
    if (directory / MODEL_FILE).exists() and not (directory / CHECKPOINT_FILE).exists():
        raise InputError(
            f"{directory} has a model but no {CHECKPOINT_FILE} to resume; start a new run"
        )
    return directory / CONFIG_FILE


@contextmanager
def lock_run_directory(directory: Path, config: RunConfig, resume: bool) -> Iterator[None]:
    """Hold exclusive access to a run's directory.

    A new run that raises `InputError` before its first checkpoint leaves no files.

    Args:
        directory: created if it does not exist.
        config: saved in the directory of a new run.
        resume: if false, the directory must be empty.
    """
    directory.mkdir(parents=True, exist_ok=True)
    if not resume and any(not path.name.startswith(".") for path in directory.iterdir()):
        raise InputError(f"{directory} is not empty; choose another output directory, or resume")
    needs_cleanup = False
    try:
        with acquire_lock(directory / LOCK_FILE):
            for temporary_path in directory.glob(f".*.????????{PARTIAL_SUFFIX}"):
                temporary_path.unlink()
            if not resume:
                write_text_atomically(directory / CONFIG_FILE, config.to_toml())
            try:
                yield
            except InputError:
                needs_cleanup = not resume and not (directory / CHECKPOINT_FILE).exists()
                raise
    finally:
        if needs_cleanup:
            for name in (CONFIG_FILE, LOCK_FILE):
                (directory / name).unlink(missing_ok=True)
            if not any(directory.iterdir()) and directory.parent == RUNS_DIRECTORY:
                directory.rmdir()


@contextmanager
def acquire_lock(path: Path) -> Iterator[None]:
    """Hold the lock file `path`, or raise `InputError` without waiting if it is already held."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(
            f"another process is training in {path.parent}; wait for it to finish"
        ) from error
    try:
        yield
    finally:
        lock.release()
