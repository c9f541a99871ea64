"""Constraints on the values of settings, and dataclass fields that carry them."""

import math
from collections.abc import Callable, Collection
from dataclasses import field
from numbers import Integral, Real
from os import PathLike
from typing import Any, NamedTuple

from nbrf_jax.errors import InputError


class Constraint(NamedTuple):
    """The valid values of a setting.

    Attributes:
        description: completes the sentence "`name` must be ...".
        convert: returns a valid value as a built-in type, and None for an invalid one.
        value_type: the type of the converted value, which determines how its flag is parsed.
    """

    description: str
    convert: Callable[[Any], Any]
    value_type: type = str

    def validate(self, name: str, value: Any) -> Any:
        """Return the converted `value`, or raise an `InputError` about the parameter `name`."""
        if (converted := self.convert(value)) is None:
            raise InputError(f"`{name}` must be {self.description}, got {value!r}")
        return converted


def make_integer_constraint(minimum: int, maximum: int) -> Constraint:
    """Accept the integers from `minimum` to `maximum`, inclusive."""

    def convert(value: Any) -> int | None:
        is_integer = isinstance(value, Integral) and not isinstance(value, bool)
        return int(value) if is_integer and minimum <= value <= maximum else None

    return Constraint(f"an integer from {minimum} to {maximum:,}", convert, int)


def make_float_constraint(description: str, predicate: Callable[[float], bool]) -> Constraint:
    """Accept the finite numbers that satisfy `predicate`, which `description` puts in words."""

    def convert(value: Any) -> float | None:
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        return float(value) if is_number and math.isfinite(value) and predicate(value) else None

    return Constraint(description, convert, float)


def make_choice_constraint(choices: Collection[str]) -> Constraint:
    """Accept one of `choices`, in any letter case. Entries added to a registry later count too."""

    def convert(value: Any) -> str | None:
        if not isinstance(value, str):
            return None
        return next((choice for choice in choices if choice.lower() == value.lower()), None)

    return Constraint(f"one of {', '.join(choices)}", convert)


def _convert_string(value: Any) -> str | None:
    return (str(value) or None) if isinstance(value, str | PathLike) else None


def _convert_string_list(value: Any) -> tuple[str, ...] | None:
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(map(str, items)) if all(isinstance(item, str | int) for item in items) else None


OPEN_UNIT_INTERVAL = make_float_constraint("a number strictly between 0 and 1", lambda x: 0 < x < 1)
UNIT_INTERVAL = make_float_constraint("a number from 0 to 1", lambda x: 0 <= x <= 1)
HALF_OPEN_UNIT_INTERVAL = make_float_constraint(
    "a number from 0 to 1, excluding 1", lambda x: 0 <= x < 1
)
NON_NEGATIVE = make_float_constraint("a non-negative number", lambda x: x >= 0)
POSITIVE = make_float_constraint("a positive number", lambda x: x > 0)
BOOLEAN = Constraint("true or false", lambda x: x if isinstance(x, bool) else None, bool)
STRING = Constraint("a non-empty string or a path", _convert_string)
STRING_LIST = Constraint("a list of strings or integers", _convert_string_list, tuple)


def define_setting(default: Any, constraint: Constraint, help_text: str, **metadata: Any) -> Any:
    """Create a dataclass field that `Config` validates and the CLI turns into a flag.

    Args:
        default: the field's default. None means unset.
        constraint: the valid values.
        help_text: the help text of the flag.
        **metadata: `fallback` is the value when neither the user nor a registry entry sets one,
            `gradient_only` marks a setting that only gradient descent reads, and `argparse` holds
            further keyword arguments for `add_argument`.
    """
    metadata |= {"constraint": constraint, "help": help_text}
    return field(default=default, metadata=metadata)


def define_gradient_setting(fallback: Any, constraint: Constraint, help_text: str) -> Any:
    """`define_setting` for a gradient-descent setting that resolves to `fallback` if unset."""
    return define_setting(None, constraint, help_text, fallback=fallback, gradient_only=True)
