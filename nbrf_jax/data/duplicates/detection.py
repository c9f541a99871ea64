"""The criteria by which two images, or two rows of features, are near-duplicates.

Both use a ratio test: a pair must be much closer to each other than to their other neighbors.
"""

import numpy as np
from numpy import ndarray

from nbrf_jax.data.duplicates.grouping import (
    MAX_EXACT_SEARCH_SIZE,
    DuplicateGroups,
    find_nearest_neighbors,
    select_pairs_before_gap,
)
from nbrf_jax.data.duplicates.signatures import (
    Signatures,
    compute_aligned_correlations,
    compute_dct_descriptors,
    compute_ring_descriptors,
)
from nbrf_jax.data.splits import compute_fingerprints
from nbrf_jax.data.storage import iterate_chunks

# Resized images: the limits on the descriptor distance, and on its ratio to the next neighbor's.
MAX_DCT_DISTANCE, MAX_DCT_DISTANCE_RATIO = 0.16, 0.42
# Warped images: the limits on the correlation, and on the ratio of the residual (1 - correlation)
# to that of a baseline neighbor, which is one that ranks too low to be a duplicate.
MIN_CORRELATION, MAX_RESIDUAL_RATIO = 0.85, 0.3
# Distinct glyphs or silhouettes of one class can nearly always be warped onto each other.
MIN_LINE_ART_CORRELATION = 0.985
# Distinct mirror-symmetric images also align well. If either image's correlation with its mirror
# image reaches SYMMETRY_THRESHOLD, the pair requires MIN_SYMMETRIC_CORRELATION.
SYMMETRY_THRESHOLD, MIN_SYMMETRIC_CORRELATION = 0.8, 0.93
BASELINE_NEIGHBOR_COUNT, BASELINE_SAMPLE_SIZE = 8, 512
# Every image is aligned with its neighbors of the first ranks, and matched images with the rest.
INITIAL_RANKS, EXTENDED_RANKS = slice(4), (slice(4, 8), slice(8, 24))
FULL_SEARCH_FRACTION = 0.2  # above this matched fraction, all images get the extended search
PROBE_SIZE, MIN_PROBE_MATCH_FRACTION = 2000, 0.01
MIN_ALIGNMENT_SIDE = 24

# Rows of features: the limit on the ratio of the distance to the next neighbor's, and the false
# discovery rate among the gaps below that limit.
MAX_FEATURE_DISTANCE_RATIO, FALSE_DISCOVERY_RATE = 0.15, 0.02
PROJECTION_DIMENSION, MAX_SAMPLE_SIZE = 64, 4096
# Equal rows are a frequent value and not duplicates if the expected number of chance collisions, or
# the number of occurrences, exceeds its limit.
MAX_EXPECTED_COLLISIONS, MAX_EXPECTED_COLLISIONS_IF_ALL_REPEAT = 0.05, 0.3
MAX_OCCURRENCE_COUNT = 100


def group_images(packed_signatures: ndarray, features: ndarray | None) -> DuplicateGroups:
    """Group identical images, then resized or flipped ones, then shifted, cropped or rotated ones.

    Args:
        packed_signatures: uint8 [count, byte_count], from `compute_signatures`.
        features: An optional embedding [count, feature_count] that selects the pairs to align.
    """
    signatures = Signatures.unpack(packed_signatures)
    groups = DuplicateGroups(signatures.hashes)
    if len(groups.unique_indices) < 3:
        return groups
    signatures = Signatures(*(component[groups.unique_indices] for component in signatures))
    neighbors = _merge_resized_images(groups, signatures)
    is_line_art = signatures.detect_line_art()
    is_too_small = signatures.thumbnails.shape[1] < MIN_ALIGNMENT_SIDE
    if is_too_small or (features is None and is_line_art.mean() > 0.5):
        return groups
    neighbor_count = neighbors.shape[1]
    if features is not None:
        embeddings = np.asarray(features)[groups.unique_indices].astype(np.float32)
        embeddings /= np.linalg.norm(embeddings, axis=1, keepdims=True) + 1e-12
        neighbors, _ = find_nearest_neighbors(embeddings, neighbor_count, MAX_EXACT_SEARCH_SIZE)
    ring_descriptors = compute_ring_descriptors(signatures.thumbnails)
    ring_neighbors, _ = find_nearest_neighbors(ring_descriptors, neighbor_count)
    interleaved = np.stack([neighbors, ring_neighbors], 2).reshape(len(neighbors), -1)
    _merge_warped_images(groups, signatures, interleaved, is_line_art, use_probe=features is None)
    return groups


def group_feature_rows(features: ndarray) -> DuplicateGroups:
    """Group the equal or nearly equal rows that chance does not explain.

    Args:
        features: [count, feature_count], with columns in arbitrary units.
    """
    row_bytes = features[:1].nbytes
    hashes = [
        compute_fingerprints(features[chunk]) for chunk in iterate_chunks(len(features), row_bytes)
    ]
    groups = DuplicateGroups(np.concatenate(hashes))
    is_frequent = _detect_frequent_values(features, groups)
    if is_frequent.any():
        groups = DuplicateGroups(
            np.where(is_frequent, np.arange(len(features)), groups.first_indices)
        )
    candidates = np.flatnonzero(~is_frequent[groups.unique_indices])
    if len(candidates) < 3:
        return groups
    row_indices = groups.unique_indices[candidates]
    vectors = _standardize_and_project(features, row_indices)
    dimension = _estimate_dimension(vectors, _choose_sample_size(len(vectors), features.shape[1]))
    neighbors, distances = find_nearest_neighbors(vectors, groups.max_group_size)
    ratios = distances[:, :-1] / np.maximum(distances[:, 1:], 1e-30)
    ratios[distances[:, 1:] == 0] = 1
    is_small_ratio = ratios < MAX_FEATURE_DISTANCE_RATIO

    # Rows with equal categorical values vary only in the subspace of their other columns.
    local_dimensions = np.ones(len(vectors))
    gap_indices = np.flatnonzero(is_small_ratio.any(1))
    for chunk in iterate_chunks(len(gap_indices), row_bytes):
        indices = gap_indices[chunk]
        differs = features[row_indices[indices]] != features[row_indices[neighbors[indices, 0]]]
        local_dimensions[indices] = differs.sum(1).clip(1, dimension)
    # For uniform points in d dimensions, the j-th ratio is below r with probability r ** (d * j).
    exponents = np.outer(local_dimensions, np.arange(1, neighbors.shape[1]))
    p_values = np.power(ratios, exponents, out=np.ones_like(ratios), where=is_small_ratio)
    # The Benjamini-Hochberg procedure.
    sorted_p_values = np.sort(p_values.min(1))
    critical_values = FALSE_DISCOVERY_RATE * np.arange(1, len(vectors) + 1) / len(vectors)
    max_p_value = sorted_p_values[sorted_p_values <= critical_values].max(initial=0)

    indices, ranks = select_pairs_before_gap(neighbors, distances, p_values <= max_p_value)
    similarities = 1 - distances[indices, ranks] / distances[indices, -1]
    groups.merge_pairs(candidates[indices], candidates[neighbors[indices, ranks]], similarities)
    return groups


def _merge_resized_images(groups: DuplicateGroups, signatures: Signatures) -> ndarray:
    """Merge images with matching DCT descriptors, and return each one's nearest neighbors."""
    descriptors = compute_dct_descriptors(signatures.thumbnails)
    # These sums and differences are invariant to all 8 combinations of flips and 90-degree turns.
    magnitudes = abs(descriptors)
    is_lower_triangle = np.tri(descriptors.shape[1], dtype=bool)
    invariants = np.where(
        is_lower_triangle, magnitudes + magnitudes.mT, abs(magnitudes - magnitudes.mT)
    )
    neighbors, distances = find_nearest_neighbors(
        invariants.reshape(len(descriptors), -1) / 2**0.5,
        groups.max_group_size + BASELINE_NEIGHBOR_COUNT // 2,
    )
    distances = distances[:, : groups.max_group_size]
    max_distances = np.minimum(MAX_DCT_DISTANCE_RATIO * distances[:, 1:], MAX_DCT_DISTANCE)
    left, ranks = select_pairs_before_gap(neighbors, distances, distances[:, :-1] < max_distances)
    right = neighbors[left, ranks]
    # Magnitudes alone would also match an image with its negative, and any two blank images.
    correlations = _compute_dct_correlations(descriptors, left, right)
    is_match = (correlations > 1 - MAX_DCT_DISTANCE**2) & signatures.match_colors(left, right)
    groups.merge_pairs(left[is_match], right[is_match], correlations[is_match])
    return neighbors


def _compute_dct_correlations(descriptors: ndarray, left: ndarray, right: ndarray) -> ndarray:
    """Return each pair's maximum correlation over all flips and 90-degree rotations."""
    signs = np.array([[1], [-1]], np.float32) ** np.arange(descriptors.shape[1], dtype=np.float32)
    flip_signs = np.kron(signs, signs).T  # [coefficient_count, 4]
    first, second = descriptors[left], descriptors[right]
    inner_products = (
        (first * oriented).reshape(-1, len(flip_signs)) @ flip_signs
        for oriented in (second, second.mT)
    )
    norms = np.sqrt(np.einsum("nij,nij->n", descriptors, descriptors))
    return np.maximum(*inner_products).max(1) / (norms[left] * norms[right] + 1e-4)


def _merge_warped_images(
    groups: DuplicateGroups,
    signatures: Signatures,
    neighbors: ndarray,
    is_line_art: ndarray,
    use_probe: bool,
) -> None:
    """Merge images that align with a neighbor much better than with their baseline neighbors."""
    thumbnails, rng = signatures.thumbnails, np.random.default_rng(0)
    count = len(thumbnails)
    baselines = neighbors[:, 2 * (groups.max_group_size - 1) :][:, :BASELINE_NEIGHBOR_COUNT]
    min_correlation = MIN_CORRELATION
    if baselines.size >= BASELINE_SAMPLE_SIZE:
        # In some datasets, such as those of a fixed camera, distinct images also align well.
        indices, ranks = (rng.integers(size, size=BASELINE_SAMPLE_SIZE) for size in baselines.shape)
        null_correlations = compute_aligned_correlations(
            thumbnails, indices, baselines[indices, ranks]
        )
        null_residual = 1 - np.quantile(null_correlations, 0.9)
        min_correlation = max(min_correlation, 1 - MAX_RESIDUAL_RATIO * null_residual)
    min_correlations = np.maximum(min_correlation, is_line_art * MIN_LINE_ART_CORRELATION)

    def merge_matches(queries: ndarray, ranks: slice) -> ndarray:
        """Compare `queries` with their neighbors at `ranks`, and return the matched indices."""
        group_ids, candidates = groups.group_ids[groups.unique_indices], neighbors[queries, ranks]
        pairs = np.sort(np.broadcast_arrays(queries[:, None], candidates), 0).reshape(2, -1)
        is_new = group_ids[pairs[0]] != group_ids[pairs[1]]
        pairs = pairs[:, is_new & signatures.match_colors(*pairs)]
        pairs = np.array(np.divmod(np.unique(pairs[0] * count + pairs[1]), count))
        correlations = compute_aligned_correlations(thumbnails, *pairs)
        is_similar = correlations > min_correlations[pairs].max(0)
        pairs, correlations = pairs[:, is_similar], correlations[is_similar]
        baseline = _compute_baseline_correlations(thumbnails, np.unique(pairs), baselines)
        is_match = 1 - correlations < MAX_RESIDUAL_RATIO * (1 - baseline[pairs].max(0))
        borderline = np.flatnonzero(is_match & (correlations < MIN_SYMMETRIC_CORRELATION))
        members = pairs[:, borderline].ravel()
        symmetry = compute_aligned_correlations(thumbnails, members, members, force_reflection=True)
        is_match[borderline] = symmetry.reshape(2, -1).max(0) < SYMMETRY_THRESHOLD
        groups.merge_pairs(pairs[0, is_match], pairs[1, is_match], correlations[is_match])
        return np.unique(pairs[:, is_match])

    all_indices = np.arange(count)
    # Without an encoder, alignment would dominate the time, so first test it on a sample.
    if use_probe and count > PROBE_SIZE:
        matched = merge_matches(rng.choice(all_indices, PROBE_SIZE, replace=False), INITIAL_RANKS)
        if len(matched) < 2 * MIN_PROBE_MATCH_FRACTION * PROBE_SIZE:
            return
    matched = merge_matches(all_indices, INITIAL_RANKS)
    for extended_ranks in EXTENDED_RANKS:
        queries = all_indices if len(matched) > FULL_SEARCH_FRACTION * count else matched
        matched = np.union1d(matched, merge_matches(queries, extended_ranks))


def _compute_baseline_correlations(
    thumbnails: ndarray, indices: ndarray, baselines: ndarray
) -> ndarray:
    """Return [count], set at `indices` to the second highest, as the highest may be a duplicate."""
    result = np.zeros(len(thumbnails), np.float32)
    if (baseline_count := baselines.shape[1]) > 1:
        left, right = indices.repeat(baseline_count), baselines[indices].ravel()
        correlations = compute_aligned_correlations(thumbnails, left, right)
        result[indices] = np.sort(correlations.reshape(-1, baseline_count))[:, -2]
    return result


def _detect_frequent_values(features: ndarray, groups: DuplicateGroups) -> ndarray:
    """Return whether each row's repetition is expected, as in a table of a few categories."""
    unique_indices = groups.unique_indices
    occurrence_counts = np.bincount(groups.first_indices, minlength=len(features))
    is_frequent = occurrence_counts > MAX_OCCURRENCE_COUNT
    repeated = np.flatnonzero(occurrence_counts[unique_indices] > 1)
    all_repeat = len(repeated) > 0.9 * len(unique_indices)
    limit = MAX_EXPECTED_COLLISIONS_IF_ALL_REPEAT if all_repeat else MAX_EXPECTED_COLLISIONS
    # The expected number of equal rows, assuming independent columns.
    collisions = np.full(len(repeated), len(unique_indices) - 1.0)
    for column in features.T:
        if not len(repeated):
            break
        _, inverse, counts = np.unique(
            column[unique_indices], return_inverse=True, return_counts=True
        )
        collisions *= (counts[inverse[repeated]] - 1) / max(len(unique_indices) - 1, 1)
        repeated, collisions = repeated[collisions > limit], collisions[collisions > limit]
    is_frequent[unique_indices[repeated]] = True
    return is_frequent[groups.first_indices]


def _choose_sample_size(row_count: int, feature_count: int) -> int:
    return min(row_count, MAX_SAMPLE_SIZE, max(256, 2**21 // feature_count))


def _standardize_and_project(features: ndarray, row_indices: ndarray) -> ndarray:
    """Return the standardized rows as float32, randomly projected if they have many columns."""
    rng, feature_count = np.random.default_rng(0), features.shape[1]
    row_chunks = list(iterate_chunks(len(row_indices), features[:1].nbytes))

    def read_rows(indices: ndarray) -> ndarray:
        rows = features[indices].astype(np.result_type(features.dtype, np.float32), copy=False)
        return np.where(np.isfinite(rows), rows, 0)

    sample_size = _choose_sample_size(len(row_indices), feature_count)
    sample = read_rows(np.sort(rng.choice(row_indices, sample_size, replace=False)))
    median = np.median(sample, axis=0)
    # Scaled by its standard deviation alone, a sparse column would dominate the distances.
    deviations = [abs(read_rows(row_indices[chunk]) - median).max(0) for chunk in row_chunks]
    scale = np.maximum(sample.std(0), np.max(deviations, axis=0) / 6)
    scale[scale == 0] = 1
    if feature_count <= PROJECTION_DIMENSION:
        projection = np.eye(feature_count, dtype=np.float32)
    else:
        projection = rng.normal(size=(feature_count, PROJECTION_DIMENSION)).astype(np.float32)
    vectors = np.empty((len(row_indices), projection.shape[1]), np.float32)
    for chunk in row_chunks:
        standardized = ((read_rows(row_indices[chunk]) - median) / scale).clip(-1e6, 1e6)
        vectors[chunk] = standardized.astype(np.float32, copy=False) @ projection
    return vectors


def _estimate_dimension(vectors: ndarray, sample_size: int) -> int:
    """Count the principal components that explain 99.5% of the variance, excluding outliers."""
    sample = vectors[:: len(vectors) // sample_size].astype(np.float64)
    norms = np.linalg.norm(sample, axis=1)
    sample = sample[norms <= 10 * np.quantile(norms, 0.75)]
    cumulative_variances = np.cumsum(np.linalg.eigvalsh(np.atleast_2d(np.cov(sample.T)))[::-1])
    return int(np.searchsorted(cumulative_variances, 0.995 * cumulative_variances[-1])) + 1
