"""Diagnose NBRF-BF's collapse, with and without the gradient through feature-space noise.

The features are proportional to the last convolution's weights, so the gradient's component along
those weights is the derivative of the loss with respect to the feature scale. The paper's
stop-gradient omits part of that derivative.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from nbrf_jax import Config
from nbrf_jax.benchmarks.timing import get_machine_metadata
from nbrf_jax.data.sources import read_dataset
from nbrf_jax.data.summary import summarise
from nbrf_jax.evaluation.results import read_results, record_result
from nbrf_jax.training.assembly import make_learner
from nbrf_jax.training.device_loop import DeviceLoop, MetricAccumulator
from nbrf_jax.training.forward import Batch
from nbrf_jax.training.steps import Learner, State

SEED_COUNT, EPOCH_COUNT, TRAIN_COUNT, BATCH_SIZE, PROBE_BATCH_COUNT = 3, 5, 54_000, 100, 20


def measure_collapse(results_directory: Path) -> None:
    """Train on Fashion-MNIST, and record each epoch in `results_directory`/collapse.jsonl."""
    path = results_directory / "collapse.jsonl"
    images, labels = read_dataset("fashion_mnist").splits[0]
    assert labels is not None
    images = images.reshape(-1, 28, 28, 1)
    probe_indices = np.arange(TRAIN_COUNT, len(images)).reshape(-1, BATCH_SIZE)[:PROBE_BATCH_COUNT]
    batches = [Batch(*map(jnp.asarray, (images[x], labels[x], BATCH_SIZE))) for x in probe_indices]
    summary = summarise(images, labels, np.arange(TRAIN_COUNT))
    step_count = TRAIN_COUNT // BATCH_SIZE
    for noise_gradient in (False, True):
        config = Config("NBRF-BF", noise_gradient=noise_gradient)
        learner = make_learner(config, images.shape[1:], 10, TRAIN_COUNT)
        loop = DeviceLoop(learner, BATCH_SIZE, images, labels)
        for seed in range(SEED_COUNT):
            if (name := f"noise_gradient={noise_gradient} seed={seed}") in read_results(path):
                continue
            state, rng, epochs = loop.init(seed, summary), np.random.default_rng(seed), []
            for _ in range(EPOCH_COUNT):
                order = jnp.asarray(rng.permutation(TRAIN_COUNT), jnp.int32)
                state, accumulator = loop.train(
                    seed, state, MetricAccumulator.create(), order, step_count
                )
                probes = jax.device_get([_probe_batch(learner, state, x) for x in batches])
                means = {key: fmean(probe[key] for probe in probes) for key in probes[0]}
                epochs.append({"training_loss": accumulator.compute_means()[0], **means})
            row = {
                "noise_gradient": noise_gradient,
                "epochs": epochs,
                "machine": get_machine_metadata(),
            }
            record_result(path, name, row)


@partial(jax.jit, static_argnums=0)
def _probe_batch(learner: Learner, state: State, batch: Batch) -> dict[str, Array]:
    key, backbone = jax.random.key(0), state.weights.params["backbone"]

    def compute_scale_derivative(noise_gradient: bool) -> Array:
        gradients, _ = replace(learner, noise_gradient=noise_gradient).compute_gradients(
            key, state, batch
        )
        terms = (gradients["backbone"][x] * backbone[x] for x in ("conv2_kernel", "conv2_bias"))
        return jnp.stack([term.sum() for term in terms]).sum()

    features, _, _, scores = learner.network.compute_activations(state.weights, batch.inputs)
    return {
        "accuracy": jnp.mean(scores.argmax(1) == batch.labels),
        "feature_size": jnp.sqrt(jnp.square(features).mean()),
        "slope_by_the_rule": compute_scale_derivative(False),
        "true_slope": compute_scale_derivative(True),
    }
