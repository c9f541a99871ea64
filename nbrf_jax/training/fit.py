"""The training pipeline: plan, extract features, fit the heads, fit the scorer and calibrate."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from nbrf_jax.config.registry import CUSTOM_BACKBONE, import_reference
from nbrf_jax.config.settings import Config
from nbrf_jax.data.inputs import convert_inputs
from nbrf_jax.data.labels import validate_labels
from nbrf_jax.device import DeviceConfig
from nbrf_jax.errors import InputError, add_error_context
from nbrf_jax.model.calibration import Calibration, FitResult, RejectionRule, calibrate_heads
from nbrf_jax.model.classes import check_classes
from nbrf_jax.model.classifier import Model
from nbrf_jax.model.feature_extractor import FeatureExtractor, create_encoder, find_duplicate_groups
from nbrf_jax.model.plan import CustomBackbone
from nbrf_jax.training.observer import Observer
from nbrf_jax.training.planning import create_plan, inherit_checkpoint_settings
from nbrf_jax.training.task import Task, TrainingOptions, create_domain_warm_start


def fit(images: Any, labels: Any, config: Config | None = None, **keywords: Any) -> Model:
    """Train an open-set classifier.

    Args:
        images: arrays [count, height, width(, channels)], image files, Pillow images, features
            [count, features] or a pandas frame of features.
        labels: [count], integers or names.
        config: the settings. Each field is also a keyword, which overrides it.
        **keywords: those settings, and any of the following.
            backbone: a name, or a Linen module from inputs to features, which is trained.
            class_names: a name for each label value.
            noise: a generator of inputs, or outliers [count, ...], replacing the variant's noise.
            checkpoint: the file to save progress in. If it exists, training resumes from it.
            shares: a separable model, whose pointwise filters this one uses unchanged.
            devices: the devices that divide the encoding and each batch, such as `jax.devices()`.
            observer: an `Observer` that receives progress.

    Returns:
        The calibrated model.

    >>> rng = np.random.default_rng(0)
    >>> features = rng.normal(np.eye(3, 8)[np.arange(90) % 3], 0.1)
    >>> model = fit(features, ["a", "b", "c"] * 30)
    >>> prediction = model.predict([np.eye(8)[1], np.eye(8)[7]])
    >>> str(prediction.best_class[0]), prediction.unknown.tolist()
    ('b', [False, True])
    """
    return train_model(create_task(images, labels, config, **keywords))


def create_task(
    images: Any,
    labels: Any,
    config: Config | None = None,
    *,
    class_names: Mapping[Any, str] | None = None,
    noise: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    observer: Observer | None = None,
    shares: Model | None = None,
    devices: Sequence[Any] = (),
    device_config: DeviceConfig | None = None,
    **settings: Any,
) -> Task:
    """Resolve the plan and encode the examples. The arguments are those of `fit`."""
    custom_backbone = None
    if callable(settings.get("backbone")):
        custom_backbone = CustomBackbone(settings["backbone"])
        settings["backbone"] = CUSTOM_BACKBONE
    checkpoint_path = Path(checkpoint).expanduser() if checkpoint else None
    options = TrainingOptions(observer or Observer(), checkpoint_path, devices, device_config)
    values, columns = convert_inputs(images)
    config = inherit_checkpoint_settings(
        (config or Config()).with_overrides(settings), checkpoint_path
    )
    if callable(noise) or len({device.process_index for device in devices}) > 1:
        config = config.with_gradient_descent()
    plan = create_plan(config, values, columns, shares, bool(devices))
    labels = validate_labels(labels, len(values))
    check_classes(np.unique(labels), class_names)
    stage = FeatureExtractor(plan.preprocessing, create_encoder(plan)).distribute(devices)
    examples = stage.read(values, options.observer.on_reading)
    noise = prepare_noise(stage, noise, options.observer)
    groups = find_duplicate_groups(plan, stage, examples)
    warm_start = create_domain_warm_start(shares)
    optional = (class_names, noise, custom_backbone, warm_start)
    return Task(plan, stage, examples, labels, groups, *optional, options=options)


def prepare_noise(stage: FeatureExtractor, noise: Any, observer: Observer) -> Any:
    """Convert the `noise` argument of `fit` to `Task.noise`, encoding outliers with `stage`."""
    if noise is None or callable(noise):
        return noise
    with add_error_context("outliers"):
        outliers = stage.read(stage.preprocessing.select_inputs(noise), observer.on_reading)
    if not len(outliers.rows):
        raise InputError("`noise` must contain at least 1 outlier example, got 0")
    return outliers


def train_model(task: Task) -> Model:
    """Fit the heads of `task` with its variant's solver, and build the model."""
    return build_model(task, import_reference(task.plan.variant.solver.fit)(task))


def build_model(task: Task, result: FitResult) -> Model:
    """Fit the scorer and the threshold for the heads in `result`, which were fitted to `task`."""
    calibrated = calibrate_heads(task.plan, result, task.examples.inputs, task.indices, task.groups)
    names, fingerprints = task.class_names, task.examples.fingerprints
    held_out_indices = np.setdiff1d(result.calibration_indices, result.train_indices)
    return Model(
        task.plan,
        task.stage,
        result.network,
        result.weights,
        calibrated.scorer_arrays,
        task.classes,
        tuple(str(names[label]) for label in task.classes.tolist()) if names else None,
        calibrated.calibration,
        np.union1d(fingerprints, task.provenance.excluded_fingerprints),
        np.unique(fingerprints[held_out_indices]),
        _create_rejection_rule(task, result, calibrated.calibration),
        calibrated.temperature,
        task.provenance.pooled,
        task.provenance.domain,
        calibrated.metadata | {"own_noise": task.noise is not None},
    )


def _create_rejection_rule(
    task: Task, result: FitResult, calibration: Calibration
) -> RejectionRule:
    inherited = task.warm_start.rejection_rule if task.warm_start else None
    if inherited and result.searched_threshold is None:
        return inherited.recalibrate(calibration)
    settings = task.plan.settings
    if settings.keep:
        rule = RejectionRule.from_acceptance_rate(settings.keep, calibration)
    else:
        threshold = result.searched_threshold or float(settings.threshold or 0)
        rule = RejectionRule.from_threshold(threshold)
    return rule.with_max_error(settings.max_error, settings.confidence, calibration)
