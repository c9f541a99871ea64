"""Detection and validation of a table's label column and split column.

A `frame` parameter holds stripped strings, indexed by line number.
"""

import re
from typing import TYPE_CHECKING, NamedTuple

from numpy import ndarray

from nbrf_jax.data.image_directory.directory_names import TEST, TRAIN, VALIDATION, match_split
from nbrf_jax.data.labels import MISSING_VALUES, find_missing_labels, parse_labels, validate_labels
from nbrf_jax.data.messages import format_names
from nbrf_jax.data.tabular import columns
from nbrf_jax.data.tabular.columns import filter_names, matches_name, normalize_name
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MAX_SPLIT_NAME_COUNT = 6
_SPLIT_COLUMN_PATTERN = re.compile("split|usage|set|subset|partition")
_FER2013_SPLITS = {"publictest": VALIDATION, "privatetest": TEST}
_BINARY_VALUES = {"0": 0, "0.0": 0, "false": 0, "": 0, "1": 1, "1.0": 1, "true": 1}
_LABEL_LIST_PATTERN = re.compile(r"\[.*,.*\]")


class LabelColumn(NamedTuple):
    """A table's labels, before `parse_label_column` converts them."""

    columns: list[str]  # one name, or the names of a one-hot group
    cells: "Series"  # strings, indexed by line number

    @property
    def name(self) -> str:
        """The comma-separated column names."""
        return ", ".join(self.columns)


def find_label_column(
    frame: "DataFrame", label_column: str | None = None, has_features: bool = False
) -> LabelColumn | None:
    """Find the label column, or return None if there is no candidate.

    Args:
        frame: The candidate columns, excluding filenames and the split column.
        label_column: A name, a 1-based number or comma-separated one-hot names; inferred if None.
        has_features: Whether numeric columns are features by default, rather than candidates.

    Raises:
        InputError: If there are several candidates.
    """
    if label_column is not None:
        return extract_labels(frame, columns.resolve_columns(label_column, list(frame.columns)))
    names = [name for name in frame.columns if not frame[name].isin(MISSING_VALUES).all()]
    if explicit := filter_names(columns.LABEL_PATTERN, names):
        return _select_single_candidate(frame, explicit)
    likely = filter_names(columns.LIKELY_LABEL_PATTERN, names)
    candidates = [name for name in likely if not columns.is_continuous_column(frame[name])]
    excluded_patterns = (columns.IDENTIFIER_PATTERN, columns.COMMENT_PATTERN)
    names = [x for x in names if x in candidates or not matches_name(x, *excluded_patterns)]
    one_hot = _find_one_hot_columns(frame[names], has_features)
    text_names = [x for x in names if x not in one_hot and columns.is_text_column(frame[x])]
    if one_hot and not {*candidates, *text_names} - set(one_hot):
        return extract_labels(frame, one_hot)
    if one_hot and not candidates and (_parse_binary(frame[one_hot]).sum(axis=1) == 1).all():
        raise InputError(
            f"the label could be {text_names[0]!r} or the one-hot columns {format_names(one_hot)}; "
            "choose with `label_column`, with commas between one-hot names"
        )
    # A numeric "y" is a coordinate if the table has other axes.
    axes = set(map(normalize_name, frame.columns)) & {"x", "z"}
    if "z" in axes or (axes and len({*candidates, *text_names}) > 1):
        candidates = [x for x in candidates if normalize_name(x) != "y" or x in text_names]
    if not candidates and not has_features:
        candidates = text_names or [x for x in names if not columns.is_continuous_column(frame[x])]
    elif text_names and not set(candidates) & set(text_names):
        candidates = candidates or _find_class_code_columns(frame, names)
        candidates = list(dict.fromkeys([*candidates, *text_names]))
    return _select_single_candidate(frame, candidates) if candidates else None


def find_unnamed_label_column(first: "Series", last: "Series") -> LabelColumn:
    """Choose the label column of a table of unnamed pixels.

    A corner pixel is either nearly constant or takes many more values than a label does.

    Args:
        first: The cells of the first column.
        last: The cells of the last column.
    """
    candidates = [first, last]
    criteria = (
        lambda cells: cells.nunique() > 1,
        lambda cells: cells.value_counts().iloc[0] < 0.8 * len(cells),
        columns.is_class_code_column,
        lambda cells: 2 * cells.nunique() <= max(first.nunique(), last.nunique()),
    )
    for criterion in criteria:
        candidates = [cells for cells in candidates if criterion(cells)] or candidates
    if len(candidates) > 1 and first.nunique() > 1:
        raise InputError(
            "the first and the last column could each be the label; add a header, or set "
            "`label_column` to the column's number"
        )
    return LabelColumn([candidates[0].name], candidates[0])


def extract_labels(frame: "DataFrame", names: list[str]) -> LabelColumn:
    """Extract labels from the columns `names` of `frame`: one column, or a one-hot group."""
    if len(names) == 1:
        return LabelColumn(names, frame[names[0]])
    one_hot = _parse_binary(frame[names])
    if one_hot.isna().any(axis=None):
        raise InputError(
            "one-hot columns must hold only 0 and 1, got other values in "
            + format_names(one_hot.columns[one_hot.isna().any()])
        )
    if (is_multi_label := one_hot.sum(axis=1) > 1).any():
        raise _create_multi_label_error(is_multi_label.idxmax())
    # Strip a common prefix: label_cat and label_dog give the classes cat and dog.
    matches = [re.fullmatch(r"([^\W_]+)[ _:=](.+)", name) for name in names]
    prefixes = {match and match[1] for match in matches}
    if len(prefixes) == 1 and filter_names(columns.ONE_HOT_PATTERN, names):
        one_hot.columns = [match[2] for match in matches if match]
    return LabelColumn(names, one_hot.idxmax(axis=1).where(one_hot.any(axis=1), "").astype(object))


def parse_label_column(cells: "Series") -> ndarray:
    """Convert the strings `cells` to validated labels [count]. Errors give the line number."""
    if (is_missing := find_missing_labels(cells)).any():
        line = cells.index[is_missing.argmax()]
        marker = f", only {cells[line]!r}" if cells[line] else ""
        raise InputError(
            f"line {line} has no label{marker} ({is_missing.sum():,} of {len(cells):,} rows); "
            "label or remove such rows, or rename the label if it is a class"
        )
    if (is_multi_label := cells.str.fullmatch(_LABEL_LIST_PATTERN)).any():
        raise _create_multi_label_error(is_multi_label.idxmax())
    if columns.is_continuous_column(cells) and not columns.has_repeated_values(cells):
        raise InputError(
            f"column {cells.name!r} holds measurements, not classes; set `label_column` to the "
            "column of classes"
        )
    counts = cells.value_counts()
    non_numeric = [name for name in counts.index if not columns.is_number(name)]
    if len(non_numeric) == 1 and counts[non_numeric[0]] == 1 and len(cells) > 10:
        raise InputError(
            f"line {(cells == non_numeric[0]).idxmax()} has the label {non_numeric[0]!r}, but all "
            "other labels are numbers; correct or remove it"
        )
    return validate_labels(parse_labels(cells), len(cells))


def find_split_column(frame: "DataFrame") -> "Series | None":
    """Return the split column of `frame` as "train", "validation" or "test", if there is one."""
    for name in frame.columns:
        if len(values := frame[name].unique()) > MAX_SPLIT_NAME_COUNT:
            continue
        parsed = {x: _FER2013_SPLITS.get(x.lower()) or match_split(x) for x in values}
        splits = {x: split for x, split in parsed.items() if split in (TRAIN, VALIDATION, TEST)}
        if len(splits) == len(values) and not matches_name(name, columns.LABEL_PATTERN):
            return frame[name].map(splits)
        if splits and matches_name(name, _SPLIT_COLUMN_PATTERN):
            line = (~frame[name].isin(list(splits))).idxmax()
            raise InputError(
                f"line {line} has the split {frame[name][line]!r} in column {name!r}; use train, "
                "validation or test, or exclude the column with `drop_columns`"
            )
    return None


def _select_single_candidate(frame: "DataFrame", names: list[str]) -> LabelColumn:
    """Equivalent columns, such as a class name and its code, are one candidate; text wins."""
    if not all(columns.are_equivalent_columns(frame[names[0]], frame[x]) for x in names[1:]):
        raise InputError(
            f"columns {format_names(names)} could each be the label; choose with `label_column`"
        )
    return extract_labels(frame, [max(names, key=lambda name: columns.is_text_column(frame[name]))])


def _find_class_code_columns(frame: "DataFrame", names: list[str]) -> list[str]:
    """Find integer class codes in the first or last column, unless small integers are common."""
    if sum(columns.is_small_integer_column(frame[name]) for name in names) >= 3:
        return []
    return [name for name in (names[0], names[-1]) if columns.is_class_code_column(frame[name])]


def _find_one_hot_columns(frame: "DataFrame", has_features: bool) -> list[str]:
    """Find two or more binary columns. Among features, they need names such as label_cat."""
    names = filter_names(columns.ONE_HOT_PATTERN, frame.columns) if has_features else frame.columns
    binary = [
        name for name in names if all(x.lower() in _BINARY_VALUES for x in frame[name].unique())
    ]
    return binary if len(binary) > 1 else []


def _parse_binary(frame: "DataFrame") -> "DataFrame":
    return frame.apply(lambda cells: cells.str.lower().map(_BINARY_VALUES))


def _create_multi_label_error(line: int) -> InputError:
    return InputError(
        f"line {line} has more than one class, so the table is multi-label; give each example one "
        "label, or choose one column with `label_column`"
    )
