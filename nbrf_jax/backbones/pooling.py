"""Pooling and activation functions, with custom gradients that need one pass over memory."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

NEGATIVE_SLOPE = 0.01
# Reduces the four positions of each 2x2 window [4, ...], in row-major order, to one value [...].
Pool = Callable[[Array], Array]


@jax.custom_jvp
def max_pool(windows: Array) -> Array:
    """Reduce `windows` [4, ...] to their maxima [...]."""
    a, b, c, d = windows
    return jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))


@max_pool.defjvp
def _max_pool_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The first maximum gets the whole gradient. `jnp.maximum` splits ties, in many more passes.
    a, b, c, d = windows = primals[0]
    is_in_top_row = jnp.maximum(a, b) >= jnp.maximum(c, d)
    argmax = jnp.where(is_in_top_row, jnp.where(a >= b, 0.0, 1.0), jnp.where(c >= d, 2.0, 3.0))
    is_argmax = argmax[None] == lax.broadcasted_iota(jnp.float32, windows.shape, 0)
    return max_pool(windows), jnp.where(is_argmax, tangents[0], 0).sum(0)


def stochastic_pool(key: Array | None, windows: Array) -> Array:
    """Sample one position of each window, with probability proportional to its ReLU.

    Args:
        key: a PRNG key in training. With None, the result is the expected value.
        windows: [4, ...].

    Returns:
        The pooled values [...].

    References:
        Zeiler and Fergus, Stochastic Pooling for Regularization of Deep CNNs, 2013.
    """
    values = jax.nn.relu(windows)
    a, b, c, d = lax.stop_gradient(values)
    total = a + b + c + d
    if key is None:
        return jnp.square(values).sum(0) / jnp.where(total > 0, values.sum(0), 1)
    sample = total * jax.random.uniform(key, total.shape, total.dtype)
    bottom_row = jnp.where(sample < a + b + c, values[2], values[3])
    return jnp.where(sample < a, values[0], jnp.where(sample < a + b, values[1], bottom_row))


def mixed_pool(max_weight: Array, windows: Array) -> Array:
    """Interpolate between the maximum and the mean of each window's ReLU.

    Args:
        max_weight: the weight of the maximum, from 0 to 1, broadcastable to the result.
        windows: [4, ...].

    Returns:
        The pooled values [...].

    References:
        Lee, Gallagher and Tu, Generalizing Pooling Functions in CNNs, 2016.
    """
    values = jax.nn.relu(windows)
    max_weight = jnp.broadcast_to(max_weight, values.shape[1:])
    return max_weight * max_pool(values) + (1 - max_weight) * values.mean(0)


@jax.custom_jvp
def relu(values: Array) -> Array:
    """Apply `jax.nn.relu` to `values` of any shape, with a gradient computed from the output."""
    return lax.optimization_barrier(jnp.maximum(values, 0))


@relu.defjvp
def _relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    output = relu(primals[0])
    return output, jnp.where(output > 0, tangents[0], 0)


@jax.custom_jvp
def leaky_relu(values: Array) -> Array:
    """Apply `jax.nn.leaky_relu` to `values` of any shape, with a gradient from the output."""
    # Without the barrier, XLA repeats the pooling for each overlapping tile of the next layer.
    return lax.optimization_barrier(jnp.maximum(values, NEGATIVE_SLOPE * values))


@leaky_relu.defjvp
def _leaky_relu_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # The next layer saves the output anyway, whereas the input would have to be recomputed.
    output = leaky_relu(primals[0])
    return output, tangents[0] * jnp.where(output >= 0, 1.0, NEGATIVE_SLOPE)
