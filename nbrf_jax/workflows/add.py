"""Reading of examples to add to a model: a labelled data set, or one class's directory."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from nbrf_jax.data.dataset import Dataset
from nbrf_jax.data.image_directory.directory_names import (
    contains_image_word,
    is_container_name,
    is_partition_name,
    match_split,
    tokenize_name,
)
from nbrf_jax.data.image_directory.labeling import find_unsupported_label_files
from nbrf_jax.data.image_directory.listing import get_suffix, list_files
from nbrf_jax.data.sources import read_dataset, resolve_source
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.model.classifier import Model
from nbrf_jax.workflows.sort import is_unnamed_cluster, sanitize_class_name

_ANNOTATION_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
# A directory name made only of these words is not a class name.
_GENERIC_WORDS = frozenset(
    "new more extra folder untitled downloads desktop documents tmp temp inbox unknown dcim "  # noqa: SIM905
    "examples samples data batch group added to add".split()
)


def read_new_examples(
    model: Model, source: str, label_column: str | None, drop_columns: tuple[str, ...]
) -> Dataset:
    """Read a data set with a labelled training split, matched to a model's preprocessing.

    Args:
        model: the model that the examples will be added to.
        source: a data set, or a flat directory of images whose name is their class.
        label_column: the column of the data set's table that contains the labels.
        drop_columns: the columns of that table to ignore.
    """
    # Symbolic links are not resolved, because the link's name may be the class name.
    directory = Path(os.path.abspath(Path(source).expanduser()))  # noqa: PTH100
    try:
        dataset = read_dataset(source, False, True, label_column, drop_columns)
    except InputError:
        is_local_path = Path(resolve_source(source)).is_absolute()
        if label_column or not is_local_path or not _is_flat_image_directory(directory):
            raise
        dataset = _read_single_class(model, source, directory)
    with add_error_context(source):
        if dataset.train is None or dataset.train.labels is None:
            raise InputError("it has no labelled training examples; give each class a directory")
        dataset = model.preprocessing.align_dataset(dataset)
    assert dataset.train is not None and dataset.train.labels is not None
    labels = dataset.train.labels
    if labels.dtype.kind != "U":
        return dataset
    # Restore the class names that `Sorter` sanitised for use as directory names.
    original_names = {sanitize_class_name(name): name for name in model.class_names}
    labels = np.array([original_names.get(label, label) for label in labels.tolist()])
    return replace(dataset, train=dataset.train._replace(labels=labels))


def _is_flat_image_directory(directory: Path) -> bool:
    """Whether all images are directly in `directory`, which has no annotation files."""
    if not directory.is_dir():
        return False
    listing = list_files(directory)
    has_annotations = find_unsupported_label_files(listing) or any(
        get_suffix(components[-1]) in _ANNOTATION_SUFFIXES for components in listing.other_files
    )
    return {len(components) for components in listing.image_files} == {1} and not has_annotations


def _read_single_class(model: Model, source: str, directory: Path) -> Dataset:
    name = directory.name
    tokens = {token for token in tokenize_name(name) if not token.isdigit()}
    is_generic = (tokens and tokens <= _GENERIC_WORDS) or is_container_name(name)
    is_subset = match_split(name) or is_partition_name(name) or is_unnamed_cluster(directory)
    if (is_generic or contains_image_word(name) or is_subset) and name not in model.class_names:
        raise InputError(
            f"{source}: its images have no labels, and {name!r} does not look like a class name; "
            "rename the directory after their class, or give a directory of class directories"
        )
    dataset = read_dataset(source, needs_labels=False)
    split = dataset.merge_splits()
    split = split._replace(labels=np.full(len(split.inputs), name))
    return replace(dataset, train=split, test=None, layout="one class, named by its directory")
