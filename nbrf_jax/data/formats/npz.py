"""NumPy `.npz` archives and `.npy` files. Pickled arrays are never loaded."""

import math
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
from numpy import ndarray
from numpy.lib import format as npy_format

from nbrf_jax.data import storage
from nbrf_jax.data.dataset import Dataset, Split, build_dataset
from nbrf_jax.data.messages import format_names
from nbrf_jax.errors import InputError, add_error_context

# Patterns for array names in lower case without punctuation, in order of precedence.
_INPUT_PATTERNS = ("images|features|x", "image|imgs?|pixels|inputs?|embeddings?", "data|set|arr0")
_LABEL_PATTERNS = ("labels|y", "label|lbls?|targets?|gt", "arr1")
_CLASS_NAME_PATTERNS = ("classnames", "labelnames", "targetnames", "classes")
_SPLIT_PATTERNS = {
    "train": "(train(ing)?|tr)?",
    "validation": "(val|valid|validation|dev)",
    "test": "(test(ing)?|te)",
}
_LOAD_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError, RuntimeError)


def read_npz(path: Path, needs_labels: bool = True) -> Dataset:
    """Read a dataset from NumPy arrays with conventional names, such as `x_train` or `labels`.

    Args:
        path: An `.npz` archive, or an `.npy` file of unlabelled inputs.
        needs_labels: Whether to validate labels and to drop unlabelled evaluation splits.
    """
    if path.suffix.lower() == ".npy":
        metadata = Dataset(None, layout="one NumPy array")
        return build_dataset(metadata, {"train": Split(_load_file(path))}, needs_labels)
    with _translate_errors(), zipfile.ZipFile(path) as archive:
        loaders = {
            member.filename.removesuffix(".npy"): partial(_load_member, archive, member)
            for member in archive.infolist()
        }
        return _read_named_arrays(loaders, needs_labels)


def read_npy_files(paths: list[Path], needs_labels: bool) -> Dataset:
    """Read a dataset from one file for each array.

    Args:
        paths: Files named like the arrays of an archive, such as `x_train.npy` and `y_train.npy`.
        needs_labels: Whether to validate labels and to drop unlabelled evaluation splits.
    """
    return _read_named_arrays({x.stem: partial(_load_file, x) for x in paths}, needs_labels)


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _LOAD_ERRORS as error:
        # NumPy's later sentences recommend unpickling, which this reader does not offer.
        cause = str(error).partition(". ")[0]
        raise InputError(
            f"not a readable .npz or .npy of plain arrays ({cause}); save it again with "
            "numpy.savez, with equal-sized images and no object arrays"
        ) from error


def _load_file(path: Path) -> ndarray:
    """Map the file, so that its size is checked before any data is read, and then copy it."""
    with _translate_errors():
        mapped = _require_array(np.load(path, mmap_mode="r", allow_pickle=False))
    array = storage.allocate_array(mapped.shape, mapped.dtype.newbyteorder("="))
    array[...] = mapped
    return array


def _load_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> ndarray:
    with archive.open(member) as file:
        _check_declared_size(file, member.file_size)
    if member.file_size <= storage.MAX_IN_MEMORY_BYTES:
        with archive.open(member) as file:
            array = _require_array(np.load(file, allow_pickle=False))
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    # NumPy cannot memory-map an archive member.
    scratch_directory = storage.prepare_scratch_directory(member.file_size)
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        return _load_file(Path(archive.extract(member, directory)))


def _check_declared_size(file: IO[bytes], file_size: int) -> None:
    """Check the size in an `.npy` header, which NumPy would allocate before reading any data."""
    is_version_1 = npy_format.read_magic(file) == (1, 0)
    read = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
    shape, _, dtype = read(file)
    byte_count = math.prod(shape) * dtype.itemsize
    storage.check_array_size(max(byte_count, file_size))
    if byte_count > file_size and not dtype.hasobject:
        raise ValueError(f"its header declares {byte_count:,} bytes, but it has {file_size:,}")


def _require_array(loaded: object) -> ndarray:
    if not isinstance(loaded, ndarray):
        raise ValueError("expected one array, got an archive")
    return loaded


def _read_named_arrays(loaders: Mapping[str, Callable[[], ndarray]], needs_labels: bool) -> Dataset:
    """Identify arrays by name, and load only those that are used."""
    unused_keys = {name: re.sub(r"[\W_]", "", name.lower()) for name in loaders}

    def load_first_match(patterns: Iterable[str]) -> ndarray | None:
        for pattern in patterns:
            names = [name for name, key in unused_keys.items() if re.fullmatch(pattern, key)]
            if len(names) > 1:
                raise InputError(f"arrays {names[0]!r} and {names[1]!r} are ambiguous; keep one")
            if names:
                del unused_keys[names[0]]
                with add_error_context(names[0]):
                    return loaders[names[0]]()
        return None

    def add_split_affix(patterns: Iterable[str], affix: str) -> list[str]:
        return [f"{affix}(set)?({pattern})|({pattern}){affix}" for pattern in patterns]

    if "arr2" in unused_keys.values():
        raise InputError("the arrays have no names; save them as images=..., labels=...")
    splits, notes = {}, []
    for split_name, affix in _SPLIT_PATTERNS.items():
        inputs = load_first_match([*add_split_affix(_INPUT_PATTERNS, affix), affix])
        if inputs is None:
            continue
        labels = load_first_match(add_split_affix(_LABEL_PATTERNS, affix))
        if labels is not None and labels.ndim == 2 and len(labels) == 1 and len(inputs) > 1:
            labels = labels[0]  # a MATLAB row vector
        if _has_example_axis_last(inputs, labels):
            inputs = np.moveaxis(inputs, -1, 0)
            notes = ["The last axis of the inputs is read as the count of examples."]
        splits[split_name] = Split(inputs, None if labels is None else _decode_one_hot(labels))
    if not splits:
        raise InputError(f"expected an array named images or features, got {format_names(loaders)}")
    names = load_first_match(_CLASS_NAME_PATTERNS)
    class_names = {} if names is None else _index_class_names(names, splits.values())
    if unused_keys:
        notes.append(f"Left out the other arrays: {format_names(unused_keys)}.")
    metadata = Dataset(None, None, class_names, "NumPy arrays", notes=tuple(notes))
    return build_dataset(metadata, splits, needs_labels)


def _has_example_axis_last(inputs: ndarray, labels: ndarray | None) -> bool:
    """Detect MATLAB's axis order, such as [height, width, channels, count]."""
    label_count = len(labels) if labels is not None and labels.ndim else None
    if inputs.ndim > 1 and inputs.shape[-1] == label_count != len(inputs):
        return True
    if inputs.ndim != 4:
        return False
    height, width, channels, count = inputs.shape
    return height == width > 4 and channels in (1, 3) and count > 4 and label_count in (None, count)


def _decode_one_hot(labels: ndarray) -> ndarray:
    """Convert one-hot labels [count, classes] to indices. Other labels are returned unchanged."""
    if labels.ndim != 2 or labels.shape[1] <= 1 or not np.isin(labels, (0, 1)).all():
        return labels
    if (is_invalid := labels.sum(1) != 1).any():
        raise InputError(
            f"row {is_invalid.argmax()} of the one-hot labels has no class or several; give each "
            "example exactly one label"
        )
    return labels.argmax(1)


def _index_class_names(names: ndarray, splits: Iterable[Split]) -> dict[int, str]:
    """Number the names from 0, or from 1 if the labels range from 1 to the number of names."""
    labels = [x.labels for x in splits if x.labels is not None and x.labels.size]
    is_one_based = (
        bool(labels)
        and all(array.dtype.kind in "iuf" for array in labels)
        and (min(map(np.min, labels)), max(map(np.max, labels))) == (1, names.size)
    )
    names = np.strings.decode(names, "utf-8", "replace") if names.dtype.kind == "S" else names
    return dict(enumerate(names.astype(str).ravel().tolist(), int(is_one_based)))
