"""Split-conformal calibration of the threshold for a target acceptance rate."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from nbrf_jax.errors import InputError
from nbrf_jax.heads.validation import check_shape

# The lowest score may come from a blank or mislabelled image, so no cutoff uses it.
MIN_RANK = 2
# With few scores, the realized rejection rate has a high variance. The rank is lowered until
# P(rate > MAX_REJECTION_RATIO * target) <= EXCEEDANCE_PROBABILITY, but by no more than the fraction
# MAX_RANK_REDUCTION, and not below MIN_REDUCED_RANK.
MAX_REJECTION_RATIO = 1.8
EXCEEDANCE_PROBABILITY = 0.005
MAX_RANK_REDUCTION = 0.25
MIN_REDUCED_RANK = 3
TAIL_GAP_COUNT = 10  # gaps between the lowest scores, from which the tail's scale is estimated
# The example that sets the cutoff stays accepted at any batch size and on any runtime.
ROUNDING_TOLERANCE = 3e-5


class Cutoff(NamedTuple):
    """A calibrated threshold.

    Attributes:
        value: an input is accepted if its score exceeds this.
        rank: `value` is at or below the calibration score of this rank, where 1 is the lowest.
        count: the number of calibration scores.
    """

    value: float
    rank: int
    count: int  # type: ignore[assignment]

    @property
    def guaranteed_keep(self) -> float:
        """A lower bound on the expected in-distribution acceptance rate."""
        return 1 - self.rank / (self.count + 1)

    def keep_interval(self, confidence: float = 0.95) -> tuple[float, float]:
        """Return the central interval, at level `confidence`, of the realized acceptance rate."""
        return (
            1 - _compute_rejection_quantile(self.rank, self.count, (1 + confidence) / 2),
            1 - _compute_rejection_quantile(self.rank, self.count, (1 - confidence) / 2),
        )


def calibrate(scores: ArrayLike, keep: float = 0.95) -> Cutoff:
    """Find the cutoff that accepts at least the fraction `keep` of in-distribution inputs.

    A new score is exchangeable with the n calibration scores, so it reaches the k-th lowest with
    probability `1 - k / (n + 1)`. If `keep` requires k < 2, the cutoff is extrapolated below the
    second lowest score along an exponential tail, and only the rate at k = 2 is guaranteed.

    Args:
        scores: [n], the top class's score for each held-out in-distribution example.
        keep: the target acceptance rate, strictly between 0 and 1.

    Returns:
        The cutoff, on the scale of `scores`, and its guarantee.

    References:
        Vovk, Gammerman and Shafer, Algorithmic Learning in a Random World, 2005.

    >>> cutoff = calibrate(np.arange(1.0, 1000), keep=0.95)
    >>> round(cutoff.value), round(cutoff.guaranteed_keep, 2)
    (50, 0.95)
    """
    check_shape("scores", scores, ("count",))
    sorted_scores = np.sort(np.asarray(scores, np.float32))
    count = len(sorted_scores)
    if not 0 < keep < 1:
        raise InputError(f"`keep` must be between 0 and 1, got {keep}")
    if not count:
        raise InputError("`scores` must contain at least 1 score, got 0")
    exact_rank = (1 - keep) * (count + 1)
    rank = min(max(math.floor(exact_rank + 1e-9), MIN_RANK), count)
    min_rank = max(MIN_REDUCED_RANK, math.ceil((1 - MAX_RANK_REDUCTION) * rank))
    max_rate, level = MAX_REJECTION_RATIO * (1 - keep), 1 - EXCEEDANCE_PROBABILITY
    while rank > min_rank and _compute_rejection_quantile(rank, count, level) > max_rate:
        rank -= 1
    value = sorted_scores[rank - 1]
    if exact_rank < rank and len(tail := sorted_scores[rank - 1 : rank + TAIL_GAP_COUNT]) > 1:
        # In an exponential tail, the expected gap above the k-th score is scale / k.
        scale = np.mean(np.diff(tail) * np.arange(rank, rank + len(tail) - 1))
        value -= np.float32(scale * math.log(rank / exact_rank))
    return Cutoff(float(value) - ROUNDING_TOLERANCE * max(1, abs(float(value))), rank, count)


def _compute_rejection_quantile(rank: int, count: int, level: float) -> float:
    """Compute a quantile of the realized rejection rate, which is Beta(rank, count + 1 - rank)."""
    from scipy.special import betaincinv

    return float(betaincinv(rank, count + 1 - rank, level))
