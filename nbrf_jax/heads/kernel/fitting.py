"""Fit NBRF-K: scale and compress the rows, solve, and correct the fit by leave-one-out outputs."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy import ndarray

from nbrf_jax.errors import InputError
from nbrf_jax.heads.kernel import regression
from nbrf_jax.heads.kernel.examples import (
    MAX_ROWS,
    NOISE_LABEL,
    OUTLIER_LABEL,
    UNMERGED_FRACTION,
    Examples,
    compress_examples,
    create_examples,
    create_synthetic_examples,
    extend_examples,
    fit_scaling,
)
from nbrf_jax.heads.kernel.fields import KernelFields, compute_scores
from nbrf_jax.heads.validation import check_shape

NOISE_RIDGE = 1.0  # for noise rows and for rows with noisy labels
MAX_RIDGE_MULTIPLIER = 5.0
NOISY_LABEL_MARGIN = 0.5
MIN_CORRECT_COUNT = 5
MIN_RECALL = 0.8
# Pseudo-counts that shrink a class's gain towards 1. After compression the unmerged rows are only
# a sample of the class, so the prior is stronger.
GAIN_PRIOR_COUNT = 3.0
COMPRESSED_GAIN_PRIOR_COUNT = 30.0
MIN_GAIN, MAX_GAIN = 0.5, 3.0
STD_WEIGHT = 2.0  # the score is the output minus this many standard deviations
MEDIAN_SCORE = 2.5  # of in-distribution rows
OOD_SCORE_RANGE = (-12.0, -4.0)  # for a row whose kernel with every stored row is 0


class LeaveOneOutResult(NamedTuple):
    """Predictions for training rows, each from a fit without the row and its duplicates."""

    source_indices: ndarray  # [count], all training rows in order; a uniform sample if compressed
    labels: ndarray  # [count]
    outputs: ndarray  # [count, classes]
    scores: ndarray  # [count, classes]


class FitOptions(NamedTuple):
    """The options of `fit_examples`. The first four are the parameters of `fit`."""

    num_classes: int
    max_rows: int
    outliers: ndarray | None = None
    noise_ratio: float = 0.0
    detect_label_noise: bool = True
    ridge: float = regression.DEFAULT_RIDGE


def fit(
    key: Array,
    features: ArrayLike,
    labels: ArrayLike,
    num_classes: int,
    groups: ArrayLike | None = None,
    outliers: ArrayLike | None = None,
    noise_ratio: float = 0.0,
    max_rows: int = MAX_ROWS,
) -> tuple[KernelFields, LeaveOneOutResult]:
    """Fit one kernel ridge regression per class, to one-hot targets.

    The kernel is `exp(-Σᵥ wᵥ |xᵥ - x'ᵥ|²)` over standardized views, with the weights w selected by
    leave-one-out error. This function runs on the host and cannot be jitted.

    Args:
        key: a PRNG key, for the noise and for subsampling.
        features: [rows, views, width] from an encoder, with its final embedding as the last
            view; or [rows, width], whose columns may be in any units.
        labels: [rows], from 0 to `num_classes - 1`.
        num_classes: the number of fields.
        groups: [rows], equal for duplicates, which count as one row and are left out together.
        outliers: OOD features, at which every field's target is 0. At most `max_rows / 4` are used.
        noise_ratio: the number of noise rows per stored example. Each is the midpoint of two
            examples of different classes.
        max_rows: above this many rows, most are merged into centroids.

    Returns:
        The fields, and leave-one-out predictions whose scores are distributed like new rows'.
    """
    rng = create_numpy_rng(key)
    examples = validate_examples(rng, features, labels, num_classes, groups)
    if not 0 <= noise_ratio < np.inf:
        raise InputError(f"`noise_ratio` must be finite and at least 0, got {noise_ratio}")
    row_shape = examples.rows.shape[1:]
    outlier_rows = None if outliers is None else _validate_rows("outliers", outliers, row_shape)
    return fit_examples(rng, examples, FitOptions(num_classes, max_rows, outlier_rows, noise_ratio))


def add(
    key: Array,
    fields: KernelFields,
    features: ArrayLike,
    labels: ArrayLike,
    num_classes: int,
    old_class_positions: ArrayLike,
    groups: ArrayLike | None = None,
    max_rows: int = MAX_ROWS,
    copy_of: ArrayLike | None = None,
) -> tuple[KernelFields, LeaveOneOutResult]:
    """Refit on the stored rows and new ones, keeping the outliers and the noise ratio.

    The new labels are not checked for label noise, because they are often corrections.

    Args:
        key: as in `fit`.
        fields: from `fit` or `add`.
        features: [rows, *row], the new rows, each shaped like the stored ones.
        labels: [rows], in the new class numbering.
        num_classes: the number of old and new classes together.
        old_class_positions: [old classes], each old class's index in the new numbering.
        groups: [rows], equal for duplicates among the new rows.
        max_rows: as in `fit`.
        copy_of: [rows], the index of the earlier training row that each row duplicates, or -1.
            Exact duplicates of stored rows are detected without it.

    Returns:
        The same as `fit`, for old and new rows. New source indices start at `fields.rows_seen`.
    """
    stored = Examples(*(np.asarray(getattr(fields, name)) for name in Examples._fields))
    old_class_count, rows_seen = fields.coefficients.shape[1], int(fields.rows_seen)
    class_map = _validate_labels(
        "old_class_positions", old_class_positions, old_class_count, num_classes
    )
    old, rng = stored.take(stored.labels >= 0), create_numpy_rng(key, rows_seen)
    row_shape = old.rows.shape[1:]
    new = validate_examples(rng, features, labels, num_classes, groups, row_shape, rows_seen)
    original_indices = np.full(len(new.rows), -1) if copy_of is None else np.asarray(copy_of)
    check_shape("copy_of", original_indices, (len(new.rows),), int)
    examples = extend_examples(old._replace(labels=class_map[old.labels]), new, original_indices)
    noise_ratio = np.sum(stored.labels == NOISE_LABEL) / len(old.rows)
    outliers = stored.rows[stored.labels == OUTLIER_LABEL]
    options = FitOptions(num_classes, max_rows, outliers, noise_ratio, detect_label_noise=False)
    return fit_examples(rng, examples, options)


def create_numpy_rng(key: Array, *entropy: int) -> np.random.Generator:
    """Seed a NumPy generator from a JAX PRNG `key` and any further `entropy`."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(key)).tolist(), *entropy])


def validate_examples(
    rng: np.random.Generator,
    features: ArrayLike,
    labels: ArrayLike,
    num_classes: int,
    groups: ArrayLike | None,
    row_shape: tuple[int, ...] | None = None,
    first_index: int = 0,
) -> Examples:
    """Check the arguments of `fit` and convert them to `Examples`.

    Args:
        rng: draws the sampling priorities.
        features: as in `fit`, and so are `labels`, `num_classes` and `groups`.
        row_shape: the required shape of one row, if any.
        first_index: the source index of the first row.
    """
    rows = _validate_rows("features", features, row_shape)
    if not rows.size:
        raise InputError(f"`features` must not be empty, got shape {rows.shape}")
    labels = _validate_labels("labels", labels, len(rows), num_classes)
    groups = np.arange(len(rows)) if groups is None else np.asarray(groups)
    check_shape("groups", groups, (len(rows),), int)
    return create_examples(rng, rows, labels, groups, first_index)


def _validate_rows(name: str, features: ArrayLike, row_shape: tuple[int, ...] | None) -> ndarray:
    rows = np.asarray(features)
    default_shape = ("views", "width") if rows.ndim > 2 else ("width",)
    check_shape(name, rows, ("rows", *(row_shape or default_shape)), float)
    rows = rows.astype(np.float32, copy=False)
    if not np.isfinite(rows).all():
        count = np.sum(~np.isfinite(rows))
        raise InputError(f"`{name}` must be finite, got {count} NaN or infinite values")
    return rows


def _validate_labels(name: str, labels: ArrayLike, count: int, num_classes: int) -> ndarray:
    labels = np.asarray(labels)
    check_shape(name, labels, (count,), int)
    if labels.min() < 0 or labels.max() >= num_classes:
        raise InputError(
            f"`{name}` must be from 0 to num_classes - 1 = {num_classes - 1}, "
            f"got {labels.min()} to {labels.max()}"
        )
    return labels.astype(np.int32)


def fit_examples(
    rng: np.random.Generator, examples: Examples, options: FitOptions
) -> tuple[KernelFields, LeaveOneOutResult]:
    """Fit the fields to validated examples.

    Args:
        rng: for compression, outlier subsampling and noise.
        examples: the labelled rows.
        options: the hyperparameters and any outliers.

    Returns:
        The same as `fit`.
    """
    if options.max_rows * UNMERGED_FRACTION < 1:
        raise InputError(f"`max_rows` must be at least 4, got {options.max_rows}")
    rows_seen = np.asarray(examples.source_indices.max() + 1, np.int32)
    distinct = examples.get_representatives()
    scaling = fit_scaling(examples.rows[np.sort(distinct[: options.max_rows])])
    sample = examples.take(
        distinct[regression.sample_validation_indices(examples.labels[distinct])]
    )
    view_weights = regression.select_view_weights(scaling.transform(sample.rows), sample.labels)
    examples = compress_examples(rng, examples, scaling, options.max_rows)
    unmerged = slice(examples.is_unmerged.sum())
    points = scaling.transform(examples.rows)

    distances = regression.compute_pairwise_distances(points, view_weights)
    targets = regression.encode_one_hot(examples.labels, options.num_classes)
    solution = regression.solve_regression(distances, _compute_ridges(examples, options), targets)
    residuals, variances = regression.compute_leave_out_residuals(
        solution, np.arange(len(points)), examples.groups
    )
    whitener = solution.whitener
    class_gains, row_gains = _compute_gains(targets - residuals, examples)
    if options.detect_label_noise:
        has_noisy_label = _flag_noisy_labels(targets - residuals, examples)
        examples = examples._replace(has_noisy_label=has_noisy_label)

    # Outliers and noise lower the outputs near them, but must not lower the predictive variance.
    stored, parents = _append_negatives(rng, examples, options)
    if len(stored.rows) > len(points):
        distances = regression.compute_pairwise_distances(
            scaling.transform(stored.rows), view_weights
        )
        targets = regression.encode_one_hot(stored.labels, options.num_classes)
        solution = regression.solve_regression(distances, _compute_ridges(stored, options), targets)
        leave_out_groups = _build_leave_out_groups(stored, parents)
        residuals, _ = regression.compute_leave_out_residuals(solution, *leave_out_groups)
    # The residuals are not recomputed: a row affects which others are flagged, so it would leak.
    if stored.has_noisy_label.any():
        ridges = _compute_ridges(stored, options, stored.has_noisy_label > 0)
        solution = regression.solve_regression(distances, ridges, targets)

    gains = np.where(targets[unmerged] > 0, row_gains[unmerged, None], class_gains)
    outputs = gains * (targets[unmerged] - residuals[unmerged])
    score_inputs = outputs, variances[unmerged], points[unmerged]
    fields = KernelFields(
        **stored._asdict(),
        **scaling._asdict(),
        view_weights=view_weights,
        coefficients=solution.coefficients * class_gains,
        whitener=whitener,
        score_weights=_fit_score_weights(*score_inputs),
        rows_seen=rows_seen,
    )
    scores = compute_scores(*score_inputs, fields.score_weights, np)
    return jax.device_put(fields), LeaveOneOutResult(
        examples.source_indices[unmerged], examples.labels[unmerged], outputs, scores
    )


def compare_with_runner_up(outputs: ndarray, labels: ndarray) -> tuple[ndarray, ndarray, ndarray]:
    """Compare the labelled class's output with the highest among the other classes.

    Args:
        outputs: [rows, classes].
        labels: [rows], class indices.

    Returns:
        The label's output, the highest other output, and that output's class, each [rows].
    """
    is_target = labels[:, None] == np.arange(outputs.shape[1])
    other_outputs = np.where(is_target, -1, outputs)
    return outputs[is_target], other_outputs.max(1), other_outputs.argmax(1)


def _flag_noisy_labels(outputs: ndarray, examples: Examples) -> ndarray:
    """Return int32 [rows]: 1 where another class's leave-one-out output exceeds the label's.

    The excess must be above `NOISY_LABEL_MARGIN`. Classes with a recall below `MIN_RECALL`, or with
    fewer than `MIN_CORRECT_COUNT` correct examples, are never flagged.
    """
    labels, weights = examples.labels, examples.sample_weights
    target, runner_up, _ = compare_with_runner_up(outputs, labels)
    class_sizes = np.bincount(labels, weights)
    correct_counts = np.bincount(labels, weights * (target > runner_up))
    is_reliable = correct_counts >= np.maximum(MIN_RECALL * class_sizes, MIN_CORRECT_COUNT)
    return ((runner_up - target > NOISY_LABEL_MARGIN) & is_reliable[labels]).astype(np.int32)


def _compute_gains(outputs: ndarray, examples: Examples) -> tuple[ndarray, ndarray]:
    """Return multipliers [classes] that equalize each field's mean leave-one-out target output.

    A small or diffuse class would otherwise be under-predicted. The second result [rows] is the
    gain of each row's class, estimated without the row's group.
    """
    labels, class_count = examples.labels, outputs.shape[1]
    weights = examples.sample_weights * examples.is_unmerged
    prior_count = GAIN_PRIOR_COUNT if examples.is_unmerged.all() else COMPRESSED_GAIN_PRIOR_COUNT
    target_outputs = outputs[np.arange(len(labels)), labels] * weights
    mean_output = max(target_outputs.sum() / weights.sum(), 1e-3)

    def compute_gain(output_sum: ndarray, weight_sum: ndarray) -> ndarray:
        relative_output = (output_sum / mean_output + prior_count) / (weight_sum + prior_count)
        return (1 / np.clip(relative_output, 1 / MAX_GAIN, 1 / MIN_GAIN)).astype(np.float32)

    group_class_ids = examples.groups.astype(np.int64) * class_count + labels
    _, subgroups = np.unique(group_class_ids, return_inverse=True)
    class_sums = [np.bincount(labels, x, class_count) for x in (target_outputs, weights)]
    leave_out_sums = (
        sums[labels] - np.bincount(subgroups, values)[subgroups]
        for sums, values in zip(class_sums, (target_outputs, weights), strict=True)
    )
    return compute_gain(*class_sums), compute_gain(*leave_out_sums)


def _compute_ridges(
    stored: Examples, options: FitOptions, has_noisy_label: ndarray | bool = False
) -> ndarray:
    """Return ridges [stored]. Each of n duplicates gets n times the ridge, so they count as one."""
    weights = stored.sample_weights
    is_noisy = has_noisy_label | (stored.labels == NOISE_LABEL)
    ridges = np.where(is_noisy, NOISE_RIDGE, options.ridge) / np.minimum(weights, 1)
    # After compression, a row that averages fewer examples than the mean has a higher variance.
    multipliers = weights[stored.labels >= 0].mean() / np.maximum(weights, 1)
    return (ridges * multipliers.clip(1, MAX_RIDGE_MULTIPLIER)).astype(np.float32)


def _append_negatives(
    rng: np.random.Generator, examples: Examples, options: FitOptions
) -> tuple[Examples, ndarray]:
    """Append outliers and noise. Also return the indices [noise, 2] of each noise row's parents."""
    count = min(round(options.noise_ratio * len(examples.rows)), options.max_rows)
    parents = rng.integers(len(examples.rows), size=(8 * count, 2))
    parents = parents[examples.labels[parents[:, 0]] != examples.labels[parents[:, 1]]][:count]
    if options.outliers is not None:
        max_count = int(options.max_rows * UNMERGED_FRACTION)
        outliers = options.outliers[np.sort(rng.permutation(len(options.outliers))[:max_count])]
        examples = examples.concatenate(create_synthetic_examples(outliers, OUTLIER_LABEL))
    noise = create_synthetic_examples(examples.rows[parents].mean(1), NOISE_LABEL)
    return examples.concatenate(noise), parents


def _build_leave_out_groups(stored: Examples, parents: ndarray) -> ndarray:
    """Return indices and groups [2, count]: unmerged rows, then noise in its parents' groups."""
    unmerged, parents = np.flatnonzero(stored.is_unmerged), parents.ravel()
    noise = np.flatnonzero(stored.labels == NOISE_LABEL).repeat(2)
    noise_groups = np.stack([noise, stored.groups[parents]])[:, parents < len(unmerged)]
    return np.concatenate([[unmerged, stored.groups[unmerged]], np.unique(noise_groups, axis=1)], 1)


def _fit_score_weights(outputs: ndarray, variances: ndarray, points: ndarray) -> ndarray:
    """Fit an increasing affine map that puts the 5th percentile of the scores near logit 0."""
    weights = np.array([STD_WEIGHT, 1, STD_WEIGHT, 0.01])  # gives 0 where the kernel underflows
    top_scores = compute_scores(outputs, variances, points, weights, np).max(1)
    low, median = np.quantile(top_scores, [0.05, 0.5])
    ood_score = np.clip(-MEDIAN_SCORE * low / max(median - low, 1e-6), *OOD_SCORE_RANGE)
    weights *= (MEDIAN_SCORE - ood_score) / max(median, 0.25)
    weights[0] += ood_score
    return weights.astype(np.float32)
