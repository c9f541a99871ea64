"""Detection of a table's header row, below any titles and above any row of units."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from nbrf_jax.data.labels import MISSING_VALUES
from nbrf_jax.data.tabular.columns import (
    IDENTIFIER_PATTERN,
    LABEL_PATTERN,
    LIKELY_LABEL_PATTERN,
    PIXEL_PATTERN,
    is_number,
    is_number_list,
    matches_name,
)
from nbrf_jax.errors import InputError

# Only this many columns at each end of the table are inspected.
EDGE_COLUMN_COUNT = 32
MIN_NUMERIC_HEADER_SCORE = 3
_IMAGE_FILENAME_PATTERN = re.compile(
    r".+\.(jpe?g|png|gif|bmp|tiff?|webp|p[pg]m|avif|hei[cf]|jp2)", re.IGNORECASE
)
_IMAGE_ID_PATTERN = re.compile(r"(img|image|id)[ _-]\w*\d\w*")
Row = list[str]


class Header(NamedTuple):
    """The structure of a table's first rows. Line numbers are 1-based."""

    names: Row | None  # None if there is no header
    first_data_line: int
    column_count: int
    units_line: int | None = None


def find_header(rows: dict[int, Row], expected_names: Sequence[str] = ()) -> Header:
    """Find the header among the first rows of a table.

    A data column is one whose later rows mostly hold numbers or image filenames. The header is
    the row with the most distinct names above the first row that has data in those columns.

    Args:
        rows: The first non-empty rows by line number, padded with "" to equal length.
        expected_names: Column names that identify the header if it resembles an example.
    """
    lines = list(rows)
    body = [rows[line] for line in lines[len(lines) // 2 :]]
    width = Counter(map(_get_row_length, reversed(body))).most_common(1)[0][0]
    data_columns = [
        index
        for index in range(width)
        if min(index, width - 1 - index) < EDGE_COLUMN_COUNT
        and 2 * sum(_is_data(row[index]) for row in body) > len(body)
    ]

    def is_example(row: Row) -> bool:
        if not data_columns:
            return _get_row_length(row) >= width
        cells = [row[index] for index in data_columns]
        data_count = sum(map(_is_data, cells))
        return data_count >= min(2, len(cells)) and data_count > sum(map(_is_text, cells))

    start = next((line for line in lines if is_example(rows[line])), lines[-1])
    min_length = min(width, max(2, width - 1))
    candidates = {x: rows[x] for x in lines if x < start and _get_row_length(rows[x]) >= min_length}
    if not candidates or not data_columns:
        row, later_rows = rows[start], [rows[line] for line in lines if line > start]
        if _has_names(row, expected_names) or _is_header(row, later_rows, bool(data_columns)):
            return Header(row, start + 1, max(width, _get_row_length(row)))
        return Header(None, start, width)

    header_line = _choose_header_line(candidates)
    names = rows[header_line]
    if _get_row_length(names) == width - 1 and _are_row_names([x[0] for x in body], names[0]):
        names = ["", *names[:-1]]  # R's `write.table` omits the heading of the row names
    width = max(width, _get_row_length(names))
    next_line, *later_lines = (line for line in lines if line > header_line)
    # A row of units has only text or dashes in the data columns.
    cells = [rows[next_line][index] for index in data_columns if rows[next_line][index]]
    if next_line < start and cells and all(cell == "-" or _is_text(cell) for cell in cells):
        return Header(names, later_lines[0], width, units_line=next_line)
    return Header(names, next_line, width)


def _get_row_length(row: Row) -> int:
    """The number of cells up to the last non-empty one."""
    return next((length for length in range(len(row), 0, -1) if row[length - 1]), 0)


def _is_data(cell: str) -> bool:
    return is_number(cell) or is_number_list(cell) or bool(_IMAGE_FILENAME_PATTERN.fullmatch(cell))


def _is_text(cell: str) -> bool:
    return cell not in MISSING_VALUES and not _is_data(cell)


def _are_row_names(cells: Row, heading: str) -> bool:
    are_unique_integers = all(cell.isdecimal() for cell in cells) and len(set(cells)) == len(cells)
    return are_unique_integers and not matches_name(heading, IDENTIFIER_PATTERN)


def _has_names(row: Row, expected_names: Sequence[str]) -> bool:
    names = set(expected_names) - {""}
    # One or two numbers can be column numbers that match an example by chance.
    return names <= set(row) and (len(names) > 2 or any(map(_is_text, names)))


def _has_conventional_name(cells: Iterable[str]) -> bool:
    patterns = (LABEL_PATTERN, LIKELY_LABEL_PATTERN, IDENTIFIER_PATTERN, PIXEL_PATTERN)
    return any(len(cell) > 1 and matches_name(cell, *patterns) for cell in cells)


def _choose_header_line(rows: dict[int, Row]) -> int:
    """Prefer the most distinct names, because rows of units or groups have repeats and gaps."""
    scores = {x: (len(set(row) - {""}), _has_conventional_name(row)) for x, row in rows.items()}
    best_lines = [line for line in rows if scores[line] == max(scores.values())]
    if len(best_lines) > 1:
        raise InputError(
            f"lines {best_lines[0]} and {best_lines[1]} could each be the header; keep one row of "
            "column names, and remove the rows of units or titles"
        )
    return best_lines[0]


def _is_header(row: Row, later_rows: list[Row], has_data_columns: bool) -> bool:
    """Decide whether a first row that resembles an example, like 400,410,species, is a header."""
    text_cells = {index: cell for index, cell in enumerate(row) if _is_text(cell)}
    # A class name recurs in its column, whereas a column name does not.
    if any(later[index] == cell for index, cell in text_cells.items() for later in later_rows):
        return False
    if _has_conventional_name(x for x in text_cells.values() if not _IMAGE_ID_PATTERN.fullmatch(x)):
        return True
    is_categorical = [
        min(Counter(later[index] for later in later_rows).values(), default=0) > 1
        for index in text_cells
    ]
    if not has_data_columns:
        return any(is_categorical) and not re.search(r"\d", row[0])
    return _is_numeric_header(row, later_rows, is_categorical)


def _is_numeric_header(row: Row, later_rows: list[Row], is_categorical: list[bool]) -> bool:
    """Score a row of monotonic numbers. `is_categorical` has an entry for each text cell."""
    indices = [index for index, cell in enumerate(row) if is_number(cell)]
    if len(indices) < 2 or len(indices) + len(is_categorical) < 3 or not later_rows:
        return False
    numbers, *examples = (_parse_floats(x[i] for i in indices) for x in [row, *later_rows[:20]])
    if not _is_monotonic(numbers):
        return False
    steps, low, high = np.diff(numbers), np.fmin.reduce(examples), np.fmax.reduce(examples)
    is_outlier = len(later_rows) > 1 and (abs(numbers - (low + high) / 2) > 3 * (high - low)).all()
    is_column_index = not is_categorical and (numbers == np.arange(len(indices))).all()
    is_above_classes = bool(is_categorical) and all(is_categorical)
    is_evenly_spaced = len(indices) > 2 and np.ptp(steps) <= 0.05 * abs(steps[0])
    is_only_integer_row = (numbers % 1 == 0).all() and (np.array(examples) % 1 > 0).any(0).all()
    is_only_monotonic_row = not any(map(_is_monotonic, examples))
    # An example can satisfy any one criterion by chance. The least probable ones have weight 2.
    weighted_criteria = (
        (2, is_outlier),
        (2, len(indices) > 8),
        (2, is_column_index),
        (2 if len(later_rows) > 9 else 1, is_above_classes),
        (1, is_evenly_spaced),
        (1, is_only_integer_row),
        (1, is_only_monotonic_row),
    )
    return sum(weight for weight, is_met in weighted_criteria if is_met) >= MIN_NUMERIC_HEADER_SCORE


def _parse_floats(cells: Iterable[str]) -> np.ndarray:
    cells = (cell.replace(",", ".") for cell in cells)
    return np.array([float(x) if re.fullmatch(r"-?\d+\.?\d*", x) else np.nan for x in cells])


def _is_monotonic(numbers: np.ndarray) -> bool:
    return bool((np.diff(numbers) > 0).all() or (np.diff(numbers) < 0).all())
