"""Discovery and parsing of the tables and lists that refer to image files."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from nbrf_jax.data.image_directory.directory_names import (
    TEST,
    TRAIN,
    VALIDATION,
    find_split_in_path,
    match_split,
    parse_split_name,
)
from nbrf_jax.data.image_directory.listing import Listing, RelativePath, get_stem, get_suffix
from nbrf_jax.data.image_formats import IMAGE_SUFFIXES
from nbrf_jax.data.labels import find_missing_labels
from nbrf_jax.data.tabular import columns as column_names
from nbrf_jax.data.tabular.columns import filter_names, resolve_columns
from nbrf_jax.data.tabular.csv_reader import CellTable, read_cells
from nbrf_jax.data.tabular.label_column import (
    find_label_column,
    find_split_column,
    parse_label_column,
)
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

LABEL_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".jsonl", ".ndjson")
PREVIEW_SIZE = 2**16  # the number of leading characters that decide whether to parse a file
MAX_PIXEL_COLUMN_COUNT = 32  # a table with more holds pixels and not labels
SAMPLED_CELL_COUNT = 300
FILE_COLUMN = re.compile(r"(.* )?(image|img|file|photo|picture|pic)s?( ?(id|name|path|index))?")
DETECTION_MESSAGE = (
    "the dataset is for object detection or segmentation, with boxes or outlines instead of one "
    "class per image; crop the objects into class directories, or export it for classification"
)
_IGNORED_FILE = re.compile(r"submission|predictions|readme|licen[cs]e|credits|_boxes\.", re.I)
_BOX_COLUMN = re.compile(r"[xy] ?(min|max|1|2|center)|b?box.*|objects|encoded pixels")
_SPLIT_FLAG_COLUMN = re.compile(r"is (train|val|test)\w*( img| image)?")
_UNLABELED_VALUES = ("Unlabeled", "unlabeled", "unlabelled")


class ColumnOptions(NamedTuple):
    """The `label_column` and `drop_columns` arguments of `read_dataset`."""

    label_column: str | None = None
    drop_columns: tuple[str, ...] = ()


class LabelRow(NamedTuple):
    """A table row that matches an image."""

    file: RelativePath
    split: str | None
    label: str | None


class LabelTable(NamedTuple):
    """A table that refers to images, and may provide their labels and splits."""

    name: str
    rows: list[LabelRow]
    label_column: str | None = None
    is_explicit: bool = False  # whether the label column is named as one, or is a one-hot group
    missing_files: tuple[RelativePath, ...] = ()  # from the rows that match no image
    error: str | None = None  # the reason why its labels could not be read

    def matches_listing(self, listing: Listing) -> bool:
        """Return whether enough of the rows, or enough of the images in `listing`, matched."""
        return 2 * len(self.rows) >= min(len(self.missing_files), len(listing.image_files))

    def drop_labels(self) -> "LabelTable":
        """Return a copy that provides only splits."""
        rows = [row._replace(label=None) for row in self.rows]
        return self._replace(rows=rows, label_column=None, is_explicit=False)


class ImageIndex:
    """Constant-time lookup of an image by its path, file name or ID."""

    def __init__(self, files: list[RelativePath]) -> None:
        self._by_key: dict[str, list[RelativePath]] = defaultdict(list)
        self._by_parent_and_key: dict[tuple[str, str], list[RelativePath]] = defaultdict(list)
        for file in files:
            key = _make_lookup_key(file[-1])
            self._by_key[key].append(file)
            self._by_parent_and_key[_fold_case(file[-2]) if len(file) > 1 else "", key].append(file)
        self._splits = {path: find_split_in_path(path) for path in {file[:-1] for file in files}}
        self._directory_names = {_fold_case(name) for path in self._splits for name in path}
        # Training and test images often share numbers, so a row never matches the opposite split.
        self._opposite_splits: dict[str | None, str] = {TRAIN: TEST}
        if TEST in self._splits.values():
            self._opposite_splits[TEST] = TRAIN

    def __contains__(self, reference: str) -> bool:
        components = _split_path(reference)
        return bool(components) and _make_lookup_key(components[-1]) in self._by_key

    def find_image(
        self, reference: str, table_directory: RelativePath, split: str | None, label: str
    ) -> RelativePath | None:
        """Return the image that a table row refers to, or None if there is none.

        Args:
            reference: The row's path, file name or ID.
            table_directory: The directory that contains the table.
            split: The row's split, if known.
            label: The row's label, or an empty string.

        Raises:
            InputError: If several images match equally well.
        """
        if not (components := _split_path(reference)):
            return None
        key = _make_lookup_key(components[-1])
        candidates = self._by_key.get(key, [])

        def find_in_parent(name: str) -> list[RelativePath]:
            return self._by_parent_and_key.get((_fold_case(name), key), [])

        if len(components) == 1:
            adjacent = find_in_parent(table_directory[-1] if table_directory else "")
            candidates = [file for file in adjacent if file[:-1] == table_directory] or candidates
            if len(candidates) > 2 and not split:
                candidates = find_in_parent(label) or candidates
            if opposite := self._opposite_splits.get(split):
                candidates = [file for file in candidates if self._splits[file[:-1]] != opposite]
        # Any other parent directory predates a move of the images, and is ignored.
        elif _fold_case(components[-2]) in self._directory_names or match_split(components[-2]):
            candidates = find_in_parent(components[-2])

        tie_breakers: tuple[Callable[[RelativePath], int], ...] = (
            lambda file: _count_common_prefix(file[-2::-1], components[-2::-1]),
            lambda file: _count_common_prefix(file, table_directory),
            lambda file: components[-1] in (file[-1], get_stem(file[-1])),
            lambda file: self._splits[file[:-1]] == (split or TRAIN),
            lambda file: label in file[:-1],
        )
        for compute_score in tie_breakers:
            if len(candidates) > 1:
                best_score = max(map(compute_score, candidates))
                candidates = [file for file in candidates if compute_score(file) == best_score]
        if len(candidates) > 1:
            raise InputError(
                f"{reference!r} could be {'/'.join(candidates[0])} or {'/'.join(candidates[1])}; "
                "use each image's relative path in the table"
            )
        return candidates[0] if candidates else None


def find_label_tables(
    listing: Listing, options: ColumnOptions, classes: set[str]
) -> list[LabelTable]:
    """Parse every table in a directory that refers to its images.

    Args:
        listing: The directory's files.
        options: The user's column selection.
        classes: The class names that the directories provide.

    Returns:
        The tables. One whose label column is inconsistent with the best table's has no labels.
    """
    files = listing.select_by_suffix(*LABEL_TABLE_SUFFIXES)
    files = [file for file in files if not _IGNORED_FILE.search(file[-1])]
    index, tables = ImageIndex(listing.image_files if files else []), []
    for file in files:
        try:
            cells = _read_candidate_cells(Path(listing.get_path(file)), index)
            table = cells and parse_label_table(cells, file, index, options, classes)
        except (InputError, OSError) as error:
            name = "/".join(file)
            table = LabelTable(name, [], error=f"{name}: {error}")
        if table and table.matches_listing(listing):
            tables.append(table)
    if not (labeled_tables := [table for table in tables if table.label_column]):
        return tables
    best = max(labeled_tables, key=_rank_table)
    return [table if _is_consistent(table, best) else table.drop_labels() for table in tables]


def parse_label_table(
    cells: CellTable,
    file: RelativePath,
    index: ImageIndex,
    options: ColumnOptions,
    classes: set[str],
) -> LabelTable | None:
    """Match the rows of one table to images.

    Args:
        cells: The table's content.
        file: The table's path. Its name or directory may determine the split.
        index: The images to match.
        options: The user's column selection.
        classes: The class names that the directories provide.

    Returns:
        The table, or None if no column refers to the images.
    """
    frame, name = drop_existing_columns(cells.frame, options.drop_columns), "/".join(file)
    is_prediction_output = {"best_class", "score"} <= set(frame)
    if is_prediction_output or not (file_column := _find_file_column(frame, index)):
        return None
    if cells.has_header and file_column in index and not filter_names(FILE_COLUMN, [file_column]):
        frame.loc[0] = list(frame.columns)  # the presumed header is the first example
        frame = frame.sort_index()
    references, splits = frame.pop(file_column), _pop_splits(frame)
    table, labels = LabelTable(name, []), [""] * len(references)
    try:
        if extracted := _extract_labels(frame, references, options.label_column, classes):
            columns, labels = extracted
            is_explicit = len(columns) > 1 or bool(
                filter_names(column_names.LABEL_PATTERN, columns)
            )
            table = LabelTable(name, [], ", ".join(columns), is_explicit)
    except InputError as error:
        table = LabelTable(name, [], error=f"{name}: {error}")

    parsed_name = parse_split_name(get_stem(file[-1]))
    table_split = parsed_name.split if parsed_name else None
    split_hint = table_split or find_split_in_path(file[:-1])
    missing_files = []
    for reference, split, label in zip(references, splits, labels, strict=True):
        if image_file := index.find_image(reference, file[:-1], split or split_hint, label):
            table.rows.append(LabelRow(image_file, split or table_split, label or None))
        elif reference:
            missing_files.append((reference,))
    return table._replace(missing_files=tuple(missing_files))


def drop_existing_columns(frame: "DataFrame", drop_columns: tuple[str, ...]) -> "DataFrame":
    """Return `frame` without `drop_columns`, ignoring names that only other tables have."""
    existing = []
    for entry in drop_columns:
        for name in [entry] if entry in frame else entry.split(","):
            with suppress(InputError):
                existing += resolve_columns(name, list(frame.columns))
    return frame.drop(columns=existing)


def _split_path(reference: str) -> list[str]:
    return [name for name in reference.replace("\\", "/").split("/") if name not in ("", ".", "..")]


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _make_lookup_key(name: str) -> str:
    """Drop the image suffix and leading zeros, which conversions and spreadsheets change."""
    stem = _fold_case(get_stem(name) if get_suffix(name) in IMAGE_SUFFIXES else name)
    return stem.lstrip("0") if stem.isdecimal() else stem


def _count_common_prefix(first: Sequence[str], second: Sequence[str]) -> int:
    for count, (first_name, second_name) in enumerate(zip(first, second, strict=False)):
        if _fold_case(first_name) != _fold_case(second_name):
            return count
    return min(len(first), len(second))


def _read_candidate_cells(path: Path, index: ImageIndex) -> CellTable | None:
    """Read a table, or return None for prose, per-image annotations and pixel tables."""
    is_text_file = path.suffix.lower() == ".txt"
    if is_text_file and path.stem in index:
        return None
    if (
        path.name == "train_test_split.txt"
        and (list_path := path.with_name("images.txt")).is_file()
    ):
        # CUB-200 and its derivatives map IDs to paths in one file, and to splits in another.
        paths, flags = read_cells(list_path).frame, read_cells(path).frame
        if paths.shape[1] == flags.shape[1] == 2:
            paths.columns, flags.columns = ["id", "path"], ["id", "is_train"]
            return CellTable(paths.merge(flags).drop(columns="id"), True)
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        preview = file.read(PREVIEW_SIZE).replace("\0", "")
    header = preview.partition("\n")[0].split(",")
    if len(filter_names(column_names.PIXEL_PATTERN, header)) > MAX_PIXEL_COLUMN_COUNT:
        return None
    tokens = {*re.split(r"[\s,;]", preview), *re.split(r"[\n\t]", preview)}
    return (
        None if is_text_file and not any(token in index for token in tokens) else read_cells(path)
    )


def _rank_table(table: LabelTable) -> tuple[bool, bool, bool, int]:
    """Return a sort key that is highest for the most reliable label column."""
    has_likely_name = bool(
        filter_names(column_names.LIKELY_LABEL_PATTERN, [table.label_column or ""])
    )
    has_training_rows = any(row.split != TEST for row in table.rows)
    return table.is_explicit, has_likely_name, has_training_rows, len(table.rows)


def _is_consistent(table: LabelTable, best: LabelTable) -> bool:
    """Return False for a metadata column, such as the last one in an unlabeled test table."""
    if table.label_column == best.label_column or table.is_explicit:
        return True
    return {row.label for row in table.rows if row.label} <= {row.label for row in best.rows}


def _find_file_column(frame: "DataFrame", index: ImageIndex) -> str | None:
    """Prefer text and named columns: row numbers and class IDs also match numbered files."""
    match_counts, priorities = {}, {}
    for position, name in enumerate(frame.columns):
        values = frame[name].unique()
        sample = values[:: len(values) // SAMPLED_CELL_COUNT + 1]
        matches = [value for value in sample if value in index]
        is_text = not all(value.isdecimal() for value in matches)
        has_file_name = bool(filter_names(FILE_COLUMN, [name]))
        has_id_name = bool(filter_names(column_names.IDENTIFIER_PATTERN, [name]))
        is_counter = position == 0 or filter_names(column_names.ROW_NUMBER_PATTERN, [name])
        if matches and (is_text or has_file_name or has_id_name or is_counter):
            match_counts[name] = len(values) * len(matches) / len(sample)
            priorities[name] = (
                is_text,
                has_file_name,
                has_id_name and not name.startswith("Unnamed"),
            )
    max_count = max(match_counts.values(), default=0)
    candidates = [name for name, count in match_counts.items() if 2 * count >= max_count]
    return max(candidates, key=lambda name: (priorities[name], match_counts[name]), default=None)


def _pop_splits(frame: "DataFrame") -> list[str | None]:
    """Remove the split column from `frame`, if there is one, and return each row's split."""
    if flag_columns := filter_names(_SPLIT_FLAG_COLUMN, frame.columns):
        name = column_names.normalize_name(flag_columns[0])
        if_true = TRAIN if "train" in name else TEST if "test" in name else VALIDATION
        if_false = TEST if if_true == TRAIN else TRAIN
        flags = frame.pop(flag_columns[0])
        return [if_true if flag.lower() in ("1", "true", "yes") else if_false for flag in flags]
    if (splits := find_split_column(frame)) is None:
        return [None] * len(frame)
    del frame[splits.name]
    return list(splits)


def _extract_labels(
    frame: "DataFrame", references: "Series", label_column: str | None, classes: set[str]
) -> tuple[list[str], list[str]] | None:
    """Return the label column (or one-hot columns), and each row's label or an empty string."""
    box_columns = set(filter_names(_BOX_COLUMN, frame.columns))
    if box_columns and (
        references.duplicated().any() or "objects" in box_columns or {"xmin", "ymax"} <= box_columns
    ):
        raise InputError(DETECTION_MESSAGE)
    if label_column is None and not filter_names(column_names.LABEL_PATTERN, frame.columns):
        label_column = next((name for name in frame if set(frame[name]) <= classes), None)
    if not len(frame.columns) or (selection := find_label_column(frame, label_column)) is None:
        return None
    columns, values = selection
    is_labeled = ~find_missing_labels(values) & ~values.isin(_UNLABELED_VALUES)
    # Among classes 0, 1, 2, ..., -1 means unlabeled. Beside only 0 and 1, it is a class.
    if (values == "-1").any() and {"0", "2"} <= set(values):
        is_labeled &= values != "-1"
    if not is_labeled.any():
        return None
    labels = values[is_labeled]
    is_inferred = label_column is None and not filter_names(column_names.LABEL_PATTERN, columns)
    if is_inferred and len(labels) > 5 and labels.nunique() > 0.9 * len(labels):
        raise InputError(
            f"column {', '.join(columns)!r} has {labels.nunique():,} distinct values in "
            f"{len(labels):,} rows, so it is not a class label; add a column named label"
        )
    _check_single_label(set(labels))
    label_by_line = dict(
        zip(labels.index, map(str, parse_label_column(labels).tolist()), strict=True)
    )
    return columns, [label_by_line.get(line, "") for line in values.index]


def _check_single_label(labels: set[str]) -> None:
    """Reject `rust|scab` beside `rust` and `scab`. One compound such as `hot dog` is allowed."""
    for separator, allowed_count in ((r"\s*[|;,]\s*", 0), (" ", 1)):
        compounds = [
            label
            for label in sorted(labels)
            if len(components := re.split(separator, label)) > 1 and labels >= set(components)
        ]
        if len(compounds) > allowed_count:
            raise InputError(
                f"{compounds[0]!r} names more than one class, so the table is multi-label; assign "
                "one label per image"
            )
