"""Chunked operations on arrays that are memory-mapped from a temporary file when large."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy import ndarray
from numpy.typing import DTypeLike

from nbrf_jax.errors import InputError
from nbrf_jax.files import get_cache_directory

MAX_ARRAY_BYTES = 64 * 2**30
MAX_IN_MEMORY_BYTES = 2**29
BYTES_PER_CHUNK = 2**24
MAX_DEFLATE_RATIO = 1032  # the maximum compression ratio of gzip and zip


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> ndarray:
    """Allocate an uninitialised array, memory-mapped if it exceeds `MAX_IN_MEMORY_BYTES`.

    Args:
        shape: The shape of the array.
        dtype: The element type.

    Raises:
        InputError: If the array exceeds `MAX_ARRAY_BYTES` or the free disk space.
    """
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    check_array_size(byte_count)
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    directory = prepare_scratch_directory(byte_count)
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            return np.memmap(file, dtype, "w+", shape=shape)
    except OSError as error:
        raise InputError(
            f"cannot map {byte_count / 2**30:,.1f} GiB in {directory} ({error}); use fewer images"
        ) from error


def check_array_size(byte_count: int) -> None:
    """Raise `InputError` if `byte_count` exceeds `MAX_ARRAY_BYTES`."""
    if byte_count > MAX_ARRAY_BYTES:
        raise InputError(
            f"an array of {byte_count / 2**30:,.1f} GiB is over the limit of "
            f"{MAX_ARRAY_BYTES // 2**30} GiB; use fewer or smaller images"
        )


def check_disk_space(directory: Path, byte_count: int) -> None:
    """Raise `InputError` if the disk of `directory` has fewer than `byte_count` free bytes."""
    if byte_count > (free_bytes := shutil.disk_usage(directory).free):
        raise InputError(
            f"{directory} needs {byte_count / 2**30:,.1f} GiB of free disk space, but has "
            f"{free_bytes / 2**30:,.1f} GiB; free some space"
        )


def prepare_scratch_directory(byte_count: int) -> Path:
    """Return an existing directory with disk space for a temporary file of `byte_count` bytes."""
    # The system's temporary directory is often backed by memory.
    directory = get_cache_directory()
    directory.mkdir(parents=True, exist_ok=True)
    check_disk_space(directory, byte_count)
    return directory


def iterate_chunks(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Yield at least one slice, to cover `row_count` rows of `row_bytes` bytes each in chunks."""
    step = max(1, BYTES_PER_CHUNK // max(row_bytes, 1))
    return (slice(start, start + step) for start in range(0, max(row_count, 1), step))


def concatenate_chunks(chunks: Iterable[ndarray], row_count: int) -> ndarray:
    """Concatenate arrays along the first axis, holding only one of them at a time.

    Args:
        chunks: At least one array [chunk_rows, ...]. All have the same dtype.
        row_count: The total number of rows.

    Returns:
        An array [row_count, ...] from `allocate_array`.
    """
    result, start = None, 0
    for chunk in chunks:
        if result is None:
            result = allocate_array((row_count, *chunk.shape[1:]), chunk.dtype)
        result[start : start + len(chunk)] = chunk
        start += len(chunk)
    assert result is not None and start == row_count
    return result


def map_rows(function: Callable[[ndarray], ndarray], array: ndarray) -> ndarray:
    """Compute `function(array)` in chunks. `function` must treat each row independently."""
    chunks = iterate_chunks(len(array), array[:1].nbytes)
    return concatenate_chunks((function(array[chunk]) for chunk in chunks), len(array))


def take_rows(array: ndarray, indices: ndarray) -> ndarray:
    """Compute `array[indices]` in chunks, for integer `indices` [count]."""
    chunks = iterate_chunks(len(indices), array[:1].nbytes)
    return concatenate_chunks((array[indices[chunk]] for chunk in chunks), len(indices))
