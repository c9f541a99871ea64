"""Validation, normalisation and matching of class labels, shared by every source."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from nbrf_jax.errors import InputError

# Matched case-sensitively, because "Na" (sodium) and "none" (no defect) are real classes.
MISSING_VALUES = frozenset(
    ["", "?", "-", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NAN", "NULL", "null"]
) | {"#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"}
_INVISIBLE_CHARACTER_PATTERN = re.compile("[\0\xad\u200b\u200e\u200f\u2060\ufeff]")
_INTEGER_PATTERN = re.compile(r"(-?[1-9]\d{0,17}|0)(\.0+|,00?)?", re.ASCII)
# The default number format of `np.savetxt`.
_SCIENTIFIC_PATTERN = re.compile(r"-?\d(\.\d+)?e[-+]\d\d", re.ASCII | re.IGNORECASE)


def validate_labels(values: Any, example_count: int) -> ndarray:
    """Validate labels, and normalise each class to one spelling.

    Strings that differ only in whitespace or Unicode form become one class.

    Args:
        values: Integers or strings, as an array, an iterable or a pandas column.
        example_count: The expected number of labels.

    Returns:
        Labels [example_count]. Numbers remain numbers, and strings remain strings.

    Raises:
        InputError: If a label is missing, or if two labels of several characters differ only in
            case or in a trailing full stop.

    >>> validate_labels(["great  tit", "great tit ", "007", "07"], 4).tolist()
    ['great tit', 'great tit', '007', '07']
    """
    is_lazy = isinstance(values, Iterator) or not hasattr(values, "__getitem__")
    values = list(values) if is_lazy and isinstance(values, Iterable) else values
    # Without dtype object, NumPy converts a NaN in a list of strings to the string "nan".
    labels = np.asarray(values, object if isinstance(values, list | tuple) else None)
    if labels.shape == (example_count, 1):
        labels = labels[:, 0]
    if labels.shape != (example_count,):
        hint = "; convert one-hot rows to labels with argmax(1)" if labels.ndim == 2 else ""
        raise InputError(
            f"{example_count} examples need {example_count} labels, got shape {labels.shape}{hint}"
        )
    if labels.dtype.kind in "OT":
        labels = _convert_objects(labels.tolist())
    if labels.dtype.kind == "S":
        labels = np.strings.decode(labels, "utf-8", "replace")
    if labels.dtype.kind == "U":
        _check_no_missing(labels, find_missing_labels(labels))
        return _unify_spellings(labels)
    if labels.dtype.kind == "f":
        _check_no_missing(labels, np.isnan(labels))
        if np.all((abs(labels) < 2**53) & (labels == labels.round())):
            labels = labels.astype(np.int64)
    if labels.dtype.kind not in "biu" or labels.ndim != 1:
        raise InputError(
            "labels must be integers or strings, one for each example, got "
            f"{labels.dtype} with shape {labels.shape}"
        )
    # -1 usually marks an unlabelled example, unless the only other labels are 0 and 1.
    if example_count and labels.min() == -1 and labels.max() > 1:
        _check_no_missing(labels, labels == -1)
    return labels


def parse_labels(cells: Iterable[str]) -> ndarray:
    """Convert the strings `cells` to labels [count]: int64 if all are integers, else strings.

    >>> parse_labels(["7", "8.0"]).tolist(), parse_labels(["7", "08"]).tolist()
    ([7, 8], ['7', '08'])
    """
    names, inverse = np.unique(np.array(list(cells), str), return_inverse=True)
    integers = [_parse_integer(normalize_text(name)) for name in names.tolist()]
    return (names if None in integers else np.array(integers, np.int64))[inverse]


def find_missing_labels(names: Any) -> ndarray:
    """Return a boolean mask [count] of the strings `names` [count] that mark a missing label.

    "?" and "-" count as classes if another label is a single symbol, such as "+".
    """
    unique_names, inverse = np.unique(np.asarray(names, str), return_inverse=True)
    normalized = [normalize_text(name) for name in unique_names.tolist()]
    has_symbols = any(len(x) == 1 and not x.isalnum() for x in set(normalized) - MISSING_VALUES)
    markers = MISSING_VALUES - {"?", "-"} if has_symbols else MISSING_VALUES
    return np.array([name in markers for name in normalized], bool)[inverse]


def match_classes(model_classes: Sequence[Any], data_classes: Sequence[Any]) -> ndarray:
    """Look up a dataset's classes among a model's, with the normalisation of `validate_labels`.

    Args:
        model_classes: The model's class names or labels.
        data_classes: The dataset's unique class names or labels.

    Returns:
        The index in `model_classes` of each of `data_classes`, or -1 for an unknown class.

    >>> match_classes(["cat", "great tit", "A"], ["great  tit", "dog", "a"]).tolist()
    [1, -1, -1]
    """
    model_names, data_names = list(map(str, model_classes)), list(map(str, data_classes))
    index_by_key = {_get_class_key(name): index for index, name in enumerate(model_names)}
    if len(index_by_key) < len(model_names):
        # Older model files can have separate classes whose names normalise to the same key.
        index_by_key = {name: index for index, name in enumerate(model_names)}
        if len(index_by_key) < len(model_names):
            repeated = max(model_names, key=model_names.count)
            raise InputError(f"the model's class names must be unique, got {repeated!r} twice")
    if all(isinstance(label, int | np.integer) for label in model_classes):
        # Older model files store the table labels "01" and "02" as integers.
        unpadded = [re.sub(r"^0+(?=\d+$)", "", name) for name in data_names]
        data_names = unpadded if len(set(unpadded)) == len(data_names) else data_names
    name_by_collision_key = {_get_collision_key(name): name for name in model_names}
    indices = []
    for name in data_names:
        index = index_by_key.get(name, index_by_key.get(_get_class_key(name), -1))
        similar = name_by_collision_key.get(_get_collision_key(name))
        if index < 0 and similar is not None:
            raise InputError(
                f"the model's class {similar!r} and the data's {name!r} differ only in "
                f"{_describe_difference(similar, name)}; use the model's spelling"
            )
        indices.append(index)
    return np.array(indices, np.int64)


def normalize_text(text: str) -> str:
    """Return `text` in Unicode NFC form, with single spaces and no invisible characters."""
    visible_text = _INVISIBLE_CHARACTER_PATTERN.sub("", text)
    return " ".join(unicodedata.normalize("NFC", visible_text).split())


def _parse_integer(name: str) -> int | None:
    name = unicodedata.normalize("NFKC", name) if name.isdecimal() else name  # full-width digits
    if _SCIENTIFIC_PATTERN.fullmatch(name) and (x := float(name)).is_integer() and abs(x) < 2**53:
        return int(x)
    return int(match[1]) if (match := _INTEGER_PATTERN.fullmatch(name)) else None


def _get_class_key(name: str) -> str:
    """The key shared by all spellings of a class. Single characters skip NFKC: ² is not 2."""
    if len(name := normalize_text(name)) > 1:
        name = re.sub(r"(?<!\d) | (?!\d)", "", unicodedata.normalize("NFKC", name))
    return name if (integer := _parse_integer(name)) is None else str(integer)


def _get_collision_key(name: str) -> str:
    """The key shared by names that differ only in case or in a trailing full stop."""
    key = _get_class_key(name)
    stem = key.rstrip(".")
    return stem.casefold() if len(stem) > 1 else key


def _describe_difference(first: str, second: str) -> str:
    return "case" if first.endswith(".") == second.endswith(".") else "a full stop"


def _convert_objects(values: list[Any]) -> ndarray:
    """Convert Python objects to an array of numbers or of strings."""
    nulls = ("None", "nan", "<NA>", "NaT")
    is_null = [not isinstance(value, str) and str(value) in nulls for value in values]
    _check_no_missing(values, np.array(is_null, bool))
    sample_by_type = {isinstance(value, str | bytes): value for value in values}
    if len(sample_by_type) > 1:
        raise InputError(
            "labels must be all strings or all numbers, got "
            f"{sample_by_type[True]!r} and {sample_by_type[False]!r}"
        )
    try:
        return np.array(values)
    except ValueError as error:
        raise InputError("some examples have several labels; give each exactly one") from error


def _check_no_missing(labels: Any, is_missing: ndarray) -> None:
    if is_missing.any():
        index = int(is_missing.argmax())
        raise InputError(
            f"{is_missing.sum():,} of {len(is_missing):,} labels are missing, first "
            f"{str(labels[index])!r} at index {index}; label or remove those examples, or rename "
            "the label if it is a class"
        )


def _unify_spellings(labels: ndarray) -> ndarray:
    """Replace each label with the most frequent spelling of its class."""
    names, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    spelling_by_key: dict[str, str] = {}
    for name in names[np.argsort(-counts, kind="stable")].tolist():
        spelling_by_key.setdefault(_get_class_key(name), normalize_text(name))
    _check_case_collisions(spelling_by_key.values())
    return np.array([spelling_by_key[_get_class_key(x)] for x in names.tolist()], str)[inverse]


def _check_case_collisions(names: Iterable[str]) -> None:
    name_by_key: dict[str, str] = {}
    for name in names:
        if (similar := name_by_key.setdefault(_get_collision_key(name), name)) != name:
            raise InputError(
                f"labels {similar!r} and {name!r} differ only in "
                f"{_describe_difference(similar, name)}; use one spelling if they are one class, "
                "or rename one"
            )
