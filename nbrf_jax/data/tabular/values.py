"""Chunked parsing of a table's numbers, and their interpretation as images or features."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.data.storage import allocate_array, map_rows
from nbrf_jax.data.tabular.columns import (
    MAX_FLOAT32,
    infer_decimal_mark,
    is_number_list,
    parse_number,
)
from nbrf_jax.data.tabular.csv_reader import CsvFile, strip_cells
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MAX_SAMPLED_CELLS = 2**14
MAX_SAMPLED_ROWS = 512
# A smaller square number of unnamed columns can be a coincidence.
MIN_UNNAMED_IMAGE_SIDE = 8
# The median row maximum is above this value for 8-bit images, and below it for word counts.
MIN_IMAGE_PEAK = 128
# The mean difference of adjacent pixels in an image, relative to that of random pixel pairs.
MAX_NEIGHBOR_DIFFERENCE_RATIO = 0.85


class TableValues(NamedTuple):
    """The non-empty rows of a table."""

    values: ndarray  # [count, value_columns]; uint8 if every value is a byte, else float32
    text: "DataFrame"  # [count, text_columns], indexed by line number
    decimal_mark: str | None


class _DecimalCommaFound(Exception):
    """A row after the head shows that the decimal mark is a comma, so parsing must restart."""


def read_values(
    csv_file: CsvFile, value_columns: Sequence[str], text_columns: Sequence[str]
) -> TableValues:
    """Parse some columns as numbers and others as strings, in one pass.

    Args:
        csv_file: The table.
        value_columns: The numeric columns, or one column whose cells each list an entire example.
        text_columns: The string columns. One that is also in `value_columns` has zeros as its
            values until `fill_value_column` is called.
    """
    cells = csv_file.head[list(value_columns)].to_numpy().ravel()
    decimal_mark = infer_decimal_mark(cells[:: 1 + len(cells) // MAX_SAMPLED_CELLS])
    try:
        return _read_chunks(csv_file, value_columns, text_columns, decimal_mark)
    except _DecimalCommaFound:
        return _read_chunks(csv_file, value_columns, text_columns, ",")


def fill_value_column(table: TableValues, index: int, name: str) -> TableValues:
    """Parse the text column `name` of `table`, and store it in column `index` of its values."""
    cells = table.text[name]
    numbers = _parse_column(cells, table.decimal_mark or infer_decimal_mark(cells.unique()))
    values = _promote_dtype(table.values, numbers, len(numbers))
    values[:, index] = numbers
    return table._replace(values=values)


def is_image_size(value_count: int) -> bool:
    """Return whether `value_count` unnamed values can form a square image."""
    side = math.isqrt(max(value_count, 0))
    return side**2 == value_count and side >= MIN_UNNAMED_IMAGE_SIDE


def resembles_images(values: ndarray) -> bool:
    """Return whether the rows of `values` [count, n] are square, uint8, and bright or smooth."""
    if values.dtype != np.uint8 or not is_image_size(values.shape[1]):
        return False
    sample = values[:: 1 + len(values) // MAX_SAMPLED_ROWS].astype(np.float32)
    if np.median(sample.max(1)) >= MIN_IMAGE_PEAK:
        return True
    side = math.isqrt(values.shape[1])
    images = sample.reshape(-1, side, side)
    shuffled = np.random.default_rng(0).permuted(sample, axis=1)
    max_difference = MAX_NEIGHBOR_DIFFERENCE_RATIO * abs(np.diff(shuffled)).mean()
    return all(abs(np.diff(images, axis=axis)).mean() <= max_difference for axis in (1, 2))


def reshape_to_images(values: ndarray) -> ndarray:
    """Reshape `values` [count, side * side] to greyscale images [count, side, side]."""
    side = math.isqrt(values.shape[1])
    if side**2 != values.shape[1]:
        raise InputError(
            f"{values.shape[1]} pixel columns form no square greyscale image; save the images as "
            "an .npz"
        )
    # In a binary image 1 is white, which requires the float scale.
    if values.dtype == np.uint8 and values.max() <= 1:
        values = to_float32(values)
    return values.reshape(-1, side, side)


def to_float32(values: ndarray) -> ndarray:
    """Convert `values` [count, n] to float32 in chunks, unless they have that dtype already."""
    if values.dtype == np.float32:
        return values
    return map_rows(lambda rows: rows.astype(np.float32), values)


def _read_chunks(
    csv_file: CsvFile,
    value_columns: Sequence[str],
    text_columns: Sequence[str],
    decimal_mark: str | None,
) -> TableValues:
    import pandas as pd

    first_cell = csv_file.head[value_columns[0]].iloc[0] if len(value_columns) == 1 else ""
    is_packed = is_number_list(first_cell)
    width = len(_split_number_list(first_cell)) if is_packed else len(value_columns)
    deferred_names = set(text_columns)
    index_by_name = {x: index for index, x in enumerate(value_columns) if x not in deferred_names}
    values = allocate_array((csv_file.count_lines(), width), np.uint8)
    text_chunks, row_count = [], 0
    for chunk in csv_file.iterate_chunks(text_columns, decimal_mark or "."):
        chunk = _drop_empty_rows(chunk)
        if is_packed:
            numbers = _parse_packed_column(chunk[value_columns[0]], width)
        else:
            numbers = np.zeros((len(chunk), width), np.float32)
            parsed = _parse_chunk(chunk[list(index_by_name)], decimal_mark)
            numbers[:, list(index_by_name.values())] = parsed
        values = _promote_dtype(values, numbers, row_count)
        values[row_count : row_count + len(numbers)] = numbers
        row_count += len(numbers)
        text_chunks.append(strip_cells(chunk[list(text_columns)]))
    return TableValues(values[:row_count], pd.concat(text_chunks), decimal_mark)


def _find_numeric_dtypes(chunk: "DataFrame") -> ndarray:
    return np.array([dtype.kind in "iuf" for dtype in chunk.dtypes], bool)


def _drop_empty_rows(chunk: "DataFrame") -> "DataFrame":
    """Drop empty rows, and reject a row with a single cell, such as a footnote."""
    is_numeric, is_filled = _find_numeric_dtypes(chunk), chunk.notna().to_numpy()
    cell_counts = is_filled[:, is_numeric].sum(1)
    # Stripping text is slow, and only matters in rows with fewer than two numbers.
    sparse_rows = np.flatnonzero(cell_counts < 2)
    has_text = strip_cells(chunk.iloc[sparse_rows, ~is_numeric]).to_numpy() != ""
    cell_counts[sparse_rows] += has_text.sum(1)
    if chunk.shape[1] > 3 and (cell_counts == 1).any():
        row = strip_cells(chunk.iloc[[(cell_counts == 1).argmax()]]).iloc[0]
        raise InputError(
            f"line {row.name} holds only {max(row)!r}, so it is not an example; complete or "
            "remove it"
        )
    return chunk if cell_counts.all() else chunk[cell_counts > 0]


def _promote_dtype(values: ndarray, new_values: ndarray, row_count: int) -> ndarray:
    """Copy the first `row_count` rows to a float32 array if `new_values` do not fit in uint8."""
    if values.dtype != np.uint8 or (new_values == new_values.round().clip(0, 255)).all():
        return values
    promoted = allocate_array(values.shape, np.float32)
    promoted[:row_count] = values[:row_count]
    return promoted


def _parse_chunk(chunk: "DataFrame", decimal_mark: str | None) -> ndarray:
    """Return float32 [rows, columns], reparsing only the columns that pandas could not parse."""
    is_numeric = _find_numeric_dtypes(chunk)
    numeric_chunk = chunk if is_numeric.all() else chunk.loc[:, is_numeric]
    numbers = np.full(chunk.shape, np.nan, np.float32)
    with np.errstate(over="ignore"):
        numbers[:, is_numeric] = numeric_chunk.to_numpy(np.float64)
    for index in np.flatnonzero(~np.isfinite(numbers).all(0)):
        cells = strip_cells(chunk.iloc[:, [index]]).iloc[:, 0]
        column_mark = decimal_mark or infer_decimal_mark(cells)
        if decimal_mark is None and column_mark == ",":
            raise _DecimalCommaFound
        # The cells of a numeric column have been formatted by Python, with a decimal point.
        numbers[:, index] = _parse_column(cells, "." if is_numeric[index] else column_mark)
    return numbers


def _parse_column(cells: "Series", decimal_mark: str | None) -> ndarray:
    """Return float32 [count]. `parse_number` handles the cells that pandas cannot."""
    import pandas as pd

    standardized = cells.str.translate(str.maketrans(",.", ".,")) if decimal_mark == "," else cells
    numbers = pd.to_numeric(standardized, errors="coerce").to_numpy(np.float64, copy=True)
    is_unparsed = ~(abs(numbers) <= MAX_FLOAT32)
    number_by_cell = {}
    for cell in cells[is_unparsed].unique():
        try:
            number_by_cell[cell] = parse_number(cell, decimal_mark)
        except InputError as error:
            raise InputError(
                f"line {(cells == cell).idxmax()} has {error} in column {cells.name!r}; correct "
                "the cell, remove the row, or exclude the column with `drop_columns`"
            ) from error
    numbers[is_unparsed] = cells[is_unparsed].map(number_by_cell)
    return numbers.astype(np.float32)


def _split_number_list(cell: str) -> list[str]:
    return cell.strip("[] ").replace(",", " ").split()


def _parse_packed_column(cells: "Series", width: int) -> ndarray:
    """Return float32 [count, width] for cells that each list `width` numbers."""
    numbers = np.empty((len(cells), width), np.float32)
    for index, (line, cell) in enumerate(cells.fillna("").items()):
        if len(items := _split_number_list(str(cell))) != width:
            raise InputError(
                f"line {line} has {len(items)} values in column {cells.name!r}, expected {width}; "
                "correct or remove it"
            )
        try:
            numbers[index] = np.array(items, np.float64)
        except ValueError as error:
            raise InputError(
                f"line {line} has a non-numeric value ({error}); correct or remove it"
            ) from error
    return numbers
