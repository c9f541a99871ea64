"""The stages after the heads are fitted: the scorer, calibration and the rejection rule."""

import math
import time
from dataclasses import dataclass, replace
from datetime import date
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax import __version__
from nbrf_jax.batching import apply_in_batches
from nbrf_jax.config.registry import import_reference
from nbrf_jax.data.storage import take_rows
from nbrf_jax.errors import InputError
from nbrf_jax.heads.calibration import Cutoff, calibrate
from nbrf_jax.model import inference
from nbrf_jax.model.plan import Plan
from nbrf_jax.model.risk import calibrate_min_margin, fit_temperature
from nbrf_jax.model.thresholds import to_logit

MAX_ABS_LOGIT = 1e4  # replaces the infinite logit of a threshold of 0 or 1
MARGIN_WEIGHT = 4.0
MAX_SCORER_EXAMPLES_PER_CLASS = 800
# Below this many distinct examples, a class's held-out scores resemble OOD scores and bias the
# calibrated threshold downwards.
MIN_CALIBRATION_CLASS_SIZE = 5


class Calibration(NamedTuple):
    """Predictions for held-out in-distribution examples. Each field is [count], or empty."""

    logit: ndarray = np.zeros(0, np.float32)
    margin: ndarray = np.zeros(0, np.float32)
    is_correct: ndarray = np.zeros(0, bool)


@dataclass(frozen=True)
class RejectionRule:
    """The thresholds below which a prediction is unknown, and the targets that determined them."""

    cutoff: float = 0.0  # a logit, because a calibrated threshold can round to a score of 1
    keep: float | None = None  # the target acceptance rate, if it determined `cutoff`
    rank: int | None = None  # the rank of `cutoff` among the calibration logits
    max_error: float | None = None
    confidence: float | None = None
    min_margin: float = -math.inf  # bounds the error rate by `max_error`

    @classmethod
    def from_threshold(cls, threshold: float) -> "RejectionRule":
        """Reject scores at or below `threshold`, which is from 0 to 1."""
        if not 0 <= threshold <= 1:
            raise InputError(f"`threshold` must be from 0 to 1, got {threshold}")
        return cls(to_logit(threshold))

    @classmethod
    def from_acceptance_rate(cls, keep: float, calibration: Calibration) -> "RejectionRule":
        """Accept the fraction `keep` of in-distribution inputs, conformally on `calibration`."""
        if not len(calibration.logit):
            raise InputError("this model has no calibration examples; train it with `keep` set")
        cutoff = calibrate(calibration.logit, keep)
        return cls(cutoff.value, keep, cutoff.rank)

    @classmethod
    def from_ood_rate(cls, max_rate: float, ood_logits: ndarray) -> "RejectionRule":
        """Accept at most the fraction `max_rate` of inputs distributed as `ood_logits` [count]."""
        if not 0 < max_rate < 1:
            raise InputError(f"`max_foreign` must be between 0 and 1, got {max_rate}")
        count = len(ood_logits)
        cutoff = calibrate(-ood_logits, 1 - max_rate) if count else Cutoff(0, 1, 0)
        if cutoff.guaranteed_keep < 1 - max_rate - 1e-9:
            raise InputError(
                f"`max_foreign` must be at least {1 - cutoff.guaranteed_keep:.3g} for {count:,} "
                f"OOD examples, got {max_rate:g}; pass {math.ceil(2 / max_rate)} or more examples"
            )
        return cls(-cutoff.value)

    def with_max_error(
        self, max_error: float | None, confidence: float | None, calibration: Calibration
    ) -> "RejectionRule":
        """Add the minimum margin that bounds the error rate of accepted predictions.

        Args:
            max_error: the bound. If it or `confidence` is None, the rule is unchanged.
            confidence: the probability that the bound holds.
            calibration: the predictions on which the margin is chosen.
        """
        if max_error is None or confidence is None:
            return self
        if not (0 < max_error < 1 and 0 < confidence < 1):
            raise InputError(
                "`max_error` and `confidence` must each be between 0 and 1, "
                f"got {max_error} and {confidence}"
            )
        if not len(calibration.margin):
            raise InputError("this model has no calibration margins; train it with `max_error` set")
        is_accepted = calibration.logit > np.float64(self.cutoff)
        accepted = calibration.margin[is_accepted], calibration.is_correct[is_accepted]
        margin = calibrate_min_margin(*accepted, max_error, confidence)
        return replace(self, max_error=max_error, confidence=confidence, min_margin=margin)

    def recalibrate(self, calibration: Calibration) -> "RejectionRule":
        """Return the rule that meets the same targets on another `calibration`."""
        rule = (
            self.from_acceptance_rate(self.keep, calibration)
            if self.keep
            else RejectionRule(self.cutoff)
        )
        return rule.with_max_error(self.max_error, self.confidence, calibration)

    def cap_logits(self, logit: Any, margin: Any, xp: Any = np) -> Any:
        """Lower `logit` [rows] to below `cutoff` where `margin` [rows] is below `min_margin`.

        A single comparison with `cutoff` then decides every prediction. `xp` is the array module.
        """
        if self.min_margin == -math.inf:
            return logit
        if self.cutoff == -math.inf:
            return xp.where(margin > self.min_margin, logit, -xp.inf)
        return xp.minimum(logit, self.cutoff + MARGIN_WEIGHT * (margin - self.min_margin))


class FitResult(NamedTuple):
    """Fitted heads, before the scorer and the threshold."""

    network: inference.Architecture
    weights: Any
    train_indices: ndarray  # [train], shuffled
    calibration_indices: ndarray  # [calibration]
    # Leave-one-out scores [calibration, classes], if the heads were fitted to those examples too.
    left_out_scores: ndarray | None
    searched_threshold: float | None
    metadata: dict[str, Any]  # steps, history, best_epoch, compile_seconds and train_seconds


class CalibrationResult(NamedTuple):
    """The fitted scorer and its calibration."""

    scorer_arrays: dict[str, Any]
    calibration: Calibration
    temperature: float | None
    metadata: dict[str, Any]  # for `Model.training`, including the `FitResult`'s


def select_calibration_examples(
    labels: ndarray, groups: ndarray, indices: ndarray
) -> tuple[ndarray, ndarray]:
    """Select one example per duplicate group, excluding small classes unless all are small.

    Args:
        labels: [count], class indices.
        groups: [count], equal for duplicates.
        indices: [held out], the candidates.

    Returns:
        A mask [held out] of the selected candidates, and a mask [classes] of the small classes.
    """
    is_distinct = np.isin(np.arange(len(groups)), np.unique(groups, return_index=True)[1])
    class_sizes = np.bincount(labels[is_distinct], minlength=labels.max() + 1)
    is_small = class_sizes < MIN_CALIBRATION_CLASS_SIZE
    mask = is_distinct[indices] & ~is_small[labels[indices]]
    return (mask if mask.any() else is_distinct[indices]), is_small


def calibrate_heads(
    plan: Plan, result: FitResult, inputs: ndarray, labels: ndarray, groups: ndarray
) -> CalibrationResult:
    """Fit the scorer to the training examples, and score the calibration examples.

    Args:
        plan: selects the scorer.
        result: the fitted heads, with indices into the arrays below.
        inputs: [count, *input_shape].
        labels: [count], class indices.
        groups: [count], equal for duplicates.
    """
    start_time, class_counts = time.perf_counter(), np.bincount(labels)
    train_indices, train_labels = result.train_indices, labels[result.train_indices]

    def compute_class_features(label: int) -> Any:
        sample = inputs[train_indices[train_labels == label][:MAX_SCORER_EXAMPLES_PER_CLASS]]
        return inference.compute_scorer_inputs(result.network, plan.scorer, result.weights, sample)

    features_by_class = map(compute_class_features, range(len(class_counts)))
    fit_scorer = import_reference(plan.scorer.fit)
    scorer_arrays = jax.device_put(fit_scorer(features_by_class, plan.feature_type))

    mask, is_small = select_calibration_examples(labels, groups, result.calibration_indices)
    calibration, temperature = Calibration(), None
    if mask.any():
        expected = labels[result.calibration_indices[mask]]
        predicted, logit, margin, logits = _score_held_out(
            plan, result, scorer_arrays, inputs, mask
        )
        calibration = Calibration(logit, margin, predicted == expected)
        temperature = fit_temperature(logits, expected)
    metadata = {
        "class_counts": class_counts.tolist(),
        "uncalibrated": np.flatnonzero(is_small).tolist(),
        "created": date.today().isoformat(),
        "release": __version__,
        "calibration_seconds": time.perf_counter() - start_time,
    }
    return CalibrationResult(scorer_arrays, calibration, temperature, result.metadata | metadata)


def _score_held_out(
    plan: Plan, result: FitResult, scorer_arrays: Any, inputs: ndarray, mask: ndarray
) -> tuple[ndarray, ...]:
    network, weights = result.network, result.weights
    inputs = take_rows(inputs, result.calibration_indices[mask])
    if result.left_out_scores is None:
        arrays = (weights, scorer_arrays)
        predict = partial(inference.predict_batch, network, plan.scorer, True, arrays)
        return apply_in_batches(predict, network.values_per_prediction, inputs)
    # A scorer without arrays does not read the features.
    features = inference.compute_features(network, weights, inputs) if scorer_arrays else None
    scores = result.left_out_scores[mask]
    return jax.device_get(inference.score_predictions(plan.scorer, scorer_arrays, features, scores))
