"""Validate class labels, and map new labels to the classes of an existing model."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from nbrf_jax.data.labels import match_classes, parse_labels, validate_labels
from nbrf_jax.errors import InputError

if TYPE_CHECKING:
    from nbrf_jax.model.classifier import Model

MAX_CLASS_COUNT = 10_000
ClassNames = Mapping[Any, str]  # a name for each label value


def check_classes(classes: ndarray, class_names: ClassNames | None) -> None:
    """Raise `InputError` unless the distinct labels `classes` and their `class_names` are valid."""
    if not 2 <= len(classes) <= MAX_CLASS_COUNT:
        actual = f"one class, {classes[0]}" if len(classes) == 1 else f"{len(classes):,}"
        raise InputError(f"labels must contain 2 to {MAX_CLASS_COUNT:,} classes, got {actual}")
    _check_class_names(classes, class_names)


def _check_class_names(classes: ndarray, class_names: ClassNames | None) -> None:
    if class_names and not isinstance(class_names, Mapping):
        raise InputError(
            "`class_names` must map labels to names, such as dict(enumerate(names)), "
            f"got {type(class_names).__name__}"
        )
    if class_names and (missing := [x for x in classes.tolist() if x not in class_names]):
        raise InputError(f"`class_names` has no name for label {missing[0]!r}")


def find_class_indices(model: "Model", labels: ndarray, class_names: ClassNames | None) -> ndarray:
    """Match labels to a model's classes by name, or else by value.

    Args:
        model: supplies the classes.
        labels: [count], distinct.
        class_names: the names of `labels`, if they have any.

    Returns:
        Indices [count] into `model.classes`, or -1 for a label that matches no class.
    """
    if len(set(model.class_names)) < len(model.classes):
        raise InputError("the model's class names must be unique, but two classes share a name")
    if class_names or labels.dtype.kind == "U":
        names = [(class_names or {}).get(label, label) for label in labels.tolist()]
        indices = match_classes(model.class_names, names)
        # If both sides have class names, equal label values do not imply the same class.
        if (indices >= 0).any() or (class_names and model.explicit_class_names):
            return indices
    if model.classes.dtype == bool and labels.dtype.kind in "biu":
        return match_classes([0, 1], _convert_to_list(labels))
    return match_classes(model.classes.tolist(), labels.tolist())


def map_labels_to_model_classes(
    model: "Model", labels: ndarray, class_names: ClassNames | None
) -> tuple[ndarray, dict[Any, str]]:
    """Convert labels to a model's label values, allocating a value for each new class.

    Args:
        model: supplies the existing classes.
        labels: [count].
        class_names: the names of `labels`, if they have any.

    Returns:
        Labels [count] of the model's label type, and the name of every old and new class.
    """
    values, inverse = np.unique(labels, return_inverse=True)
    _check_class_names(values, class_names)
    input_names = [str(class_names[x] if class_names else x) for x in values.tolist()]
    input_names = validate_labels(input_names, len(input_names)).tolist()
    has_string_labels = model.classes.dtype.kind == "U"
    is_named = values.dtype.kind == "U" or class_names
    if has_string_labels and not is_named and not any(map(str.isdecimal, model.classes.tolist())):
        raise InputError(
            f"labels must be class names such as {model.class_names[0]!r}, got numbers; "
            "label the examples by name"
        )
    indices = find_class_indices(model, values, class_names)
    names = dict(zip(model.classes.tolist(), model.class_names, strict=True))
    old_labels, new_labels, mapped = list(names), dict[str, Any](), []
    for value, name, index in zip(_convert_to_list(values), input_names, indices, strict=True):
        if index < 0 and name not in new_labels:
            new_labels[name] = (
                _allocate_string(name, names)
                if has_string_labels
                else _allocate_integer(value, names)
            )
            names[new_labels[name]] = name
        mapped.append(new_labels[name] if index < 0 else old_labels[index])
    return np.array(mapped)[inverse], names


def _convert_to_list(labels: ndarray) -> list[Any]:
    return (labels.astype(int) if labels.dtype == bool else labels).tolist()


def _allocate_string(name: str, used: ClassNames) -> str:
    return _allocate_string(f"{name}+", used) if name in used else name


def _allocate_integer(label: Any, used: ClassNames) -> int:
    """Return `label` if it is an unused integer, otherwise one more than the largest label."""
    number = parse_labels([str(label)]).item()
    return number if isinstance(number, int) and number not in used else max(used) + 1
