"""Streaming of image files, directories and array files as batches of named examples."""

import itertools
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.data.formats import idx
from nbrf_jax.data.image_directory.listing import find_images
from nbrf_jax.data.image_formats import is_image_file
from nbrf_jax.data.preprocessing import Preprocessing
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.data.tabular import tables
from nbrf_jax.errors import InputError, add_error_context

TARGET_VALUES_PER_BATCH = 2**21
MAX_BATCH_SIZE = 2240
ARRAY_SUFFIXES = (".npy", ".npz", *tables.TABLE_SUFFIXES)


class InputBatch(NamedTuple):
    """Consecutive examples, or the error of an unreadable source."""

    names: list[str]
    values: ndarray  # image paths [len(names)] of dtype object, or array rows [len(names), ...]
    errors: list[InputError]


def iterate_batches(
    sources: Iterable[str],
    preprocessing: Preprocessing,
    batch_size: int = 1,
    shard: tuple[int, int] = (0, 1),
) -> Iterator[InputBatch]:
    """Yield the examples of `sources` in order, without opening image files.

    Args:
        sources: Paths of image files, directories and array files.
        preprocessing: The model's preprocessing. Array rows are validated against it, and table
            columns are put in its order.
        batch_size: The length of every full batch is a multiple of this value.
        shard: (index, count). Selects examples index, index + count, ... of each array and of each
            consecutive sequence of image files.

    Yields:
        Batches in which an image is named by its path, and an array row as `file[row]`.
    """
    length = min(max(1, TARGET_VALUES_PER_BATCH // math.prod(preprocessing.shape)), MAX_BATCH_SIZE)
    length = math.ceil(length / batch_size) * batch_size
    shard_index, shard_count = shard
    for are_arrays, group in itertools.groupby(_expand_directories(sources), _is_array_source):
        if not are_arrays:
            preprocessing.check_accepts_images()
            shard_paths = itertools.islice(group, shard_index, None, shard_count)
            for paths in itertools.batched(shard_paths, length):
                yield InputBatch(list(paths), np.array(paths, object), [])
            continue
        for source in group:
            try:
                values = _read_array_source(source, preprocessing)[shard_index::shard_count]
            except (InputError, OSError) as error:
                yield InputBatch([], np.zeros(0, object), [InputError(str(error))])
                continue
            for start in range(0, len(values), length):
                rows = values[start : start + length]
                indices = shard_index + shard_count * np.arange(start, start + len(rows))
                row_names = (f"{source}[{index}]" for index in indices)
                # The rows of a label table are image paths, which serve as their names.
                names = map(str, rows) if rows.dtype == object else row_names
                yield InputBatch(list(names), rows, [])


def _expand_directories(sources: Iterable[str]) -> Iterator[str]:
    """Replace each directory by its images. One without images is kept, as an array source."""
    for source in sources:
        image_paths = find_images(Path(source)) if Path(source).is_dir() else iter(())
        yield next(image_paths, source)
        yield from image_paths


def _is_array_source(source: str) -> bool:
    path = Path(source)
    if path.suffix.lower() in ARRAY_SUFFIXES:
        return True
    return not is_image_file(path) and (path.is_dir() or "idx" in path.name.lower())


def _read_array_source(source: str, preprocessing: Preprocessing) -> ndarray:
    path = Path(source).resolve()
    if path.is_file() and path.suffix.lower() in tables.TABLE_SUFFIXES:
        values = preprocessing.select_inputs(source)
    elif path.is_file() and path.suffix.lower() not in ARRAY_SUFFIXES:
        values = idx.read_idx(path)
    else:
        values = read_dataset(str(path), needs_labels=False).merge_splits().inputs
    with add_error_context(source):
        return values if values.dtype == object else preprocessing.validate_batch(values)
