"""The statistics of a training set that initialise the training state."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

VALUES_PER_CHUNK = 2**18


class Summary(NamedTuple):
    """The float32 statistics of a training set. uint8 inputs are scaled to [0, 1]."""

    mean: ndarray  # [channels]
    variance: ndarray  # [channels]
    class_shares: ndarray  # [classes], the fraction of the examples in each class


def summarise(inputs: ndarray, labels: ndarray, indices: ndarray | None = None) -> Summary:
    """Compute the per-channel moments and the class frequencies of a training set.

    Args:
        inputs: Examples [count, ..., channels].
        labels: Class indices [count].
        indices: The examples to include; all by default.
    """
    indices = np.arange(len(inputs)) if indices is None else indices
    channel_count = inputs.shape[-1]
    # Subtracting a typical value avoids catastrophic cancellation when the mean is large.
    offset = inputs[indices[0]].reshape(-1, channel_count).mean(0, dtype=np.float64)
    total, total_squares = np.zeros(channel_count), np.zeros(channel_count)
    step = max(1, VALUES_PER_CHUNK // inputs[0].size)
    for start in range(0, len(indices), step):
        values = inputs[indices[start : start + step]].reshape(-1, channel_count) - offset
        total += np.einsum("vc->c", values)
        total_squares += np.einsum("vc,vc->c", values, values)
    value_count = len(indices) * inputs[0].size / channel_count
    scale = 255 if inputs.dtype == np.uint8 else 1
    mean = (offset + total / value_count) / scale
    variance = np.maximum(total_squares / value_count - (total / value_count) ** 2, 0) / scale**2
    frequencies = np.bincount(labels[indices]) / len(indices)
    return Summary(*(array.astype(np.float32) for array in (mean, variance, frequencies)))
