"""Score training rows for label errors and for being outliers."""

from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpy import ndarray

from nbrf_jax.heads.kernel import fitting
from nbrf_jax.heads.kernel.examples import MAX_ROWS
from nbrf_jax.heads.kernel.fields import KernelFields, outputs_and_scores

AUDIT_RIDGE = 0.5  # larger than in `fit`, so that a label error affects its neighbors less
BATCH_SIZE = 1024


class AuditScores(NamedTuple):
    """Out-of-sample diagnostics, each [rows], from a fit without the row and its duplicates.

    Attributes:
        label_error_score: half the highest other class's output, minus the label's output. A
            positive value indicates a label error.
        suggested: the index of that other class.
        predictive_std: near 0 in dense regions, and 1 or more for an outlier.
    """

    label_error_score: ndarray
    suggested: ndarray
    predictive_std: ndarray


def audit(
    key: Array,
    features: ArrayLike,
    labels: ArrayLike,
    num_classes: int,
    groups: ArrayLike | None = None,
    max_rows: int = MAX_ROWS,
) -> AuditScores:
    """Score each row with fields that were fitted without it.

    Args:
        key: a PRNG key, for subsampling.
        features: [rows, views, width] or [rows, width], as in `fit`.
        labels: [rows], from 0 to `num_classes - 1`.
        num_classes: the number of classes.
        groups: [rows], equal for duplicates, which are left out together.
        max_rows: above this many rows, two-fold cross-validation replaces leave-one-out, which
            bounds the size of the kernel matrix.

    Returns:
        The scores of all rows, in order.
    """
    rng = fitting.create_numpy_rng(key)
    examples = fitting.validate_examples(rng, features, labels, num_classes, groups)
    options = fitting.FitOptions(num_classes, max_rows, ridge=AUDIT_RIDGE)
    if len(examples.rows) <= max_rows:
        fields, result = fitting.fit_examples(rng, examples, options)
        return _compute_audit_scores(fields, result.outputs, result.scores, result.labels)
    dtypes = np.float32, np.int32, np.float32
    audit_scores = AuditScores(*(np.zeros(len(examples.rows), dtype) for dtype in dtypes))
    # The groups of each class alternate between the folds, which stratifies them.
    _, first_rows, group_indices = np.unique(
        examples.groups, return_index=True, return_inverse=True
    )
    order = np.lexsort((examples.sampling_priorities[first_rows], examples.labels[first_rows]))
    is_odd = order.argsort()[group_indices] % 2 == 1
    predict = jax.jit(outputs_and_scores)
    for is_held_out in (is_odd, ~is_odd) if is_odd.any() else ():
        fields, _ = fitting.fit_examples(rng, examples.take(~is_held_out), options)
        held_out = np.flatnonzero(is_held_out)
        for indices in np.split(held_out, range(BATCH_SIZE, len(held_out), BATCH_SIZE)):
            outputs, scores = map(np.asarray, predict(fields, examples.rows[indices]))
            batch_scores = _compute_audit_scores(fields, outputs, scores, examples.labels[indices])
            for column, values in zip(audit_scores, batch_scores, strict=True):
                column[indices] = values
    return audit_scores


def _compute_audit_scores(
    fields: KernelFields, outputs: ndarray, scores: ndarray, labels: ndarray
) -> AuditScores:
    target, runner_up, suggested = fitting.compare_with_runner_up(outputs, labels)
    offset, output_weight, std_weight, _ = np.asarray(fields.score_weights)
    predictive_std = (offset + output_weight * outputs[:, 0] - scores[:, 0]) / std_weight
    return AuditScores(runner_up / 2 - target, suggested.astype(np.int32), predictive_std)
