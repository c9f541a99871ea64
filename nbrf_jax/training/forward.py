"""The training forward pass, which runs a batch and its noise through the network together."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from nbrf_jax.errors import InputError
from nbrf_jax.heads import NOISE, first_half
from nbrf_jax.heads.stacked_matmul import project_in_blocks
from nbrf_jax.model.inference import to_float
from nbrf_jax.model.network import Network, Tree, Weights
from nbrf_jax.noise import SOURCES_PER_MEAN, Moments, Noise, Source

# Folded into the key of the stochastic layers. It is far from the small integers that a
# generator's `split` folds into the same key.
LAYER_KEY_OFFSET = 2**31 - 1


class Batch(NamedTuple):
    """The data of one step."""

    inputs: Array  # [rows, *input_shape], uint8 or float32
    labels: Array  # [rows], class indices
    real: Array  # [], the number of leading valid rows; the rest is finite padding
    pool: Array | None = None  # [at least 3, *input_shape], examples for the noise generator


class ForwardOutput(NamedTuple):
    """The result of a forward pass over the batch rows followed by the noise rows."""

    logits: Array  # [rows + noise rows, ...]
    batch_stats: Tree  # the statistics that normalized every row
    moments: Moments  # the generator's next state


def run_forward_pass(
    network: Network,
    noise: Noise | None,
    key: Array,
    weights: Weights,
    moments: Moments,
    batch: Batch,
    noise_row_count: int,
    training: bool,
    dropout: float,
    noise_gradient: bool,
    shard_rows: Callable[[Array], Array],
) -> ForwardOutput:
    """Run the network, appending noise rows at the layer that `noise.space` names.

    Args:
        network: the network.
        noise: the generator, if any.
        key: the PRNG key of the noise and the stochastic layers.
        weights: the network's weights.
        moments: the generator's state.
        batch: the examples.
        noise_row_count: the number of noise rows to append.
        training: whether to use batch statistics and dropout.
        dropout: the dropout rate of the heads' hidden units.
        noise_gradient: whether feature noise passes a gradient to the backbone. In the paper it
            does not.
        shard_rows: shards an array's leading axis across the devices.
    """
    pool = None if batch.pool is None else to_float(batch.pool)

    def append_noise(space: str, rows: Array, embed: Callable[[Array], Array] = to_float) -> Array:
        nonlocal moments
        if noise is None or noise.space != space or not noise_row_count:
            return rows
        source = Source(rows, batch.real, pool, embed)
        samples, moments = noise.generate(key, moments, source, noise_row_count)
        if samples.shape != (expected := (noise_row_count, *rows.shape[1:])):
            raise InputError(
                f"the noise generator must return shape {expected}, got {samples.shape}"
            )
        return jnp.concatenate([rows, samples.astype(rows.dtype)])

    inputs = shard_rows(append_noise("images", to_float(batch.inputs)))
    pooling_key, dropout_key = jax.random.split(jax.random.fold_in(key, LAYER_KEY_OFFSET))
    valid_row_count = batch.real if training else None
    features, batch_stats = network.apply_backbone(weights, inputs, valid_row_count, pooling_key)

    sources = (features, Weights(weights.params, batch_stats))
    rows, noise_weights = sources if noise_gradient else lax.stop_gradient(sources)
    rows = append_noise("features", rows, lambda x: network.apply_backbone(noise_weights, x)[0])
    params = network.cast_head_params(weights)
    projected = shard_rows(append_noise("projected", first_half(params, shard_rows(rows))))
    if not noise_gradient:
        projected = _reattach_gradient(projected, features, params["hidden_kernel"])
    if training and dropout:
        params, projected = _apply_dropout(dropout_key, dropout, params, projected)
    logits = network.head.second_half(params, projected).astype(jnp.float32)
    return ForwardOutput(logits, batch_stats, moments)


def build_targets(batch: Batch, noise_row_count: int) -> tuple[Array, Array]:
    """Return the labels and the loss mask, each [rows + `noise_row_count`], for `batch`.

    A padded batch has proportionally fewer valid noise rows, and none if it has too few examples
    to average.
    """
    row_count = len(batch.labels)
    is_valid_noise = (jnp.arange(noise_row_count) * row_count < batch.real * noise_row_count) & (
        batch.real >= SOURCES_PER_MEAN
    )
    mask = jnp.concatenate([jnp.arange(row_count) < batch.real, is_valid_noise])
    labels = jnp.pad(batch.labels.astype(jnp.int32), (0, noise_row_count), constant_values=NOISE)
    return labels, mask


def _apply_dropout(key: Array, rate: float, params: Tree, projected: Array) -> tuple[Tree, Array]:
    """Drop hidden units before their leaky ReLU, with which dropout commutes.

    It follows the noise, because dropout of the examples alone would distinguish them from noise.
    """
    hidden = projected + params["hidden_bias"].reshape(1, -1)
    is_kept = jax.random.bernoulli(key, 1 - rate, hidden.shape)
    params_without_bias = params | {"hidden_bias": jnp.zeros_like(params["hidden_bias"])}
    return params_without_bias, jnp.where(is_kept, hidden / (1 - rate), 0)


@jax.custom_jvp
def _reattach_gradient(projected: Array, features: Array, kernel: Array) -> Array:
    """Return `projected`, with a gradient from its leading rows to `features`.

    The kernel's gradient remains one product over all rows, while the features' gradient covers
    only the rows that came through the backbone.
    """
    return projected


@_reattach_gradient.defjvp
def _reattach_gradient_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    projected, features, kernel = primals
    feature_tangent = project_in_blocks(kernel, tangents[1])
    padding = ((0, len(projected) - len(features)), (0, 0))
    return projected, tangents[0] + jnp.pad(feature_tangent, padding)
