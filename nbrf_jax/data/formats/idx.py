"""The IDX format, in which MNIST is published."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import IO

import numpy as np
from numpy import ndarray

from nbrf_jax.data import storage
from nbrf_jax.data.dataset import Dataset, Split, build_dataset
from nbrf_jax.errors import InputError, add_error_context

_DTYPE_BY_CODE = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
# Some archivers replace the dash before "idx" with a dot, and EMNIST adds a prefix.
_FILENAME_PATTERN = re.compile(
    r"(?!\.)(?:.*[-_])?(train|t10k|test)[-_.](images|labels)[-_.]idx\d[-_.]\w+(?:\.gz)?", re.I
)


def is_idx_filename(filename: str) -> bool:
    """Return whether `filename` follows MNIST's naming convention."""
    return bool(_FILENAME_PATTERN.fullmatch(filename))


def read_idx(path: Path) -> ndarray:
    """Read the array in the plain or gzipped IDX file at `path`, in native byte order."""
    try:
        with path.open("rb") as file, add_error_context(path):
            file_bytes = path.stat().st_size
            # Browsers can decompress a download and keep its name, so the suffix is unreliable.
            if file.peek(2)[:2] == _GZIP_MAGIC:
                max_bytes = file_bytes * storage.MAX_DEFLATE_RATIO
                return _parse_idx(gzip.GzipFile(fileobj=file), max_bytes)
            return _parse_idx(file, file_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or corrupt ({error}); replace it") from error


def find_idx_files(directory: Path) -> dict[tuple[str, str], Path]:
    """Find the IDX files in `directory`, preferring a plain file to its gzipped copy.

    Returns:
        Paths keyed by ("train" or "test", "images" or "labels").
    """
    paths: dict[tuple[str, str], Path] = {}
    for entry in sorted(directory.glob("*")):
        # Some archivers extract each file into a directory of the same name.
        path = entry / entry.name if entry.is_dir() else entry
        if (match := _FILENAME_PATTERN.fullmatch(path.name)) and path.is_file():
            key = (match[1].lower().replace("t10k", "test"), match[2].lower())
            first_path = paths.setdefault(key, path)
            if first_path.name[: match.start(1)] != path.name[: match.start(1)]:
                raise InputError(
                    f"{directory} contains both {first_path.name} and {path.name}; keep one "
                    "dataset in each directory"
                )
    return paths


def read_idx_directory(
    directory: Path, test_only: bool = False, needs_labels: bool = True
) -> Dataset:
    """Read a dataset of IDX files.

    Args:
        directory: The directory that contains the files.
        test_only: Whether to skip the training split if the test split has labels.
        needs_labels: Whether to validate labels and to drop an unlabelled test split.
    """
    paths = find_idx_files(directory)
    split_names = [name for name in ("train", "test") if (name, "images") in paths]
    if not split_names:
        raise InputError(
            f"{directory} has IDX labels but no images; add train-images-idx3-ubyte.gz"
        )
    is_emnist = paths[split_names[0], "images"].name.lower().startswith("emnist")
    if test_only and (split_names[-1], "labels") in paths:
        split_names = split_names[-1:]
    splits = {}
    for name in split_names:
        images, labels_path = read_idx(paths[name, "images"]), paths.get((name, "labels"))
        if is_emnist and images.ndim == 3:
            images = storage.map_rows(lambda rows: rows.swapaxes(1, 2), images)
        splits[name] = Split(images, read_idx(labels_path) if labels_path else None)
    notes = ("EMNIST stores its images transposed, so they are turned upright.",) * is_emnist
    return build_dataset(Dataset(None, layout="IDX files", notes=notes), splits, needs_labels)


def _parse_idx(file: IO[bytes] | gzip.GzipFile, max_bytes: int) -> ndarray:
    """Parse a stream of at most `max_bytes`. Raise `EOFError` if its length is inconsistent."""
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _DTYPE_BY_CODE or not magic[3]:
        raise InputError(f"not an IDX file, since it starts with {magic!r}; replace it")
    dtype = np.dtype(_DTYPE_BY_CODE[magic[2]])
    shape = tuple(int.from_bytes(file.read(4)) for _ in range(magic[3]))
    length_error = EOFError(f"its header declares shape {shape}")
    byte_count = math.prod(shape) * dtype.itemsize
    storage.check_array_size(byte_count)
    if not 0 < byte_count <= max_bytes:
        raise length_error
    array = storage.allocate_array(shape, dtype.newbyteorder("="))
    values = array.reshape(-1)
    for chunk in storage.iterate_chunks(len(values), dtype.itemsize):
        content = file.read(values[chunk].nbytes)
        if len(content) < values[chunk].nbytes:
            raise length_error
        values[chunk] = np.frombuffer(content, dtype)
    if file.read(1):
        raise length_error
    return array
