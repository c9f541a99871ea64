"""`read_dataset`, which dispatches a source name or path to the reader of its format."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from numpy import ndarray

from nbrf_jax.data.archives import extract_archive
from nbrf_jax.data.dataset import Dataset
from nbrf_jax.data.formats.catalog import CATALOG, get_class_names, read_catalog_dataset
from nbrf_jax.data.formats.idx import is_idx_filename
from nbrf_jax.data.formats.npz import read_npz
from nbrf_jax.data.formats.tfds import read_tfds
from nbrf_jax.data.image_directory.image_datasets import read_image_table
from nbrf_jax.data.image_directory.label_tables import LABEL_TABLE_SUFFIXES, ColumnOptions
from nbrf_jax.data.image_directory.readers import (
    ReadOptions,
    get_unsupported_format_hint,
    read_directory,
)
from nbrf_jax.data.image_formats import IMAGE_SUFFIXES
from nbrf_jax.data.tabular.tables import TABLE_SUFFIXES, read_table
from nbrf_jax.errors import InputError, add_error_context

# Each bundled sample, and the catalog dataset that it is drawn from.
SAMPLES = {"sample": "mnist", "fashion_sample": "fashion_mnist"}
SAMPLE_DIRECTORY = Path(__file__).parent / "sample"
TFDS_PREFIX = "tfds:"


def resolve_source(source: str) -> str:
    """Return the canonical name or the absolute path of `source`.

    "mnist" is a dataset name, whereas "./mnist" is a path.

    >>> resolve_source("Fashion-MNIST")
    'fashion_mnist'
    """
    if source.lower().startswith(TFDS_PREFIX):
        return TFDS_PREFIX + source[len(TFDS_PREFIX) :]
    for name in (*SAMPLES, *CATALOG):
        if name.replace("_", "") == source.lower().replace("-", "").replace("_", ""):
            return name
    return str(Path(source).expanduser().resolve())


def read_dataset(
    source: str,
    test_only: bool = False,
    needs_labels: bool = True,
    label_column: str | None = None,
    drop_columns: tuple[str, ...] = (),
) -> Dataset:
    """Read a dataset from any supported source.

    Args:
        source: A dataset name, `tfds:NAME`, a directory, a `.zip`, an `.npz` or a table.
        test_only: Whether the reader may skip the training split.
        needs_labels: If false, unlabelled examples are kept, and image files are accepted in any
            directory layout.
        label_column: The table column that holds the labels; inferred by default.
        drop_columns: The table columns to exclude.

    Returns:
        The splits, and how the source was interpreted. Image files are returned as paths.

    Raises:
        InputError: If the source is missing, invalid or ambiguous.

    >>> images, labels = read_dataset("sample").test
    >>> images.shape, labels.shape
    ((1000, 28, 28), (1000,))
    """
    options = ReadOptions(test_only, needs_labels, ColumnOptions(label_column, tuple(drop_columns)))
    with add_error_context(source):
        resolved = resolve_source(source)
        dataset = next(filter(None, (read(resolved, options) for read in READERS)))
        if label_column is not None and needs_labels and dataset.label_column is None:
            raise InputError(
                f"`label_column` is {label_column!r}, but the labels come from no table; omit it"
            )
    return dataset


def get_default_ood_sources(source: str) -> tuple[str, ...]:
    """Return the default out-of-distribution sources for `source`. None needs a download."""
    return ("fashion_sample",) if source == "sample" else ()


def read_ood_inputs(
    sources: Sequence[str], read: Callable[..., Dataset] = read_dataset
) -> dict[str, ndarray]:
    """Read out-of-distribution (OOD) test sets.

    Args:
        sources: Dataset names or paths.
        read: A function that takes the first three parameters of `read_dataset`.

    Returns:
        Each source's test inputs [count, ...], or all of its inputs if it has no test split. The
        key is the shortest suffix of the source's path that is unique.
    """
    # The key "unseen" is reserved for the classes that were excluded from training.
    paths = [Path("unseen"), *map(Path, dict.fromkeys(map(resolve_source, sources)))]

    def list_candidate_keys(path: Path) -> list[str]:
        if not path.is_absolute():
            return [str(path)]
        parts = (path if path.is_dir() else path.with_suffix("")).parts
        return ["/".join(parts[-depth:]) for depth in range(1, len(parts))] + [str(path)]

    def choose_key(path: Path) -> str:
        other_keys = {key for other in paths if other != path for key in list_candidate_keys(other)}
        return next((key for key in list_candidate_keys(path) if key not in other_keys), str(path))

    return {choose_key(path): read(str(path), True, False).splits[-1].inputs for path in paths[1:]}


def _read_sample(source: str, options: ReadOptions) -> Dataset | None:
    if source not in SAMPLES:
        return None
    sample = read_npz(SAMPLE_DIRECTORY / f"{source}.npz")
    class_names = get_class_names(SAMPLES[source])
    return replace(sample, class_names=class_names, layout="the sample in the package")


def _read_catalog(source: str, options: ReadOptions) -> Dataset | None:
    return read_catalog_dataset(source, options.test_only) if source in CATALOG else None


def _read_tensorflow_dataset(source: str, options: ReadOptions) -> Dataset | None:
    if not source.startswith(TFDS_PREFIX):
        return None
    return read_tfds(source.removeprefix(TFDS_PREFIX), options.test_only, options.needs_labels)


def _read_directory(source: str, options: ReadOptions) -> Dataset | None:
    path = Path(source)
    return read_directory(path, options) if path.is_dir() else None


def _read_zip(source: str, options: ReadOptions) -> Dataset | None:
    return (
        read_directory(extract_archive(Path(source)), options)
        if _is_file(source, [".zip"])
        else None
    )


def _read_annotation_table(source: str, options: ReadOptions) -> Dataset | None:
    if not _is_file(source, LABEL_TABLE_SUFFIXES):
        return None
    return read_image_table(Path(source), options.needs_labels, options.columns)


def _read_numeric_table(source: str, options: ReadOptions) -> Dataset | None:
    if not _is_file(source, TABLE_SUFFIXES):
        return None
    return read_table(Path(source), *options.columns, options.needs_labels)


def _read_numpy_file(source: str, options: ReadOptions) -> Dataset:
    """Read a file with any other suffix as NumPy data, or explain why it is unsupported."""
    path = Path(source)
    if not path.is_file():
        raise InputError(
            f"there is no dataset {path.name!r} in {path.parent}; pass a directory, a .zip, .npz "
            f"or CSV file, tfds:NAME or one of {', '.join([*SAMPLES, *CATALOG])}"
        )
    suffix = path.suffix.lower()
    if is_idx_filename(path.name) or suffix in IMAGE_SUFFIXES:
        raise InputError("this is a single file of a dataset; pass its directory")
    if hint := get_unsupported_format_hint(path.name):
        raise InputError(f"{suffix or 'such'} files are not supported; {hint}")
    return read_npz(path, options.needs_labels)


def _is_file(source: str, suffixes: Sequence[str]) -> bool:
    return Path(source).suffix.lower() in suffixes and Path(source).is_file()


# Tried in order. A reader returns None if the source is not in its format; the last never does.
READERS: tuple[Callable[[str, ReadOptions], Dataset | None], ...] = (
    _read_sample,
    _read_catalog,
    _read_tensorflow_dataset,
    _read_directory,
    _read_zip,
    _read_annotation_table,
    _read_numeric_table,
    _read_numpy_file,
)
