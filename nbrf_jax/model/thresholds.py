"""Conversion between logits, which the code compares, and the membership scores that users see.

The conversions use NumPy rather than `scipy.special`, so that prediction does not import SciPy.
"""

import math

import numpy as np
from numpy import ndarray
from numpy.typing import ArrayLike

THRESHOLD_GRID = (0.5, 0.6, 0.7, 0.8, 0.9)


def to_logit(membership: float) -> float:
    """Convert a `membership` score in [0, 1] to a logit; 0 and 1 map to -inf and inf."""
    with np.errstate(divide="ignore"):
        return float(np.log(membership) - np.log1p(-membership))


def to_membership(logit: ArrayLike) -> ndarray:
    """Apply the sigmoid to `logit`, of any shape, in float64."""
    return np.exp(-np.logaddexp(0, -np.asarray(logit, np.float64)))


def format_score(membership: float, threshold: float | None = None) -> str:
    """Format a score with four significant digits of its distance from 0 or 1.

    Args:
        membership: the score, in [0, 1].
        threshold: if rounding would move the score across this value, all digits are written.

    >>> format_score(0.5), format_score(0.99998765432), format_score(0.90001, threshold=0.9)
    ('0.5000', '0.99998765', '0.90001')
    """
    distance = max(min(membership, 1 - membership), 1e-13)
    text = f"{membership:.{3 - math.floor(math.log10(distance))}f}"
    is_same_side = threshold is None or (float(text) > threshold) == (membership > threshold)
    return text if is_same_side else repr(membership)


def search_threshold(logits: ndarray, best_class: ndarray, labels: ndarray) -> float:
    """Select the threshold in `THRESHOLD_GRID` with the fewest errors; ties go to the highest.

    Args:
        logits: [count], the score of each example's best class.
        best_class: [count], class indices.
        labels: [count], class indices, or -1 for a noise example, which must be rejected.
    """

    def count_errors(threshold: float) -> int:
        predictions = np.where(logits > to_logit(threshold), best_class, -1)
        return int((predictions != labels).sum())

    return min(reversed(THRESHOLD_GRID), key=count_errors)
