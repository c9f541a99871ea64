"""The rows that NBRF-K stores: their scaling, duplicate groups and compression to centroids."""

from typing import NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.heads.kernel.fields import MAX_LINEAR_NORM, MAX_STANDARDIZED_VALUE, standardize

OUTLIER_LABEL, NOISE_LABEL = -1, -2
NO_PRIORITY = 2.0  # the sampling priority of centroids, outliers and noise; all others are below 1
MAX_ROWS = 4096
UNMERGED_FRACTION = 0.25  # of `max_rows`, reserved for unmerged rows, which calibrate the threshold
MAX_UNMERGED_GROUP_SIZE = 8
KMEANS_ITERATIONS = 4
KMEANS_CHUNK_SIZE = 4096
SCALE_QUANTILE = 0.9  # of a column's nonzero absolute deviations from its median
SCALE_REGULARIZATION = 0.1  # the fraction of a view's median std added to each channel's std


class Scaling(NamedTuple):
    """A center and a scale [*row] that give a typical row a norm of 1 in each view."""

    center: ndarray
    scale: ndarray

    def transform(self, rows: ndarray) -> ndarray:
        """Apply `standardize` to `rows` [count, *row] in NumPy, which needs no compilation."""
        with np.errstate(over="ignore"):
            return standardize(rows, self.center, self.scale, np)


def fit_scaling(rows: ndarray) -> Scaling:
    """Fit a scaling to an encoder's `rows` [count, views, width] or a table's [count, width]."""
    if rows.ndim == 3:
        return _fit_view_scaling(rows)
    # Refit without extreme rows, which would set the scale of a nearly constant column.
    norms = np.linalg.norm(_fit_robust_scaling(rows).transform(rows)[:, 0], axis=1)
    return _fit_robust_scaling(rows[norms < MAX_LINEAR_NORM])


def _fit_view_scaling(rows: ndarray) -> Scaling:
    """Use means and standard deviations, since layer norm bounds an encoder's features."""
    std = rows.std(0)
    scale = std + SCALE_REGULARIZATION * np.median(std, 1, keepdims=True)
    # The lower bound avoids amplifying rounding error when all rows are equal.
    min_scale = 1e-3 * np.abs(rows[0]).mean(1, keepdims=True) + 1 / MAX_STANDARDIZED_VALUE
    scale = np.maximum(scale, min_scale)
    typical_norm = np.linalg.norm(std / scale, axis=1, keepdims=True)
    return Scaling(rows.mean(0), scale * np.maximum(typical_norm, 1))


def _fit_robust_scaling(rows: ndarray) -> Scaling:
    """Use medians and quantiles of the nonzero deviations, so sparse columns are not magnified."""
    columns = np.sort(rows.T)
    center = columns[:, len(rows) // 2].copy()
    deviations = np.sort(np.abs(columns - center[:, None]))
    nonzero_counts = np.count_nonzero(deviations, 1)
    offsets = (SCALE_QUANTILE * (nonzero_counts - 1)).astype(int)
    scale = deviations[np.arange(len(center)), len(rows) - np.maximum(nonzero_counts, 1) + offsets]
    is_constant = nonzero_counts == 0
    scale[is_constant] = 1 if is_constant.all() else np.median(scale[~is_constant])
    norms = np.linalg.norm((rows - center) / scale.astype(np.float64), axis=1)
    typical_norm = np.median(norms[norms > 0]) if norms.any() else 1
    return Scaling(center, (scale * typical_norm).astype(np.float32))


class Examples(NamedTuple):
    """The attributes of `KernelFields` that have one entry per stored row."""

    rows: ndarray
    labels: ndarray
    groups: ndarray
    sample_weights: ndarray
    has_noisy_label: ndarray
    sampling_priorities: ndarray
    source_indices: ndarray

    @property
    def is_unmerged(self) -> ndarray:
        """[stored], true for individual examples; false for centroids, outliers and noise."""
        return self.sampling_priorities < NO_PRIORITY

    def take(self, index: ndarray | slice) -> "Examples":
        """Select rows by an index array, a mask or a slice."""
        return Examples(*(array[index] for array in self))

    def concatenate(self, *others: "Examples") -> "Examples":
        """Return these rows followed by those of `others`."""
        return Examples(*map(np.concatenate, zip(self, *others, strict=True)))

    def get_representatives(self) -> ndarray:
        """Return the index of one unmerged row per group, in order of sampling priority."""
        priorities, indices = np.unique(self.sampling_priorities, return_index=True)
        return indices[priorities < NO_PRIORITY]


def create_examples(
    rng: np.random.Generator, rows: ndarray, labels: ndarray, groups: ndarray, first_index: int = 0
) -> Examples:
    """Create unmerged examples. Each group has one sampling priority and a total weight of 1.

    Args:
        rng: draws the sampling priorities.
        rows: [count, *row].
        labels: [count], class indices.
        groups: [count], equal for duplicates.
        first_index: the source index of the first row.
    """
    _, representatives, group_indices = np.unique(groups, return_index=True, return_inverse=True)
    return Examples(
        rows,
        labels.astype(np.int32),
        (first_index + representatives[group_indices]).astype(np.int32),
        _compute_sample_weights(groups),
        np.zeros(len(rows), np.int32),
        rng.random(len(rows), np.float32)[representatives[group_indices]],
        np.arange(first_index, first_index + len(rows), dtype=np.int32),
    )


def create_synthetic_examples(rows: ndarray, label: int) -> Examples:
    """Wrap `rows` [count, *row] that are not training rows, all with one `label` and weight 1."""
    missing = np.int32(-1)
    values = np.int32(label), missing, np.float32(1), np.int32(0), np.float32(NO_PRIORITY), missing
    return Examples(rows, *(np.full(len(rows), value) for value in values))


def extend_examples(old: Examples, new: Examples, original_indices: ndarray) -> Examples:
    """Concatenate two sets, and join each new group to an unmerged old row that it duplicates.

    Args:
        old: the stored examples.
        new: the examples to append.
        original_indices: [new rows], the source index of the row that each one duplicates, or -1.
            Exact duplicates are detected without it.
    """
    unmerged = np.flatnonzero(old.is_unmerged)
    index_by_bytes = {old.rows[index].tobytes(): index for index in unmerged}
    index_by_source = dict(zip(old.source_indices[unmerged], unmerged, strict=True))
    old_index_by_group = {
        group: index
        for row, original, group in zip(new.rows, original_indices, new.groups, strict=True)
        if (index := index_by_bytes.get(row.tobytes(), index_by_source.get(original))) is not None
    }
    combined = old.concatenate(new)
    for new_index, group in enumerate(new.groups, len(old.rows)):
        if (old_index := old_index_by_group.get(group)) is not None:
            combined.groups[new_index] = old.groups[old_index]
            combined.sampling_priorities[new_index] = old.sampling_priorities[old_index]
    is_unmerged = combined.is_unmerged
    combined.sample_weights[is_unmerged] = _compute_sample_weights(combined.groups[is_unmerged])
    return combined


def compress_examples(
    rng: np.random.Generator, examples: Examples, scaling: Scaling, max_rows: int
) -> Examples:
    """Merge most rows into per-class k-means centroids, if there are more than `max_rows`.

    The groups of lowest sampling priority stay unmerged and contribute to no centroid. They are a
    uniform sample, also after `add`, so their leave-one-out scores are distributed like new rows'.

    Args:
        rng: initializes k-means.
        examples: the labelled rows.
        scaling: defines the space in which rows are clustered.
        max_rows: the size limit. It is exceeded only to keep one centroid per class.

    Returns:
        The unmerged rows, followed by the centroids.
    """
    is_unmerged = examples.is_unmerged
    if len(is_unmerged) <= max_rows and is_unmerged.all():
        return examples
    order = np.lexsort((examples.groups, examples.sampling_priorities))[: is_unmerged.sum()]
    order = order[compute_run_offsets(examples.groups[order]) < MAX_UNMERGED_GROUP_SIZE]
    unmerged = examples.take(np.sort(order[: int(max_rows * UNMERGED_FRACTION)]))
    unmerged = unmerged._replace(sample_weights=_compute_sample_weights(unmerged.groups))

    remaining = np.flatnonzero(~np.isin(examples.groups, unmerged.groups))
    remaining = remaining[np.argsort(examples.labels[remaining], kind="stable")]
    indices_by_class = np.split(remaining, _find_run_starts(examples.labels[remaining])[1:])
    # Centroids are allocated by the square root of class size, so small classes keep enough.
    quotas = np.sqrt([examples.sample_weights[indices].sum() for indices in indices_by_class])
    budget = max(max_rows - len(unmerged.rows) - len(indices_by_class), 0)
    centroids = (
        _run_kmeans(rng, examples.take(indices), scaling, 1 + int(budget * quota / quotas.sum()))
        for indices, quota in zip(indices_by_class, quotas, strict=True)
        if len(indices)
    )
    return unmerged.concatenate(*centroids)


def compute_run_offsets(values: ndarray) -> ndarray:
    """Return the offset [count] of each of `values` [count] within its run of equal values."""
    starts = _find_run_starts(values)
    return np.arange(len(values)) - np.repeat(starts, np.diff(starts, append=len(values)))


def _find_run_starts(values: ndarray) -> ndarray:
    return np.flatnonzero(np.diff(values, prepend=values[:1] - 1))


def _compute_sample_weights(groups: ndarray) -> ndarray:
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return (1 / sizes[group_indices]).astype(np.float32)


def _run_kmeans(
    rng: np.random.Generator, members: Examples, scaling: Scaling, max_count: int
) -> Examples:
    """Reduce the rows of one class to at most `max_count` centroids by weighted k-means."""
    points = scaling.transform(members.rows).reshape(len(members.rows), -1)
    weights = members.sample_weights
    centroids = points[np.argsort(rng.exponential(size=len(points)) / weights)[:max_count]]
    chunks = np.split(points, range(KMEANS_CHUNK_SIZE, len(points), KMEANS_CHUNK_SIZE))
    for _ in range(KMEANS_ITERATIONS):
        offsets = np.square(centroids).sum(1) / 2
        nearest = np.concatenate([(offsets - chunk @ centroids.T).argmin(1) for chunk in chunks])
        clusters = np.unique(nearest, return_inverse=True)[1]
        centroids = _compute_cluster_means(points, clusters, weights)
    order = np.lexsort((np.square(points - centroids[clusters]).sum(1), clusters))
    medoid_indices = members.source_indices[order[_find_run_starts(clusters[order])]]
    rows = _compute_cluster_means(members.rows, clusters, weights)
    return create_synthetic_examples(rows, members.labels[0])._replace(
        groups=-2 - medoid_indices,  # unique, and distinct from the group of any other row
        sample_weights=np.bincount(clusters, weights).astype(np.float32),
        source_indices=medoid_indices,
    )


def _compute_cluster_means(rows: ndarray, clusters: ndarray, weights: ndarray) -> ndarray:
    order = np.argsort(clusters, kind="stable")
    fractions = (weights / np.bincount(clusters, weights)[clusters]).astype(np.float32)
    return np.add.reduceat((rows[order].T * fractions[order]).T, _find_run_starts(clusters[order]))
