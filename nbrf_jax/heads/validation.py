"""Shape and dtype checks for the arguments of public functions. They run only at trace time."""

from collections.abc import Sequence
from typing import Any

import chex
import jax.numpy as jnp

from nbrf_jax.errors import InputError


def check_shape(name: str, array: Any, shape: Sequence[Any], dtype: type | None = None) -> None:
    """Raise `InputError` unless an array has the expected shape and dtype.

    Args:
        name: the parameter's name, for the error message.
        array: the argument.
        shape: one entry per axis: an exact size, a set of allowed sizes, a string that names an
            axis of any size, or `...` for any number of axes.
        dtype: `float` or `int`, of any precision. None accepts both.

    >>> check_shape("labels", jnp.zeros((5, 1), int), ("rows",), int)
    Traceback (most recent call last):
    nbrf_jax.errors.InputError: `labels` must have shape [rows] and dtype int, got int32 (5, 1)
    """
    array = array if hasattr(array, "dtype") else jnp.asarray(array)
    try:
        chex.assert_shape(array, [None if isinstance(size, str) else size for size in shape])
        if dtype is not None:
            chex.assert_type(array, dtype)
    except AssertionError as error:
        axes = ", ".join(map(_format_axis, shape))
        expected = f"shape [{axes}]" + (f" and dtype {dtype.__name__}" if dtype else "")
        raise InputError(
            f"`{name}` must have {expected}, got {array.dtype} {array.shape}"
        ) from error


def _format_axis(size: Any) -> str:
    if isinstance(size, set):
        return " or ".join(map(str, sorted(size)))
    return "..." if size is ... else str(size)
