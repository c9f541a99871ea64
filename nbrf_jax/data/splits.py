"""Stratified splits, and the fingerprints that identify examples across runs."""

import hashlib

import numpy as np
from numpy import ndarray


def split_stratified(
    labels: ndarray, fraction: float, rng: np.random.Generator, groups: ndarray | None = None
) -> tuple[ndarray, ndarray]:
    """Hold out a random fraction of each class.

    Each class retains at least one example, and holds out at least one if it has two.

    Args:
        labels: Labels [count].
        fraction: The fraction to hold out.
        rng: The random generator.
        groups: Group identifiers [count]. A group counts as one example and is never divided. A
            group with conflicting labels is never held out.

    Returns:
        The sorted indices of the retained examples, and those of the held-out examples.
    """
    if groups is not None:
        _, first_indices, group_indices = np.unique(groups, return_index=True, return_inverse=True)
        has_conflict = np.bincount(group_indices, labels != labels[first_indices][group_indices])
        candidates = np.sort(first_indices[has_conflict == 0])
        _, held_out = split_stratified(labels[candidates], fraction, rng)
        is_held_out = np.isin(groups, groups[candidates[held_out]])
        return np.flatnonzero(~is_held_out), np.flatnonzero(is_held_out)
    _, class_indices, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # Rounding the cumulative sum prevents per-class rounding errors from accumulating.
    quotas = np.diff(np.rint(fraction * np.cumsum(counts)), prepend=0)
    quotas = np.minimum(np.maximum(quotas, fraction > 0), counts - 1)
    order = np.lexsort((rng.random(len(labels)), class_indices))
    rank_in_class = np.arange(len(labels)) - np.repeat(np.cumsum(counts) - counts, counts)
    is_held_out = rank_in_class < np.repeat(quotas, counts)
    return np.sort(order[~is_held_out]), np.sort(order[is_held_out])


def subsample_stratified(labels: ndarray, max_count: int) -> ndarray:
    """Return about `max_count` sorted indices into `labels` [count], covering every class."""
    fraction = max(0, 1 - max_count / len(labels))
    return split_stratified(labels, fraction, np.random.default_rng(0))[0]


def compute_fingerprints(inputs: ndarray) -> ndarray:
    """Return a uint64 hash [count] of the bytes of each example in `inputs` [count, ...]."""
    rows = np.ascontiguousarray(inputs)
    return np.frombuffer(b"".join(hashlib.sha256(row).digest()[:8] for row in rows), "<u8")
