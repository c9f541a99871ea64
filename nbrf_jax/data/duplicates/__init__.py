"""Detection of exact and near-duplicate examples.

A held-out example with a duplicate in the training set gets an optimistic score, so every group of
duplicates must stay within one split.
"""

import numpy as np
from numpy import ndarray

from nbrf_jax.data.duplicates.detection import group_feature_rows, group_images
from nbrf_jax.data.duplicates.grouping import DuplicateGroups, DuplicatePairs
from nbrf_jax.data.duplicates.signatures import compute_signatures

__all__ = ["DuplicatePairs", "compute_signatures", "find_groups", "find_pairs"]


def find_groups(signatures: ndarray | None, features: ndarray | None) -> ndarray:
    """Assign each example to a group of duplicates.

    Args:
        signatures: The output of `compute_signatures`, or None if the examples are not images.
        features: [count, feature_count]. With `signatures`, an optional embedding that selects the
            pairs to compare. Without, the examples themselves, with columns in arbitrary units.

    Returns:
        Integers [count]: the lowest index in each example's group. Without any duplicates, this is
        `arange(count)`.

    >>> rows = np.random.default_rng(0).normal(size=(5, 8))
    >>> find_groups(None, np.vstack([rows, rows[3], rows[1] + 0.001])).tolist()
    [0, 1, 2, 3, 4, 3, 1]
    """
    return _group_examples(signatures, features).group_ids


def find_pairs(signatures: ndarray | None, features: ndarray | None) -> DuplicatePairs:
    """Return a spanning forest of the groups: n - 1 pairs for each group of n examples.

    Args:
        signatures: As in `find_groups`.
        features: As in `find_groups`.
    """
    return _group_examples(signatures, features).get_pairs()


def _group_examples(signatures: ndarray | None, features: ndarray | None) -> DuplicateGroups:
    if signatures is not None:
        return group_images(np.asarray(signatures), features)
    if features is None:
        raise ValueError(
            "at least one of `signatures` and `features` is required, got None for both"
        )
    return group_feature_rows(np.asarray(features))
