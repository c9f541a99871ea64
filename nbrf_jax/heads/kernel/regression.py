"""Kernel ridge regression in closed form, leave-one-out residuals and bandwidth selection."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy import ndarray

from nbrf_jax.heads.kernel.examples import compute_run_offsets
from nbrf_jax.heads.kernel.fields import PRECISION, compute_squared_distances

DEFAULT_RIDGE = 0.05  # for a row of weight 1; the kernel's diagonal is 1
BUCKET_SIZE = 128  # row counts are padded to a multiple, so similar sizes share one compilation

TOTAL_VIEW_WEIGHT = 0.5  # two unrelated rows, at squared distance 2, then have a kernel of 1 / e
BANDWIDTH_MULTIPLIERS = np.array([1, 2, 4, 8, 16, 32], np.float32)  # on a single view's weight
# Multipliers on the errors. Without them, uninformative data would select the narrowest kernel.
BANDWIDTH_PENALTIES = BANDWIDTH_MULTIPLIERS**0.05
LAST_VIEW_PRIOR = 2.3  # each other view has 1, so the last of eight gets a quarter of the total
ERROR_EXPONENT = 4
MAX_VALIDATION_ROWS = 768
VALIDATION_ROWS_PER_ROUND = 12


class Solution(NamedTuple):
    """A fitted regression, with kernel matrix K, ridges R, targets Y and A = (K + R)⁻¹."""

    whitener: ndarray  # [rows, rows], W such that A = WᵀW
    coefficients: ndarray  # [rows, classes], A Y
    ridges: ndarray  # [rows], the diagonal of R


def encode_one_hot(labels: ndarray, num_classes: int) -> ndarray:
    """Convert `labels` [rows] to targets [rows, num_classes]. A negative label gives zeros."""
    return (labels[:, None] == np.arange(num_classes)).astype(np.float32)


def compute_pairwise_distances(points: ndarray, view_weights: ndarray) -> Array:
    """Compute the squared distances among points, padded for `solve_regression`.

    Args:
        points: [rows, views, width].
        view_weights: [views].

    Returns:
        Squared distances [padded rows, padded rows].
    """
    return _compute_self_distances(_pad_rows(points), view_weights)


def solve_regression(distances: Array, ridges: ndarray, targets: ndarray) -> Solution:
    """Fit a kernel ridge regression, increasing the ridges if the factorization fails.

    Args:
        distances: from `compute_pairwise_distances`.
        ridges: [rows], each row's positive regularization.
        targets: [rows, classes].
    """
    count = len(ridges)
    # In a dense cluster of points with large norms, rounding error can exceed the ridge.
    for factor in 4 ** np.arange(10, dtype=np.float32):
        result = _solve_padded_jit(distances, _pad_rows(factor * ridges), _pad_rows(targets))
        whitener, coefficients = map(np.asarray, result)
        if np.isfinite(coefficients).all():
            break
    return Solution(whitener[:count, :count], coefficients[:count], factor * ridges)


def compute_leave_out_residuals(
    solution: Solution, row_indices: ndarray, groups: ndarray
) -> tuple[ndarray, ndarray]:
    """Compute leave-one-group-out residuals and predictive variances without refitting.

    For a group G, the residuals are (A_GG)⁻¹ (A Y)_G and their covariance is (A_GG)⁻¹ - R_G.

    Args:
        solution: the fit to all rows.
        row_indices: [count]. A row may be listed in several groups.
        groups: [count], the group of each listed row.

    Returns:
        Residuals [count, classes] and variances [count].
    """
    residuals = np.empty((len(row_indices), solution.coefficients.shape[1]), np.float32)
    variances = np.empty(len(row_indices), np.float32)
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        indices = order[starts[sizes == size, None] + np.arange(size)]  # [groups, size]
        rows = row_indices[indices]
        columns = solution.whitener.T[rows]
        covariance = np.linalg.inv(columns @ columns.mT)
        residuals[indices] = covariance @ solution.coefficients[rows]
        variances[indices] = covariance.diagonal(axis1=1, axis2=2) - solution.ridges[rows]
    return residuals, variances


def sample_validation_indices(labels: ndarray) -> ndarray:
    """Select rows for `select_view_weights` from `labels` [rows], in rounds over the classes.

    With very many classes, a uniform sample would leave most rows alone in their class.
    """
    order = np.argsort(labels, kind="stable")
    rounds = compute_run_offsets(labels[order]) // VALIDATION_ROWS_PER_ROUND
    return np.sort(order[np.argsort(rounds, kind="stable")[:MAX_VALIDATION_ROWS]])


def select_view_weights(points: ndarray, labels: ndarray) -> ndarray:
    """Select each view's weight, or inverse squared bandwidth, by leave-one-out error.

    Several views divide `TOTAL_VIEW_WEIGHT` in proportion to `prior / error**4`, where the error is
    that of the view alone. A single view gets the best of `BANDWIDTH_MULTIPLIERS`.

    Args:
        points: [rows, views, width], without duplicates.
        labels: [rows], class indices.

    Returns:
        Weights [views].
    """
    classes, class_indices = np.unique(labels, return_inverse=True)
    view_count = points.shape[1]
    multipliers = BANDWIDTH_MULTIPLIERS if view_count == 1 else np.ones(view_count, np.float32)
    candidates = TOTAL_VIEW_WEIGHT * multipliers
    ridges, targets = (
        np.full(len(points), DEFAULT_RIDGE),
        encode_one_hot(class_indices, len(classes)),
    )
    errors = _compute_leave_one_out_errors(*map(_pad_rows, (points, ridges, targets)), candidates)
    errors = np.nan_to_num(np.asarray(errors, np.float64), nan=1e9) + 1e-9
    if view_count == 1:
        return candidates[(BANDWIDTH_PENALTIES * errors).argmin(), None]
    weights = np.append(np.ones(view_count - 1), LAST_VIEW_PRIOR) / errors**ERROR_EXPONENT
    return (TOTAL_VIEW_WEIGHT * weights / weights.sum()).astype(np.float32)


def _pad_rows(array: ndarray) -> ndarray:
    """Convert to float32, and append zero rows up to a multiple of `BUCKET_SIZE`."""
    widths = [(0, -len(array) % BUCKET_SIZE)] + [(0, 0)] * (array.ndim - 1)
    return np.pad(array.astype(np.float32, copy=False), widths)


def _solve_padded(distances: Array, ridges: Array, targets: Array) -> tuple[Array, Array]:
    """Return the whitener and the coefficients. Rows with a ridge of 0 are padding."""
    is_valid, is_diagonal = ridges > 0, jnp.eye(len(ridges), dtype=bool)
    kernel = jnp.where(is_valid[:, None] & is_valid[None], jnp.exp(-distances), 0)
    regularized = jnp.where(is_diagonal, 1 + ridges[None], kernel)
    factor = jax.lax.linalg.cholesky(regularized, symmetrize_input=False)
    whitener = jax.lax.linalg.triangular_solve(
        factor, is_diagonal.astype(factor.dtype), left_side=True, lower=True
    )
    whitened = jnp.matmul(whitener, targets, precision=PRECISION)
    return whitener, jnp.matmul(whitener.T, whitened, precision=PRECISION)


_solve_padded_jit = jax.jit(_solve_padded)


@jax.jit
def _compute_self_distances(points: Array, view_weights: Array) -> Array:
    return compute_squared_distances(points, points, view_weights)


@jax.jit
def _compute_leave_one_out_errors(
    points: Array, ridges: Array, targets: Array, candidates: Array
) -> Array:
    """Return each trial's squared error. Trial i gives view i, or the only view, candidate i."""

    def compute_error(trial: Array) -> Array:
        view = jax.lax.dynamic_slice_in_dim(points, trial % points.shape[1], 1, axis=1)
        distances = compute_squared_distances(view, view, candidates[trial, None])
        whitener, coefficients = _solve_padded(distances, ridges, targets)
        return jnp.square(coefficients / jnp.square(whitener).sum(0)[:, None]).sum()

    return jax.lax.map(compute_error, jnp.arange(len(candidates)))
