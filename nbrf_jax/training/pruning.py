"""Pruning, as a training task with a narrower plan, a warm start and the original split."""

from collections.abc import Mapping
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from numpy import ndarray

from nbrf_jax.config.constraints import OPEN_UNIT_INTERVAL
from nbrf_jax.config.settings import DEFAULT_PRUNING_FRACTION, FINE_TUNING_SETTINGS
from nbrf_jax.data.labels import validate_labels
from nbrf_jax.errors import InputError
from nbrf_jax.model.calibration import select_calibration_examples
from nbrf_jax.model.classes import find_class_indices
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import EncodedExamples, find_duplicate_groups
from nbrf_jax.model.migrations import recover_held_out_fingerprints
from nbrf_jax.model.plan import Plan
from nbrf_jax.model.pruning import choose_widths, prune_weights
from nbrf_jax.training.fit import prepare_noise, train_model
from nbrf_jax.training.gradient import draw_split
from nbrf_jax.training.observer import Observer
from nbrf_jax.training.task import (
    Provenance,
    SplitIndices,
    Task,
    TrainingOptions,
    WarmStart,
    serialize_weights,
)

# At the original learning rate, fine-tuning undoes more of what the model learned.
LEARNING_RATE_FACTOR = 0.5
# The fraction of the training images that must be present. An audit may have removed a few.
MIN_PRESENT_FRACTION = 0.9


def prune(
    model: Model,
    images: Any,
    labels: Any,
    share: float = DEFAULT_PRUNING_FRACTION,
    *,
    class_names: Mapping[Any, str] | None = None,
    noise: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    observer: Observer | None = None,
    **settings: Any,
) -> Model:
    """Remove whole filters from a separable model, fine-tune it, and recalibrate it.

    Args:
        model: a model with a separable backbone. It is not modified.
        images: its training images, in any form and order. Other images are ignored.
        labels: [count].
        share: the fraction of the parameters to remove.
        class_names: as in `fit`.
        noise: the generator or outliers that were passed to `fit`, if any.
        checkpoint: as in `fit`.
        observer: as in `fit`.
        **settings: `epochs`, `max_steps`, `learning_rate`, `batch_size` or `checkpoint_seconds`,
            which override the model's. The default learning rate is half of the model's.

    Returns:
        The pruned model. Its threshold has the same targets, and is calibrated on the original
        calibration images, on which neither model was trained.
    """
    plan, observer = create_pruned_plan(model, share, settings), observer or Observer()
    values = model.preprocessing.select_inputs(images)
    label_values, inverse = np.unique(validate_labels(labels, len(values)), return_inverse=True)
    class_indices = find_class_indices(model, label_values, class_names)[inverse]
    noise = prepare_noise(model.stage, noise, observer)
    examples = model.stage.read(values, observer.on_reading)
    options = TrainingOptions(observer, Path(checkpoint).expanduser() if checkpoint else None)
    return train_model(create_pruning_task(model, plan, examples, class_indices, noise, options))


def create_pruned_plan(model: Model, share: float, settings: Mapping[str, Any]) -> Plan:
    """Validate `model`, `share` and `settings` as in `prune`, and return the pruned plan."""
    if not isinstance(model, Model):
        raise InputError(f"`model` must be a Model from fit or load, got {type(model).__name__}")
    if not model.plan.backbone.supports_pruning:
        raise InputError(
            f"this model's backbone is {model.plan.settings.backbone}, which cannot be pruned; "
            "train one with backbone separable"
        )
    if OPEN_UNIT_INTERVAL.convert(share) is None:
        raise InputError(f"`share` must be {OPEN_UNIT_INTERVAL.description}, got {share!r}")
    for name in settings.keys() - FINE_TUNING_SETTINGS:
        raise InputError(
            f"pruning takes no setting {name!r}; choose from {', '.join(FINE_TUNING_SETTINGS)}"
        )
    overrides = {"learning_rate": LEARNING_RATE_FACTOR * model.plan.settings.learning_rate}
    overrides |= {name: value for name, value in settings.items() if value is not None}
    widths = choose_widths(model.weights, share)
    return replace(
        model.plan, settings=model.plan.settings.with_overrides(overrides), widths=widths
    )


def create_pruning_task(
    model: Model,
    plan: Plan,
    examples: EncodedExamples,
    class_indices: ndarray,
    noise: Any = None,
    options: TrainingOptions | None = None,
) -> Task:
    """Create the task that fine-tunes a pruned model on its original training examples.

    Args:
        model: the original model.
        plan: from `create_pruned_plan`.
        examples: [count], which include the model's training examples.
        class_indices: [count], into `model.classes`, or -1 for an example that must not be used.
        noise: as in `Task`.
        options: as in `Task`.
    """
    indices = _select_training_examples(model, examples, class_indices)
    if model.training.get("own_noise") and noise is None:
        raise InputError(
            "this model was trained with outliers or a noise generator, which fine-tuning would "
            "unlearn; pass them again, as `outliers` or `noise`"
        )
    assert plan.widths is not None
    weights = prune_weights(model.weights, plan.widths)
    identity = serialize_weights(model) + np.array(plan.widths, "<i8").tobytes()
    names = dict(zip(model.classes.tolist(), model.class_names, strict=True))
    task = Task(
        plan,
        model.stage,
        examples.take(indices),
        model.classes[class_indices[indices]],
        find_duplicate_groups(plan, model.stage, examples)[indices],
        names if model.explicit_class_names else None,
        noise,
        warm_start=WarmStart(*weights, identity, rejection_rule=model.rejection_rule),
        options=options or TrainingOptions(),
        provenance=Provenance(model.pooled, model.domain, model.training_fingerprints),
    )
    return replace(task, split=_reconstruct_calibration_split(model, task))


def _select_training_examples(
    model: Model, examples: EncodedExamples, class_indices: ndarray
) -> ndarray:
    # The fingerprints also cover test duplicates and omitted classes, whose class index is -1.
    is_listed = np.isin(examples.fingerprints, model.training_fingerprints)
    indices = np.flatnonzero(is_listed & (class_indices >= 0))
    present_count = len(np.unique(examples.fingerprints[is_listed]))
    expected_count = len(model.training_fingerprints)
    hint = "pass the data set that it was trained on"
    if present_count < MIN_PRESENT_FRACTION * expected_count:
        raise InputError(
            f"only {present_count:,} of the model's {expected_count:,} training images are "
            f"present; {hint}"
        )
    for index in np.setdiff1d(np.arange(len(model.classes)), class_indices[indices]):
        name = model.class_names[index]
        raise InputError(f"no training image of the model's class {name} is present; {hint}")
    return indices


def _reconstruct_calibration_split(model: Model, task: Task) -> SplitIndices:
    """Split `task` so that it calibrates on the examples that `model` was not trained on."""
    drawn = draw_split(task)
    mask, _ = select_calibration_examples(task.indices, task.groups, drawn.calibration)
    fingerprints = recover_held_out_fingerprints(model, task.examples, drawn.calibration, mask)
    is_held_out = np.isin(task.examples.fingerprints, fingerprints)
    is_available = ~np.isin(task.groups, task.groups[is_held_out])
    candidates = (np.union1d(drawn.train, drawn.calibration), drawn.validation)
    train, validation = (indices[is_available[indices]] for indices in candidates)
    return SplitIndices(train, validation, np.flatnonzero(is_held_out))
