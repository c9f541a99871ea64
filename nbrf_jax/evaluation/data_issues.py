"""Detection and scoring of label errors, near-duplicates, train-test leaks and outliers."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy import ndarray

from nbrf_jax.data.duplicates import DuplicatePairs
from nbrf_jax.heads.kernel import AuditScores
from nbrf_jax.model.thresholds import to_membership

SEVERITY = {"unreadable": 1.0, "label": 0.99, "leak": 0.9, "outlier": 0.8, "duplicate": 0.5}
# Logistic model of a label error given its margin, fitted on photographs with 5% label noise.
LABEL_ERROR_INTERCEPT, LABEL_ERROR_SLOPE = -2.2, 13.0
# A positive label margin is always reported, and one down to this value if it is a far outlier.
MIN_LABEL_MARGIN = -0.1
TUKEY_FENCE = 1.5  # interquartile ranges above the upper quartile
# These floors keep the boundary of a dense, low-dimensional cluster from being flagged.
MIN_INTERQUARTILE_RANGE, MIN_OUTLIER_STD = 0.06, 0.6


class DataIssue(NamedTuple):
    """An issue with one example. An index of -1 means not applicable."""

    issue_type: str  # a key of `SEVERITY`
    row: int
    certainty: float  # in [0, 1]
    suggested_class: int = -1
    duplicate_row: int = -1

    @property
    def priority(self) -> float:
        """The certainty, weighted by the severity of the issue type."""
        return SEVERITY[self.issue_type] * self.certainty


def group_duplicate_pairs(pairs: DuplicatePairs, row_count: int) -> ndarray:
    """Return the lowest row [row_count] in each row's connected component of `pairs`."""
    from scipy.sparse import coo_array, csgraph

    edges = (np.ones(len(pairs.indices)), (pairs.indices, pairs.partner_indices))
    graph = coo_array(edges, (row_count, row_count))
    components = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def find_duplicate_issues(
    pairs: DuplicatePairs, groups: ndarray, labels: ndarray, test_start_index: int
) -> Iterator[DataIssue]:
    """Yield a leak for each test row with a training near-duplicate, and other pairs as duplicates.

    Args:
        pairs: the near-duplicate pairs.
        groups: [count], from `group_duplicate_pairs`.
        labels: [count], class indices.
        test_start: the first test row. Training rows precede it.
    """

    def build_issue(issue_type: str, row: int, other_row: int, similarity: float) -> DataIssue:
        suggested_class = int(labels[other_row]) if labels[other_row] != labels[row] else -1
        return DataIssue(issue_type, row, min(max(similarity, 0), 1), suggested_class, other_row)

    leaks: dict[int, DataIssue] = {}
    for row, other_row, similarity in zip(*(column.tolist() for column in pairs), strict=True):
        if row < test_start_index or groups[row] >= test_start_index:
            yield build_issue("duplicate", row, other_row, similarity)
        elif other_row < test_start_index:
            leaks.setdefault(row, build_issue("leak", row, other_row, similarity))
        else:
            for test_row in (row, other_row):
                leak = build_issue("leak", test_row, int(groups[row]), similarity)
                leaks.setdefault(test_row, leak)
    yield from leaks.values()


def find_label_issues(
    diagnostics: AuditScores, groups: ndarray, labels: ndarray
) -> Iterator[DataIssue]:
    """Yield labels that leave-one-out predictions contradict, or that differ among near-duplicates.

    Near-duplicates with different labels cannot all be correct, so those that disagree with the
    best-fitting member of their group have a certainty of at least 0.95.

    Args:
        diagnostics: from `kernel.audit`.
        groups: [count], from `group_duplicate_pairs`.
        labels: [count], class indices.
    """
    margins = diagnostics.label_error_score
    order = np.lexsort((margins, groups))
    best_rows = order[np.searchsorted(groups[order], groups)]
    has_conflict = labels != labels[best_rows]
    probabilities = to_membership(LABEL_ERROR_INTERCEPT + LABEL_ERROR_SLOPE * margins)
    lower, upper = np.quantile(margins, [0.25, 0.75])
    min_margin = np.clip(upper + 2 * TUKEY_FENCE * (upper - lower), MIN_LABEL_MARGIN, 0)
    for row in np.flatnonzero(has_conflict | (margins > min_margin)).tolist():
        if has_conflict[row]:
            best_row, certainty = int(best_rows[row]), 0.95 + 0.05 * probabilities[row]
            yield DataIssue("label", row, certainty, int(labels[best_row]), best_row)
        else:
            yield DataIssue("label", row, probabilities[row], int(diagnostics.suggested[row]))


def find_outliers(predictive_std: ndarray) -> Iterator[DataIssue]:
    """Yield the rows whose leave-one-out `predictive_std` [count] exceeds Tukey's upper fence."""
    lower, upper = np.quantile(predictive_std, [0.25, 0.75])
    spread = max(upper - lower, MIN_INTERQUARTILE_RANGE)
    excess = (predictive_std - max(upper + TUKEY_FENCE * spread, MIN_OUTLIER_STD)) / spread
    for row in np.flatnonzero(excess > 0).tolist():
        yield DataIssue("outlier", row, float(to_membership(2 * excess[row] - 1)))
