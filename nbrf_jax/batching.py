"""Apply a jitted function to any number of inputs, padded to a few fixed batch sizes."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpy import ndarray

# Padding to these sizes bounds the number of compiled programs. Powers of two would be slower:
# rows at such strides compete for the same cache lines.
BATCH_SIZES = (1, 3, *(odd << shift for shift in range(12) for odd in (5, 7)))


def pad_rows(rows: ndarray, row_count: int) -> ndarray:
    """Pad `rows` [count, ...] with zeros to [row_count, ...]."""
    if len(rows) == row_count:
        return rows
    padded = np.zeros((row_count, *rows.shape[1:]), rows.dtype)
    padded[: len(rows)] = rows
    return padded


def apply_in_batches(function: Callable[[ndarray], Any], max_values: int, inputs: ndarray) -> Any:
    """Apply `function` to padded batches of `inputs` and concatenate the results.

    Args:
        function: maps inputs [rows, ...] to a pytree of arrays [rows, ...].
        max_values: the maximum number of input values in one call.
        inputs: [count, ...].

    Returns:
        The same pytree, of NumPy arrays [count, ...].
    """
    count = len(inputs)
    max_row_count = max_values // math.prod(inputs.shape[1:])
    batch_size = BATCH_SIZES[max(bisect_right(BATCH_SIZES, max_row_count) - 1, 0)]

    outputs = []
    for start in range(0, max(count, 1), batch_size):
        rows = inputs[start : start + batch_size]
        outputs.append(function(pad_rows(rows, BATCH_SIZES[bisect_left(BATCH_SIZES, len(rows))])))
        # Each queued call holds a copy of its inputs, so limit the queue's length.
        if len(outputs) > 2:
            jax.block_until_ready(outputs[-3])
    return jax.tree.map(lambda *batches: np.concatenate(batches)[:count], *outputs)
