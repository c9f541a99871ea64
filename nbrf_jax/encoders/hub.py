"""Locate, validate and open pretrained checkpoints, from the Hugging Face Hub or a directory."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from numpy import ndarray

from nbrf_jax.config.registry import EncoderSpec
from nbrf_jax.encoders.vit import LAYER_NORM_EPSILON
from nbrf_jax.errors import InputError

CHECKPOINT_FILENAMES = ("config.json", "model.safetensors")
# The values that transformers assumes for keys missing from config.json. No others are supported.
_CONFIG_DEFAULTS: dict[str, Any] = {"hidden_act": "gelu", "layer_norm_eps": LAYER_NORM_EPSILON}
_WEIGHTS_HINT = f"set `weights` to a directory with the {' and '.join(CHECKPOINT_FILENAMES)} of"


class PretrainedCheckpoint(NamedTuple):
    """An open checkpoint. `get_tensor` is valid only inside the `open_checkpoint` block."""

    sha256: str  # of model.safetensors
    depth: int
    head_count: int
    width: int
    get_tensor: Callable[[str], ndarray]


@contextmanager
def open_checkpoint(
    spec: EncoderSpec, source: str, sha256: str | None
) -> Iterator[PretrainedCheckpoint]:
    """Open a DINOv2 checkpoint, and download it first if necessary.

    Args:
        spec: The encoder's registry entry.
        source: `spec.hub_name`, or a directory that contains `CHECKPOINT_FILENAMES`.
        sha256: Expected digest of the weights file. If None, a download must have `spec.sha256`
            and a directory may have any digest.

    Raises:
        InputError: If the checkpoint is missing, corrupt or unsupported, or has another digest.
            Errors from reading its tensors inside the block are converted too.
    """
    if source == spec.hub_name:
        config_path, weights_path = (_fetch_file(spec, name) for name in CHECKPOINT_FILENAMES)
        sha256 = sha256 or spec.sha256
    else:
        config_path, weights_path = (Path(source, x).expanduser() for x in CHECKPOINT_FILENAMES)
    try:
        depth, head_count, width = _parse_config(json.loads(config_path.read_bytes()), spec)
        file_version = _get_file_version(weights_path)
        with weights_path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        if sha256 not in (None, digest):
            raise InputError(
                f"the model needs the weights with SHA-256 {sha256}, got {digest} for "
                f"{weights_path}; set `weights` to their directory, or delete this file if it is a "
                "corrupt download"
            )
        with safetensors.safe_open(weights_path, "numpy") as tensors:
            yield PretrainedCheckpoint(digest, depth, head_count, width, tensors.get_tensor)
        if _get_file_version(weights_path) != file_version:
            raise InputError(f"{weights_path} was modified while it was being read; try again")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(
            f"{source} is not a supported DINOv2 checkpoint ({error}); "
            f"{_WEIGHTS_HINT} {spec.hub_name}"
        ) from error


def _fetch_file(spec: EncoderSpec, filename: str) -> Path:
    """Return a file of the pinned revision. A cached file needs no network request."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    try:
        # `hf_hub_download` also reads the cache, but only after it has built its request headers.
        path = try_to_load_from_cache(spec.hub_name, filename, revision=spec.revision)
        if not isinstance(path, str):
            path = hf_hub_download(spec.hub_name, filename, revision=spec.revision)
    except Exception as error:  # the client propagates its HTTP library's exceptions
        raise InputError(
            f"could not download {spec.hub_name} ({type(error).__name__}); {_WEIGHTS_HINT} that "
            "model, or set `backbone` to convnet-deep to train from scratch"
        ) from error
    return Path(path)


def _parse_config(config: dict[str, Any], spec: EncoderSpec) -> tuple[int, int, int]:
    """Validate the content of config.json, and return the depth, head count and width."""
    # Other architectures, such as DINOv2 with registers, have the same tensor names.
    expected_values = {"model_type": "dinov2", "patch_size": spec.patch_size, **_CONFIG_DEFAULTS}
    config = _CONFIG_DEFAULTS | config
    for key, expected in expected_values.items():
        if config.get(key) != expected:
            raise ValueError(f"{key} must be {expected}, got {config.get(key)}")
    keys = ("num_hidden_layers", "num_attention_heads", "hidden_size")
    depth, head_count, width = sizes = [config[key] for key in keys]
    if min(sizes) < 1 or width % head_count:
        raise ValueError(
            f"{', '.join(keys)} must be positive, and num_attention_heads must divide hidden_size, "
            f"got {sizes}"
        )
    return depth, head_count, width


def _get_file_version(path: Path) -> tuple[int, ...]:
    """Return the file metadata that changes when the file is written or replaced."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
