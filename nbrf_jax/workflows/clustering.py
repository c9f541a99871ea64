"""Agglomerative clustering of embeddings, with the number of clusters chosen by modularity."""

from typing import Any

import numpy as np
from numpy import ndarray
from scipy.cluster import hierarchy
from scipy.spatial.distance import squareform

from nbrf_jax.heads.distances import l2_normalize

UNCLUSTERED = -1
DEFAULT_RESOLUTION = 0.15
MIN_NEIGHBOR_COUNT, MAX_NEIGHBOR_COUNT = 4, 15
MIN_CLUSTER_SIZE = 3
MAX_SAMPLE_SIZE = 2000


def cluster_embeddings(embeddings: Any, resolution: float = DEFAULT_RESOLUTION) -> ndarray:
    """Cluster by average linkage, cut at the maximum modularity of the mutual k-NN graph.

    Beyond `MAX_SAMPLE_SIZE` rows, a random sample is clustered, and every row is assigned to the
    cluster of its nearest sampled row.

    Args:
        embeddings: [count, size], compared by cosine similarity. Any object that supports `len`
            and indexing by slices and index arrays.
        resolution: g in the modularity `Σ internal / total - g (degree / total)²` over clusters.
            A higher value gives more and smaller clusters.

    Returns:
        Cluster indices [count], numbered from 0 by decreasing size, or `UNCLUSTERED`.

    >>> rng = np.random.default_rng(0)
    >>> cluster_embeddings(rng.normal(np.eye(3)[[0] * 4 + [1] * 5 + [2]], 0.01)).tolist()
    [1, 1, 1, 1, 0, 0, 0, 0, 0, -1]
    """
    count = len(embeddings)
    if count < MIN_CLUSTER_SIZE:
        return np.full(count, UNCLUSTERED)
    sample_rows = np.sort(np.random.default_rng(0).permutation(count)[:MAX_SAMPLE_SIZE])
    sample = l2_normalize(embeddings[sample_rows])
    clusters = _cut_dendrogram(sample, resolution)
    if count > len(sample):
        chunks = (embeddings[x : x + MAX_SAMPLE_SIZE] for x in range(0, count, MAX_SAMPLE_SIZE))
        nearest = [(l2_normalize(chunk) @ sample.T).argmax(1) for chunk in chunks]
        clusters = clusters[np.concatenate(nearest)]
    sizes = np.bincount(clusters)
    size_ranks = np.argsort(-sizes, kind="stable").argsort()
    return np.where(sizes >= MIN_CLUSTER_SIZE, size_ranks, UNCLUSTERED)[clusters]


def _cut_dendrogram(points: ndarray, resolution: float) -> ndarray:
    """Cluster unit vectors [count, size], identifying each cluster by one of its rows."""
    distances = np.sqrt(np.maximum(2 - 2 * points @ points.T, 0))
    merges = hierarchy.linkage(squareform(distances, checks=False), "average")
    adjacency, clusters = _build_neighbor_graph(distances), np.arange(len(points))
    degrees, representatives = adjacency.sum(1), list(clusters)
    best_clusters, gain, best_gain = clusters, 0.0, 0.0
    for left, right in merges[:, :2].astype(int):
        target, source = representatives[left], representatives[right]
        representatives.append(target)
        gain += adjacency[target, source] - resolution * degrees[target] * degrees[source]
        adjacency[target] += adjacency[source]
        adjacency[:, target] += adjacency[:, source]
        degrees[target] += degrees[source]
        clusters = np.where(clusters == source, target, clusters)
        if gain > best_gain:
            best_clusters, best_gain = clusters, gain
    return best_clusters


def _build_neighbor_graph(distances: ndarray) -> ndarray:
    """Edge weights [count, count] between mutual nearest neighbours, summing to 1."""
    count = len(distances)
    neighbor_count = min(max(MIN_NEIGHBOR_COUNT, count // 3), MAX_NEIGHBOR_COUNT, count - 1)
    distances = distances + np.diag(np.full(count, np.inf))
    # Equal distances, as between duplicates, have the same rank.
    ranks = np.array([np.searchsorted(np.sort(row), row) for row in distances])
    weights = np.maximum(neighbor_count - np.maximum(ranks, ranks.T), 0)
    return weights / weights.sum()
