"""The named datasets, which are downloaded once and verified by hash."""

import gzip
import hashlib
import os
import tarfile
import tomllib
import zlib
from pathlib import Path, PurePosixPath

import numpy as np
from numpy import ndarray

from nbrf_jax.data.dataset import Dataset, Split
from nbrf_jax.data.formats.idx import find_idx_files, read_idx
from nbrf_jax.errors import InputError
from nbrf_jax.files import get_cache_directory

CATALOG = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
TIMEOUT_SECONDS = 5
RETRY_COUNT = 2  # pooch waits one second before the first retry, and two before the second
_IDX_FILENAMES = {
    ("train", "images"): "train-images-idx3-ubyte.gz",
    ("train", "labels"): "train-labels-idx1-ubyte.gz",
    ("test", "images"): "t10k-images-idx3-ubyte.gz",
    ("test", "labels"): "t10k-labels-idx1-ubyte.gz",
}
# Only the binary version of CIFAR-10 is supported, because the Python version is pickled.
CIFAR_ARCHIVE = "cifar-10-binary.tar.gz"
CIFAR_BATCHES = {
    "train": tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
    "test": ("test_batch.bin",),
}
_CIFAR_SUBDIRECTORY = "cifar-10-batches-bin"
_CIFAR_RECORD = np.dtype([("label", "u1"), ("planes", "u1", (3, 32, 32))])
# One byte more than a batch, so that an oversized file fails its hash without being read in full.
_CIFAR_READ_LIMIT = 10_000 * _CIFAR_RECORD.itemsize + 1


def get_data_directory() -> Path:
    """Return `$NBRF_DATA_DIR`, or by default `data` in the user's cache directory."""
    return Path(os.environ.get("NBRF_DATA_DIR") or get_cache_directory() / "data").expanduser()


def get_class_names(name: str) -> dict[int, str]:
    """Return the class name of each label of the catalog dataset `name`."""
    return dict(enumerate(CATALOG[name]["class_names"]))


def read_catalog_dataset(name: str, test_only: bool = False) -> Dataset:
    """Read a named dataset, after downloading any missing files, and verify every file.

    Args:
        name: A key of `CATALOG`.
        test_only: Whether to skip the training split.
    """
    split_names = ["test"] if test_only else ["train", "test"]
    if "batches" in CATALOG[name]:
        splits, layout = _read_cifar_splits(name, split_names), "binary batches"
    else:
        splits, layout = _read_idx_splits(name, split_names), "IDX files"
    return Dataset(splits.get("train"), splits["test"], get_class_names(name), layout)


def _read_idx_splits(name: str, split_names: list[str]) -> dict[str, Split]:
    directory = get_data_directory() / name
    paths = find_idx_files(directory)
    missing_keys = [key for key in _IDX_FILENAMES if key[0] in split_names and key not in paths]
    if missing_keys:
        _download_files(name, directory, [_IDX_FILENAMES[key] for key in missing_keys])

    def read_verified(split_name: str, content: str) -> ndarray:
        filename = _IDX_FILENAMES[split_name, content]
        path = paths.get((split_name, content), directory / filename)
        array = read_idx(path)
        if hashlib.sha256(array.data).hexdigest() != CATALOG[name]["files"][filename]["values"]:
            raise InputError(
                f"{path} does not match the hash of {name}'s {split_name} {content}; remove it, "
                "or pass its directory as the dataset to use it unverified"
            )
        return array

    return {x: Split(read_verified(x, "images"), read_verified(x, "labels")) for x in split_names}


def _read_cifar_splits(name: str, split_names: list[str]) -> dict[str, Split]:
    directory = get_data_directory() / name
    filenames = [filename for split_name in split_names for filename in CIFAR_BATCHES[split_name]]
    for source in (directory, directory / _CIFAR_SUBDIRECTORY):
        if all((source / filename).is_file() for filename in filenames):
            batches = {filename: _read_batch_file(source / filename) for filename in filenames}
            break
    else:
        source = directory / CIFAR_ARCHIVE
        if not source.exists():
            _download_files(name, directory, [CIFAR_ARCHIVE])
        batches = _read_archived_batches(source, filenames)
    for filename in filenames:
        digest = hashlib.sha256(batches.get(filename, b"")).hexdigest()
        if digest != CATALOG[name]["batches"][filename]:
            raise InputError(
                f"{source} has no {filename} that matches the hash of {name}'s; replace it, or "
                "remove it to download the dataset"
            )
    splits = {}
    for split_name in split_names:
        content = b"".join(map(batches.pop, CIFAR_BATCHES[split_name]))
        records = np.frombuffer(content, _CIFAR_RECORD)
        images = records["planes"].transpose(0, 2, 3, 1).copy()
        splits[split_name] = Split(images, records["label"].copy())
    return splits


def _read_batch_file(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_CIFAR_READ_LIMIT)


def _read_archived_batches(path: Path, filenames: list[str]) -> dict[str, bytes]:
    batches = {}
    try:
        with tarfile.open(path) as archive:
            # Read in archive order, because seeking backwards restarts the decompression.
            for member in archive:
                name = PurePosixPath(member.name).name
                if name in filenames and member.isfile() and (file := archive.extractfile(member)):
                    batches[name] = file.read(_CIFAR_READ_LIMIT)
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is truncated or corrupt; remove it") from error
    return batches


def _download_files(name: str, directory: Path, filenames: list[str]) -> None:
    import pooch

    entry = CATALOG[name]
    hashes = {filename: entry["files"][filename]["download"] for filename in filenames}
    fetcher = pooch.Pooch(directory, entry["url"], hashes, retry_if_failed=RETRY_COUNT)
    for index, filename in enumerate(filenames):
        try:
            fetcher.fetch(filename, downloader=pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS))
        except (OSError, ValueError) as error:
            cause = "hash mismatch" if isinstance(error, ValueError) else type(error).__name__
            raise InputError(
                f"could not download {name} from {entry['url']} ({cause}); put "
                f"{', '.join(filenames[index:])} in {directory}, or set NBRF_DATA_DIR to a "
                f"directory that contains {name}/"
            ) from error
