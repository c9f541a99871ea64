"""Model and checkpoint files: versioned safetensors, with a JSON header and a pytree of arrays."""

import dataclasses
import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors
import safetensors.numpy
from numpy import ndarray

from nbrf_jax.errors import InputError
from nbrf_jax.files import write_atomically

HEADER_KEY = "nbrf_jax"
FileContents = tuple[dict[str, Any], dict[str, ndarray]]  # the header, and the arrays by key

# Maps each Python field name to its key in a file. Keys never change, so to rename a field, edit
# the left side. Settings and history rows are not listed: their field names are the documented
# config keys and CSV columns.
STORED_KEYS = {
    # Preprocessing
    "shape": "shape",
    "scale": "scale",
    "allow_resize": "resizes",
    "columns": "columns",
    "use_draft_decoding": "quick",
    # The rejection rule
    "cutoff": "cutoff",
    "keep": "keep",
    "rank": "rank",
    "max_error": "max_error",
    "confidence": "confidence",
    "min_margin": "least_margin",
    # Calibration
    "logit": "logit",
    "margin": "margin",
    "is_correct": "is_right",
    # A trained network's weights
    "params": "params",
    "batch_stats": "batch_stats",
    # Kernel fields, which also have `scale`
    "rows": "rows",
    "center": "centre",
    "view_weights": "view_weights",
    "coefficients": "coefficients",
    "whitener": "whitener",
    "score_weights": "score_weights",
    "labels": "labels",
    "groups": "groups",
    "sample_weights": "masses",
    "has_noisy_label": "doubted",
    "sampling_priorities": "draws",
    "source_indices": "source",
    "rows_seen": "rows_seen",
    # The training state
    "step": "step",
    "weights": "weights",
    "optimizer": "optimizer",
    "moments": "moments",
    "class_shares": "class_shares",
    # The noise generator's moments
    "mean": "mean",
    "variance": "variance",
    "weight": "weight",
    # The metric accumulator
    "loss_sum": "loss",
    "correct_count": "correct",
    "row_count": "rows",
    # Optax's states
    "count": "count",
    "mu": "mu",
    "nu": "nu",
    "inner_state": "inner_state",
}


class FileFormat(NamedTuple):
    """A file type and its current version."""

    name: str
    version: int


MODEL_FORMAT = FileFormat("model", 4)
CHECKPOINT_FORMAT = FileFormat("checkpoint", 2)


def write_file(path: Path, file_format: FileFormat, header: dict[str, Any], tree: Any) -> None:
    """Write a file atomically.

    Args:
        path: the destination.
        file_format: recorded in the header.
        header: JSON-serializable metadata.
        tree: a pytree of arrays, each stored under its key path.
    """
    # The writer copies raw memory, so a transposed view must be made contiguous.
    arrays = {
        _format_key(key_path): np.asarray(leaf, order="C")
        for key_path, leaf in jax.tree.leaves_with_path(tree)
    }
    header = {"format": file_format.name, "version": file_format.version, **header}
    header["crc32"] = _compute_checksum(header, arrays)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, {HEADER_KEY: json.dumps(header)}))


@contextmanager
def open_file(path: Path, file_format: FileFormat) -> Iterator[FileContents]:
    """Yield the header and arrays of `path`, which must be of `file_format` or an older version.

    A parsing error inside the block is reported as an `InputError` for a corrupt file.
    """
    name = file_format.name
    if not path.is_file():
        raise InputError(f"there is no {name} file {path}; check the path")
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get(HEADER_KEY, "{}"))
            if header.get("format") != name:
                raise InputError(f"{path} is not an nbrf_jax {name}; pass a run's {name} file")
            if header["version"] > file_format.version:
                raise InputError(
                    f"{path} has {name} format {header['version']}, but this release reads "
                    f"formats up to {file_format.version}; upgrade nbrf_jax"
                )
            arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
        if header.pop("crc32") != _compute_checksum(header, arrays):
            raise ValueError("checksum mismatch")
        yield header, arrays
    except InputError:
        raise
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is truncated, corrupt or not an nbrf_jax {name} ({error}); "
            "copy it again, or retrain"
        ) from error


def restore_tree(template: Any, arrays: Mapping[str, ndarray]) -> Any:
    """Fill the pytree `template` from `arrays`, checking each shape and dtype."""

    def get_array(key_path: Any, expected: Any) -> ndarray:
        array = arrays[key := _format_key(key_path)]
        if (array.shape, array.dtype) != (expected.shape, expected.dtype):
            raise ValueError(
                f"{key} must be {expected.dtype}{expected.shape}, got {array.dtype}{array.shape}"
            )
        return array

    return jax.tree.map_with_path(get_array, template)


def select_by_prefix(prefix: str, arrays: Mapping[str, ndarray]) -> dict[str, ndarray]:
    """Return the `arrays` of the subtree at `prefix`, keyed relative to it."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in arrays.items() if key.startswith(start)}


def get_shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    """Return the shape of each array in `tree`, by its stored key."""
    return {_format_key(key_path): x.shape for key_path, x in jax.tree.leaves_with_path(tree)}


def encode_record(record: Any) -> dict[str, Any]:
    """Return the fields of the dataclass or named tuple `record`, by their stored keys."""
    return {STORED_KEYS[name]: getattr(record, name) for name in _list_fields(type(record))}


def decode_record[Record](record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """Invert `encode_record`. Fields whose key is not in `stored` keep their defaults."""
    field_names = {STORED_KEYS[name]: name for name in _list_fields(record_type)}
    return record_type(**{field_names[key]: value for key, value in stored.items()})


def _list_fields(record_type: Any) -> list[str]:
    if dataclasses.is_dataclass(record_type):
        return [field.name for field in dataclasses.fields(record_type)]
    return list(record_type._fields)


def _format_key(key_path: Any) -> str:
    return "/".join(
        STORED_KEYS[entry.name]
        if isinstance(entry, jax.tree_util.GetAttrKey)
        else jax.tree_util.keystr((entry,), simple=True)
        for entry in key_path
    )


def _compute_checksum(header: dict[str, Any], arrays: dict[str, ndarray]) -> int:
    checksum = zlib.crc32(json.dumps(header).encode())
    for key in sorted(arrays):
        checksum = zlib.crc32(arrays[key].data, checksum)
    return checksum
