"""NBRF-K: one kernel ridge regression per class, fitted in closed form.

>>> import jax, numpy as np
>>> from nbrf_jax.heads import kernel
>>> labels = np.arange(60) % 3
>>> features = np.random.default_rng(0).normal(size=(60, 3)) + 8 * np.eye(3)[labels]
>>> fields, leave_one_out = kernel.fit(jax.random.key(0), features, labels, num_classes=3)
>>> threshold = np.quantile(leave_one_out.scores.max(1), 0.05)
>>> scores = kernel.score(fields, np.array([[0.0, 8.0, 0.0], [-20.0, 0.0, 0.0]]))
>>> np.where(scores.max(1) > threshold, scores.argmax(1), -1).tolist()
[1, -1]
"""

from nbrf_jax.heads.kernel.examples import MAX_ROWS
from nbrf_jax.heads.kernel.fields import KernelFields, apply, nearest, outputs_and_scores, score
from nbrf_jax.heads.kernel.fitting import LeaveOneOutResult, add, fit
from nbrf_jax.heads.kernel.label_issues import AuditScores, audit

__all__ = [
    "MAX_ROWS",
    "AuditScores",
    "KernelFields",
    "LeaveOneOutResult",
    "add",
    "apply",
    "audit",
    "fit",
    "nearest",
    "outputs_and_scores",
    "score",
]
