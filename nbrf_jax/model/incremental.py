"""Add classes or examples to a model that stores its training features."""

from collections import defaultdict
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy import ndarray

from nbrf_jax.data import duplicates
from nbrf_jax.data.labels import validate_labels
from nbrf_jax.data.storage import map_rows
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.model.calibration import FitResult, calibrate_heads
from nbrf_jax.model.classes import ClassNames, check_classes, map_labels_to_model_classes
from nbrf_jax.model.feature_extractor import EncodedExamples, find_duplicate_groups
from nbrf_jax.model.inference import (
    StoredExamples,
    UpdatableArchitecture,
    compute_squared_distances,
    to_float,
)

if TYPE_CHECKING:
    from nbrf_jax.model.classifier import Model

# A resized or re-encoded image is closer to its original than this fraction of its distance to
# the nearest example of another duplicate group.
MAX_DUPLICATE_DISTANCE_RATIO = 0.6


class ReadObserver(Protocol):
    """The method of a training `Observer` that an update calls."""

    def on_reading(self, completed_count: int, total_count: int, /) -> None: ...


class UpdateResult(NamedTuple):
    """An updated model, and the examples that were added to it."""

    model: "Model"
    rows: ndarray  # [added], indices of the input examples that were new to the model
    indices: ndarray  # [added], their class indices in the updated model


def get_updatable_network(model: "Model") -> UpdatableArchitecture:
    """Return the network of `model`, or raise `InputError` if it does not support updates."""
    if not isinstance(model.network, UpdatableArchitecture):
        raise InputError(
            f"a {model.plan.variant.name} model stores no training features, so it cannot be "
            "updated; train on the old and new images together, with variant NBRF-K to allow "
            "later updates"
        )
    return model.network


def add_examples(
    model: "Model",
    images: Any,
    labels: Any,
    class_names: ClassNames | None = None,
    observer: ReadObserver | None = None,
) -> UpdateResult:
    """Refit `model` to its stored features and new examples. See `Model.add` for the arguments."""
    network, values = get_updatable_network(model), model.preprocessing.select_inputs(images)
    if not len(values):
        raise InputError("`images` must contain at least 1 example, got 0")
    labels, names = map_labels_to_model_classes(
        model, validate_labels(labels, len(values)), class_names
    )
    examples = model.stage.read(values, observer.on_reading if observer else None)
    stored = _get_stored_examples(network, model.weights)
    is_known = np.isin(examples.fingerprints, model.training_fingerprints)
    _check_label_conflicts(model, stored, examples, labels, np.flatnonzero(is_known), names)
    rows = np.flatnonzero(~is_known)
    if not len(rows):
        return UpdateResult(model, rows, rows)

    examples, classes = examples.take(rows), np.union1d(model.classes, labels[rows])
    check_classes(classes, names)
    class_mapping, indices = (np.searchsorted(classes, x) for x in (model.classes, labels[rows]))
    weights, left_out_scores = network.update(
        model.plan.settings.seed,
        model.weights,
        examples.inputs,
        indices,
        find_duplicate_groups(model.plan, model.stage, examples),
        len(classes),
        class_mapping,
        _find_duplicated_examples(model, stored, examples.inputs),
    )
    class_counts = np.bincount(indices, minlength=len(classes))
    class_counts[class_mapping] += model.training["class_counts"]
    class_labels = classes.tolist()
    has_names = model.explicit_class_names or any(names[x] != str(x) for x in class_labels)
    updated = _recalibrate_model(model, network, weights, left_out_scores)
    updated = replace(
        updated,
        classes=classes,
        explicit_class_names=tuple(str(names[x]) for x in class_labels) if has_names else None,
        training_fingerprints=np.union1d(model.training_fingerprints, examples.fingerprints),
        training=updated.training | {"class_counts": class_counts.tolist()},
    )
    return UpdateResult(updated, rows, indices)


def _get_stored_examples(network: UpdatableArchitecture, weights: Any) -> StoredExamples:
    stored = network.get_stored_examples(weights)
    assert stored is not None
    return stored


def _recalibrate_model(
    model: "Model", network: UpdatableArchitecture, weights: Any, left_out_scores: ndarray
) -> "Model":
    """Give `model` new weights, with the stored examples as the scorer's training set."""
    stored = _get_stored_examples(network, weights)
    shuffled = np.random.default_rng(model.plan.settings.seed).permutation(len(stored.labels))
    scored, metadata = np.arange(len(left_out_scores)), {"steps": 0, "own_noise": False}
    result = FitResult(network, weights, shuffled, scored, left_out_scores, None, metadata)
    calibrated = calibrate_heads(model.plan, result, stored.inputs, stored.labels, stored.groups)
    with add_error_context("the model's rejection rule cannot be met with these examples added"):
        rejection_rule = model.rejection_rule.recalibrate(calibrated.calibration)
    return replace(
        model,
        weights=weights,
        scorer_arrays=calibrated.scorer_arrays,
        calibration=calibrated.calibration,
        rejection_rule=rejection_rule,
        temperature=calibrated.temperature,
        training=calibrated.metadata,
    )


def _convert_to_float32(inputs: ndarray) -> ndarray:
    """Convert network inputs to the values that a network stores."""
    return np.asarray(to_float(inputs) if inputs.dtype == np.uint8 else inputs, np.float32)


def _find_duplicated_examples(model: "Model", stored: StoredExamples, inputs: ndarray) -> ndarray:
    """Return the training index [count] of which each input is a near-duplicate, or -1."""
    if not model.plan.settings.group_copies:
        return np.full(len(inputs), -1)
    stored_count = len(stored.labels)
    if model.stage.encoder.preserves_inputs:
        combined = np.concatenate([stored.inputs, _convert_to_float32(inputs)])
        groups = duplicates.find_groups(None, combined.reshape(len(combined), -1))[stored_count:]
        return np.r_[stored.training_indices, -1][np.minimum(groups, stored_count)]

    # A model stores no thumbnails, so only the embeddings can be compared.
    points = model.compute_embedding(stored.inputs)

    def match_batch(batch: ndarray) -> ndarray:
        distances = compute_squared_distances(model.compute_embedding(batch), points)
        nearest = distances.argmin(1)
        is_same_group = stored.groups[nearest, None] == stored.groups
        runner_up = np.where(is_same_group, np.inf, distances).min(1)
        is_duplicate = distances.min(1) < MAX_DUPLICATE_DISTANCE_RATIO**2 * runner_up
        return np.where(is_duplicate, stored.training_indices[nearest], -1)

    return map_rows(match_batch, inputs)


def _check_label_conflicts(
    model: "Model",
    stored: StoredExamples,
    examples: EncodedExamples,
    labels: ndarray,
    known_indices: ndarray,
    names: ClassNames,
) -> None:
    """Reject a known example with a changed label, which skipping it would silently discard."""
    if not len(known_indices):
        return
    labels_by_input = defaultdict(list)
    for row, class_index in zip(stored.inputs, stored.labels, strict=True):
        labels_by_input[row.tobytes()].append(model.classes[class_index].item())
    for index in known_indices:
        key = _convert_to_float32(examples.inputs[index : index + 1]).tobytes()
        stored_labels, label = labels_by_input.get(key), labels[index].item()
        if stored_labels and label not in stored_labels:
            source = examples.source[index]
            name = source if isinstance(source, str | PathLike) else f"example {index}"
            raise InputError(
                f"{name} is labelled {names[label]!r}, but the model stores it as "
                f"{names[stored_labels[0]]!r}; omit it, or retrain to change its label"
            )
