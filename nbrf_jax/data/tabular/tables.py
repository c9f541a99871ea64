"""Datasets from tables with one example in each row: a label, and pixels or features."""

import re
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.data.dataset import Dataset, Split, select_test_split
from nbrf_jax.data.labels import find_missing_labels
from nbrf_jax.data.messages import format_names
from nbrf_jax.data.storage import map_rows, take_rows
from nbrf_jax.data.tabular.column_roles import (
    find_identifier_columns,
    find_non_feature_columns,
    plan_columns,
)
from nbrf_jax.data.tabular.columns import (
    LABEL_PATTERN,
    filter_names,
    find_column_indices,
    normalize_name,
    resolve_columns,
)
from nbrf_jax.data.tabular.csv_reader import CsvFile, inspect_csv
from nbrf_jax.data.tabular.label_column import (
    LabelColumn,
    extract_labels,
    find_label_column,
    find_split_column,
    find_unnamed_label_column,
    parse_label_column,
)
from nbrf_jax.data.tabular.values import (
    TableValues,
    fill_value_column,
    is_image_size,
    read_values,
    resembles_images,
    reshape_to_images,
    to_float32,
)
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
_AGGREGATE_NAMES = ("total", "totals", "sum", "grand total", "mean", "average")


class _ParsedTable(NamedTuple):
    """A table's examples in file order."""

    inputs: ndarray  # [count, side, side] or [count, features]
    feature_names: tuple[str, ...] | None
    label: LabelColumn | None
    split_column: "Series | None"
    notes: list[str]


def read_table(
    path: Path,
    label_column: str | None = None,
    drop_columns: Sequence[str] = (),
    needs_labels: bool = True,
) -> Dataset:
    """Read a table of square images or of features.

    Args:
        path: A CSV, TSV or text file.
        label_column: A name, a 1-based number or comma-separated one-hot names; inferred if None.
        drop_columns: The names or 1-based numbers of the columns to exclude.
        needs_labels: If false, missing or ambiguous labels are omitted instead of rejected.

    Returns:
        Images [count, side, side] or float32 features [count, features], divided by the split
        column if there is one.
    """
    csv_file = inspect_csv(path, [label_column or "", *drop_columns])
    table = _parse_table(csv_file, label_column, drop_columns, needs_labels)
    inputs, feature_names, label, split_column, notes = table
    if label is None and needs_labels:
        raise InputError(
            "cannot infer the label column; set `label_column` to its name or number (the columns "
            f"are {format_names(csv_file.names, 12)})"
        )
    split_names = np.full(len(inputs), "train", object)
    if split_column is not None:
        split_names = split_column.to_numpy(object)
    labels = None
    if label is not None:
        cells, is_test = label.cells, split_names == "test"
        has_test_split = 0 < is_test.sum() < len(is_test)
        if needs_labels and has_test_split and find_missing_labels(cells[is_test]).all():
            notes.append(f"Left out {is_test.sum():,} test rows that have no labels.")
            inputs = take_rows(inputs, np.flatnonzero(~is_test))
            cells, split_names = cells[~is_test], split_names[~is_test]
        with nullcontext() if needs_labels else suppress(InputError):
            labels = parse_label_column(cells)
    train, test = Split(inputs, labels), None
    is_test = split_names == select_test_split(split_names)
    if 0 < is_test.sum() < len(is_test):
        train, test = train.take(np.flatnonzero(~is_test)), train.take(np.flatnonzero(is_test))
    return Dataset(
        train,
        test,
        layout="a table of pixels" if inputs.ndim == 3 else "a table of features",
        label_column=None if label is None or labels is None else label.name,
        feature_names=feature_names,
        notes=tuple(notes),
        is_tabular=True,
    )


def read_table_inputs(path: Path, columns: Sequence[str] | None = None) -> ndarray:
    """Read a table's inputs in file order, ignoring labels and splits.

    Args:
        path: A CSV, TSV or text file.
        columns: The features to select, in order. Ignored if the table has no header.

    Returns:
        Images [count, side, side] or float32 features [count, features].
    """
    csv_file = inspect_csv(path, columns or ())
    if columns is None or not csv_file.has_header:
        return _parse_table(csv_file, None, (), needs_labels=False).inputs
    names = [csv_file.names[index] for index in find_column_indices(columns, csv_file.names)]
    return to_float32(read_values(csv_file, names, []).values)


def _parse_table(
    csv_file: CsvFile, label_column: str | None, drop_columns: Sequence[str], needs_labels: bool
) -> _ParsedTable:
    dropped = resolve_columns(drop_columns, csv_file.names)
    label_names = [] if label_column is None else resolve_columns(label_column, csv_file.names)
    if set(label_names) & set(dropped):
        raise InputError(f"`drop_columns` must not include `label_column`, got {label_column!r}")
    plan = plan_columns(csv_file.head.drop(columns=dropped), label_names)
    table = read_values(csv_file, plan.value_columns, plan.text_columns)
    _check_no_aggregate_row(table.text)
    # Pixel columns or a packed column define the inputs, so no other column can be a feature.
    has_explicit_values = set(plan.value_columns).isdisjoint(plan.text_columns)

    # Each role in turn removes its columns from `remaining`.
    remaining = table.text.drop(columns=label_names)
    empty = [name for name, cells in remaining.items() if (cells == "").all()]
    remaining = remaining.drop(columns=empty)
    first_may_be_label = is_image_size(len(set(plan.value_columns) - set(empty)) - 1)
    identifiers = find_identifier_columns(remaining, csv_file.names, first_may_be_label)
    split_column = find_split_column(remaining)
    split_names = [] if split_column is None else [split_column.name]
    remaining = remaining.drop(columns=[*identifiers, *split_names])
    label = None
    with nullcontext() if needs_labels else suppress(InputError):
        if label_names:
            label = extract_labels(table.text, label_names)
        elif not filter_names(LABEL_PATTERN, empty):
            label = find_label_column(remaining, has_features=not has_explicit_values)
    remaining = remaining.drop(columns=label.columns if label else [], errors="ignore")
    excluded = {"as asked": dropped, "identifiers": identifiers}
    if has_explicit_values:
        excluded["not pixels"] = list(remaining)
    else:
        excluded |= find_non_feature_columns(remaining, label.cells if label else None)
    excluded["empty"] = empty + excluded.get("empty", [])

    non_features = (set(plan.text_columns) - set(remaining)).union(*excluded.values())
    features = [name for name in plan.value_columns if name not in non_features]
    is_unnamed = not csv_file.has_header or _are_sequential_names(features)
    has_extra_column = is_unnamed and is_image_size(len(features) - 1)
    if label is None and has_extra_column and {features[0], features[-1]} <= set(table.text):
        label = find_unnamed_label_column(table.text[features[0]], table.text[features[-1]])
        features.remove(label.name)
    values = _select_features(table, plan.value_columns, features)
    if plan.has_pixel_names or ((is_unnamed or has_explicit_values) and resembles_images(values)):
        inputs, feature_names = reshape_to_images(values), None
    else:
        has_names = csv_file.has_header and not has_explicit_values
        inputs, feature_names = to_float32(values), tuple(features) if has_names else None
    notes = [
        f"Left out the column{'s' * (len(names) > 1)} {format_names(names)} ({reason})."
        for reason, names in excluded.items()
        if names
    ]
    if csv_file.units_line:
        notes.append(f"Left out line {csv_file.units_line} (units).")
    return _ParsedTable(inputs, feature_names, label, split_column, notes)


def _select_features(table: TableValues, value_columns: list[str], features: list[str]) -> ndarray:
    """Parse the `features` that were read as text, and return values [count, features]."""
    if not features:
        raise InputError(
            "the table has no column of pixels or features, and names no nearby image files; add "
            "the values, or put the images in the table's directory"
        )
    index_by_name = {name: index for index, name in enumerate(value_columns)}
    for name in features:
        if name in table.text:
            table = fill_value_column(table, index_by_name[name], name)
    if len(features) == len(value_columns):
        return table.values
    indices = [index_by_name[name] for name in features]
    if indices[-1] - indices[0] == len(indices) - 1:
        return table.values[:, indices[0] : indices[-1] + 1]  # a view, to avoid a copy
    return map_rows(lambda rows: rows[:, indices], table.values)


def _are_sequential_names(names: Sequence[str]) -> bool:
    """Whether `names` only number the columns, like 0, 1, 2 or V1, V2, V3."""
    matches = [match for name in names if (match := re.fullmatch(r"(\D*)(\d{1,9})", name))]
    if len(matches) < len(names) or len({match[1] for match in matches}) != 1:
        return False
    numbers = [int(match[2]) for match in matches]
    return numbers[0] <= 2 and numbers == list(range(numbers[0], numbers[0] + len(names)))


def _check_no_aggregate_row(frame: "DataFrame") -> None:
    for _, cells in frame.items():
        last_cell = cells.iloc[-1]
        if normalize_name(last_cell) in _AGGREGATE_NAMES and (cells == last_cell).sum() == 1:
            raise InputError(
                f"the last row, {last_cell}, is not an example; remove line {cells.index[-1]}"
            )
