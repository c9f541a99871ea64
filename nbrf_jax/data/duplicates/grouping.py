"""Approximate nearest-neighbor search, and size-limited grouping of the resulting pairs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

# A larger cluster, or a larger fraction of the data, is treated as a mode and not as duplicates.
MAX_GROUP_SIZE, MIN_GROUP_COUNT = 25, 6
MAX_NEAR_DUPLICATE_SIMILARITY = 0.9999  # 1 is reserved for exact duplicates
MAX_EXACT_SEARCH_SIZE, TREE_COUNT, DEFAULT_LEAF_SIZE = 2048, 3, 400


class DuplicatePairs(NamedTuple):
    """Pairs of duplicate examples, by descending similarity."""

    indices: ndarray  # [pair_count], each greater than the corresponding `partner_indices`
    partner_indices: ndarray  # [pair_count]
    similarities: ndarray  # [pair_count], from 0 to 1 (identical)


class DuplicateGroups:
    """A union-find structure whose initial groups are the examples with equal hashes.

    Attributes:
        first_indices: [count], the index of the first example with each example's hash.
        unique_indices: [unique_count], the sorted distinct values of `first_indices`.
        max_group_size: The maximum number of unique examples in a group, which prevents chaining.
        group_ids: [count], the lowest index in each example's group.
    """

    def __init__(self, hashes: ndarray) -> None:
        _, first_indices, inverse = np.unique(hashes, return_index=True, return_inverse=True)
        self.first_indices = first_indices[inverse]
        self.unique_indices = np.sort(first_indices)
        self.max_group_size = min(max(len(first_indices) // MIN_GROUP_COUNT, 3), MAX_GROUP_SIZE)
        self.group_ids = self.first_indices.copy()
        self._group_sizes = [1] * len(hashes)
        self._merged_pairs: list[tuple[int, int, float]] = []

    def merge_pairs(self, left: ndarray, right: ndarray, similarities: ndarray) -> None:
        """Merge the groups of each pair by descending similarity, up to `max_group_size`.

        Args:
            left: [pair_count], indices into `unique_indices`.
            right: [pair_count], indices into `unique_indices`.
            similarities: [pair_count].
        """
        order = np.argsort(-similarities, kind="stable")
        pairs = self.unique_indices[np.column_stack([left, right])[order]].tolist()
        parents, sizes = self.group_ids.tolist(), self._group_sizes

        def find_root(index: int) -> int:
            while parents[index] != index:
                index = parents[index]
            return index

        for pair, similarity in zip(pairs, similarities[order].tolist(), strict=True):
            low, high = sorted(map(find_root, pair))
            if low != high and sizes[low] + sizes[high] <= self.max_group_size:
                parents[high], sizes[low] = low, sizes[low] + sizes[high]
                similarity = min(similarity, MAX_NEAR_DUPLICATE_SIMILARITY)
                self._merged_pairs.append((max(pair), min(pair), similarity))
        self.group_ids = np.array(parents, np.int64)
        while (self.group_ids[self.group_ids] != self.group_ids).any():
            self.group_ids = self.group_ids[self.group_ids]

    def get_pairs(self) -> DuplicatePairs:
        """Return the exact duplicates and the merged pairs."""
        repeats = np.flatnonzero(self.first_indices != np.arange(len(self.first_indices)))
        exact_pairs = np.column_stack([repeats, self.first_indices[repeats], np.ones(len(repeats))])
        pairs = np.vstack([exact_pairs, np.reshape(self._merged_pairs, (-1, 3))])
        indices, partner_indices, similarities = pairs[np.argsort(-pairs[:, 2], kind="stable")].T
        return DuplicatePairs(
            indices.astype(np.int64), partner_indices.astype(np.int64), similarities
        )


def find_nearest_neighbors(
    vectors: ndarray, neighbor_count: int, leaf_size: int = DEFAULT_LEAF_SIZE
) -> tuple[ndarray, ndarray]:
    """Find each vector's nearest other vectors by Euclidean distance, in about linear time.

    The search is exact for up to `MAX_EXACT_SEARCH_SIZE` vectors. Above that, vectors are compared
    only within the leaves of random projection trees. This rarely separates very close vectors,
    and slightly overestimates the other distances.

    Args:
        vectors: float32 [count, dimension].
        neighbor_count: The number of neighbors, which is capped at count - 1.
        leaf_size: The maximum number of vectors in a leaf.

    Returns:
        The indices and the distances, both [count, neighbor_count], by ascending distance.
    """
    rng, count = np.random.default_rng(0), len(vectors)
    neighbor_count = min(neighbor_count, count - 1)
    tree_count = TREE_COUNT
    if count <= MAX_EXACT_SEARCH_SIZE:
        tree_count, leaf_size = 1, MAX_EXACT_SEARCH_SIZE
    neighbors: ndarray = np.empty((count, tree_count, neighbor_count), np.int64)
    squared_distances = np.empty(neighbors.shape, np.float32)
    for tree in range(tree_count):
        for indices, leaf in _partition_into_leaves(np.arange(count), vectors, leaf_size, rng):
            leaf_neighbors, squared_distances[indices, tree] = _search_leaf(leaf, neighbor_count)
            neighbors[indices, tree] = indices[leaf_neighbors]
    # Sorting two 32-bit values packed into one integer is several times faster than argsort.
    by_index = np.sort((neighbors << 32 | squared_distances.view(np.int32)).reshape(count, -1))
    neighbors, distance_bits = by_index >> 32, by_index & 0xFFFFFFFF
    distance_bits[:, 1:][neighbors[:, 1:] == neighbors[:, :-1]] = 0x7FFFFFFF  # found by two trees
    by_distance = np.sort(distance_bits << 32 | neighbors)[:, :neighbor_count]
    return by_distance & 0xFFFFFFFF, np.sqrt((by_distance >> 32).astype(np.int32).view(np.float32))


def select_pairs_before_gap(
    neighbors: ndarray, distances: ndarray, is_gap: ndarray
) -> tuple[ndarray, ndarray]:
    """Select the pairs in which each vector ranks before the other's last distance gap.

    Args:
        neighbors: [count, at least neighbor_count], from `find_nearest_neighbors`.
        distances: [count, neighbor_count].
        is_gap: [count, neighbor_count - 1], whether the next neighbor is much more distant.

    Returns:
        The row and column indices [pair_count] of the pairs in `neighbors`, each pair once.
    """
    is_before_gap = np.logical_or.accumulate(is_gap[:, ::-1], axis=1)[:, ::-1]
    indices, ranks = np.nonzero(is_before_gap)
    radii = np.where(is_before_gap, distances[:, :-1], -1).max(1, initial=-1)
    partners = neighbors[indices, ranks]
    # The tolerance covers rounding differences between the two directions of a pair.
    is_mutual = (partners < indices) & (distances[indices, ranks] <= 1.1 * radii[partners])
    return indices[is_mutual], ranks[is_mutual]


def _partition_into_leaves(
    indices: ndarray, vectors: ndarray, leaf_size: int, rng: np.random.Generator
) -> Iterator[tuple[ndarray, ndarray]]:
    """Bisect recursively at the median of a high-variance direction, from one power iteration."""
    if len(indices) <= leaf_size:
        yield indices, vectors
        return
    sample = vectors[rng.integers(len(vectors), size=32)]
    sample -= sample.mean(0)
    direction = (sample @ (sample[0] - sample[1])) @ sample
    for half in np.array_split(np.argpartition(vectors @ direction, len(indices) // 2), 2):
        yield from _partition_into_leaves(indices[half], vectors[half], leaf_size, rng)


def _search_leaf(vectors: ndarray, neighbor_count: int) -> tuple[ndarray, ndarray]:
    """Return unordered neighbor indices and squared distances, both [count, neighbor_count]."""
    vectors = vectors - np.median(vectors[:: -(-len(vectors) // 9)], axis=0)
    # Inflating distances by more than their rounding error keeps that error from creating a gap.
    squared_norms = np.einsum("ij,ij->i", vectors, vectors)[:, None] * np.float32(1 + 1e-5)
    ones = np.ones_like(squared_norms)
    squared_distances = (
        np.hstack([vectors, squared_norms, ones]) @ np.hstack([-2 * vectors, ones, squared_norms]).T
    )
    np.fill_diagonal(squared_distances, np.inf)
    # Positive floats sort like their bit patterns, so the lowest bits can store the column index.
    index_mask = (1 << len(vectors).bit_length()) - 1
    packed = squared_distances.view(np.int32)
    packed &= 0x7FFFFFFF - index_mask
    packed |= np.arange(len(vectors), dtype=np.int32)
    packed.partition(neighbor_count - 1)
    nearest = packed[:, :neighbor_count]
    return nearest & index_mask, (nearest & ~index_mask).view(np.float32)
