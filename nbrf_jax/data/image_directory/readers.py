"""Detection of a directory's storage format: IDX files, arrays, tables or image files."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nbrf_jax.data.dataset import Dataset, build_dataset
from nbrf_jax.data.formats import catalog, idx
from nbrf_jax.data.formats.catalog import get_data_directory
from nbrf_jax.data.formats.npz import read_npy_files, read_npz
from nbrf_jax.data.image_directory.directory_names import TRAIN, format_names, parse_split_name
from nbrf_jax.data.image_directory.image_datasets import read_image_directory
from nbrf_jax.data.image_directory.label_tables import PREVIEW_SIZE, ColumnOptions
from nbrf_jax.data.image_directory.listing import (
    Listing,
    RelativePath,
    describe_exclusion,
    get_stem,
    get_suffix,
    list_files,
)
from nbrf_jax.data.tabular import tables
from nbrf_jax.errors import InputError, add_error_context

# Up to this many images in one directory, beside array files, are previews and not examples.
MAX_PREVIEW_COUNT = 5
_UNSUPPORTED_FORMAT_HINTS = {
    (".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"): "extract it first",
    (".xlsx", ".xls", ".ods"): "save it as a CSV file",
    (".json", ".jsonl", ".ndjson"): "pass a CSV or JSON Lines file of image names and labels",
    (".parquet", ".arrow", ".tfrecord", ".tfrec"): "save its images in one directory per class",
    (".mat", ".h5", ".hdf5", ".pkl", ".pickle", ".p", ".pt"): "save its arrays with numpy.savez",
}


class ReadOptions(NamedTuple):
    """The arguments of `read_dataset`."""

    test_only: bool
    needs_labels: bool
    columns: ColumnOptions


def read_directory(directory: Path, options: ReadOptions) -> Dataset:
    """Read the dataset in `directory`, in whichever supported format it is stored.

    Args:
        directory: The root directory of the dataset.
        options: The arguments of `read_dataset`.

    Raises:
        InputError: If the directory contains no dataset, or is ambiguous.
    """
    if idx.find_idx_files(directory):
        return idx.read_idx_directory(directory, options.test_only, options.needs_labels)
    listing = list_files(directory)
    image_files = listing.image_files
    if len(image_files) <= MAX_PREVIEW_COUNT and len({file[:-1] for file in image_files}) < 2:
        for read in ARRAY_READERS:
            if dataset := read(listing, options):
                notes = listing.notes + describe_exclusion(image_files, "beside the data files")
                return replace(dataset, notes=(*dataset.notes, *notes))
    if image_files:
        return read_image_directory(listing, options.needs_labels, options.columns)
    hints = (
        f"for {file[-1]}, {hint}"
        for file in listing.other_files
        if (hint := get_unsupported_format_hint(file[-1]))
    )
    details = "".join(f" ({note})" for note in listing.notes)
    raise InputError(
        f"the directory contains no images, IDX files, arrays or tables{details}; "
        + next(hints, "pass a directory with one subdirectory per class")
    )


def get_unsupported_format_hint(file_name: str) -> str | None:
    """Return conversion instructions if `file_name` has a common but unsupported format."""
    if file_name in (
        catalog.CIFAR_ARCHIVE,
        *catalog.CIFAR_BATCHES["train"],
        *catalog.CIFAR_BATCHES["test"],
    ):
        directory = get_data_directory() / "cifar10"
        return f"move CIFAR-10's files into {directory}, and give the name cifar10"
    suffix = ".pkl" if file_name.startswith("data_batch_") else get_suffix(file_name)  # CIFAR
    hints = (hint for suffixes, hint in _UNSUPPORTED_FORMAT_HINTS.items() if suffix in suffixes)
    return next(hints, None)


def _read_nested_idx_files(listing: Listing, options: ReadOptions) -> Dataset | None:
    """Read IDX files in a subdirectory, such as torchvision's `MNIST/raw`."""
    directories = {
        # Kaggle stores each file in a directory with the same name.
        "/".join(file[:-2] if file[-2:-1] == file[-1:] else file[:-1])
        for file in listing.other_files
        if idx.is_idx_filename(file[-1])
    }
    if len(directories) > 1:
        raise InputError(f"found several datasets ({format_names(directories)}); pass one of them")
    if not directories:
        return None
    directory = listing.root / directories.pop()
    return idx.read_idx_directory(directory, options.test_only, options.needs_labels)


def _read_npy_directory(listing: Listing, options: ReadOptions) -> Dataset | None:
    """Read one `.npy` file per array."""
    files = listing.select_by_suffix(".npy")
    if (directory_count := len({file[:-1] for file in files})) > 1:
        raise InputError(
            f".npy files must be in 1 directory, got {directory_count}; stack the examples into "
            "one .npz file"
        )
    paths = [Path(listing.get_path(file)) for file in files]
    return read_npy_files(paths, options.needs_labels) if paths else None


def _read_split_files(listing: Listing, options: ReadOptions) -> Dataset | None:
    """Read a single `.npz` file or table, or one per split, such as `mnist_train.csv`."""
    files = listing.select_by_suffix(".npz")
    if not files and not _has_label_table(listing):
        files = listing.select_by_suffix(".csv", ".tsv")
    # Kaggle repeats each file in a directory with the same name.
    files = [*{file[-1]: file for file in files if "submission" not in file[-1].lower()}.values()]
    if not files:
        return None

    def read_file(file: RelativePath, needs_labels: bool) -> Dataset:
        path = Path(listing.get_path(file))
        with add_error_context(file[-1]):
            if path.suffix.lower() == ".npz":
                return read_npz(path, needs_labels)
            return tables.read_table(path, *options.columns, needs_labels)

    if len(files) == 1:
        return read_file(files[0], options.needs_labels)
    file_names = format_names(file[-1] for file in files)
    file_by_split = {
        parsed.split: file for file in files if (parsed := parse_split_name(get_stem(file[-1])))
    }
    if len(file_by_split) < len(files) or TRAIN not in file_by_split:
        raise InputError(f"found several files ({file_names}); pass one of them")
    train = read_file(file_by_split[TRAIN], options.needs_labels)
    splits = {}
    for split, file in file_by_split.items():
        dataset = train if split == TRAIN else read_file(file, False)
        splits[split] = dataset.merge_splits()
        if dataset.label_column != train.label_column:
            splits[split] = splits[split]._replace(labels=None)
        elif dataset.feature_names != train.feature_names:
            raise InputError(f"{file[-1]} must have the same columns as {file_by_split[TRAIN][-1]}")
        elif split != TRAIN and train.label_column and options.needs_labels:
            splits[split] = read_file(file, True).merge_splits()
    metadata = replace(train, notes=(f"The splits are the files {file_names}.", *train.notes))
    return build_dataset(metadata, splits, options.needs_labels)


# In order of precedence. Each returns None if the directory has no files in its format.
ARRAY_READERS: tuple[Callable[[Listing, ReadOptions], Dataset | None], ...] = (
    _read_nested_idx_files,
    _read_npy_directory,
    _read_split_files,
)


def _has_label_table(listing: Listing) -> bool:
    """Return whether a table mentions every image, and therefore holds labels and not examples."""
    stems = [get_stem(file[-1]).encode(errors="ignore") for file in listing.image_files]
    for table_file in listing.select_by_suffix(".csv", ".tsv") if stems else ():
        with Path(listing.get_path(table_file)).open("rb") as file:
            preview = file.read(PREVIEW_SIZE)
        if all(stem in preview for stem in stems):
            return True
    return False
