"""Standard OOD detectors, applied to a softmax classifier trained like the model under test."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from nbrf_jax.config.registry import BASELINE_VARIANT
from nbrf_jax.data.dataset import Dataset
from nbrf_jax.data.splits import subsample_stratified
from nbrf_jax.data.storage import take_rows
from nbrf_jax.errors import InputError
from nbrf_jax.evaluation.evaluate import map_ood_sets
from nbrf_jax.evaluation.metrics import compute_ood_metrics
from nbrf_jax.evaluation.test_set import TestSet, map_labels_to_classes
from nbrf_jax.heads.distances import l2_normalize
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.domains import load
from nbrf_jax.model.feature_extractor import (
    EncodedExamples,
    FeatureExtractor,
    create_encoder,
    find_duplicate_groups,
)
from nbrf_jax.training import fit
from nbrf_jax.training.observer import Observer
from nbrf_jax.training.task import Task, TrainingOptions

Detector = Callable[[ndarray], ndarray]  # features [count, size] to scores [count]

NEIGHBOR_RANK = 5
COVARIANCE_RIDGE = 1e-3
MAX_REFERENCE_COUNT = 20_000
MAX_FEATURE_COUNT = 10_000
QUERY_BATCH_SIZE = 1280


def compute_max_softmax_score(logits: ndarray) -> ndarray:
    """Compute the maximum softmax probability of `logits` [count, classes], as a logit [count]."""
    sorted_logits = np.sort(logits.astype(np.float64))
    return sorted_logits[:, -1] - np.logaddexp.reduce(sorted_logits[:, :-1], 1)


def compute_energy_score(logits: ndarray) -> ndarray:
    """Compute the negative free energy [count] of `logits` [count, classes]."""
    return np.logaddexp.reduce(logits.astype(np.float64), 1)


def fit_mahalanobis_detector(features: ndarray, labels: ndarray) -> Detector:
    """Score by the negative squared Mahalanobis distance to the nearest class mean.

    Args:
        features: [count, size], from which the means and one shared covariance are estimated.
        labels: [count], class indices.
    """
    means = np.stack([features[labels == label].mean(0) for label in range(labels.max() + 1)])
    deviations = features - means[labels]
    covariance = (deviations.T @ deviations).astype(np.float64) / len(features)
    ridge = max(COVARIANCE_RIDGE * covariance.diagonal().mean(), 1e-12)
    covariance += ridge * np.eye(len(covariance))
    whitening = np.linalg.inv(np.linalg.cholesky(covariance)).T
    centers = means @ whitening

    def compute_scores(queries: ndarray) -> ndarray:
        points = queries @ whitening
        nearest = (np.square(centers).sum(1) - 2 * points @ centers.T).min(1)
        return -(nearest + np.square(points).sum(1))

    return compute_scores


def fit_knn_detector(features: ndarray) -> Detector:
    """Score by cosine similarity to the `NEIGHBOR_RANK`th nearest of `features` [count, size]."""
    references, rank = l2_normalize(features), min(NEIGHBOR_RANK, len(features))
    return lambda queries: np.partition(l2_normalize(queries) @ references.T, -rank)[:, -rank]


def evaluate_baselines(
    model: Model, dataset: Dataset, test_set: TestSet, baseline_path: Path, observer: Observer
) -> dict[str, Any]:
    """Evaluate each detector on a CNN-FF baseline with the settings of `model`.

    Args:
        model: the model under test.
        dataset: must contain the model's training examples.
        test_set: must have at least one OOD set.
        baseline_path: the baseline is loaded from this file, or trained and saved to it.
        observer: receives the reading and training progress.

    Returns:
        The baseline's `accuracy`, and under `detectors` the metrics by detector and OOD set.
    """
    if not test_set.ood_sets:
        raise InputError("the comparison needs at least 1 OOD set, got 0; name one with `foreign`")
    examples, labels = _read_training_examples(model, dataset, observer)
    baseline = _load_or_train_baseline(model, examples, labels, baseline_path, observer)
    rows = subsample_stratified(labels, MAX_REFERENCE_COUNT)
    references = baseline.compute_activations(
        model.stage.encoder.pool_features(take_rows(examples.inputs, rows))
    )
    # Each distance-based detector reads the layer that scored best on validation data.
    uses_hidden = baseline.plan.feature_type == "learned"
    mahalanobis_detector = fit_mahalanobis_detector(references.features, labels[rows])
    knn_detector = fit_knn_detector(references.hidden if uses_hidden else references.features)

    def compute_scores(examples: EncodedExamples) -> dict[str, ndarray]:
        batches, inputs = [], model.stage.encoder.pool_features(examples.inputs)
        for start in range(0, len(inputs), QUERY_BATCH_SIZE):
            batch = inputs[start : start + QUERY_BATCH_SIZE]
            features, hidden, logits, _ = baseline.compute_activations(batch)
            batches.append(
                {
                    "best_class": np.argmax(logits, 1),
                    "max_softmax": compute_max_softmax_score(logits),
                    "energy": compute_energy_score(logits),
                    "mahalanobis": mahalanobis_detector(features),
                    "nearest_neighbours": knn_detector(hidden if uses_hidden else features),
                }
            )
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    known_scores = compute_scores(test_set.known)
    is_correct = known_scores.pop("best_class") == test_set.labels
    ood_scores = {name: compute_scores(ood_set) for name, ood_set in test_set.ood_sets.items()}

    def compute_metrics(detector: str, set_name: str, rows: ndarray | slice) -> dict[str, float]:
        scores = ood_scores[set_name][detector][rows]
        return compute_ood_metrics(known_scores[detector], is_correct, scores)

    return {
        "accuracy": float(is_correct.mean()),
        "detectors": {x: map_ood_sets(test_set, partial(compute_metrics, x)) for x in known_scores},
    }


def _read_training_examples(
    model: Model, dataset: Dataset, observer: Observer
) -> tuple[EncodedExamples, ndarray]:
    """The model's training examples within `dataset`, and their class indices."""
    inputs, labels = dataset.merge_splits()
    examples = model.stage.read(inputs, observer.on_reading)
    if labels is None or not np.isin(model.training_fingerprints, examples.fingerprints).all():
        raise InputError(
            "the comparison needs all of the model's training images; give them as `dataset`"
        )
    classes = map_labels_to_classes(model, dataset, labels)
    is_training = np.isin(examples.fingerprints, model.training_fingerprints) & (classes >= 0)
    is_training[len(inputs if model.pooled else dataset.splits[0].inputs) :] = False
    return examples.take(np.flatnonzero(is_training)), classes[is_training]


def _load_or_train_baseline(
    model: Model, examples: EncodedExamples, labels: ndarray, path: Path, observer: Observer
) -> Model:
    """A classifier with the model's backbone, width, augmentation, schedule and seed; no noise."""
    settings, is_images = model.plan.settings, len(model.preprocessing.shape) == 3
    if not model.plan.variant.solver.is_iterative:
        # A closed-form model has no schedule, so the baseline uses the default for fixed features.
        settings = (
            settings.with_overrides({"variant": None})
            .with_gradient_descent()
            .resolve_defaults(len(labels), is_images)
        )
    weights = model.stage.encoder.source
    overrides: dict[str, Any] = dict.fromkeys(("scorer", "patterns", "max_error"))
    overrides |= {"variant": BASELINE_VARIANT, "weights": weights}
    settings = settings.with_overrides(overrides).resolve_defaults(len(labels), is_images)
    plan = replace(model.plan, settings=settings)
    if path.exists():
        baseline = load(path, weights)
        fingerprints = np.unique(examples.fingerprints)
        is_same_data = np.array_equal(baseline.training_fingerprints, fingerprints)
        if (
            not is_same_data
            or baseline.plan.settings.with_overrides({"weights": weights}) != settings
        ):
            raise InputError(
                f"the baseline {path} was trained with other data or settings; move or delete it"
            )
        return baseline
    groups = find_duplicate_groups(plan, model.stage, examples)
    examples = examples._replace(inputs=model.stage.encoder.pool_features(examples.inputs))
    extractor = FeatureExtractor(plan.preprocessing, create_encoder(plan))
    task = Task(plan, extractor, examples, labels, groups, options=TrainingOptions(observer))
    if (feature_count := task.create_network().feature_size) > MAX_FEATURE_COUNT:
        raise InputError(
            f"the comparison supports at most {MAX_FEATURE_COUNT:,} backbone features, got "
            f"{feature_count:,}; use smaller images"
        )
    baseline = fit.train_model(task)
    baseline.save(path)
    return baseline
