"""The paper's network in textbook JAX: the speed baseline and test oracle for the optimised layers.

It shares the parameters, noise generators and loss with the training code, but none of its layers.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from nbrf_jax.model.inference import to_float
from nbrf_jax.model.network import Tree
from nbrf_jax.noise import Source
from nbrf_jax.training.forward import Batch, build_targets
from nbrf_jax.training.steps import Learner, State


def compute_features(params: Tree, images: Array, mean: Array, variance: Array) -> Array:
    """Apply LeNet: batch norm, then two blocks of convolution, leaky ReLU and max pooling.

    Args:
        params: The backbone's parameters.
        images: float [batch, height, width, channels].
        mean: The batch norm's mean [channels].
        variance: The batch norm's variance [channels].

    Returns:
        Features [batch, features].
    """
    mean, variance, scale, shift = (
        x[None, None, None] for x in (mean, variance, params["norm_scale"], params["norm_shift"])
    )
    feature_maps = (images - mean) / jnp.sqrt(variance + 1e-5) * scale + shift
    for layer in ("conv1", "conv2"):
        feature_maps = lax.conv_general_dilated(
            feature_maps,
            params[f"{layer}_kernel"],
            (1, 1),
            "VALID",
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )
        feature_maps = nn.leaky_relu(feature_maps + params[f"{layer}_bias"][None, None, None])
        feature_maps = nn.max_pool(feature_maps, (2, 2), (2, 2))
    return feature_maps.reshape(len(feature_maps), -1)


def _compute_logits(params: Tree, features: Array) -> Array:
    """Apply two dense layers, vmapped over the classes if the parameters are stacked."""
    if params["hidden_kernel"].ndim == 3:
        return jax.vmap(_compute_logits, (0, None), 1)(params, features)
    hidden = nn.leaky_relu(features @ params["hidden_kernel"].T + params["hidden_bias"][None])
    return hidden @ params["output_kernel"].T + params["output_bias"][None]


def compute_loss(params: Tree, learner: Learner, key: Array, state: State, batch: Batch) -> Array:
    """Return the scalar loss of one training step.

    Args:
        params: The parameters to differentiate, which replace those in `state`.
        learner: The network, loss and noise generator.
        key: The run's PRNG key, into which the step number is folded.
        state: The training state.
        batch: A batch without padding rows.
    """
    images = to_float(batch.inputs)
    mean, variance = images.mean((0, 1, 2)), images.var((0, 1, 2))
    embed = partial(compute_features, params["backbone"], mean=mean, variance=variance)
    noise, noise_count = learner.noise, learner.count_noise_rows(len(images))
    pool = None if batch.pool is None else to_float(batch.pool)
    key = jax.random.fold_in(key, state.step)
    if noise is None:
        features = embed(images)
    elif noise.space == "images":
        source = Source(images, len(images), pool)
        samples, _ = noise.generate(key, state.moments, source, noise_count)
        features = embed(jnp.concatenate([images, samples]))
    else:
        features = embed(images)
        source = Source(features, len(features), pool, embed)
        samples, _ = noise.generate(key, state.moments, source, noise_count)
        samples = samples if learner.noise_gradient else lax.stop_gradient(samples)
        features = jnp.concatenate([features, samples])
    labels, mask = build_targets(batch, noise_count)
    logits = _compute_logits(params["heads"], features)
    return learner.network.head.loss(logits, labels, class_shares=state.class_shares, mask=mask)


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def train_step(learner: Learner, key: Array, state: State, batch: Batch) -> State:
    """Take one Adam step on `compute_loss`, without updating the running statistics."""
    gradients = jax.grad(compute_loss)(state.weights.params, learner, key, state, batch)
    params, optimizer = learner.apply_gradients(state, gradients)
    weights = state.weights._replace(params=params)
    return state._replace(step=state.step + 1, weights=weights, optimizer=optimizer)
