"""Resolution of the labels and splits from directory names, label tables and file names.

Each function in `LABEL_READERS` detects one relationship between the directories and the tables.
It returns the resulting labels, returns None, or raises `InputError` if the two conflict.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from nbrf_jax.data.image_directory.directory_names import (
    TEST,
    TRAIN,
    VALIDATION,
    contains_image_word,
    find_split_in_path,
    format_names,
    is_auxiliary_name,
    is_container_name,
    is_partition_name,
    parse_split_name,
)
from nbrf_jax.data.image_directory.label_tables import (
    ColumnOptions,
    LabelRow,
    LabelTable,
    find_label_tables,
)
from nbrf_jax.data.image_directory.layouts import Assignment, ParsedLayout, parse_directory_layout
from nbrf_jax.data.image_directory.listing import (
    Listing,
    RelativePath,
    describe_exclusion,
    get_stem,
)
from nbrf_jax.data.tabular import columns
from nbrf_jax.errors import InputError

EMPTY_LAYOUT = ParsedLayout("", {})

_UNSUPPORTED_SUFFIXES = (
    ".xlsx",
    ".xls",
    ".ods",
    ".json",
    ".mat",
    ".parquet",
    ".xml",
    ".pkl",
    ".db",
)
_LABEL_FILE = re.compile(r"label|anno|meta|truth|train|data", re.I)
_REQUIRED_TABLE = re.compile(r"train|val|test|label|class", re.I)
_DETECTION_FILE = re.compile(
    r".*coco.*\.json|instances_.*\.json|data\.yaml|.*darknet\.labels", re.I
)
_CLASS_AND_NUMBER = re.compile(r"([^\W\d_]{2,}(?:[-_ ][^\W\d_]+)*)(?:[._-]| \(?)\d+\)?")
# File name prefixes that cameras and programs generate.
_GENERIC_PREFIX = re.compile(
    r"\b(img|imgs|image|dsc[nf]?|dji|gopr|pxl|mvimg|photo|pic|picture|screenshot|frame|scan|file"
    r"|download|images|untitled|capture|copy|id)\b"
)


class LabelSources(NamedTuple):
    """The input of a label reader."""

    listing: Listing
    layout: ParsedLayout  # from directory names or file names
    classes: set[str]  # the training classes of `layout`
    tables: list[LabelTable]
    label_column: str | None  # the user's selection

    @property
    def labeled_tables(self) -> list[LabelTable]:
        """The tables that provide labels."""
        return [table for table in self.tables if table.label_column]


def label_images(listing: Listing, options: ColumnOptions) -> ParsedLayout:
    """Determine the split and label of each image.

    Args:
        listing: The dataset's files.
        options: The user's selection of table columns.

    Raises:
        InputError: If the sources of labels are ambiguous or conflict.
    """
    try:
        layout = parse_directory_layout(listing.image_files)
    except InputError:
        # Ambiguous directories do not matter if tables provide the labels.
        if not (layout := _apply_tables(listing, EMPTY_LAYOUT, options)).assignments:
            raise
        return layout
    if unsupported_files := find_unsupported_label_files(listing):
        layout = layout.append_notes(f"{unsupported_files[0]} is not read; save labels as CSV.")
    try:
        layout = _apply_tables(listing, layout, options)
    except InputError:
        # Oxford-IIIT Pet has classes in file names, and split lists with ambiguous numeric columns.
        file_name_layout = _read_file_name_labels(listing, layout)
        if file_name_layout is None or listing.select_by_suffix(".csv", ".jsonl"):
            raise
        return _apply_tables(listing, file_name_layout, options)
    return layout if layout.label_column else _read_file_name_labels(listing, layout) or layout


def merge_table_labels(
    listing: Listing, layout: ParsedLayout, tables: list[LabelTable]
) -> ParsedLayout:
    """Label the images from tables only.

    Args:
        listing: The images to label.
        layout: Provides the validation and test splits, which take precedence over the tables'.
        tables: At least one table.

    Raises:
        InputError: If an image has two labels, or is in both the training and the test split.
    """
    rows: dict[RelativePath, LabelRow] = {}
    for table in tables:
        for row in table.rows:
            previous = rows.get(row.file, row)
            if previous.label and row.label and previous.label != row.label:
                raise InputError(
                    f"{'/'.join(row.file)} has more than one label, {previous.label!r} and, in "
                    f"{table.name}, {row.label!r}; assign one label per image"
                )
            splits = {previous.split, row.split}
            if splits == {TRAIN, TEST}:
                raise InputError(
                    f"{'/'.join(row.file)} is listed in both the training and the test split, the "
                    f"second time in {table.name}; remove one of its rows"
                )
            split = VALIDATION if VALIDATION in splits else previous.split or row.split
            rows[row.file] = LabelRow(row.file, split, previous.label or row.label)

    assignments = {}
    for file in listing.image_files:
        _, table_split, label = rows.get(file, (file, None, None))
        split = layout.assignments[file].split if file in layout.assignments else None
        if split not in (VALIDATION, TEST):
            split = find_split_in_path(file[:-1])
        assignments[file] = Assignment(
            split if split in (VALIDATION, TEST) else table_split or TRAIN, label
        )
    used_tables = [table for table in tables if table.label_column] or tables
    missing_files = [file for table in used_tables for file in table.missing_files]
    return ParsedLayout(
        f"images labeled by {format_names(table.name for table in used_tables)}",
        assignments,
        tuple(describe_exclusion(missing_files, "with no matching image", "row")),
        used_tables[0].label_column,
        is_table_only=True,
    )


def find_unsupported_label_files(listing: Listing) -> list[str]:
    """Return the files in `listing` that are named as label files but have unsupported formats."""
    files = listing.select_by_suffix(*_UNSUPPORTED_SUFFIXES)
    return ["/".join(file) for file in files if _LABEL_FILE.search(file[-1])]


def find_detection_file(listing: Listing, annotation_suffixes: tuple[str, ...]) -> str | None:
    """Return a file that identifies a COCO, YOLO or Pascal VOC detection dataset, if any.

    Args:
        listing: The dataset's files.
        annotation_suffixes: The suffixes of per-image annotation files to consider.
    """
    for file in listing.other_files:
        if _DETECTION_FILE.fullmatch(file[-1]):
            return "/".join(file)
    stems = {get_stem(file[-1]) for file in listing.image_files}
    candidates = listing.select_by_suffix(*annotation_suffixes)
    annotations = [file for file in candidates if get_stem(file[-1]) in stems]
    return "/".join(annotations[0]) if 2 * len(annotations) > len(stems) else None


def _apply_tables(listing: Listing, layout: ParsedLayout, options: ColumnOptions) -> ParsedLayout:
    classes = {label for split, label in layout.assignments.values() if label and split == TRAIN}
    tables = find_label_tables(listing, options, classes)
    sources = LabelSources(listing, layout, classes, tables, options.label_column)
    return next(result for read in LABEL_READERS if (result := read(sources)))


def _read_table_labels(sources: LabelSources) -> ParsedLayout | None:
    """Use the tables if the user selects a label column, or no directories are classes."""
    listing, layout, classes, tables, label_column = sources
    if label_column is None and len(classes) > 1 and not all(map(_is_storage_name, classes)):
        return None
    if label_column is not None and not sources.labeled_tables:
        raise InputError(
            _get_first_error(tables)
            or f"`label_column` requires a table that lists the images, got {label_column!r} and "
            "found no such table; omit it"
        )
    # A table's error is fatal unless other tables label all of its training images.
    labeled_files = {row.file for table in tables for row in table.rows if row.label}
    for table in tables:
        if table.error and (
            not labeled_files
            or (not table.rows and _REQUIRED_TABLE.search(table.name))
            or any(row.file not in labeled_files and row.split != TEST for row in table.rows)
        ):
            raise InputError(table.error)
    if sources.labeled_tables:
        layout = merge_table_labels(listing, layout, tables)
    return _append_error_note(layout, tables)


def _read_overriding_table_labels(sources: LabelSources) -> ParsedLayout | None:
    """Use the tables if they assign most images to classes other than the directory names."""
    listing, layout, classes, tables, _ = sources
    overriding_tables = [
        table for table in sources.labeled_tables if _overrides_directories(table, layout, classes)
    ]
    covered_files = {row.file for table in overriding_tables for row in table.rows}
    training_count = sum(split == TRAIN for split, _ in layout.assignments.values())
    if not overriding_tables or 2 * len(covered_files) < training_count:
        return None
    note = f"The labels are from the table, not the directory names ({format_names(classes)})."
    return merge_table_labels(listing, layout, tables).append_notes(note)


def _read_directory_labels(sources: LabelSources) -> ParsedLayout:
    """Use the directory names. Tables provide only missing labels and splits."""
    layout = _fill_missing_labels(sources.layout, sources.labeled_tables, sources.classes)
    return _apply_split_lists(_append_error_note(layout, sources.tables), sources.tables)


# In order of precedence. The last reader accepts every input.
LABEL_READERS: tuple[Callable[[LabelSources], ParsedLayout | None], ...] = (
    _read_table_labels,
    _read_overriding_table_labels,
    _read_directory_labels,
)


def _read_file_name_labels(listing: Listing, layout: ParsedLayout) -> ParsedLayout | None:
    """Read `cat.12.jpg` and `great_dane_3.jpg`, if all training images are named that way."""

    def parse_class(file: RelativePath) -> str | None:
        return match[1] if (match := _CLASS_AND_NUMBER.fullmatch(get_stem(file[-1]))) else None

    labels = {file: label for file, (split, label) in layout.assignments.items() if split == TRAIN}
    distinct_labels, has_other_splits = set(labels.values()), len(labels) < len(layout.assignments)
    # A single class directory beside a test split is a real class, like MVTec's `train/good`.
    if len(distinct_labels) > 1 or (any(distinct_labels) and has_other_splits):
        return None
    class_counts = Counter(map(parse_class, labels))
    if (
        len(class_counts) < 2
        or min(class_counts.values()) < 2
        or not all(name and _is_plausible_class(name) for name in class_counts)
        or find_detection_file(listing, (".txt",))
    ):
        return None
    assignments = {
        file: Assignment(split, label if (label := parse_class(file)) in class_counts else None)
        for file, (split, _) in layout.assignments.items()
    }
    description = "images whose file names start with the class"
    return replace(layout, description=description, assignments=assignments)


def _is_plausible_class(prefix: str) -> bool:
    return not (
        parse_split_name(prefix)
        or is_partition_name(f"{prefix}1")
        or _GENERIC_PREFIX.search(columns.normalize_name(prefix))
    )


def _is_storage_name(name: str) -> bool:
    """Return whether a directory name describes where images are stored and not their class."""
    return bool(
        is_partition_name(name)
        or is_container_name(name)
        or is_auxiliary_name(name)
        or contains_image_word(name)
        or parse_split_name(name)
    )


def _get_first_error(tables: list[LabelTable]) -> str | None:
    return next((table.error for table in tables if table.error), None)


def _append_error_note(layout: ParsedLayout, tables: list[LabelTable]) -> ParsedLayout:
    error = _get_first_error(tables)
    return layout.append_notes(f"A table's labels are not used ({error}).") if error else layout


def _pair_labels(table: LabelTable, layout: ParsedLayout) -> set[tuple[str, str]]:
    """Return the distinct (table label, directory label) pairs of the table's images."""
    return {
        (row.label, assignment.label)
        for row in table.rows
        if row.label and (assignment := layout.assignments.get(row.file)) and assignment.label
    }


def _is_one_to_one(pairs: set[tuple[str, str]]) -> bool:
    return len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values()))


def _overrides_directories(table: LabelTable, layout: ParsedLayout, classes: set[str]) -> bool:
    """Return whether the table has unrelated classes, and raise if it contradicts `classes`."""
    pairs = _pair_labels(table, layout)
    if _is_one_to_one(pairs):
        return False
    table_classes = {table_label for table_label, _ in pairs}
    if table.is_explicit and table_classes.isdisjoint(classes):
        return True
    has_likely_name = columns.filter_names(columns.LIKELY_LABEL_PATTERN, [table.label_column or ""])
    if table.is_explicit or (has_likely_name and len(pairs) > len(table_classes)):
        raise InputError(
            f"column {table.label_column!r} of {table.name} and the directories "
            f"({format_names(classes)}) label the images differently; select the table's labels "
            "with `label_column`, or the directory names with `drop_columns`"
        )
    return False


def _fill_missing_labels(
    layout: ParsedLayout, tables: list[LabelTable], classes: set[str]
) -> ParsedLayout:
    """Label images outside class directories, such as a flat test set, from the tables."""
    class_by_label = {str(int(name)): name for name in classes if name.isdecimal()}
    class_by_label |= {name: name for name in classes}
    for table in tables:
        if _is_one_to_one(pairs := _pair_labels(table, layout)):
            class_by_label |= dict(pairs)
        else:
            note = f"The labels are from the directory names, not {table.name}."
            layout = layout.append_notes(note)
    assignments = dict(layout.assignments)
    for table in tables:
        new_labels = [
            (file, label)
            for file, _, label in table.rows
            if label and file in assignments and assignments[file].label is None
        ]
        if 2 * sum(label in class_by_label for _, label in new_labels) > len(new_labels):
            for file, label in new_labels:
                assignments[file] = assignments[file]._replace(
                    label=class_by_label.get(label, label)
                )
            description = f"{layout.description}, and images labeled by {table.name}"
            layout = replace(layout, description=description, label_column=table.label_column)
    return replace(layout, assignments=assignments)


def _apply_split_lists(layout: ParsedLayout, tables: list[LabelTable]) -> ParsedLayout:
    """Split a dataset that has no test directory by lists such as Food-101's `test.txt`."""
    split_lists = [table for table in tables if any(row.split for row in table.rows)]
    splits_by_file = defaultdict(set)
    for table in split_lists:
        for file, split, _ in table.rows:
            if split:
                splits_by_file[file].add(split)
    listed_splits = set().union(*splits_by_file.values())
    if listed_splits <= {TRAIN} or any(split == TEST for split, _ in layout.assignments.values()):
        return layout
    list_names = format_names(table.name for table in split_lists)
    if any(TEST in splits and len(splits) > 1 for splits in splits_by_file.values()):
        return layout.append_notes(
            f"The lists {list_names} define conflicting splits: none is used."
        )
    assignments, unlisted_files = {}, []
    for file, (split, label) in layout.assignments.items():
        if split != TRAIN:
            assignments[file] = Assignment(split, label)
        elif TRAIN in listed_splits and file not in splits_by_file:
            unlisted_files.append(file)
        else:
            assignments[file] = Assignment(next(iter(splits_by_file[file] - {TRAIN}), TRAIN), label)
    description = f"{layout.description}, split by {list_names}"
    layout = replace(layout, description=description, assignments=assignments)
    return layout.append_notes(*describe_exclusion(unlisted_files, "in no split list"))
