"""Construction of a `Dataset` of image paths, from a directory or from a label table."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from nbrf_jax.data.dataset import Dataset, Split, build_dataset
from nbrf_jax.data.image_directory.directory_names import (
    TEST,
    TRAIN,
    UNLABELED,
    VALIDATION,
    contains_image_word,
    format_names,
    is_container_name,
    is_partition_name,
)
from nbrf_jax.data.image_directory.label_tables import (
    DETECTION_MESSAGE,
    FILE_COLUMN,
    ColumnOptions,
    ImageIndex,
    drop_existing_columns,
    parse_label_table,
)
from nbrf_jax.data.image_directory.labeling import (
    EMPTY_LAYOUT,
    find_detection_file,
    find_unsupported_label_files,
    label_images,
    merge_table_labels,
)
from nbrf_jax.data.image_directory.layouts import Assignment, ParsedLayout
from nbrf_jax.data.image_directory.listing import (
    Listing,
    RelativePath,
    describe_exclusion,
    exclude_non_examples,
    get_suffix,
    list_files,
)
from nbrf_jax.data.image_formats import IMAGE_SUFFIXES
from nbrf_jax.data.labels import match_classes, normalize_text, parse_labels
from nbrf_jax.data.tabular import columns
from nbrf_jax.data.tabular.columns import filter_names, is_number, is_number_list, resolve_columns
from nbrf_jax.data.tabular.csv_reader import JSON_SUFFIXES, inspect_csv, read_cells
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame

INSPECTED_ROW_COUNT, INSPECTED_COLUMN_COUNT = 100, 64
MAX_METADATA_COLUMN_COUNT = 8  # numeric columns in a label table, such as an age, a size and a box
_TABLE_DIRECTORY = re.compile(r"meta(data)?|labels?|annotations?|csvs?|splits?|lists?", re.I)


def read_image_directory(listing: Listing, needs_labels: bool, options: ColumnOptions) -> Dataset:
    """Read a directory of image files.

    Args:
        listing: The directory's files.
        needs_labels: If False, as for outlier and out-of-distribution sets, no layout is rejected.
        options: The user's selection of table columns.

    Returns:
        A dataset whose inputs are the image paths.
    """
    listing = exclude_non_examples(listing)
    try:
        layout = label_images(listing, options)
        if needs_labels:
            _check_labels(listing, layout)
        if needs_labels or {VALIDATION, TEST} & {split for split, _ in layout.assignments.values()}:
            return _build_dataset(listing, layout, needs_labels)
    except InputError:
        if needs_labels:
            raise
    assignments = dict.fromkeys(listing.image_files, Assignment(TRAIN, None))
    return _build_dataset(listing, ParsedLayout("a directory of images", assignments), False)


def read_image_table(path: Path, needs_labels: bool, options: ColumnOptions) -> Dataset | None:
    """Read the images that a table refers to.

    Args:
        path: A CSV, TSV, text or JSON Lines file.
        needs_labels: Whether the table must have a label column.
        options: The user's selection of table columns.

    Returns:
        A dataset whose inputs are the image paths, or None if the table holds features or pixels.
    """
    if path.suffix.lower() in JSON_SUFFIXES:
        head = read_cells(path).frame.head(INSPECTED_ROW_COUNT)
    else:
        head = inspect_csv(path, [options.label_column or "", *options.drop_columns]).head
    head = drop_existing_columns(head, options.drop_columns).iloc[:, :INSPECTED_COLUMN_COUNT]
    path_columns = [
        name for name in head if any(get_suffix(cell) in IMAGE_SUFFIXES for cell in head[name])
    ]
    feature_count = _count_feature_columns(head)
    if not path_columns and not _may_contain_image_ids(head, feature_count):
        return None

    cells = read_cells(path)
    image_paths = list(cells.frame.get(path_columns[0], ())) if path_columns else []
    listing = _list_referenced_images(path, image_paths)
    table_file, index = path.relative_to(listing.root).parts, ImageIndex(listing.image_files)
    table = parse_label_table(cells, table_file, index, options, set())
    if not table or not table.rows or not table.matches_listing(listing):
        if path_columns and feature_count < 2:
            raise InputError(
                f"the table's images, such as {head[path_columns[0]].iloc[0]}, were not found "
                f"below {path.parent}; move the table into their directory"
            )
        return None
    resolve_columns(options.drop_columns, list(cells.frame.columns))  # raises for an unknown name
    if needs_labels and not table.label_column:
        raise InputError(table.error or "the table has no labels; add a column named label")
    if len({row.split for row in table.rows}) == 1:
        table = table._replace(rows=[row._replace(split=None) for row in table.rows])
    listing = Listing(listing.root, list(dict.fromkeys(row.file for row in table.rows)))
    layout = merge_table_labels(listing, EMPTY_LAYOUT, [table])
    if feature_count > 1:
        layout = layout.append_notes(
            "The examples are the images. To use the numeric columns, drop the image column."
        )
    return _build_dataset(listing, layout, needs_labels)


def _check_labels(listing: Listing, layout: ParsedLayout) -> None:
    """Reject unlabeled images, and storage directories that would be read as classes."""
    if layout.is_table_only:
        return
    assignments = {
        file: assignment
        for file, assignment in layout.assignments.items()
        if assignment.split != UNLABELED
    }
    splits = {split for split, _ in assignments.values()}
    labels = {
        label for split, label in assignments.values() if split == TRAIN or TRAIN not in splits
    }
    classes = set(filter(None, labels))
    unsupported_files = find_unsupported_label_files(listing)
    are_partitions = all(
        (contains_image_word(name) and re.search(r"\d", name))
        or (is_partition_name(name) and unsupported_files)
        for name in classes
    )
    is_storage = len(classes) < 2 or are_partitions or any(map(is_container_name, classes))
    if is_storage and (detection_file := find_detection_file(listing, (".txt", ".xml", ".json"))):
        raise InputError(f"{detection_file} indicates that {DETECTION_MESSAGE}")
    if not classes or (are_partitions and len(classes) > 1):
        message = "the images have no labels"
        if directories := {"/".join(file[:-1]) for file in listing.image_files} - {""}:
            message += f": found no class directories, only {format_names(directories)}"
        if listing.has_masks:
            message += ", and masks, which are for segmentation"
        hint = (
            f"save the labels in {unsupported_files[0]} as"
            if unsupported_files
            else "put each class in a separate directory, or add"
        )
        raise InputError(f"{message}; {hint} a CSV file of image names and labels")
    # A split may be entirely unlabeled, like a competition's test set, but not partially.
    labeled_splits = {split for split, label in assignments.values() if label}
    for file, (split, label) in assignments.items():
        if label is None and split in labeled_splits and layout.label_column is None:
            raise InputError(
                f"{'/'.join(file)} is in no class directory; move it into one, or remove it"
            )


def _build_dataset(listing: Listing, layout: ParsedLayout, needs_labels: bool) -> Dataset:
    """Group the image paths by split. Unlabeled images are excluded if `needs_labels` is set."""
    labels_by_split: dict[str, dict[RelativePath, str | None]] = defaultdict(dict)
    for file, (split, label) in layout.assignments.items():
        labels_by_split[split][file] = label
    unlabeled_files = list(labels_by_split.pop(UNLABELED, ()))
    notes = [*listing.notes, *layout.notes]
    notes += describe_exclusion(unlabeled_files, "in a directory of unlabeled images")
    if classes := set(filter(None, labels_by_split[TRAIN].values())):
        for split in (VALIDATION, TEST):
            notes += _align_class_names(labels_by_split[split], classes, split)

    splits = {}
    for split, labels in labels_by_split.items():
        if needs_labels:
            unlabeled_files = [file for file, label in labels.items() if label is None]
            noun = "image" if split == TRAIN else f"{split} image"
            notes += describe_exclusion(unlabeled_files, "with no label", noun)
            labels = {file: label for file, label in labels.items() if label}
        if labels:
            paths, values = (
                np.array(list(map(listing.get_path, labels)), object),
                [*labels.values()],
            )
            splits[split] = Split(paths, None if None in values else np.array(values))
    if layout.is_table_only and needs_labels:
        # Integer labels are parsed as integers, as in any other table, jointly for all splits.
        values = parse_labels(label for split in splits.values() for label in split.labels)  # type: ignore[union-attr]
        offsets = np.cumsum([len(split.inputs) for split in splits.values()])[:-1]
        for split, split_labels in zip(splits, np.split(values, offsets), strict=True):
            splits[split] = Split(splits[split].inputs, split_labels)
    metadata = Dataset(
        None, layout=layout.description, label_column=layout.label_column, notes=tuple(notes)
    )
    return build_dataset(metadata, splits, needs_labels)


def _align_class_names(
    labels: dict[RelativePath, str | None], classes: set[str], split: str
) -> list[str]:
    """Rename held-out `labels` in place to match `classes` (`Cat` to `cat`), and return notes."""
    class_by_key = {normalize_text(name).casefold(): name for name in classes if len(name) > 1}
    names = set(filter(None, labels.values()))
    renames = {
        name: class_by_key[key]
        for name in sorted(names - classes)
        if (key := normalize_text(name).casefold()) in class_by_key
    }
    if names and not renames and (match_classes(list(classes), list(names)) < 0).all():
        if len(names) > 1:
            raise InputError(
                f"the {split} classes ({format_names(names)}) match none of the training classes "
                f"({format_names(classes)}); rename them, or pass them as `foreign`"
            )
        # A single directory that is not a class, such as `test/unknown`, holds unlabeled images.
        labels.update(dict.fromkeys(labels))
        return []
    labels.update({file: renames[label] for file, label in labels.items() if label in renames})
    reported = [name for name in renames if normalize_text(name) != normalize_text(renames[name])]
    if not reported:
        return []
    note = f"The {split} class {reported[0]} is read as the training class {renames[reported[0]]}"
    return [note + (f", and likewise {len(reported) - 1} more." if len(reported) > 1 else ".")]


def _count_feature_columns(head: "DataFrame") -> int:
    """Count the numeric columns, after the first, that are not IDs, labels or binary flags."""
    names = head.columns[1:]
    excluded = filter_names(columns.IDENTIFIER_PATTERN, names) + filter_names(
        columns.LIKELY_LABEL_PATTERN, names
    )
    value_sets = [set(head[name]) - {""} for name in names if name not in excluded]
    return sum(len(values) > 2 and all(map(is_number, values)) for values in value_sets)


def _may_contain_image_ids(head: "DataFrame", feature_count: int) -> bool:
    """Return False for a feature table, whose IDs could match numbered images by coincidence."""
    if any(map(is_number_list, head.iloc[0])) or filter_names(columns.PIXEL_PATTERN, head.columns):
        return False
    if filter_names(FILE_COLUMN, head.columns):
        return feature_count <= MAX_METADATA_COLUMN_COUNT
    is_narrow = len(head.columns) < INSPECTED_COLUMN_COUNT
    return (
        bool(is_narrow or filter_names(columns.IDENTIFIER_PATTERN, head.columns))
        and feature_count < 2
    )


def _list_referenced_images(table_path: Path, image_paths: list[str]) -> Listing:
    """List `image_paths` if most of them exist, and otherwise all images near the table."""
    directory = table_path.parent
    paths = dict.fromkeys(
        Path(os.path.normpath(directory / path.replace("\\", "/"))) for path in image_paths
    )
    existing_paths = [path for path in paths if os.path.isfile(path)]  # noqa: PTH113
    if 2 * len(existing_paths) > len(paths):
        root = Path(os.path.commonpath([directory, *existing_paths]))
        return Listing(root, [path.relative_to(root).parts for path in existing_paths])
    root = directory.parent if _TABLE_DIRECTORY.fullmatch(directory.name) else directory
    return list_files(root, best_effort=True)
