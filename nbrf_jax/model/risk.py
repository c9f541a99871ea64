"""Risk control for selective classification, and temperature scaling."""

import math
from bisect import bisect_left

import numpy as np
from numpy import ndarray

from nbrf_jax.errors import InputError

CANDIDATE_COUNT = 40
START_COUNT = 3
TEMPERATURE_GRID = np.geomspace(1e-3, 1e2, 241)


def calibrate_min_margin(
    margins: ndarray, is_correct: ndarray, max_error: float, confidence: float
) -> float:
    """Find the margin above which the error rate of accepted predictions is at most `max_error`.

    Candidate margins are tested in decreasing order with an exact binomial test. A candidate that
    passes transfers its significance level to the next (fixed-sequence testing), so the family-wise
    error rate is at most `1 - confidence`. Large sets use `START_COUNT` starting points, so that
    one high-margin error does not end the search.

    Args:
        margins: [count], of predictions on in-distribution calibration examples.
        is_correct: bool [count].
        max_error: the upper bound on the error rate among accepted predictions.
        confidence: the probability that the bound holds.

    Raises:
        InputError: if the calibration set is too small or too inaccurate to certify the bound.

    References:
        Angelopoulos et al., Learn then Test, 2021.

    >>> margins = np.arange(1000.0)
    >>> 80 < calibrate_min_margin(margins, margins >= 100, max_error=0.02, confidence=0.9) < 125
    True
    """
    if (min_margin := _search_margin(margins, is_correct, max_error, confidence)) is not None:
        return min_margin
    bounds = (step / 1000 for step in range(math.ceil(1000 * max_error), 500))
    feasible_bound = next(
        (x for x in bounds if _search_margin(margins, is_correct, x, confidence) is not None), None
    )
    raise InputError(
        f"{len(margins):,} calibration predictions, {np.sum(~is_correct):,} of them incorrect, "
        f"cannot certify max_error={max_error:g} with {100 * confidence:g}% confidence; "
        + (f"they support max_error {feasible_bound:g}, or " if feasible_bound else "")
        + f"add examples: at least {_compute_min_sample_size(max_error, confidence):,} correct "
        "predictions are required"
    )


def fit_temperature(logits: ndarray, labels: ndarray) -> float:
    """Select the softmax temperature in `TEMPERATURE_GRID` that minimises the log loss.

    As in Platt scaling, the targets are smoothed as if one more error had been observed.

    Args:
        logits: [count, classes].
        labels: [count], class indices.
    """
    count, class_count = logits.shape
    shifted = logits - logits.max(1, keepdims=True)
    smoothing = 1 / (count + 2)
    label_logits = shifted[np.arange(count), labels]
    runner_up = np.where(np.arange(class_count) == labels[:, None], -np.inf, shifted).max(1)
    target = np.mean((1 - smoothing) * label_logits + smoothing * runner_up)

    def compute_loss(index: int) -> float:
        temperature = float(TEMPERATURE_GRID[index])
        return np.log(np.exp(shifted / temperature).sum(1)).mean() - target / temperature

    # The loss is unimodal, so bisect for the first index at which it stops decreasing.
    indices = range(len(TEMPERATURE_GRID) - 1)
    best_index = bisect_left(indices, True, key=lambda x: compute_loss(x + 1) >= compute_loss(x))
    return float(TEMPERATURE_GRID[best_index])


def _compute_min_sample_size(max_error: float, confidence: float) -> int:
    """The number of predictions, all correct, that certifies `max_error`."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-max_error))


def _search_margin(
    margins: ndarray, is_correct: ndarray, max_error: float, confidence: float
) -> float | None:
    """The lowest candidate margin that passes its test, or None."""
    from scipy.special import bdtr as binomial_cdf

    count, min_count = len(margins), _compute_min_sample_size(max_error, confidence)
    if count < min_count:
        return None
    start_count = START_COUNT if count >= START_COUNT * min_count else 1
    min_count = min(_compute_min_sample_size(max_error, 1 - (1 - confidence) / start_count), count)
    order = np.argsort(-margins)
    sorted_margins, error_counts = np.r_[margins[order], -np.inf], np.cumsum(~is_correct[order])
    min_margin, alpha = None, 0.0
    candidates = np.unique(np.linspace(min_count, count, CANDIDATE_COUNT).astype(int))
    for indices in np.array_split(candidates, start_count):
        alpha += (1 - confidence) / start_count
        for margin in sorted_margins[indices]:
            accepted = int(np.sum(sorted_margins > margin))
            if (
                not accepted
                or binomial_cdf(error_counts[accepted - 1], accepted, max_error) > alpha
            ):
                alpha = 0.0
                break
            min_margin = float(margin)
    return min_margin
