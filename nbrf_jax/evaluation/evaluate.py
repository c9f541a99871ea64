"""A model's accuracy and out-of-distribution (OOD) detection metrics on a test set."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy import ndarray

from nbrf_jax.errors import add_error_context
from nbrf_jax.evaluation.metrics import compute_confusion_matrix, compute_ood_metrics
from nbrf_jax.evaluation.test_set import UNSEEN, TestSet
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.inference import RawPrediction


@dataclass(frozen=True)
class Evaluation:
    """The contents of `metrics.json`, and the predictions from which reports are drawn."""

    metrics: dict[str, Any]
    confusion_matrix: ndarray  # [classes, classes + 1]
    known_predictions: RawPrediction
    ood_predictions: dict[str, RawPrediction]


def evaluate_model(model: Model, test_set: TestSet) -> Evaluation:
    """Run `model` on the known examples and each OOD set of `test_set`, and compute the metrics."""
    known, ood_predictions = model.predict_raw(test_set.known.inputs), {}
    for name, examples in test_set.ood_sets.items():
        with add_error_context(name):
            ood_predictions[name] = model.predict_raw(examples.inputs)
    is_correct, is_rejected = known.class_index == test_set.labels, model.is_rejected(known)
    is_accepted, guarantee = ~is_rejected, model.guarantee
    counts = compute_confusion_matrix(
        test_set.labels, known.class_index, is_rejected, len(model.classes)
    )

    def compute_set_metrics(name: str, rows: ndarray | slice) -> dict[str, Any]:
        is_detected = model.is_rejected(ood_predictions[name])[rows]
        return {
            "images": len(is_detected),
            "rejected": float(is_detected.mean()),
            **compute_ood_metrics(known.logit, is_correct, ood_predictions[name].logit[rows]),
        }

    selective_risk = float((~is_correct[is_accepted]).mean()) if is_accepted.any() else 0.0
    metrics = {
        "variant": model.plan.variant.name,
        "images": len(is_correct),
        "training_images_left_out": test_set.duplicate_count,
        "accuracy": float(is_correct.mean()),
        "accuracy_with_rejection": float((is_correct & is_accepted).mean()),
        "known_rejected": float(is_rejected.mean()),
        "error_among_accepted": selective_risk,
        "kept_by_class": {
            name: 1 - int(row[-1]) / int(row.sum())
            for name, row in zip(model.class_names, counts, strict=True)
            if row.any()
        },
        "threshold": model.threshold,
        "keep": model.keep,
        "guaranteed_keep": guarantee and guarantee.guaranteed_keep,
        "keep_interval": guarantee and list(guarantee.keep_interval()),
        "max_error": model.rejection_rule.max_error,
        "confidence": model.rejection_rule.confidence,
        "too_small_to_calibrate": [
            model.class_names[index] for index in model.training.get("uncalibrated", ())
        ],
        "parameters": model.network.count_parameters(model.weights),
        "steps": model.training["steps"],
        "foreign": map_ood_sets(test_set, compute_set_metrics),
    }
    return Evaluation(metrics, counts, known, ood_predictions)


def map_ood_sets(
    test_set: TestSet, compute_metrics: Callable[[str, ndarray | slice], dict[str, Any]]
) -> dict[str, dict[str, Any]]:
    """Call `compute_metrics(set_name, rows)` for each OOD set of `test_set`.

    Published benchmarks use only the test split of the unseen classes. Its metrics are nested
    under `test_only` in those of `UNSEEN`, so that a mean over the sets does not count it twice.
    """
    metrics = {name: compute_metrics(name, slice(None)) for name in test_set.ood_sets}
    if test_set.unseen_test_mask is not None and test_set.unseen_test_mask.any():
        metrics[UNSEEN]["test_only"] = compute_metrics(UNSEEN, test_set.unseen_test_mask)
    return metrics
