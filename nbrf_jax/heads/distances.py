"""Distance-based out-of-distribution (OOD) scores: class Gaussians and nearest neighbors.

A field's logits stay confident far from its training data, but the Mahalanobis distance from the
class's Gaussian does not. A Gaussian also covers the gaps within its class, where unseen classes
often lie, so the distance to the nearest training example is a further term.

The keys of the returned dictionaries are stored in model files.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.heads.validation import check_shape

EPSILON = 1e-9

GAUSSIAN_RANK = 32
EXAMPLES_PER_COMPONENT = 10
GAUSSIAN_DISTANCE_WEIGHT = 4.0
# Noise cannot shape frozen features, so there the distance detects OOD inputs better.
FROZEN_FEATURES_FIELD_WEIGHT = 0.04
# A row of given features is out of range beyond this multiple of the largest training norm.
MAX_NORM_RATIO = 2.0
OUT_OF_RANGE_SCORE = -30.0

NEIGHBOR_RANK = 64
SVD_ROW_COUNT = 1024
# The hidden layer widens with the number of classes, so each class then stores fewer examples.
MAX_VALUES_PER_CLASS = 2**18
MIN_EXAMPLES_PER_CLASS = 4
# Added to each squared distance, so that a duplicate of a stored example has a finite score.
SQUARED_DISTANCE_OFFSET = 1e-4
NEIGHBOR_DISTANCE_WEIGHT = 2.0


def l2_normalize(vectors: Any, epsilon: float = 1e-12, smooth: bool = False) -> Any:
    """Scale each row to unit Euclidean norm. A zero row stays zero.

    Args:
        vectors: [rows, size], a NumPy or JAX array.
        epsilon: the lower bound on the norm by which a row is divided.
        smooth: add `epsilon` to the squared norm instead. This also attenuates rows that hold only
            rounding error.

    Returns:
        [rows, size], of the same array type.

    >>> l2_normalize(np.array([[3.0, 4.0], [0.0, 0.0]])).tolist()
    [[0.6, 0.8], [0.0, 0.0]]
    """
    if smooth:
        return vectors / ((vectors**2).sum(1, keepdims=True) + epsilon) ** 0.5
    xp = np if isinstance(vectors, ndarray) else jnp
    return vectors / xp.maximum(xp.linalg.norm(vectors, axis=1, keepdims=True), epsilon)


def fit_gaussians(
    features_by_class: Iterable[ndarray], kind: str = "learned"
) -> dict[str, ndarray]:
    """Fit probabilistic PCA, with up to 32 components, to each class's L2-normalized features.

    Args:
        features_by_class: each class's training features [count, features], in class order. Time
            is cubic in the count, so pass at most about 1,000 per class.
        kind: `learned` if the backbone was trained with the fields. With any other value the
            classes share one residual variance, since a diffuse class would otherwise accept
            everything near it. `given` also standardizes the columns, which may be in any units.

    Returns:
        Arrays for `gaussian_score`: the means `centre` [classes, features], the scaled components
        `axes` [classes, 32, features], the residual variances `spread` [classes], and the score's
        constants.

    References:
        Tipping and Bishop, Probabilistic Principal Component Analysis, 1999.

    >>> features = np.random.default_rng(0).normal(size=(2, 50, 8))
    >>> fit_gaussians(features)["centre"].shape
    (2, 8)
    """
    arrays: dict[str, Any] = {
        "fields_weight": 1.0 if kind == "learned" else FROZEN_FEATURES_FIELD_WEIGHT,
        "distance_weight": GAUSSIAN_DISTANCE_WEIGHT,
    }
    if kind == "given":
        unscaled = [np.asarray(features, np.float64) for features in features_by_class]
        rows = np.concatenate(unscaled)
        mean, std = rows.mean(0), np.where(np.ptp(rows, axis=0) > 0, rows.std(0), 1)
        features_by_class = [(features - mean) / std for features in unscaled]
        max_norm = np.linalg.norm((rows - mean) / std, axis=1).max()
        arrays |= {"origin": mean, "unit": std, "reach": MAX_NORM_RATIO * max_norm}
    means, components, variances, counts = map(
        np.array, zip(*map(_fit_ppca, features_by_class), strict=True)
    )
    # A class of one example, or of duplicates, has no measurable variance.
    is_measured = variances > EPSILON
    mean_variance = variances[is_measured].mean() if is_measured.any() else EPSILON
    variances = np.where(is_measured & (kind == "learned"), variances, mean_variance)
    # The factor 1 + 1 / count accounts for the sampling error of the mean.
    arrays |= {"centre": means, "axes": components, "spread": variances * (1 + 1 / counts)}
    return {name: np.asarray(array, np.float32) for name, array in arrays.items()}


def gaussian_score(gaussians: Mapping[str, Any], features: Array, scores: Array) -> Array:
    """Compute `scores - 4 * log_distance`, with the distance from the top class's Gaussian.

    The same distance is subtracted from every class's score, so `scores` alone chooses the class.

    Args:
        gaussians: from `fit_gaussians`.
        features: [rows, features].
        scores: [rows, classes], such as those of `noise_aware_score`.

    Returns:
        Logits [rows, classes]. The sigmoid of a row's maximum is the score that `predict` gives.

    >>> features = np.random.default_rng(0).normal([[[3, 0, 0]], [[0, 3, 0]]], 0.3, (2, 50, 3))
    >>> queries, scores = jnp.array([[3.0, 0, 0], [0, 0, 3.0]]), jnp.array([[5.0, 0], [5.0, 0]])
    >>> (gaussian_score(fit_gaussians(features), queries, scores).max(1) > 0).tolist()
    [True, False]
    """
    check_shape("scores", scores, ("rows", len(gaussians["centre"])), float)
    distance = log_distance(gaussians, features, scores.argmax(1))[:, None]
    if "reach" in gaussians:
        # The distance ignores a row's norm, and the fields' confidence grows with it.
        norms = jnp.linalg.norm(_standardize_features(gaussians, features), axis=1)
        is_out_of_range = ~(norms < gaussians["reach"])[:, None]
        argmax_only = (scores == scores.max(1, keepdims=True)).astype(scores.dtype) - 1
        scores = jnp.where(is_out_of_range, argmax_only, scores)
        max_distance = -OUT_OF_RANGE_SCORE / gaussians["distance_weight"]
        distance = jnp.where(is_out_of_range, max_distance, distance)
    return gaussians["fields_weight"] * scores - gaussians["distance_weight"] * distance


def log_distance(gaussians: Mapping[str, Any], features: Array, classes: Array) -> Array:
    """Compute the log of the squared Mahalanobis distance divided by the number of features.

    Args:
        gaussians: from `fit_gaussians`.
        features: [rows, features].
        classes: [rows], the class from which each row's distance is measured.

    Returns:
        Log distances [rows], near 0 for members of the class.

    >>> features = np.random.default_rng(0).normal(size=(2, 500, 8)).astype("float32")
    >>> distances = log_distance(fit_gaussians(features), features[0], np.zeros(500, int))
    >>> bool(abs(distances.mean()) < 0.2)
    True
    """
    size = gaussians["centre"].shape[1]
    check_shape("features", features, ("rows", size), float)
    check_shape("classes", classes, ("rows",), int)
    directions = l2_normalize(jnp.asarray(_standardize_features(gaussians, features)), EPSILON)
    # Subtracting the mean before projecting avoids cancellation in a low-variance class.
    offsets = directions - jnp.take(gaussians["centre"], classes, 0)
    projections = jnp.inner(offsets, gaussians["axes"].reshape(-1, size))
    projections = jnp.take_along_axis(
        projections.reshape(features.shape[0], -1, GAUSSIAN_RANK), classes[:, None, None], 1
    )
    residual = jnp.square(offsets).sum(1) - jnp.square(projections).sum((1, 2))
    return jnp.log(jnp.maximum(residual / (jnp.take(gaussians["spread"], classes) * size), 1e-3))


def _standardize_features(gaussians: Mapping[str, Any], features: Array) -> Array:
    if "origin" not in gaussians:
        return features
    return (features - gaussians["origin"][None]) / gaussians["unit"][None]


def _fit_ppca(features: ndarray) -> tuple[ndarray, ndarray, float, int]:
    """Return one class's mean, scaled components, residual variance and example count."""
    count, size = features.shape
    features = l2_normalize(features, EPSILON)
    mean = features.mean(0, dtype=np.float64)
    deviations = (features - mean) / np.sqrt(max(count - 1, 1))
    # Too many components for the example count would overfit, and inflate held-out distances.
    rank = min(GAUSSIAN_RANK, count // EXAMPLES_PER_COMPONENT, size // 2)
    variances, vectors = (x[..., ::-1] for x in np.linalg.eigh(deviations @ deviations.T))
    residual_variance = max(variances[rank:].sum(), 0) / (size - rank)
    variances = np.maximum(variances[:rank, None], EPSILON)
    # Scaled so that a squared projection is the amount to subtract from the squared distance.
    scales = np.sqrt((1 - residual_variance / variances).clip(0) / variances)
    components = np.zeros((GAUSSIAN_RANK, size))
    components[:rank] = vectors[:, :rank].T @ deviations * scales
    return mean, components, residual_variance, count


def fit_neighbours(hidden_by_class: Iterable[ndarray]) -> dict[str, ndarray]:
    """Store the centered, L2-normalized hidden activations, reduced to rank 64 by an SVD.

    Args:
        hidden_by_class: each class's training activations [count, units], in class order.

    Returns:
        Arrays for `log_neighbour_distance`: `hidden_mean` [units], `basis` [rank, units],
        `examples` [count, rank], `example_classes` [count], and `usual`, the mean leave-one-out
        log distance.

    >>> hidden = np.random.default_rng(0).normal(size=(2, 50, 100))
    >>> fit_neighbours(hidden)["examples"].shape
    (100, 64)
    """
    by_class = [_limit_examples(hidden) for hidden in hidden_by_class]
    mean = np.mean([x.mean(0, dtype=np.float64) for x in by_class], 0).astype(np.float32)
    by_class = [l2_normalize(hidden - mean, EPSILON, smooth=True) for hidden in by_class]
    classes = np.repeat(np.arange(len(by_class), dtype=np.int32), list(map(len, by_class)))
    sample = np.concatenate([hidden[: -(-SVD_ROW_COUNT // len(by_class))] for hidden in by_class])
    basis = np.linalg.svd(sample, full_matrices=False)[2][:NEIGHBOR_RANK].astype(np.float32)
    examples = [(hidden @ basis.T).astype(np.float32) for hidden in by_class]
    log_distances = []
    for points in (x.astype(np.float64) for x in examples if len(x) > 1):
        squared_distances = 1 - 2 * _compute_similarity(points, points)
        np.fill_diagonal(squared_distances, np.inf)
        log_distances.extend(np.log(squared_distances.min(1) + SQUARED_DISTANCE_OFFSET))
    return {
        "hidden_mean": mean,
        "basis": basis,
        "examples": np.concatenate(examples),
        "example_classes": classes,
        "usual": np.array(np.mean(log_distances) if log_distances else 0, np.float32),
    }


def log_neighbour_distance(neighbours: Mapping[str, Any], hidden: Array, classes: Array) -> Array:
    """Compute the log squared distance to a class's nearest example, minus its training mean.

    Args:
        neighbours: from `fit_neighbours`.
        hidden: [rows, units], the fields' hidden activations.
        classes: [rows], the class to search for each row.

    Returns:
        Log distances [rows], near 0 for held-out members of the class.

    >>> hidden = np.random.default_rng(0).normal(size=(2, 500, 8)).astype("float32")
    >>> neighbours = fit_neighbours(hidden[:1])
    >>> bool(abs(log_neighbour_distance(neighbours, hidden[1], np.zeros(500, int)).mean()) < 0.1)
    True
    """
    check_shape("hidden", hidden, ("rows", neighbours["basis"].shape[1]), float)
    check_shape("classes", classes, ("rows",), int)
    basis, examples = jnp.asarray(neighbours["basis"]), jnp.asarray(neighbours["examples"])
    directions = l2_normalize(hidden - neighbours["hidden_mean"][None], EPSILON, smooth=True)
    is_candidate = jnp.asarray(classes, jnp.int32)[:, None] == neighbours["example_classes"][None]
    similarity = _compute_similarity(jnp.inner(directions, basis), examples)
    nearest = jnp.take(examples, jnp.where(is_candidate, similarity, -jnp.inf).argmax(1), 0)
    # The similarity loses precision to cancellation for a close neighbor; the difference does not.
    squared_distances = jnp.square(directions - nearest @ basis).sum(1)
    return jnp.log(squared_distances + SQUARED_DISTANCE_OFFSET) - neighbours["usual"]


def fit_neighbor_scorer(
    activations_by_class: Iterable[tuple[ndarray, ndarray]], kind: str
) -> dict[str, ndarray]:
    """Fit the scorer `neighbours`, which uses both distances.

    Args:
        activations_by_class: each class's features [count, features] and hidden activations
            [count, units], in class order.
        kind: as in `fit_gaussians`.

    Returns:
        Arrays for `compute_neighbor_score`.
    """
    hidden_by_class = []

    # The features of all classes may not fit in memory at once.
    def iterate_features() -> Iterator[ndarray]:
        for features, hidden in activations_by_class:
            hidden_by_class.append(_limit_examples(hidden).copy())
            yield features

    arrays = fit_gaussians(iterate_features(), kind) | fit_neighbours(hidden_by_class)
    return arrays | {"neighbour_weight": np.array(NEIGHBOR_DISTANCE_WEIGHT, np.float32)}


def compute_neighbor_score(
    arrays: Mapping[str, Any], activations: tuple[Array, Array], scores: Array
) -> Array:
    """Compute `gaussian_score - 2 * log_neighbour_distance`.

    Args:
        arrays: from `fit_neighbor_scorer`.
        activations: the features [rows, features] and the hidden activations [rows, units].
        scores: [rows, classes], the fields' scores.

    Returns:
        Logits [rows, classes].
    """
    features, hidden = activations
    distance = log_neighbour_distance(arrays, hidden, scores.argmax(1))[:, None]
    return gaussian_score(arrays, features, scores) - arrays["neighbour_weight"] * distance


def _limit_examples(hidden: ndarray) -> ndarray:
    return hidden[: max(MAX_VALUES_PER_CLASS // hidden.shape[1], MIN_EXAMPLES_PER_CLASS)]


def _compute_similarity(points: Any, examples: Any) -> Any:
    """Compute `(1 - squared distance) / 2`, [rows, examples], for projections of unit vectors."""
    return points @ examples.T - (examples**2).sum(1)[None] / 2
