"""The closed-form solver of NBRF-K, which calibrates on leave-one-out scores."""

import time

import jax
import numpy as np
from numpy import ndarray

from nbrf_jax.errors import InputError
from nbrf_jax.heads import kernel
from nbrf_jax.model.calibration import FitResult
from nbrf_jax.training.observer import EpochRecord
from nbrf_jax.training.task import Task


def fit_heads(task: Task) -> FitResult:
    """Fit kernel heads to all examples of `task`, and compute their leave-one-out scores."""
    if task.options.devices and task.plan.backbone.pretrained is None:
        raise InputError("`devices` requires training steps or a pretrained encoder; use NBRF-PI")
    start_time, settings, network = time.perf_counter(), task.plan.settings, task.create_network()
    outliers = _get_outlier_inputs(task)
    weights, left_out = kernel.fit(
        jax.random.key(settings.seed),
        network.flatten_pixels(task.examples.inputs),
        task.indices,
        len(task.classes),
        task.groups,
        None if outliers is None else network.flatten_pixels(outliers),
        settings.noise_ratio,
    )
    seconds = time.perf_counter() - start_time
    targets = np.eye(len(task.classes), dtype=np.float32)[left_out.labels]
    loss = float(np.square(left_out.outputs - targets).sum(1).mean())
    accuracy = float(np.mean(np.argmax(left_out.scores, 1) == left_out.labels))
    metadata = {
        "steps": 0,
        "best_epoch": 1,
        "history": [EpochRecord(1, 0, None, None, loss, accuracy, seconds)],
        "compile_seconds": 0.0,
        "train_seconds": seconds,
    }
    shuffled = np.random.default_rng([settings.seed, 1]).permutation(len(task.labels))
    scored, scores = np.asarray(left_out.source_indices), np.asarray(left_out.scores)
    return FitResult(network, jax.device_put(weights), shuffled, scored, scores, None, metadata)


def _get_outlier_inputs(task: Task) -> ndarray | None:
    if task.generator is None:
        return task.outliers.inputs if task.outliers else None
    # The generators are slow to import, and most fits use none.
    from nbrf_jax.noise import Noise
    from nbrf_jax.training.noise_samples import precompute_noise

    return precompute_noise(task, Noise(task.generator, "images"), np.arange(len(task.labels)))
