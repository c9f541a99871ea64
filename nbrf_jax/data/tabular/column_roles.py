"""Separation of a table's value columns from its identifiers and other non-feature columns.

A `frame` parameter holds stripped strings, indexed by line number.
"""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nbrf_jax.data.labels import MISSING_VALUES, parse_labels
from nbrf_jax.data.messages import format_names
from nbrf_jax.data.tabular import columns
from nbrf_jax.data.tabular.columns import matches_name, normalize_name
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

# With fewer rows, a feature can be consecutive by chance, and each class can occur only once.
MIN_ROWS_FOR_IDENTIFIER = 20
_LABEL_PATTERNS = (columns.LABEL_PATTERN, columns.LIKELY_LABEL_PATTERN)
_NON_FEATURE_PATTERNS = (
    *_LABEL_PATTERNS,
    columns.ONE_HOT_PATTERN,
    columns.IDENTIFIER_PATTERN,
    columns.ROW_NUMBER_PATTERN,
    columns.COMMENT_PATTERN,
)


class ColumnPlan(NamedTuple):
    """How to parse each column. A column that may or may not be a feature is in both lists."""

    value_columns: list[str]  # the pixels in raster order, or every potential feature
    text_columns: list[str]  # the columns whose role is decided after the entire table is read
    has_pixel_names: bool


def plan_columns(head: "DataFrame", label_names: Sequence[str]) -> ColumnPlan:
    """Decide how to parse each column.

    Args:
        head: The first rows of the table, without the dropped columns.
        label_names: The label columns that the user selected, if any.
    """
    cells_by_name = dict(zip(head.columns, head.to_numpy().T, strict=True))
    names = [name for name in cells_by_name if name not in label_names]
    pixels = columns.filter_names(columns.PIXEL_PATTERN, names)
    pixels.sort(key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])
    packed = [name for name in names if columns.is_number_list(cells_by_name[name][0])]
    if len(packed) > 1:
        raise InputError(
            f"columns {format_names(packed)} could each hold the examples; exclude all but one "
            "with `drop_columns`"
        )

    def is_probable_feature(name: str) -> bool:
        cells = [cell for cell in cells_by_name[name] if cell not in MISSING_VALUES]
        is_numeric = 2 * sum(map(columns.is_number, cells)) > len(cells)
        return is_numeric and not matches_name(name, *_NON_FEATURE_PATTERNS)

    # The first numeric column can be a row number, and the second or the last can be the label.
    numeric_only = set(packed or pixels or list(filter(is_probable_feature, names))[2:-1])
    text_columns = [name for name in cells_by_name if name not in numeric_only]
    has_pixel_names = "pixel" in packed[0].lower() if packed else bool(pixels)
    return ColumnPlan(packed or pixels or names, text_columns, has_pixel_names)


def find_identifier_columns(
    frame: "DataFrame", names: Sequence[str], first_may_be_label: bool
) -> list[str]:
    """Find the columns of identifiers and row numbers.

    Args:
        frame: The candidate columns.
        names: All columns of the table.
        first_may_be_label: Whether the first column can be the label of unnamed pixels.
    """
    has_grid_column = any(normalize_name(name) in ("col", "column") for name in names)
    min_row_count = (
        5 * MIN_ROWS_FOR_IDENTIFIER + 1 if first_may_be_label else MIN_ROWS_FOR_IDENTIFIER
    )

    def is_identifier(name: str) -> bool:
        cells, normalized = frame[name], normalize_name(name)
        is_unnamed = normalized.startswith("unnamed")
        if matches_name(name, *_LABEL_PATTERNS):
            return False
        if matches_name(name, columns.IDENTIFIER_PATTERN) and not is_unnamed:
            return not columns.is_continuous_column(cells)  # "ID" also means inner diameter
        if not cells.is_unique or (normalized == "row" and has_grid_column):
            return False
        if columns.is_text_column(cells):
            has_evidence = is_unnamed or len(cells) >= MIN_ROWS_FOR_IDENTIFIER
            return has_evidence and not columns.is_quantity_column(cells)
        is_first, has_counter_name = (
            name == names[0],
            matches_name(name, columns.ROW_NUMBER_PATTERN),
        )
        if not (is_first or has_counter_name) or (numbers := parse_labels(cells)).dtype.kind != "i":
            return False
        is_consecutive = columns.is_counting_sequence(numbers)
        if has_counter_name:
            return is_first or is_consecutive
        return is_consecutive and len(cells) >= min_row_count and normalized not in ("x", "y", "z")

    return list(filter(is_identifier, frame.columns))


def find_non_feature_columns(
    frame: "DataFrame", label_cells: "Series | None"
) -> dict[str, list[str]]:
    """Find the columns of a feature table that cannot be features.

    Args:
        frame: The candidate columns.
        label_cells: The label column, if there is one.

    Returns:
        Column names, keyed by the reason for their exclusion.
    """

    def find_reason(name: str, cells: "Series") -> str | None:
        if cells.isin(MISSING_VALUES).all():
            return "empty"
        has_label_name = matches_name(name, *_LABEL_PATTERNS) and normalize_name(name) != "y"
        is_comparable = has_label_name and label_cells is not None
        if is_comparable and columns.are_equivalent_columns(cells, label_cells):
            return "the label again"
        if not columns.is_text_column(cells):
            return None
        if cells.str.lower().isin(list(columns.BOOLEAN_VALUES)).all():
            return None
        # Numbers with units are not dropped, so that parsing rejects them with a line number.
        if columns.is_quantity_column(cells) and not matches_name(name, columns.COMMENT_PATTERN):
            return None
        return "text, not numbers"

    names_by_reason: dict[str, list[str]] = {}
    for name, cells in frame.items():
        if reason := find_reason(name, cells):
            names_by_reason.setdefault(reason, []).append(name)
    return names_by_reason
