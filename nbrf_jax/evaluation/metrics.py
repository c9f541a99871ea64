"""Metrics of out-of-distribution (OOD) detection and selective classification, in NumPy.

`known_scores` [known] and `ood_scores` [ood] are the scores of in-distribution and OOD examples.
"""

import math

import numpy as np
from numpy import ndarray


def compute_auroc(known_scores: ndarray, ood_scores: ndarray) -> float:
    """Compute the probability that `known_scores` exceed `ood_scores`; a tie counts half."""
    return float(_compute_rank_fractions(known_scores, ood_scores).mean())


def compute_oscr(known_scores: ndarray, is_correct: ndarray, ood_scores: ndarray) -> float:
    """Compute the area under the open-set classification rate curve.

    The curve plots the fraction of `known_scores` that are accepted and `is_correct` [known]
    against the fraction of `ood_scores` that are accepted.
    """
    return float((_compute_rank_fractions(known_scores, ood_scores) * is_correct).mean())


def compute_aupr(known_scores: ndarray, ood_scores: ndarray) -> float:
    """Compute average precision, with `ood_scores` as positives and `known_scores` as negatives."""
    true_positives = np.searchsorted(np.sort(ood_scores), ood_scores, "right")
    false_positives = np.searchsorted(np.sort(known_scores), ood_scores, "right")
    return float((true_positives / (true_positives + false_positives)).mean())


def compute_fpr_at_95_tpr(positive_scores: ndarray, negative_scores: ndarray) -> float:
    """Compute the false positive rate at the highest threshold with a true positive rate of 95%.

    Args:
        positive_scores: [positives], of the examples that should score high.
        negative_scores: [negatives].
    """
    accepted_count = math.ceil(len(positive_scores) * 95 / 100)
    return float((negative_scores >= np.sort(positive_scores)[-accepted_count]).mean())


def compute_ood_metrics(
    known_scores: ndarray, is_correct: ndarray, ood_scores: ndarray
) -> dict[str, float]:
    """Compute the threshold-independent metrics, under their keys in `metrics.json`.

    Args:
        known_scores: [known].
        is_correct: bool [known], whether the best class is the true class.
        ood_scores: [ood].
    """
    return {
        "auroc": compute_auroc(known_scores, ood_scores),
        "aupr": compute_aupr(known_scores, ood_scores),
        "oscr": compute_oscr(known_scores, is_correct, ood_scores),
        "foreign_accepted_at_95": compute_fpr_at_95_tpr(known_scores, ood_scores),
        "known_rejected_at_95": compute_fpr_at_95_tpr(-ood_scores, -known_scores),
    }


def compute_confusion_matrix(
    labels: ndarray, best_class: ndarray, is_rejected: ndarray, class_count: int
) -> ndarray:
    """Count examples by true class and prediction.

    Args:
        labels: [count], true class indices.
        best_class: [count], predicted class indices.
        is_rejected: bool [count].
        class_count: the number of classes.

    Returns:
        Counts [classes, classes + 1]. The last column counts rejections.
    """
    column_count = class_count + 1
    cells = labels * column_count + np.where(is_rejected, class_count, best_class)
    return np.bincount(cells, minlength=class_count * column_count).reshape(-1, column_count)


def compute_risk_coverage(margins: ndarray, is_correct: ndarray) -> tuple[ndarray, ndarray]:
    """Compute the risk-coverage curve of accepting predictions in order of decreasing margin.

    Args:
        margins: [count].
        is_correct: bool [count].

    Returns:
        The fraction accepted and the error rate among those, each [distinct margins].

    >>> compute_risk_coverage(np.array([3.0, 1.0, 2.0, 2.0]), np.array([True, False, True, True]))
    (array([0.25, 0.75, 1.  ]), array([0.  , 0.  , 0.25]))
    """
    order = np.argsort(-margins, kind="stable")
    accepted_counts = 1 + np.flatnonzero(np.diff(margins[order], append=-np.inf))
    error_counts = np.cumsum(~is_correct[order])[accepted_counts - 1]
    return accepted_counts / len(order), error_counts / accepted_counts


def _compute_rank_fractions(known_scores: ndarray, ood_scores: ndarray) -> ndarray:
    """The fraction [known] of OOD scores below each known score; a tie counts half."""
    sorted_scores = np.sort(ood_scores)
    left, right = (np.searchsorted(sorted_scores, known_scores, side) for side in ("left", "right"))
    return (left + right) / (2 * len(ood_scores))
