"""NBRF-K's fitted arrays, and prediction from them. All of it can be jitted and exported to ONNX.

A *row* is one example's features. A *view* is one of the feature vectors that an encoder gives for
an example. A *point* is a standardized row, and always has a view axis.
"""

from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from nbrf_jax.heads.validation import check_shape

PRECISION = jax.lax.Precision.HIGHEST  # a GPU's default precision is too low for the linear solve
MAX_LINEAR_NORM = 5.0  # a point's norm is compressed logarithmically beyond this
MAX_STANDARDIZED_VALUE = 1e9  # values are clipped here, so that their squares fit in float32


class KernelFields(NamedTuple):
    """One kernel ridge regression per class.

    `row` is [views, width] for an encoder's features, and otherwise [width]. The stored rows are
    the labelled examples, then the outliers, then the noise. Prediction uses the attributes up to
    `score_weights`; `add` and the reports use the rest.

    Attributes:
        rows: [stored, *row], unscaled training features, or centroids of several.
        center: [*row], subtracted from the features.
        scale: [*row], the divisor of the centered features.
        view_weights: [views], each view's multiplier on its squared distance in the kernel.
        coefficients: [stored, classes], the dual coefficients.
        whitener: [examples, examples], the inverse Cholesky factor of their K + R.
        score_weights: [4], see `compute_scores`.
        labels: [stored], a class index, -1 for an outlier or -2 for noise.
        groups: [stored], equal for duplicates.
        sample_weights: [stored], the number of distinct examples that a row represents.
        has_noisy_label: [stored], 1 for probable label noise, which has a larger ridge.
        sampling_priorities: [stored], uniform in [0, 1); the lowest are exempt from merging into
            centroids. 2 for a centroid, an outlier or noise.
        source_indices: [stored], the index of the training row, or of a centroid's nearest member.
            -1 for an outlier or noise.
        rows_seen: [], the number of training rows so far.
    """

    rows: Any
    center: Any
    scale: Any
    view_weights: Any
    coefficients: Any
    whitener: Any
    score_weights: Any
    labels: Any
    groups: Any
    sample_weights: Any
    has_noisy_label: Any
    sampling_priorities: Any
    source_indices: Any
    rows_seen: Any


def outputs_and_scores(fields: KernelFields, features: ArrayLike) -> tuple[Array, Array]:
    """Compute the results of `apply` and `score` from one evaluation of the kernel.

    Args:
        fields: from `fit` or `add`.
        features: [rows, views, width] or [rows, width], as in `fit`.

    Returns:
        Outputs and scores, each [rows, classes].
    """
    points, distances = _compute_points_and_distances(fields, features)
    kernel = jnp.exp(-distances)
    outputs = jnp.matmul(kernel, fields.coefficients, precision=PRECISION)
    whitened = jnp.matmul(kernel[:, : len(fields.whitener)], fields.whitener.T, precision=PRECISION)
    variances = 1 - jnp.square(whitened).sum(1)
    return outputs, compute_scores(outputs, variances, points, fields.score_weights)


def apply(fields: KernelFields, features: ArrayLike) -> Array:
    """Compute each field's output, `k(x)ᵀ (K + R)⁻¹ Y`: near 1 on its class, and near 0 elsewhere.

    Args:
        fields: from `fit` or `add`.
        features: [rows, views, width] or [rows, width], as in `fit`.

    Returns:
        Outputs [rows, classes].
    """
    return outputs_and_scores(fields, features)[0]


def score(fields: KernelFields, features: ArrayLike) -> Array:
    """Compute the logit of membership in each class, `a + b (output - 2 std)`.

    `std` is the Gaussian process's predictive standard deviation, `sqrt(1 - k(x)ᵀ (K + R)⁻¹ k(x))`.
    `fit` sets a and b so that the median in-distribution row has a membership of about 0.9.

    Args:
        fields: from `fit` or `add`.
        features: [rows, views, width] or [rows, width], as in `fit`.

    Returns:
        Scores [rows, classes]. The argmax is the class, and the maximum is low for an OOD row.
    """
    return outputs_and_scores(fields, features)[1]


def nearest(fields: KernelFields, features: ArrayLike, k: int) -> Array:
    """Find the nearest stored examples in the kernel's metric.

    Args:
        fields: from `fit` or `add`.
        features: [rows, views, width] or [rows, width], as in `fit`.
        k: the number of neighbors. Fewer are returned if fewer examples are stored.

    Returns:
        Indices [rows, k] into the stored rows, nearest first. `fields.source_indices` maps them to
        training rows.
    """
    example_count = len(fields.whitener)
    distances = _compute_points_and_distances(fields, features)[1][:, :example_count]
    return jax.lax.top_k(-distances, min(k, example_count))[1]


def standardize(features: Any, center: Any, scale: Any, xp: ModuleType = jnp) -> Any:
    """Center and scale features, and compress large norms, whose distances would lose precision.

    Args:
        features: [rows, *row].
        center: [*row].
        scale: [*row].
        xp: the array namespace, `numpy` or `jax.numpy`.

    Returns:
        Points [rows, views, width], with a typical norm of 1 in each view.
    """
    points = (features - center[None]) / scale[None]
    points = xp.clip(points, -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
    points = points if points.ndim == 3 else points[:, None]
    excess = xp.maximum(xp.sqrt(xp.square(points).sum(2, keepdims=True)) / MAX_LINEAR_NORM, 1)
    return points * ((1 + xp.log(excess)) / excess)


def embed_points(points: Any, view_weights: Any, xp: ModuleType = jnp) -> Any:
    """Flatten points to vectors whose Euclidean distance is the kernel's metric.

    Args:
        points: [rows, views, width], from `standardize`.
        view_weights: [views].
        xp: the array namespace, `numpy` or `jax.numpy`.

    Returns:
        Vectors [rows, views * width].
    """
    row_count, view_count, width = points.shape
    return (points * xp.sqrt(view_weights)[None, :, None]).reshape(row_count, view_count * width)


def compute_squared_distances(points: Array, others: Array, view_weights: Array) -> Array:
    """Compute the sum over views of the weighted squared distances.

    Args:
        points: [rows, views, width].
        others: [other_rows, views, width].
        view_weights: [views].

    Returns:
        Squared distances [rows, other_rows].
    """
    left, right = embed_points(points, view_weights), embed_points(others, view_weights)
    squared_norms = jnp.square(left).sum(1)[:, None] + jnp.square(right).sum(1)[None]
    return jnp.maximum(squared_norms - 2 * jnp.matmul(left, right.T, precision=PRECISION), 0)


def compute_scores(
    outputs: Any, variances: Any, points: Any, score_weights: Any, xp: ModuleType = jnp
) -> Any:
    """Combine the fields' outputs and the predictive variance into logits.

    Args:
        outputs: [rows, classes].
        variances: [rows].
        points: [rows, views, width].
        score_weights: [4], an offset, then the weights of the output, of the standard deviation and
            of the norm beyond `MAX_LINEAR_NORM`. The last ranks points where the kernel underflows.
        xp: the array namespace, `numpy` or `jax.numpy`.

    Returns:
        Scores [rows, classes].
    """
    std = xp.sqrt(xp.maximum(variances, 1e-6))
    excess_norm = xp.maximum(xp.sqrt(xp.square(points).sum(2).mean(1)) - MAX_LINEAR_NORM, 0)
    offsets = score_weights[0] - score_weights[2] * std - score_weights[3] * excess_norm
    return score_weights[1] * outputs + offsets[:, None]


def _compute_points_and_distances(fields: KernelFields, features: ArrayLike) -> tuple[Array, Array]:
    """Return the standardized features and their squared distances [rows, stored]."""
    check_shape("features", features, ("rows", *fields.center.shape), float)
    points, stored_points = (
        standardize(jnp.asarray(rows, jnp.float32), fields.center, fields.scale)
        for rows in (features, fields.rows)
    )
    return points, compute_squared_distances(points, stored_points, fields.view_weights)
